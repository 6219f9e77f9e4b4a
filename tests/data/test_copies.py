"""Copies are found, and look-alikes are left apart."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance
from sklearn.datasets import load_digits

from mitjax.data import copies, neighbours
from mitjax.data.image_list import ImageList
from mitjax.images import thumbnails
from mitjax.images.decoding import FIRST, NEWEST
from mitjax.images.pixels import to_pixels
from tests.custom.samples import noise
from tests.data.samples import photo


def jpeg(picture, quality):
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def originals(images):
    images = [np.asarray(each) if isinstance(each, Image.Image) else each for each in images]
    return copies.find_originals(
        copies.read_signatures(ImageList([""] * len(images), images.__getitem__), NEWEST)
    )


def test_each_kind_of_copy_joins_its_original_and_no_other():
    made = [
        [
            picture,
            *(jpeg(picture, quality) for quality in (40, 60, 90)),
            *(picture.resize(sides) for sides in ((24, 24), (60, 40))),
            jpeg(picture.resize((400, 400)), 75),
            *(ImageEnhance.Brightness(picture).enhance(factor) for factor in (0.8, 1.15)),
        ]
        for picture in map(photo, range(20))
    ]
    assert originals([each for row in made for each in row]).tolist() == np.repeat(range(20), 9).tolist()


def test_digits_do_not_melt_and_still_have_their_copies_found():
    digits = [Image.fromarray(np.uint8(each * 15)) for each in load_digits().images]
    found = originals([*digits, *(jpeg(each, 85) for each in digits[:100])])
    assert np.mean(found[:100] == found[-100:]) >= 0.98
    sizes = np.bincount(found[:-100])
    assert sizes.max() <= 3 and len(sizes) > 0.98 * len(digits)


def test_flat_images_are_copies_only_of_their_own_files():
    pages = [np.uint8(250 + noise(seed, (64, 64)) % 3) for seed in range(20)]
    flat = [np.full((8, 8), level, np.uint8) for level in (0, 1, 2, 2)]
    assert originals([*pages, *flat]).tolist() == [*range(23), 22]


def test_one_shape_in_other_colours_is_another_picture():
    shape = np.asarray(photo(0).convert("L"))[..., None] > 128
    tinted = [
        np.uint8(shape * np.array(colour)) for colour in ((220, 60, 60), (60, 140, 60), (100, 100, 160))
    ]
    assert len(set(originals([*tinted, *map(photo, range(1, 6))]))) == 8


def test_resized_copies_of_one_form_stay_with_their_own_page():
    def filled_in(seed):
        rng, draw = np.random.default_rng(seed), ImageDraw.Draw(page := Image.new("RGB", (240, 320), "white"))
        draw.rectangle((20, 12, 110, 36), fill="navy")
        for top in range(60, 300, 40):
            draw.rectangle((20, top, 220, top + 26), outline="black")
            draw.text((30, top + 8), "".join(rng.choice(list("abegikmow 047"), rng.integers(6, 16))), "black")
        return page

    pages = list(map(filled_in, range(120)))
    found = originals([*pages, *(jpeg(page.resize((360, 480)), 75) for page in pages[:40])])
    np.testing.assert_array_equal(found[120:], found[:40])
    assert len(set(found)) > 110


def test_any_number_of_files_with_the_same_pixels_are_copies():
    files = [jpeg(photo(0), 80) + bytes([number]) for number in range(2 * copies.MOST_COPIES)]
    assert set(originals([*files, photo(1)])[:-1]) == {0}


@pytest.mark.parametrize("side", [40, 400, 800])
def test_a_thumbnail_is_the_same_to_rounding_at_every_size_and_leaves_the_pixels_alone(side):
    file = jpeg(photo(0).resize((side, side + 9)), 80)
    for size, decoding in ((8, NEWEST), (32, NEWEST), (128, NEWEST), (224, NEWEST), (128, FIRST)):
        small, pixels = thumbnails.with_pixels(file, size, decoding)
        levels = [
            np.frombuffer(each, np.uint8).astype(int) for each in (small, thumbnails.thumbnail(file, NEWEST))
        ]
        assert np.abs(np.subtract(*levels)).max() <= 2
        np.testing.assert_array_equal(pixels, to_pixels(file, size, decoding))


@pytest.mark.parametrize("count", [2048, 6000])
def test_close_neighbours_are_found_among_many(count):
    rng = np.random.default_rng(0)
    vectors = np.repeat(rng.normal(size=(count // 2, 40)), 2, axis=0) + 0.07 * rng.normal(size=(count, 40))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    rows, cosines = neighbours.nearest(np.float32(np.rint(vectors * neighbours.LENGTH)), 5)
    assert np.mean(rows[:, 0] == np.arange(count) ^ 1) > 0.995
    np.testing.assert_allclose(cosines, np.einsum("nd,nkd->nk", vectors, vectors[rows]), atol=2e-3)
    assert all(len({own, *each}) == 6 for own, each in enumerate(rows.tolist()))
