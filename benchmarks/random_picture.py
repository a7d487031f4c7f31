"""Pictures for benchmarks, with the standard library alone."""

import base64
import random
import struct
import zlib


def random_picture(width: int, height: int, seed: int) -> str:
    """A PNG of noise in base64. No two tiles are alike, so no cache helps."""
    generator = random.Random(seed)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + generator.randbytes(3 * width) for _ in range(height))),
        b"IEND": b"",
    }
    file = b"\x89PNG\r\n\x1a\n" + b"".join(
        len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4)
        for name, data in chunks.items()
    )
    return base64.b64encode(file).decode()
