"""The splits of one's own images keep groups whole, and outlast changes to other images."""

import csv
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitjax.data.copies import read_signatures
from mitjax.data.datasets import History, load_dataset
from mitjax.data.grouped_splits import _choose
from mitjax.data.image_list import ImageList
from mitjax.data.lineage import Lineage
from mitjax.errors import UserError
from tests.custom.samples import config_of, load, save
from tests.data.samples import photo


def photos(root, seeds, classes="abcd", suffix="png", **options):
    """A photo's file is named for its seed."""
    for seed in seeds:
        save(root / classes[seed % len(classes)] / f"{seed}.{suffix}", photo(seed), **options)
    return root


def seeds(split):
    return {int(name.rpartition("/")[2].partition(".")[0]) for name in split.file_names()}


def said(dataset):
    return "\n".join(caveat.text for caveat in dataset.caveats)


def after(parent, path, earlier=None, **data):
    config = config_of(path, **{f"data__{key}": value for key, value in data.items()})
    return load_dataset(config.data, history=History(parent=Lineage.of(parent, earlier)))


def test_copies_stay_together_at_any_size_and_streamed(tmp_path):
    for quality in (50, 75, 95):
        photos(tmp_path, range(40), suffix=f"{quality}.jpg", quality=quality)
    first = load(tmp_path)
    assert [len(seeds(each)) for each in (first.train, first.val, first.test)] == [29, 3, 8]
    assert np.bincount(first.test.labels).tolist() == [6] * 4 and "3 distinct images" in said(first)
    for number, keys in enumerate([{"image_size": 8}, {"stream": True}]):
        other = load(tmp_path, cache_dir=tmp_path / f".cache{number}", **keys)
        assert (seeds(other.val), seeds(other.test)) == (seeds(first.val), seeds(first.test))


def test_many_near_copies_stay_together_unless_they_are_most_of_a_class(tmp_path):
    def frames(root, seed, count=40):
        for number in range(count):
            levels = np.asarray(photo(seed)) + np.random.default_rng([count, number]).normal(
                0, 3, (48, 48, 1)
            )
            save(root / "ab"[seed % 2] / f"{seed}.{number}.png", np.uint8(levels.clip(0, 255)))
        return root

    for seed in range(6):
        frames(root := tmp_path / "videos", seed)
    videos = load(root)
    assert sum(len(seeds(each)) for each in (videos.train, videos.val, videos.test)) == 6
    later = ImageList.of_files(list(frames(tmp_path / "later", min(seeds(videos.train)), 5).glob("*/*")))
    assert Lineage.of(videos, None).recognise(read_signatures(later, videos.decoding)).trained.all()

    parts = load(frames(frames(tmp_path / "parts", 0), 1))
    assert len(parts.test) == 16 and "80 images are nearly identical" in said(parts)
    assert not Lineage.of(parts, None).recognise(parts.test.signatures()).trained.any()


def test_test_images_outlast_new_moved_and_removed_photos(tmp_path):
    before = seeds(load(root := photos(tmp_path / "first", range(200))).test)
    photos(root, range(200, 212)), photos(root, range(212, 220), classes="A")
    (root / "b").rename(root / "z")
    for seed in range(0, 40, 4):
        (root / f"a/{seed}.png").unlink()
    kept = before - set(range(0, 40, 4))
    assert len(kept & seeds(load(root).test)) >= 0.85 * len(kept)


def test_given_splits_are_checked_in_every_pair(tmp_path):
    photos(tmp_path / "train", range(24), suffix="jpg")
    photos(tmp_path / "val", range(21, 36)), photos(tmp_path / "test", [0, 1, *range(33, 40)], suffix="bmp")
    dataset = load(tmp_path)
    assert (seeds(dataset.train), seeds(dataset.val)) == (set(range(2, 21)), set(range(21, 33)))
    assert len(dataset.test) == 9
    for text in (
        "3 of the 15 validation",
        "2 of the 24 training",
        "3 of the 22 training",
        "a/0.jpg = test/a/0.bmp",
    ):
        assert text in said(dataset)
    folded = load(tmp_path, folds=3)
    assert seeds(folded.train) == seeds(folded.val) == set(range(2, 33)) and len(folded.folds) == 34
    np.testing.assert_array_equal(folded.train.images(slice(-1, None))[0], photo(31))


def test_validation_that_is_the_test_split_is_refused(tmp_path):
    photos(tmp_path / "train", range(8))
    shutil.copytree(photos(tmp_path / "test", range(8, 32)), tmp_path / "val")
    with pytest.raises(UserError, match="24 of the 24 validation images are also test images"):
        load(tmp_path)


def test_a_picture_under_two_labels_is_named(tmp_path):
    save(photos(tmp_path, range(20)) / "c/other.jpg", photo(5))
    assert "under two labels: b/5.png (b) = c/other.jpg (c)" in said(load(tmp_path))


def test_a_tables_groups_join_those_of_copies_and_hold_across_given_splits(tmp_path):
    def table(split_of):
        rows = [(f"{'ab'[n % 2]}/{n}.png", "ab"[n % 2], n // 3, *split_of(n)) for n in range(60)]
        with (tmp_path / "t.csv").open("w") as file:
            csv.writer(file).writerows([("file", "label", "patient", "split")[: len(rows[0])], *rows])
        return tmp_path / "t.csv"

    save(photos(tmp_path, range(60), "ab") / "b/59.png", photo(1).resize((30, 30)))
    for seed in range(4):
        dataset = load(table(lambda n: ()), group_column="patient", split_seed=seed)
        patients = [{n // 3 % 19 for n in seeds(each)} for each in (dataset.train, dataset.val, dataset.test)]
        assert sum(map(len, patients)) == 19 and len(dataset.test) in (12, 15)
    dataset = load(table(lambda n: ["test" if 10 <= n < 20 else "train"]), group_column="patient")
    assert not {9, 20} & (seeds(dataset.train) | seeds(dataset.val)) and "share a group" in said(dataset)


def test_nothing_that_an_ancestor_trained_on_is_held_out(tmp_path):
    first = load(photos(tmp_path / "first", range(60)))
    second = after(first, photos(tmp_path / "second", range(100, 140)))
    root = photos(tmp_path / "third", [*range(60), *range(100, 140), *range(200, 220)], suffix="jpg")
    for folds in (0, 2):
        third = after(second, root, Lineage.of(first, None), split_seed=3, folds=folds)
        assert not (seeds(third.val) | seeds(third.test)) & (seeds(first.train) | seeds(second.train))
        assert seeds(third.test) >= seeds(second.test) and len(third.test) == 24
    with pytest.raises(UserError, match="Too few images are left for the test split"):
        after(first, photos(tmp_path / "trained", seeds(first.train)))
    with pytest.raises(UserError, match="Too few images are left for the validation split"):
        after(load(tmp_path / "first", folds=2), tmp_path / "first", folds=2)
    photos(tmp_path / "given/train", range(300, 320)), photos(tmp_path / "given/test", range(60))
    kept = after(first, tmp_path / "given", val_size=0)
    assert seeds(kept.test) == seeds(first.val) | seeds(first.test)


def test_a_built_in_set_keeps_its_splits_less_what_its_parent_trained_on():
    def digits(parent=None, seed=0):
        data = config_of(spec="configs/digits.py", data__split_seed=seed).data
        return load_dataset(data, history=History(parent=parent and Lineage.of(parent, None)))

    first = digits()
    same, other = digits(first), digits(first, seed=1)
    assert same.fingerprint == first.fingerprint != other.fingerprint
    assert set(other.test.rows) == set(digits(seed=1).test.rows) - set(first.train.rows)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=8), st.integers(0, 99))
def test_each_class_gives_its_share_and_keeps_an_image_for_training(counts, seed):
    labels = np.repeat(np.arange(len(counts) + 1), [*counts, 30])
    rows, wanted = np.arange(len(labels)), len(labels) // 5
    is_drawn = _choose(rows, labels, wanted, rows < 0, np.random.default_rng(seed).permutation(rows))
    sizes = np.bincount(labels)
    drawn = np.bincount(labels[is_drawn], minlength=len(sizes))
    assert drawn.sum() == wanted and (drawn < sizes).all()
    assert np.abs(drawn - sizes * wanted / len(labels)).max() < 2


def test_a_group_of_half_the_images_stays_in_training():
    members = np.r_[np.zeros(50, int), 1:51]
    is_drawn = _choose(members, np.arange(100) % 2, 20, np.zeros(51, bool), np.arange(51))
    assert not is_drawn[0] and is_drawn.sum() == 20
