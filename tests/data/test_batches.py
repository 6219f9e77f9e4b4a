"""Splits, batches and augmentation."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitjax.data import splits
from mitjax.data.augmentation import Preprocessing
from mitjax.data.batches import Batches
from mitjax.errors import UserError
from mitjax.methods.pairing import random_partners
from tests.data.samples import random_images

LABELS = {"train": np.repeat(np.arange(4), [80, 40, 40, 40]), "test": np.arange(40) % 4}
IMAGES = {name: random_images(len(labels), seed=0, side=2) for name, labels in LABELS.items()}


def split(seed=0, **sizes):
    return splits.split(
        splits.Collection(list("abcd"), IMAGES, LABELS, ""), seed=seed, recipe_val_size=5000, **sizes
    )


@given(st.integers(0, 2**32 - 1), st.integers(0, 20), st.integers(1, 80))
def test_limits_are_exact_balanced_and_taken_after_validation(seed, val_size, limit):
    data = split(seed, val_size=val_size, train_limit=limit, test_limit=8)
    assert (len(data.train), len(data.val)) == (limit, val_size)
    assert not set(data.train.rows) & set(data.val.rows)
    assert np.ptp(np.bincount(data.train.labels, minlength=4)) <= 1
    assert np.bincount(data.test.labels).tolist() == [2] * 4
    np.testing.assert_array_equal(data.train.labels, LABELS["train"][data.train.rows])
    np.testing.assert_array_equal(data.val.rows, split(seed, val_size=val_size).val.rows)


def test_only_the_default_validation_size_is_capped():
    assert (len(split().val), len(split(val_size=150).val)) == (20, 150)
    assert set(split(seed=1).val.rows) != set(split().val.rows)
    with pytest.raises(UserError, match=r"data\.val_size"):
        split(val_size=200)


def test_statistics_are_those_of_the_training_rows():
    train = split().train
    pixels = IMAGES["train"][train.rows] / 255
    np.testing.assert_allclose(train.mean_image(), pixels.mean(0))
    np.testing.assert_allclose(train.channel_statistics(), [pixels.mean((0, 1, 2)), pixels.std((0, 1, 2))])


def test_an_epoch_repeats_no_image_and_any_step_can_come_first():
    batches = Batches(split().train, random_partners, batch_size=16, seed=0)
    epochs = np.reshape([batches.pairing(step).rows for step in range(22)], (2, -1))
    assert [len(set(epoch)) for epoch in epochs] == [176, 176]
    assert (epochs[0] != epochs[1]).any()
    fresh = Batches(split().train, random_partners, batch_size=16, seed=0)
    np.testing.assert_array_equal(fresh.pairing(13), batches.pairing(13))


def test_a_host_reads_only_its_share_of_the_global_pairs():
    batches = Batches(split().train, random_partners, batch_size=16, seed=0)
    (a, b), (_, half) = batches.read(3, lambda rows: rows), batches.read(3, lambda rows: rows[8:])
    np.testing.assert_array_equal(b.images, a.images[b.positions])
    np.testing.assert_array_equal(half.images, b.images[8:])


def test_augmentation_gives_every_flip_and_crop_of_the_black_padded_image():
    image = random_images(1, seed=0, side=3)
    augment = jax.jit(Preprocessing((0.5,), (0.25,), flip=True, crop_padding=1).augment)
    positions = np.arange(400) % 200
    found = np.asarray(augment(jax.random.key(0), image.repeat(400, 0), positions))
    np.testing.assert_array_equal(found[:200], found[200:])

    padded = np.pad(image[0], ((1, 1), (1, 1), (0, 0)))
    expected = {
        p[y : y + 3, x : x + 3].tobytes() for p in (padded, padded[:, ::-1]) for y, x in np.ndindex(3, 3)
    }
    assert {np.round((x * 0.25 + 0.5) * 255).astype(np.uint8).tobytes() for x in found} == expected
