"""TLS for the uploader, with the same trust as in ops/redis/tls.cc."""

import functools
import os
import socket
import ssl
from collections.abc import Callable

from graphedit.store.redis.address import Address


def secure(address: Address, host: str, connect: Callable[[], socket.socket]) -> socket.socket:
    """A cluster's node may also show a certificate for the URL's host, as Azure's nodes do."""
    paths = tuple(address.setting(f"{name}_FILE") for name in ("CA", "CERT", "KEY"))
    stamps = tuple(os.stat(path).st_ctime_ns for path in paths if path)
    context = _context(address.setting("TLS_VERIFY") != "0", *paths, stamps)
    named = host if address.service else address.endpoints[0][0]
    try:
        return context.wrap_socket(connect(), server_hostname=host)
    except ssl.SSLCertVerificationError:
        if named == host:
            raise
        return context.wrap_socket(connect(), server_hostname=named)


@functools.lru_cache(8)
def _context(verify: bool, ca: str, cert: str, key: str, _stamps: object) -> ssl.SSLContext:
    """Parsing a bundle is slow, so it is done again only when a file has changed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif ca:
        context.load_verify_locations(ca)
    else:
        context.load_default_certs()
    if cert:
        context.load_cert_chain(cert, key or None)
    return context
