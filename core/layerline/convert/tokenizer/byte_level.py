"""How a byte-level vocabulary shows bytes as characters."""

# A byte that Latin-1 cannot print is shown as the next unused character from U+0100.
_UNPRINTABLE = [byte for byte in range(256) if byte == ord(" ") or not chr(byte).isprintable()]
_SHOWN_TO_BYTE = dict(enumerate(_UNPRINTABLE, start=0x100))
_BYTE_TO_SHOWN = {byte: shown for shown, byte in _SHOWN_TO_BYTE.items()}


def show_bytes(data: bytes) -> str:
    """Returns the token that stands for these bytes."""
    return data.decode("latin-1").translate(_BYTE_TO_SHOWN)


def spell_bytes(token: str) -> bytes:
    """Returns the bytes that a token stands for."""
    try:
        return token.translate(_SHOWN_TO_BYTE).encode("latin-1")
    except UnicodeEncodeError:  # The token was added as plain text, and is not marked so.
        return token.encode()
