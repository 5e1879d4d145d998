"""The hash of a page, which covers all that the page's contents depend on. Equal hashes mean equal bits."""

from array import array
from hashlib import blake2b

from precast.runtime.request import Request

_EXACT, _ADAPTED, _APPROXIMATE = b"\x00" * 20, b"\x01" * 20, b"\xff" * 20
"""The parents with which chains of hashes begin."""


def root_hash(request: Request) -> bytes:
    """Hash what all of a request's pages depend on, beside its tokens and images.

    A name stands for an adapter's weights: a bundle's are fixed, and pages on disk belong to one manifest.
    """
    model = _hash(_ADAPTED, request.adapter.encode()) if request.adapter else _EXACT
    return _hash(model, request.cache_salt.encode(errors="surrogatepass"))


def extend_hashes(hashes: list[bytes], request: Request, tokens: "array[int]", page_tokens: int, end: int) -> None:
    """Append the missing hashes of the full pages below position `end`. Each covers the one before it."""
    for start in range(len(hashes) * page_tokens, end - page_tokens + 1, page_tokens):
        parent = hashes[-1] if hashes else root_hash(request)
        images = [tile.start.to_bytes(4) + tile.digest for tile in request.tiles_within(start, start + page_tokens)]
        hashes.append(_hash(parent, b"".join([tokens[start : start + page_tokens].tobytes(), *images])))


def approximate_hash(serial: int) -> bytes:
    """Return a hash that no request arrives at, for a page whose contents its tokens do not determine."""
    return _hash(_APPROXIMATE, serial.to_bytes(8))


def _hash(parent: bytes, contents: bytes) -> bytes:
    # A cryptographic hash: a collision would hand one tenant's keys and values to another.
    return blake2b(parent + contents, digest_size=20).digest()
