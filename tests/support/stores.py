"""Looking at a test's own Redis."""

SERVING = "+get +mget"
PUBLISHING = (
    "+get +set +mget +mset +exists +unlink +watch +unwatch +multi +exec +sadd +srem +smembers"
)


def snapshot(store):
    return {key: store.dump(key) for key in store.scan_iter(count=1000)}
