"""Saved conversations as bytes, read and written by the description in docs/architecture.md alone."""

import hashlib
import json
import struct

from layerline_coordinator.serving.saved_state.export_import import export_state, import_state


async def exported(coordinator, prompt, meanwhile=None):
    async def announce(size):
        sizes.append(size)

    async def write(data):
        pieces.append(data)
        if meanwhile:
            await meanwhile(len(pieces))

    sizes, pieces = [], []
    await export_state(coordinator, prompt, announce, write)
    assert sizes == [sum(map(len, pieces))]
    return b"".join(pieces)


async def imported(coordinator, data, **scope):
    async def chunks():
        for start in range(0, len(data), 1000):
            yield data[start : start + 1000]

    return await import_state(coordinator, chunks(), **scope)


def version_of(data):
    magic, version = struct.unpack_from("<8sI", data)
    assert magic == b"LAYERLKV"
    return version


def parsed(data):
    """Returns the header, the tokens, and each section's blocks joined."""

    def piece(size):
        nonlocal at, digest
        body, digest = data[at : at + size], hashlib.sha256(digest + data[at : at + size]).digest()
        assert data[at + size : at + size + 32] == digest
        at += size + 32
        return body

    at, digest = 0, b""
    header = json.loads(piece(16 + struct.unpack_from("<I", data, 12)[0])[16:])
    tokens = list(struct.unpack(f"<{header['tokens']}I", piece(4 * header["tokens"])))
    layers = [b"".join(map(piece, sizes)) for sizes in _block_sizes(header)]
    assert at == len(data)
    return header, tokens, layers


def forged(header, tokens, layers, version=None):
    """Returns a file with sound checksums. Blocks are cut or padded to the sizes that the header gives."""
    text, version = json.dumps(header).encode(), version or 2 + ("ratios" in header["identity"])
    pieces = [
        struct.pack("<8sII", b"LAYERLKV", version, len(text)) + text,
        struct.pack(f"<{len(tokens)}I", *tokens),
    ]
    for layer, sizes in zip(layers, _block_sizes(header), strict=False):
        for size in sizes:
            pieces.append(layer[:size].ljust(size, b"\0"))
            layer = layer[size:]
    data = digest = b""
    for piece in pieces:
        digest = hashlib.sha256(digest + piece).digest()
        data += piece + digest
    return data


def _block_sizes(header):
    identity = header["identity"]
    zeros = [0] * len(identity["token_bytes"])
    end = header["tokens"] if header.get("cached_tokens") is None else header["cached_tokens"]
    for size, state, first, ratio in zip(
        identity["token_bytes"],
        identity.get("state_bytes") or zeros,
        header.get("first_positions") or zeros,
        identity.get("ratios") or [1] * len(zeros),
        strict=False,
    ):
        longer = ratio * (max(identity["token_bytes"]) // size) if size and identity.get("ratios") else 1
        block = header["block_tokens"] * longer
        rows = [min(at + block, end) // ratio - at // ratio for at in range(first, end, block) if size]
        yield [state] if state and end else [size * count for count in rows]
