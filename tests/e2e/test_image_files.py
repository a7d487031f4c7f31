"""Decoding against Pillow, and the processor against transformers' golden checksums, without a server."""

import io
import json
import random
import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import golden
import image_models
import qwen_image_models
from image_models import encode, noise
from serving import TRIREME

ORIENTATION = 0x0112
PICTURE = noise(37, 22)
TRANSLUCENT = noise(37, 22, channels=4)


def run_image(data, *arguments):
    return subprocess.run(
        [TRIREME.parent / "tests/unit/run_image", *arguments], input=data, capture_output=True
    )


def decode(data):
    result = run_image(data)
    assert (result.returncode, result.stderr) == (0, b"")
    width, height = struct.unpack_from("<ii", result.stdout)
    return np.frombuffer(result.stdout, np.uint8, offset=8).reshape(height, width, 3).astype(int)


def as_pillow_has_it(data):
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return np.asarray(Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture))[..., :3]


def tile_checksums(picture, folder, settings, side):
    result = run_image(encode(picture), folder, json.dumps(settings))
    assert result.returncode == 0, result.stderr
    size = 3 * side * side
    return [zlib.crc32(result.stdout[start : start + size]) for start in range(0, len(result.stdout), size)]


def png(width, height, depth, colour_type, rows, interlaced=False, after=()):
    """For what Pillow does not write. `after` are chunks to follow the pixels."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlaced)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in [(b"IHDR", header), (b"IDAT", pixels), *after, (b"IEND", b"")]
    )


def interlaced_png(picture):
    pixels = np.asarray(picture)
    passes = [
        (0, 0, 8, 8),
        (4, 0, 8, 8),
        (0, 4, 4, 8),
        (2, 0, 4, 4),
        (0, 2, 2, 4),
        (1, 0, 2, 2),
        (0, 1, 1, 2),
    ]
    rows = [row.tobytes() for x, y, across, down in passes for row in pixels[y::down, x::across]]
    return png(*picture.size, 8, 2, rows, interlaced=True)


def exif(orientation, endian="<"):
    tags = Image.Exif()
    tags.endian = endian
    tags[0x010F] = "a camera"
    tags[ORIENTATION] = orientation
    return tags.tobytes()


DEEP_ROWS = [(row * 256 + 200).astype(">u2").tobytes() for row in np.asarray(TRANSLUCENT).astype(int)]
FILES = {
    "png": encode(PICTURE),
    "png alpha": encode(TRANSLUCENT),
    "png grey": encode(PICTURE.convert("L")),
    "png grey alpha": encode(TRANSLUCENT.convert("LA")),
    "png one bit": encode(PICTURE.convert("1")),
    "png palette": encode(PICTURE.quantize(13)),
    "png palette alpha": encode(TRANSLUCENT.quantize(50)),
    "png colour key": encode(PICTURE, transparency=PICTURE.getpixel((3, 3))),
    "png 16 bits": png(*PICTURE.size, 16, 6, DEEP_ROWS),
    "png interlaced": interlaced_png(PICTURE),
    "png animated": encode(PICTURE, save_all=True, append_images=[ImageOps.invert(PICTURE)]),
    "png exif": encode(PICTURE, exif=exif(5)),
    "png exif last": png(
        *PICTURE.size, 8, 2, [row.tobytes() for row in np.asarray(PICTURE)], after=[(b"eXIf", exif(8)[6:])]
    ),
    "jpeg": encode(PICTURE, "JPEG"),
    "jpeg progressive": encode(PICTURE, "JPEG", progressive=True, subsampling=0),
    "jpeg grey": encode(PICTURE.convert("L"), "JPEG"),
    "jpeg cmyk": encode(Image.frombytes("CMYK", PICTURE.size, TRANSLUCENT.tobytes()), "JPEG"),
    "jpeg exif, big-endian": encode(PICTURE, "JPEG", exif=exif(6, ">")),
    "jpeg exif out of range": encode(PICTURE, "JPEG", exif=exif(9)),
    **{f"jpeg exif {turn}": encode(PICTURE, "JPEG", exif=exif(turn)) for turn in range(1, 9)},
    "webp": encode(PICTURE, "WEBP"),
    "webp alpha": encode(TRANSLUCENT, "WEBP"),
    "webp lossless": encode(TRANSLUCENT, "WEBP", lossless=True),
    "webp animated": encode(PICTURE, "WEBP", save_all=True, append_images=[ImageOps.invert(PICTURE)]),
    "webp exif": encode(PICTURE, "WEBP", exif=exif(7)),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_pillows_pixels(name):
    ours, theirs = decode(FILES[name]), as_pillow_has_it(FILES[name])
    assert ours.shape == theirs.shape
    # Pillow brings its own versions of the lossy decoders.
    assert abs(ours - theirs).max() <= (0 if name.startswith("png") else 1)


def test_sixteen_bits_of_grey_are_scaled_and_not_clipped():
    levels = np.asarray(PICTURE.convert("L"))
    assert (decode(encode(Image.fromarray(levels.astype(np.uint16) * 257))) == levels[..., None]).all()


@pytest.mark.parametrize(
    "name", ["png", "png interlaced", "jpeg", "jpeg progressive", "webp", "webp lossless"]
)
def test_a_truncated_file_is_refused_in_one_line(name):
    data = FILES[name]
    for length in (13, 40, len(data) * 3 // 4, len(data) - 30):
        result = run_image(data[:length])
        assert result.returncode == 1 and result.stderr.count(b"\n") == 1
        assert b"file is broken or truncated" in result.stderr


def test_a_damaged_file_is_decoded_or_refused_and_nothing_else_is_printed():
    draw = random.Random(11)
    refusals = 0
    for data in list(FILES.values()) * 3:
        damaged = bytearray(data)
        for _ in range(3):
            damaged[draw.randrange(len(data) // draw.choice([1, 4]))] ^= 1 << draw.randrange(3)
        result = run_image(damaged)
        assert result.returncode in (0, 1) and result.stderr.count(b"\n") == result.returncode, result.stderr
        refusals += result.returncode
    assert refusals > len(FILES)


def test_a_jpeg_with_endless_scans_is_refused():
    data = FILES["jpeg progressive"]
    first = data.index(b"\xff\xda")
    scan = data[first : data.index(b"\xff\xc4", first)]
    assert b"more than 100 scans" in run_image(data[:first] + scan * 200 + data[first:]).stderr


def test_tiles_are_the_processors_byte_for_byte(tmp_path):
    folder = image_models.write_model(tmp_path)
    for size, expected in zip(image_models.SIZES, golden.lines("idefics3-tiles"), strict=True):
        for settings, checksums in zip(image_models.SETTINGS, expected, strict=True):
            assert tile_checksums(noise(*size), folder, settings, image_models.TILE) == checksums, (
                size,
                settings,
            )


def test_qwens_resized_pictures_are_too(tmp_path):
    folder = qwen_image_models.write_model(tmp_path, "qwen3-vl")
    for size, expected in zip(qwen_image_models.SIZES, golden.lines("qwen-tiles"), strict=True):
        for settings, checksum in zip(qwen_image_models.SETTINGS, expected, strict=True):
            result = run_image(encode(noise(*size)), folder, json.dumps(settings))
            assert zlib.crc32(result.stdout) == checksum, (size, settings, result.stderr)


def test_smolvlms_tiles_are_too(tmp_path):
    tower = image_models.TOWER | {"image_size": 512, "patch_size": 16}
    (tmp_path / "config.json").write_text(json.dumps(image_models.CONFIG | {"vision_config": tower}))
    for (turns, _), case in zip(image_models.real_cases(), golden.lines("smolvlm-256m"), strict=True):
        assert tile_checksums(turns[0][0], tmp_path, {}, 512) == case["tiles"]
