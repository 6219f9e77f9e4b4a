import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from mitjax.data.image_list import ImageList
from mitjax.errors import UserError
from mitjax.images import pictures
from mitjax.images.decoding import FIRST, NEWEST
from mitjax.images.pixels import to_pixels
from tests.custom.samples import image_case, noise, png_chunk, read, save

ORANGE = (255, 128, 0)


def palette(transparent):
    picture = Image.new("P", (5, 9), 1)
    picture.putpalette([0, 0, 0, *ORANGE])
    picture.info |= {"transparency": 1} if transparent else {}
    return picture


@pytest.mark.parametrize(
    ("name", "picture", "colour"),
    [
        ("rgb.JPG", Image.new("RGB", (31, 17), ORANGE), ORANGE),
        ("grey.png", Image.new("L", (3, 3), 77), (77,) * 3),
        ("bits.png", Image.new("1", (9, 9), 1), (255,) * 3),
        ("palette.png", palette(False), ORANGE),
        ("palette.gif", palette(False), ORANGE),
        ("clear palette.png", palette(True), (255,) * 3),
        ("opaque.png", Image.new("RGBA", (9, 9), (*ORANGE, 255)), ORANGE),
        ("half clear.png", Image.new("RGBA", (9, 9), (0, 0, 0, 128)), (127,) * 3),
        ("grey alpha.png", Image.new("LA", (9, 9), (50, 255)), (50,) * 3),
        ("cmyk.jpg", Image.new("CMYK", (9, 9), (0, 127, 255, 0)), ORANGE),
        ("cmyk.tif", Image.new("CMYK", (9, 9), (0, 127, 255, 0)), ORANGE),
        ("deep.png", np.full((9, 9), 100 * 257, np.uint16), (100,) * 3),
        ("deep.pgm", np.full((9, 9), 100 * 257, np.uint16), (100,) * 3),
        ("big-endian.tif", np.full((9, 9), 100 * 256, ">u2"), (100,) * 3),
        ("float.tif", np.full((9, 9), 0.2, np.float32), (51,) * 3),
        ("rgb.avif", Image.new("RGB", (16, 16), ORANGE), ORANGE),
        ("rgb.webp", Image.new("RGB", (16, 16), ORANGE), ORANGE),
    ],
)
def test_every_kind_of_image_keeps_its_colour(name, picture, colour, tmp_path):
    pixels = read(save(tmp_path / name, picture))
    assert (pixels.shape, pixels.dtype) == ((8, 8, 3), np.uint8)
    np.testing.assert_allclose(np.float32(pixels), np.broadcast_to(colour, pixels.shape), atol=2)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_undone_once(orientation, turns, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = save(tmp_path / f"a.{suffix}", np.rot90(noise(0), turns), exif=exif)
    np.testing.assert_array_equal(read(file), noise(0))


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_an_oblong_tiff_on_its_side_is_not_scrambled(mode, tmp_path):
    picture = Image.fromarray(noise(0, (6, 10, 3))).convert("L" if mode == "I;16" else mode).convert(mode)
    (exif := Image.Exif())[0x0112] = 6
    file = save(tmp_path / "side.tif", picture.transpose(Image.Transpose.ROTATE_90), exif=exif)
    expected = read(save(tmp_path / "upright.tif", picture))
    np.testing.assert_array_equal(read(file), expected)
    with Image.open(file) as opened:
        np.testing.assert_array_equal(to_pixels(opened, 8), expected)


def test_reading_images_needs_nothing_else_of_mitjax():
    code = "import sys, mitjax.images.pixels; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {name.split(".")[1] for name in loaded.split() if name.startswith("mitjax.")} == {"images"}
    assert not {"jax", "imagecodecs"} & set(loaded.split())


def test_damaged_exif_does_not_cost_the_image(tmp_path):
    np.testing.assert_array_equal(read(save(tmp_path / "a.png", noise(0), exif=b"Exif\0\0junk")), noise(0))


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from([(), (3,), (4,)]), st.integers(1, 20))
def test_an_array_and_its_file_give_the_same_pixels(height, width, channels, size):
    array, file = noise(height, (height, width, *channels)), io.BytesIO()
    Image.fromarray(array).save(file, "PNG")
    np.testing.assert_array_equal(to_pixels(array, size), to_pixels(file.getvalue(), size))


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(side, tmp_path):
    content = bytearray(save(tmp_path / "huge.png", noise(0)).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "huge.png").write_bytes(content)
    with pytest.raises(UserError, match=r"huge\.png: .* past the limit of 80,000,000"):
        ImageList.of_files([tmp_path / "huge.png"]).level_ranges()


def exif_of(*entries):
    """Entries of (tag, type, count, four bytes), which Pillow would not write with a wrong type."""
    body = b"".join(struct.pack("<HHI4s", *entry) for entry in sorted(entries))
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + body + bytes(4)


def scene(width, height):
    return np.asarray(Image.fromarray(noise(0, (4, 4, 3))).resize((width, height), Image.Resampling.BICUBIC))


TURNED = (0x0112, 3, 1, b"\6")


def test_the_reported_jpegs_with_an_odd_tag_are_turned(tmp_path):
    folder = image_case("exif_odd_tag", tmp_path)
    clean = Image.open(folder / "exif_clean.jpg")
    size = min(clean.size)
    expected = Image.fromarray(np.rot90(np.asarray(clean.convert("RGB")), -1)).resize((size, size))
    for file in folder.iterdir():
        np.testing.assert_array_equal(read(file, size), expected)
        np.testing.assert_array_equal(read(file, 2), read(folder / "exif_clean.jpg", 2))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    "entries",
    [
        [TURNED, (0x0128, 2, 2, b"2")],
        [TURNED, (0x0128, 3, 1, b"\2"), (0x011A, 2, 2, b"1")],
        [TURNED, (0x010F, 11, 1, b"1234")],
        [TURNED, (0x8769, 2, 4, b"abc")],
        [TURNED, (0x8825, 4, 1, b"\xff\xff")],
        [(0x0112, 2, 2, b"6")],
        [(0x0112, 1, 1, b"\6")],
        [(0x0112, 4, 1, b"\6")],
    ],
)
def test_no_odd_tag_cancels_a_rotation(entries, suffix, tmp_path):
    odd = save(tmp_path / f"odd.{suffix}", scene(48, 32), exif=exif_of(*entries))
    plain = save(tmp_path / f"plain.{suffix}", scene(48, 32))
    for size in (4, 32):
        np.testing.assert_allclose(np.float32(read(odd, size)), np.rot90(read(plain, size), -1), atol=1)


@given(st.integers(1, 8), st.integers(32, 150), st.integers(32, 150), st.sampled_from(["RGB", "L", "CMYK"]))
def test_a_drafted_jpeg_is_nearly_the_fully_decoded_one(orientation, width, height, mode):
    file = io.BytesIO()
    exif = exif_of((0x0112, 3, 1, bytes([orientation])))
    Image.fromarray(scene(width, height)).convert(mode).save(file, "JPEG", exif=exif, quality=95)
    drafted, whole = (to_pixels(Image.open(file), 8, each) for each in (NEWEST, FIRST))
    assert 0 < np.abs(np.float32(drafted) - whole).mean() < 4


def test_only_large_jpegs_are_drafted_and_the_callers_image_is_left_alone(tmp_path):
    file = save(tmp_path / "a.jpg", noise(0, (64, 96, 3)))
    with Image.open(file) as picture:
        np.testing.assert_array_equal(to_pixels(picture, 8), read(file))
        assert np.asarray(picture).shape == (64, 96, 3)
        np.testing.assert_array_equal(read(file, 22), picture.resize((22, 22)))
        np.testing.assert_array_equal(read(file, 8, FIRST), picture.resize((8, 8)))


def test_metadata_past_the_limit_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "_MAX_METADATA_BYTES", 1 << 20)
    limits = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    with pytest.raises(UserError, match=r"big_xmp\.png: its metadata is past the limit of 1 MB"):
        read(image_case("png_large_metadata", tmp_path) / "big_xmp.png")
    assert limits == (PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


def test_the_reported_png_with_large_metadata_is_read(tmp_path, monkeypatch):
    file, limit = image_case("png_large_metadata", tmp_path) / "big_xmp.png", PngImagePlugin.MAX_TEXT_CHUNK
    pixels = read(file)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 10**8)
    np.testing.assert_array_equal(pixels, Image.open(file).convert("RGB").resize((8, 8)))


@pytest.mark.parametrize("is_behind_the_pixels", [False, True])
@pytest.mark.parametrize(
    ("kind", "head", "megabytes", "turns"),
    [
        (b"zTXt", b"Comment\0\0", 70, 0),
        (b"iCCP", b"Profile\0\0", 2, 0),
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0en\0\0", 20, 1),
        (b"zTXt", b"XML:com.adobe.xmp\0\0", 2, 1),
    ],
)
def test_large_metadata_costs_neither_a_png_nor_its_rotation(
    kind, head, megabytes, turns, is_behind_the_pixels, tmp_path
):
    file = save(tmp_path / "a.png", np.rot90(noise(0), turns))
    body = head + zlib.compress(b'tiff:Orientation="6" ' + "é".encode() * (megabytes << 19), 1)
    content, place = file.read_bytes(), -12 if is_behind_the_pixels else 33
    file.write_bytes(content[:place] + png_chunk(kind, body) + content[place:])
    np.testing.assert_array_equal(read(file), noise(0))
