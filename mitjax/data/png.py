"""Takes the metadata that we have no use for out of a PNG.

Pillow refuses a file in which a compressed text or colour profile unpacks to over 1 MB. That limit is a
setting of the whole process, which a library must leave alone.
"""

import contextlib
import struct
import zlib
from collections.abc import Iterator

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">I4s")
_CRC_BYTES = 4
_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP", b"eXIf")
_MAY_HOLD_ORIENTATION = (b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif")
_MAX_TEXT_BYTES = 16 << 20


def without_bulk(content: bytes) -> bytes:
    """Keeps only the metadata that may give the orientation, and puts it unpacked before the pixels."""
    others, latest = [], {}
    for kind, chunk in _chunks(content):
        if kind not in _METADATA:
            others.append(chunk)
        elif kind == b"eXIf":
            latest[kind] = (kind, chunk)
        elif (keyword := chunk[_HEADER.size :].partition(b"\0")[0]) in _MAY_HOLD_ORIENTATION:
            latest[keyword] = (kind, chunk)
    kept = []
    for kind, chunk in latest.values():
        with contextlib.suppress(ValueError, zlib.error):  # Damaged text is no reason to refuse the pixels.
            kept.append(_unpacked(kind, chunk[_HEADER.size : -_CRC_BYTES]))
    return b"".join([SIGNATURE, *others[:1], *kept, *others[1:]])


def _chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    start, kind = len(SIGNATURE), b""
    while start + _HEADER.size <= len(content) and kind != b"IEND":
        length, kind = _HEADER.unpack_from(content, start)
        end = start + _HEADER.size + length + _CRC_BYTES
        yield kind, content[start:end]
        start = end


def _unpacked(kind: bytes, body: bytes) -> bytes:
    keyword, _, rest = body.partition(b"\0")
    if kind == b"zTXt":
        kind, body = b"tEXt", keyword + b"\0" + _inflate(rest[1:])
    elif kind == b"iTXt" and rest.startswith(b"\1"):
        _language, _translation, text = rest[2:].split(b"\0", 2)
        # The cut may fall within a character.
        body = keyword + bytes(5) + _inflate(text).decode(errors="ignore").encode()
    return _HEADER.pack(len(body), kind) + body + zlib.crc32(kind + body).to_bytes(_CRC_BYTES)


def _inflate(packed: bytes) -> bytes:
    return zlib.decompressobj().decompress(packed, _MAX_TEXT_BYTES)
