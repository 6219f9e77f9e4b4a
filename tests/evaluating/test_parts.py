"""The corruptions, the scores for unknown images, mixup inference, and the reading of a set."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pytest import approx
from sklearn.datasets import load_sample_image
from sklearn.metrics import roc_auc_score, roc_curve

from mitjax.calibration.metrics import separation
from mitjax.data.evaluation_set import open_set
from mitjax.data.splits import Split
from mitjax.errors import UserError
from mitjax.evaluation.corruptions import CORRUPTIONS, SEVERITIES, Corrupted
from mitjax.evaluation.mixup_inference import mixup_logits
from mitjax.images.decoding import NEWEST
from tests.custom.samples import noise, save

KNOWN = ["bus", "café", "train"]


def as_split(pixels):
    return Split(pixels, np.arange(len(pixels)), np.zeros(len(pixels), int))


def photos(size, count=4):
    picture = Image.fromarray(load_sample_image("china.jpg"))
    corners = np.random.default_rng(0).integers((380, 170), size=(count, 2)).tolist()
    return np.stack([picture.resize((size, size), box=(x, y, x + 256, y + 256)) for x, y in corners])


@pytest.mark.parametrize("name", CORRUPTIONS)
@pytest.mark.parametrize("size", [8, 33, 96])
def test_each_severity_changes_a_photo_more_than_the_last(name, size):
    clean, everything = photos(size, 24), np.arange(24)
    copies = [Corrupted(as_split(clean), name, severity).images(everything) for severity in SEVERITIES]
    assert {(copy.shape, copy.dtype.name) for copy in copies} == {(clean.shape, "uint8")}
    changes = [np.mean((copy - clean.astype(float)) ** 2) for copy in copies]
    assert (np.diff([0, *changes]) > 0).all(), changes


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_corrupted_image_does_not_depend_on_its_batch(name):
    corrupted, shares = Corrupted(as_split(photos(16)), name, 3), np.array([[3, 1], [0, 3]])
    np.testing.assert_array_equal(corrupted.images(shares), corrupted.images(np.arange(4))[shares])
    assert Corrupted(as_split(photos(1)), name, 5).images(np.arange(2)).shape == (2, 1, 1, 3)


def test_corruptions_have_the_strengths_that_they_state():
    grey = as_split(np.full((2, 64, 64, 3), 128, np.uint8))
    first, second = Corrupted(grey, "gaussian_noise", 3).images(np.arange(2))
    assert first.std() == approx(0.08 * 255, rel=0.03) and (first != second).mean() > 0.9
    assert np.mean(Corrupted(grey, "impulse_noise", 5).images(np.arange(2)) != 128) == approx(0.12, abs=0.01)
    for blur in ("gaussian_blur", "motion_blur"):
        assert (Corrupted(grey, blur, 5).images(np.arange(2)) == 128).all()


@given(*[st.lists(st.integers(0, 12), min_size=1, max_size=60)] * 2)
def test_auroc_and_fpr95_are_scikit_learns_with_ties_too(known, unknown):
    is_known, scores = [1] * len(known) + [0] * len(unknown), known + unknown
    false, true, _ = roc_curve(is_known, scores, drop_intermediate=False)
    found = separation(np.array(known, float), np.array(unknown, float))
    assert found["auroc"] == approx(roc_auc_score(is_known, scores))
    assert found["fpr95"] == approx(false[np.argmax(true >= 0.95)])


def test_the_standard_error_of_auroc_is_its_spread_over_samples():
    rng = np.random.default_rng(0)
    trials = [separation(rng.normal(1, size=80), rng.normal(size=40)) for _ in range(1000)]
    spread = np.std([each["auroc"] for each in trials])
    assert np.mean([each["auroc_standard_error"] for each in trials]) == approx(spread, rel=0.1)


def test_mixup_inference_of_a_square_has_its_closed_form():
    def squares(images):
        return images.images(np.arange(len(images))).reshape(-1, 1).astype(float) ** 2

    pair = as_split(np.uint8([10, 30]).reshape(2, 1, 1, 1))
    # Each has only the other for a partner: (14² − 0.2·30²) / 0.8, and (26² − 0.2·10²) / 0.8.
    assert mixup_logits(squares, pair, pair, squares(pair), 7).ravel() == approx([20, 820], abs=1e-3)


def opened(tmp_path, path, is_labelled=True):
    return open_set(path, KNOWN, NEWEST, tmp_path / "scratch", is_labelled=is_labelled)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("files", "classes", "split"),
    [
        ("train/1 bus/1 bus/2", "bus bus train", None),
        ("train/1", "train", None),
        ("bus/old/1 bus/new/1", "bus bus", None),
        ("cafe\u0301/1", "café", None),
        ("download/set/bus/1 download/set/train/1", "bus train", None),
        ("train/bus/1 train/train/1 val/bus/1 test/train/1", "train", "test"),
        ("seg_train/seg_train/bus/1 seg_test/seg_test/train/1", "train", "test"),
        ("train/bus/1 valid/train/1 test/1", "train", "val"),
        ("test/bus/1", "bus", "test"),
    ],
)
def test_a_set_is_found_in_any_layout(tmp_path, files, classes, split, is_packed):
    for name in files.split():
        save((path := tmp_path / "set") / f"{name}.png", noise(0))
    if is_packed:
        path = tmp_path / shutil.make_archive(path, "zip", path)
    found = opened(tmp_path, path)
    assert (found.classes, found.split) == (classes.split(), split)
    np.testing.assert_array_equal(found.at(8, NEWEST).images(np.array([0]))[0], noise(0))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ("train/bus/1 test/Bus/1", "the class 'Bus'"),
        ("train/bus/1 holdout/bus/1", "both train and holdout"),
        ("bus/1 test/bus/1", "both test and bus"),
    ],
)
def test_no_folder_that_may_be_meant_is_passed_over(tmp_path, files, cause):
    for name in files.split():
        save(tmp_path / f"set/{name}.png", noise(0))
    with pytest.raises(UserError, match=cause):
        opened(tmp_path, tmp_path / "set")


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": noise(0, (2, 8, 8, 3)), "labels": ["train", "bus"]},
        {"x_test": noise(0, (2, 8, 8, 3)), "y_test": [0, 2], "class_names": ["train", "ship", "bus"]},
        {"train_images": noise(1, (1, 8, 8, 3)), "train_labels": ["ship"]}
        | {"test_images": noise(0, (2, 8, 8, 3)), "test_labels": ["train", "bus"]},
    ],
)
def test_the_classes_of_arrays_are_matched_by_name(tmp_path, arrays):
    np.savez(path := tmp_path / "set.npz", **arrays)
    found = opened(tmp_path, path)
    assert found.labels(KNOWN).tolist() == [2, 0]
    np.testing.assert_array_equal(found.at(8, NEWEST).images(np.arange(2)), noise(0, (2, 8, 8, 3)))


def test_the_official_files_of_a_data_set_give_its_test_split(tmp_path):
    for name, label in (("data_batch_1", 1), ("test_batch", 2)):
        (tmp_path / f"{name}.bin").write_bytes(bytes([label] + [40 * label] * 3072))
    (tmp_path / "batches.meta.txt").write_text("a b train d e f g h i j")
    found = opened(tmp_path, tmp_path)
    assert found.classes == ["train"] and (found.at(8, NEWEST).images(np.arange(1)) == 80).all()


def test_unknown_images_need_no_folders_and_no_labels(tmp_path):
    for name in ("1", "deep/down/1", "bus/1"):
        save(tmp_path / f"set/{name}.png", noise(0))
    found = opened(tmp_path, tmp_path / "set", is_labelled=False)
    assert (found.size, found.classes) == (3, None) and "'bus'" in found.warnings[0]
    assert opened(tmp_path, tmp_path / "set/1.png", is_labelled=False).size == 1
    np.save(tmp_path / "bare.npy", noise(0, (5, 4, 4)))
    assert opened(tmp_path, tmp_path / "bare.npy", is_labelled=False).size == 5


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": noise(0, (2, 8, 8, 3)), "labels": [0, 1]}, "the class '0', '1', which the model lacks"),
        ({"images": noise(0, (2, 8, 8, 3))}, "needs images and labels"),
        ({"images": noise(0, (0, 8, 8, 3)), "labels": []}, "holds no images"),
        ({"images": noise(0, (1, 8, 8, 3)), "labels": np.array(["bus"], object)}, "never unpickled"),
    ],
)
def test_arrays_that_cannot_be_used_are_refused(tmp_path, arrays, cause):
    np.savez(path := tmp_path / "set.npz", **arrays)
    with pytest.raises(UserError, match=cause):
        opened(tmp_path, path)
