"""Class folders, archives and arrays, as users have them."""

import shutil
import unicodedata

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_collections import FrozenConfigDict
from PIL import Image

from mitjax.config.recipe import choose_batch_size
from mitjax.data import mapped, splits
from mitjax.data.augmentation import Preprocessing
from mitjax.data.datasets import announcements, load_dataset
from mitjax.errors import UserError
from mitjax.runs.final_config import derive_from_data
from tests.custom.samples import COLOURS, class_folders, config_of, load, noise, save


def sizes(dataset):
    return len(dataset.train), len(dataset.val), len(dataset.test)


def test_missing_splits_are_drawn_by_class_and_announced(tmp_path):
    dataset = load(class_folders(tmp_path, 25))
    assert dataset.class_names == list(COLOURS)
    assert [np.bincount(part.labels).tolist() for part in (dataset.test, dataset.val)] == [[5] * 3, [2] * 3]
    assert sorted([*dataset.train.rows, *dataset.val.rows, *dataset.test.rows]) == list(range(75))
    said = "\n".join(announcements(config_of(tmp_path).data, dataset))
    assert "no test split" in said and "no validation split" in said and "too small to fit" in said
    assert load(tmp_path).test.rows.tolist() == dataset.test.rows.tolist()
    assert load(tmp_path, split_seed=1).test.rows.tolist() != dataset.test.rows.tolist()


@pytest.mark.parametrize("val", ["val", "valid", "Validation"])
def test_given_splits_are_kept(val, tmp_path):
    for name, count in (("train", 5), (val, 2), ("test", 3)):
        class_folders(tmp_path / name, count)
    assert sizes(load(tmp_path)) == (15, 6, 9)
    assert "draw" not in "".join(announcements(config_of(tmp_path).data, load(tmp_path)))
    assert sizes(load(tmp_path, val_size=3)) == (15, 3, 9)


def test_labels_go_with_their_pixels_when_a_split_lacks_a_class(tmp_path):
    for split, classes in (("train", "abc"), ("test", "c")):
        for name in classes:
            save(tmp_path / split / name / "x.png", np.full((8, len(split)), ord(name), np.uint8))
    dataset = load(tmp_path)
    assert dataset.train.images(slice(None))[:, 0, 0, 0].tolist() == [97, 98, 99]
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([0, 1, 2], [2])


@pytest.mark.parametrize("above", ["", "train"])
def test_a_class_may_be_called_train(above, tmp_path):
    class_folders(tmp_path / above, 5, ["bus", "train", "test"])
    assert load(tmp_path).class_names == ["bus", "test", "train"]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_packing_and_clutter_change_nothing(kind, tmp_path):
    root = class_folders(tmp_path / "outer" / "my photos", 4)
    expected = load(root).fingerprint
    for name in (
        ".DS_Store",
        "red/._0.png",
        "red/Thumbs.db",
        "notes.txt",
        "__MACOSX/red/0.png",
        ".git/a.png",
    ):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("no image")
    (root / "red/0.png").rename(root / "red/0.PNG")
    (root / "red/1.png").rename(root / "red/1")
    (root / "red/deeper").mkdir()
    (root / "red/3.png").rename(root / "red/deeper/3 é.png")
    (root / "vért").rename(root / unicodedata.normalize("NFD", "vért"))
    assert load(shutil.make_archive(str(tmp_path / "packed"), kind, root.parent)).fingerprint == expected
    (root / "red/circle").symlink_to(root / "red")
    assert load(root).fingerprint == expected


def test_an_edited_folder_is_prepared_again(tmp_path, capsys):
    seen = [load(class_folders(tmp_path, 4)).fingerprint]
    capsys.readouterr()
    load(tmp_path)
    assert "Preparing" not in capsys.readouterr().err
    for edit in (
        lambda: save(tmp_path / "red/0.png", noise(1)),
        lambda: (tmp_path / "red/1.png").rename(tmp_path / "vért/moved.png"),
        lambda: (tmp_path / "red/2.png").unlink(),
        lambda: (tmp_path / "red").rename(tmp_path / "rose"),
    ):
        edit()
        seen.append(load(tmp_path).fingerprint)
    assert len(set(seen)) == 5


@pytest.mark.parametrize("with_bad_headers", [False, True])
def test_all_unreadable_files_are_named(with_bad_headers, tmp_path):
    class_folders(tmp_path, 30)
    bad = ["red/cut.png", "vért/cut.jpg"]
    for name in bad:
        file = save(tmp_path / name, noise(0, (64, 64, 3)))
        file.write_bytes(file.read_bytes()[:1500])
    if with_bad_headers:
        (tmp_path / "red/empty.jpg").touch()
        (tmp_path / "red/phone.HEIC").write_text("?")
        (tmp_path / "red/link.png").symlink_to("nowhere")
        bad += ["red/empty.jpg", "red/phone.HEIC", "red/link.png"]
    with pytest.raises(UserError, match=f"{len(bad)} images cannot be read") as refusal:
        load(tmp_path)
    assert all(name in str(refusal.value) for name in bad)


def test_each_row_knows_its_file(tmp_path):
    root = class_folders(tmp_path / "photos", 10)
    for path in (root, shutil.make_archive(str(tmp_path / "packed"), "zip", root)):
        dataset = load(path)
        for part in (dataset.train, dataset.val, dataset.test.subset(np.array([4, 1]))):
            pixels = [np.asarray(Image.open(root / name)) for name in part.file_names()]
            np.testing.assert_array_equal(part.images(slice(None)), pixels)
    assert load_dataset(config_of(spec="configs/digits.py").data).test.file_names() is None


def test_the_config_is_only_read(tmp_path):
    config = FrozenConfigDict(config_of(class_folders(tmp_path, 4)))
    assert load_dataset(config.data).class_names == list(COLOURS)


@pytest.mark.parametrize(
    ("side", "pretrained", "size", "stem"),
    [(28, False, 28, "cifar"), (300, False, 128, "imagenet"), (300, True, 224, "imagenet")],
)
def test_choices_follow_the_data(side, pretrained, size, stem, tmp_path, capsys):
    config = config_of(class_folders(tmp_path, 3, size=side), num_epochs=7)
    derive_from_data(config, load_dataset(config.data, pretrained=pretrained))
    assert (config.data.image_size, config.model.stem, config.num_epochs) == (size, stem, 7)
    said = capsys.readouterr().err
    assert f"--config.data.image_size={size}" in said and "num_epochs" not in said
    assert load(tmp_path, image_size=10).image_shape == (10, 10, 3)


def test_built_in_data_can_be_resized():
    assert load_dataset(config_of(spec="configs/digits.py", data__image_size=12).data).image_shape[0] == 12


@given(st.integers(1, 10**6))
def test_the_chosen_batch_can_be_filled(count):
    assert 1 <= choose_batch_size(count) <= count


@given(st.lists(st.integers(1, 30), min_size=2, max_size=8), st.integers(0, 99))
def test_draws_leave_every_class_to_training(counts, seed):
    labels = np.repeat(np.arange(len(counts) + 1), [*counts, 10])
    data = splits.Collection([], {"train": np.zeros((len(labels), 1, 1, 3))}, {"train": labels}, "")
    dataset = splits.split(data, seed=seed, recipe_val_size=5000, stratify=True)
    assert set(dataset.train.labels) == set(labels)


PIXELS, LABELS = noise(0, (12, 8, 8, 3)), np.arange(12) % 3
NAMES = np.array(["b", "a", "c"])


@pytest.mark.parametrize(
    "arrays",
    [
        {"train_images": PIXELS, "train_labels": LABELS, "class_names": NAMES},
        {"x_train": PIXELS, "y_train": LABELS[:, None], "classes": NAMES.astype("S")},
        {"images": PIXELS.transpose(0, 3, 1, 2), "labels": np.eye(3)[LABELS], "class_names": NAMES},
        {"X": np.asfortranarray(PIXELS), "y": NAMES[LABELS]},
        {"images": PIXELS, "labels": np.float32(LABELS), "class_names": NAMES},
    ],
)
def test_arrays(arrays, tmp_path):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    dataset = load(tmp_path / "data.npz")
    for part in (dataset.train, dataset.test):
        np.testing.assert_array_equal(part.images(slice(None)), PIXELS[part.rows])
        assert [dataset.class_names[label] for label in part.labels] == NAMES[LABELS][part.rows].tolist()


def test_grey_arrays_with_their_own_splits_and_sparse_labels(tmp_path):
    labels = np.array([2, 10, 7])[LABELS]
    np.savez(tmp_path / "a.npz", x_train=PIXELS[..., 0], y_train=labels, x_test=PIXELS[:2], y_test=labels[:2])
    dataset = load(tmp_path / "a.npz")
    assert (dataset.class_names, dataset.test.labels.tolist()) == (["2", "7", "10"], [0, 2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_images": PIXELS / 255}, "save it as uint8"),
        ({"train_images": PIXELS.reshape(12, -1)}, "has the shape"),
        ({"train_images": PIXELS[:0], "train_labels": LABELS[:0]}, "no image of the class"),
        ({"train_labels": LABELS[1:]}, "one label for each of 12"),
        ({"train_labels": LABELS - 1}, "is -1"),
        ({"train_labels": LABELS / 2}, "is 0.5"),
        ({"train_labels": LABELS + 1}, "label '3'"),
        ({"train_labels": LABELS % 2}, "no image of the class 'c'"),
        ({"class_names": NAMES.astype(object)}, "never unpickled"),
        ({"class_names": NAMES[[0, 0, 1]]}, "more than once"),
        ({"test_images": PIXELS}, "needs train_images and train_labels"),
    ],
)
def test_arrays_that_cannot_be_used(changes, message, tmp_path):
    arrays = {"train_images": PIXELS, "train_labels": LABELS, "class_names": NAMES}
    np.savez(tmp_path / "data.npz", **arrays | changes)
    with pytest.raises(UserError, match=message):
        load(tmp_path / "data.npz")


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:], lambda x: x.swapaxes(1, 2)])
def test_rows_of_a_large_file_are_read_right(tmp_path, monkeypatch, order, view):
    monkeypatch.setattr(mapped, "_MAX_RESIDENT_BYTES", 0)
    np.save(tmp_path / "a.npy", np.asarray(PIXELS, order=order))
    on_disk = view(np.load(tmp_path / "a.npy", "r"))
    for rows in (np.array([[5, 1], [1, 0]]), 3, np.arange(0)):
        np.testing.assert_array_equal(mapped.take(on_disk, rows), view(PIXELS)[rows])


def test_resized_crops_are_boxes_inside_the_image_with_torchvisions_bounds():
    ramp = np.arange(64, dtype=np.uint8)
    image = np.stack([*np.meshgrid(ramp, ramp), np.full((64, 64), 255, np.uint8)], -1)
    augment = jax.jit(Preprocessing((0.0,), (1 / 255,), min_crop_area=0.08).augment)
    crops = np.asarray(augment(jax.random.key(0), np.stack([image] * 400), np.arange(400)))
    np.testing.assert_allclose(crops[..., 2], 255, atol=1e-2)
    width, height = ((crops[:, 48, 48, channel] - crops[:, 16, 16, channel]) / 32 for channel in (0, 1))
    assert 0.079 < (width * height).min() < 0.12 and 0.9 < (width * height).max() < 1.001
    assert 0.749 < (width / height).min() < 0.8 and 1.25 < (width / height).max() < 1.334
    assert crops[:, 32, 32, 0].min() < 20 and crops[:, 32, 32, 0].max() > 44
