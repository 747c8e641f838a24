"""Keys and orders as docs/format.md gives them, with nothing from Orchestra."""

from hashlib import blake2b


def digest(*parts):
    return blake2b("/".join(map(str, parts)).encode(), digest_size=32).digest()


def key_of(*parts):
    return int.from_bytes(digest(*parts)[:8], "little")


def splitmix(key, i):
    x = (key + (i + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def shuffled(size, key):
    assert size <= 4096, "a larger source goes through the Feistel network"
    return sorted(range(size), key=lambda i: splitmix(key, i))
