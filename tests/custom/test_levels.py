"""Images of more than 8 bits. The files are written by hand, since Pillow writes few of these kinds."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from mitjax.data.image_list import read_any
from mitjax.errors import UserError
from mitjax.images.decoding import FIRST, NEWEST, Decoding
from tests.custom.samples import class_folders, image_case, load, noise, png_chunk, save

GREY = noise(0, (8, 8))


def png(levels):
    colour_type = {(): 0, (2,): 4, (3,): 2, (4,): 6}[levels.shape[2:]]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", 8, 8, 16, colour_type),
        b"IDAT": zlib.compress(rows),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*each) for each in chunks.items())


def tiff(levels, dtype="<u2", photometric=None, is_packed=False, orientation=1):
    order, channels = dtype[0], levels[0, 0].size
    data = levels.astype(dtype).tobytes()
    data = zlib.compress(data) if is_packed else data
    tags = {256: 8, 257: 8, 258: 8 * int(dtype[2]), 259: 8 if is_packed else 1}
    tags |= {262: min(channels, 2) if photometric is None else photometric, 273: 200, 274: orientation}
    tags |= {277: channels, 278: 8, 279: len(data), 339: 3 if dtype[1] == "f" else 1}
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    head += b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    return head.ljust(200, b"\0") + data


WRITERS = {
    "grey png": png,
    "grey and alpha png": lambda grey: png(np.dstack([grey, np.full_like(grey, 65535)])),
    "colour png": lambda grey: png(np.dstack([grey] * 3)),
    "colour and alpha png": lambda grey: png(np.dstack([grey, grey, grey, np.full_like(grey, 65535)])),
    "big-endian tiff": lambda grey: tiff(grey, ">u2"),
    "32-bit tiff": lambda grey: tiff(grey, "<u4"),
    "turned tiff": lambda grey: tiff(np.rot90(grey), orientation=6),
    "colour tiff": lambda grey: tiff(np.dstack([grey] * 3)),
    "packed, turned colour tiff": lambda grey: tiff(np.dstack([np.rot90(grey)] * 3), ">u2", 2, True, 6),
    "ppm": lambda grey: b"P6 8 8 65535\n" + np.dstack([grey] * 3).astype(">u2").tobytes(),
    "pgm": lambda grey: b"P5 8 8 65535\n" + grey.astype(">u2").tobytes(),
}


def read(content, tmp_path, decoding=NEWEST):
    (tmp_path / "image").write_bytes(content)
    return np.float32(read_any([tmp_path / "image"], 8, decoding)[0][0])


def all_pixels(dataset):
    parts = (dataset.train, dataset.val, dataset.test)
    return {
        name: x for part in parts for name, x in zip(part.file_names(), part.images(slice(None)), strict=True)
    }


def test_the_reported_dim_images_keep_their_levels(tmp_path):
    root = image_case("dim_16_bit", tmp_path) / "photos"
    dataset = load(root)
    for name, pixels in all_pixels(dataset).items():
        np.testing.assert_array_equal(pixels[..., 0], Image.open(root / name))
    assert not any("identical" in caveat.text or "16-bit" in caveat.text for caveat in dataset.caveats)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_the_depth_is_taken_from_the_data_and_a_darker_image_stays_darker(bits, tmp_path):
    white = 2**bits - 1
    for name, grey in (("bright", GREY), ("dark", GREY // 3)):
        (tmp_path / name).mkdir()
        for kind, writer in WRITERS.items():
            (tmp_path / name / kind).write_bytes(writer(np.rint(grey * (white / 255)).astype(int)))
    dataset = load(class_folders(tmp_path, 2, ["other"]))  # Copies alone could not be split.
    assert dataset.decoding == load(tmp_path).decoding == Decoding(white_level=white)
    assert Decoding.from_json(dataset.decoding.to_json()).has_deep_images
    found = {name: pixels for name, pixels in all_pixels(dataset).items() if "other" not in name}
    assert len(found) == 2 * len(WRITERS)
    for name, pixels in found.items():
        np.testing.assert_array_equal(pixels[..., 1], GREY if "bright" in name else GREY // 3, name)


def test_images_that_stay_dim_beside_others_are_named_at_every_start(tmp_path):
    for number in range(6):
        save(tmp_path / f"full/{number}.png", noise(number, (8, 8)).astype(np.uint16) * 257)
        save(tmp_path / f"dim/{number}.png", noise(number, (8, 8)).astype(np.uint16))
    for _ in range(2):
        text = load(tmp_path).caveats[0].text
        assert "6 of the 16-bit images use almost none" in text and "dim/0.png" in text


def test_dim_images_that_cannot_be_rescaled_are_not_black_in_silence(tmp_path):
    for number in range(10):
        save(tmp_path / f"{number % 2}/{number}.tif", np.float32(noise(number, (8, 8)) / 4095))
    assert "nearly black" in load(tmp_path).caveats[0].text


def test_colour_planes_that_pillow_would_scramble_are_refused(tmp_path):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    # Pillow adds the end of the tags to the strips' offsets.
    tags.update({256: 8, 257: 8, 258: (16,) * 3, 262: 2, 273: (0, 128, 256), 277: 3, 279: (128,) * 3, 284: 2})
    content = b"II*\0\x08\0\0\0" + tags.tobytes(8) + np.stack([GREY] * 3).astype("<u2").tobytes()
    with pytest.raises(UserError, match="16-bit colour planes"):
        read(content, tmp_path)


@pytest.mark.parametrize(("white", "said"), [(65535, "almost none"), (4095, None), (255, "become white")])
def test_new_images_of_another_range_are_named(white, said, tmp_path):
    file, decoding = save(tmp_path / "a.png", GREY.astype(np.uint16) * 16), Decoding(white_level=white)
    warnings = read_any([file], 8, decoding)[1]
    assert [said in text and "a.png" in text for text in warnings] == [True] * bool(said)
    expected = np.minimum(GREY * (16 * 255 / white), 255)
    np.testing.assert_allclose(read(file.read_bytes(), tmp_path, decoding)[..., 0], expected, atol=0.51)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("dtype", "white"), [("<u1", 255), ("<u2", 65535), (">u2", 65535), ("<f4", 1)])
def test_white_is_zero(dtype, white, is_packed, tmp_path):
    content = tiff(np.rot90(255 - GREY) * (white / 255), dtype, 0, is_packed, orientation=6)
    np.testing.assert_array_equal(read(content, tmp_path)[..., 0], GREY)


def test_a_model_that_may_have_learnt_negatives_is_still_shown_them(tmp_path):
    content = tiff(GREY.astype(int) * 257, photometric=0)
    np.testing.assert_array_equal(read(content, tmp_path, FIRST.for_predicting(True))[..., 0], GREY)
    np.testing.assert_array_equal(read(content, tmp_path, FIRST.for_predicting(False))[..., 0], 255 - GREY)


def test_floating_point_images_count_as_deep_and_leave_the_white_level(tmp_path):
    assert not load(class_folders(tmp_path, 4, ["red", "blue"])).decoding.has_deep_images
    Image.fromarray(GREY.astype(np.float32) / 255).save(tmp_path / "red/floating.tif")
    decoding = load(tmp_path).decoding
    assert decoding.has_deep_images and decoding == NEWEST
