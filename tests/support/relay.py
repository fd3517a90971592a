"""A relay in front of a test's own Redis, which can hold back, change or cut off its replies."""

import contextlib
import socket
import threading


class Relay:
    def __init__(self, port):
        self.on_request = self.on_reply = lambda data: data  # None hangs up.
        self.accepted = 0
        self._target, self._sockets = ("127.0.0.1", port), []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.hang_up()

    def hang_up(self):
        while self._sockets:
            with contextlib.suppress(OSError), self._sockets.pop() as end:
                end.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(self._target)
                self.accepted += 1
                self._sockets += [near, far]
                for route in ((near, far, "on_request"), (far, near, "on_reply")):
                    route[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=route, daemon=True).start()

    def _pump(self, source, sink, hook):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 20)) and (
                data := getattr(self, hook)(data)
            ) is not None:
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
