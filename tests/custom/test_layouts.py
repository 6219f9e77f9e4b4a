"""Which folders are splits, and which are classes."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

from mitjax.data.datasets import History, load_dataset
from mitjax.data.evaluation_set import open_set
from mitjax.errors import UserError
from mitjax.images.decoding import FIRST
from tests.custom.samples import config_of, image_case, load, noise, save


def make(root, folders):
    """Five images in each folder. `*` stands for the classes a and b, and a closing `/` for no images."""
    seeds = itertools.count()
    for pattern in folders.split():
        for folder in {pattern.replace("*", name).replace("+", " ") for name in "ab"}:
            (root / folder).mkdir(parents=True, exist_ok=True)
            for number in range(0 if folder.endswith("/") else 5):
                save(root / folder / f"{number}.png", noise(next(seeds)))
    return root


def tops(dataset):
    """The top folder of training, validation and test, or - for a split that was drawn."""
    parts = {"train": dataset.train, "val": dataset.val, "test": dataset.test}
    return " ".join(
        "|".join({name.split("/")[0] for name in part.file_names()}) if part.origin == split else "-"
        for split, part in parts.items()
    )


def assert_evaluate_agrees(path, dataset, scratch):
    """`evaluate` takes the same path, and finds the images of the last split that it came with."""
    found = open_set(path, dataset.class_names, dataset.decoding, scratch, is_labelled=True)
    parts = (dataset.test, dataset.val, dataset.train)
    origin = min((part.origin for part in parts), key=["test", "val", "train"].index)
    expected = [
        (dataset.class_names[label], pixels.tobytes())
        for part in parts
        if part.origin == origin
        for label, pixels in zip(part.labels, part.images(slice(None)), strict=True)
    ]
    pixels = found.at(8, dataset.decoding).images(np.arange(found.size))
    assert sorted(zip(found.classes, map(np.ndarray.tobytes, pixels), strict=True)) == sorted(expected)


@pytest.mark.parametrize(
    ("case", "folder", "expected", "said"),
    [
        ("split_folder_names", "photos", "training_set - test_set", ""),
        ("unlabelled_test_folder", "photos", "train - -", "Ignoring 'test'"),
        ("unlabelled_test_folder", "doubled", "train - test", ""),
    ],
)
def test_the_reported_layouts(case, folder, expected, said, tmp_path, capsys):
    root = image_case(case, tmp_path) / folder
    dataset = load(root)
    assert (dataset.class_names, tops(dataset)) == (["apple", "pear"], expected)
    assert said in capsys.readouterr().err
    assert load(shutil.make_archive(str(tmp_path / "packed"), "zip", root)).fingerprint == dataset.fingerprint


@pytest.mark.parametrize(
    ("folders", "expected", "ignored"),
    [
        ("Training+Data/* Validation-Data/* TESTING/*", "Training Data Validation-Data TESTING", None),
        ("TrainSet/* valset/* testImages/*", "TrainSet valset testImages", None),
        ("train2017/* val2017/* annotations/", "train2017 val2017 -", None),
        ("1_train/* 2_test/* test_results/", "1_train - 2_test", None),
        ("train/* val_set/* test/*", "train val_set test", None),
        ("seg_train/seg_train/* seg_test/seg_test/* seg_pred/seg_pred", "seg_train - seg_test", "seg_pred"),
        ("seg_train/* seg_test/* extras/x extras/y", "seg_train - seg_test", "extras"),
        ("train/train/*", "train - -", None),
        ("train/train/* test/*", "train - test", None),
        ("train/images/* valid/validation/*", "train valid -", None),
        ("train/train/* train/val/*", "train val -", None),
        ("training_data/train/* training_data/test/*", "train - test", None),
        ("train/* train_extra/* test/*", "train - test", "train_extra"),
        ("a/train/* a/test/*", "train - test", None),
        ("train/* test/* test_extra/*", "train - test", "test_extra"),
        ("train/* val/* test_old/* test", "train val test_old", "test"),
        ("train/* test/* a", "train - test", "a"),
        ("train/* test samples", "train - -", "samples"),
        ("train/* val/* test", "train val -", "test"),
        ("train/* test/", "train - -", "test"),
        ("train/* val", "train - -", "val"),
        ("train_images/* test_images", "train_images - -", "test_images"),
        ("train/train/* test1/test1", "train - -", "test1"),
        ("train/* test/unknown", "train - -", "test"),
        ("train/* test test_labelled/*", "train - test_labelled", "test"),
        ("train/* train test/* test samples", "train - test", "samples"),
    ],
)
def test_splits(folders, expected, ignored, tmp_path, capsys):
    dataset = load(make(tmp_path, folders))
    assert (dataset.class_names, tops(dataset)) == (["a", "b"], expected)
    said = capsys.readouterr().err
    assert f"Ignoring {ignored!r}" in said if ignored else "Ignoring" not in said
    assert_evaluate_agrees(tmp_path, dataset, None)


@pytest.mark.parametrize(
    ("folders", "classes", "is_doubtful"),
    [
        ("bullet_train test_tube valid_ticket cat", "bullet_train cat test_tube valid_ticket", False),
        ("freight_train steam_train", "freight_train steam_train", False),
        ("positive_test negative_test", "negative_test positive_test", False),
        ("bullet+train test+tube", "bullet+train test+tube", True),
        ("bus test train", "bus test train", True),
        ("car plane train", "car plane train", False),
        ("car/suv car/van bus train", "bus car train", True),
        ("train_station test_tube valley", "test_tube train_station valley", False),
        ("dog_training dog_walking", "dog_training dog_walking", False),
        ("valid invalid/blurred invalid/cut", "invalid valid", True),
        ("steam_train/* car/suv car/van bus", "bus car steam_train", True),
        ("valid invalid", "invalid valid", False),
        ("contest/images restrain/images", "contest restrain", False),
        ("cat/2020 dog/2020", "cat dog", False),
        ("train/cat/* train/dog/*", "cat dog", False),
        ("train/train train/test train/bus test/test", "bus test train", False),
        ("train/train/train train/train/bus test/test/train", "bus train", False),
        ("cat/tabby cat/manx dog/pug dog/collie", "cat dog", True),
        ("cat/train cat/test dog/train dog/test", "cat dog", True),
    ],
)
def test_classes(folders, classes, is_doubtful, tmp_path, capsys):
    dataset = load(make(tmp_path, folders))
    assert dataset.class_names == [name.replace("+", " ") for name in classes.split()]
    assert ("Reading " in capsys.readouterr().err) == is_doubtful
    assert_evaluate_agrees(tmp_path, dataset, None)


@pytest.mark.parametrize("stray", ["meta", "a/batches.meta", "test.bin", "digits.csv.gz", "features.npy"])
def test_a_file_of_a_telling_name_hides_no_folders(stray, tmp_path):
    (make(tmp_path / "set", "*") / stray).write_text("?")
    for path in (tmp_path / "set", Path(shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set"))):
        assert_evaluate_agrees(path, load(path), tmp_path / "unpacked")


def test_a_picture_hides_no_arrays(tmp_path):
    np.save(tmp_path / "images.npy", noise(0, (10, 8, 8, 3)))
    np.save(tmp_path / "labels.npy", np.arange(10) % 2)
    save(tmp_path / "preview.png", noise(1))
    assert_evaluate_agrees(tmp_path, load(tmp_path), None)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("train/* test/c", "no image of the class 'c'"),
        ("train/* val/c", "no image of the class 'c'"),
        ("* c/", "no image of the class 'c'"),
        ("a", "only the class 'a'"),
        (".", "no class folders"),
        ("train test", "no class folders"),
        ("train_images test_images", "no class folders"),
        ("seg_train seg_test seg_pred", "no class folders"),
        ("training_set test_data masks", "no class folders"),
        ("train_set/images test_set/images", "no class folders"),
        ("train val test extra", "no class folders"),
        ("val/a test/a", "nothing to train on"),
        ("train/a val/a valid/a", "both val and valid"),
        ("train_1/* train_2/* test/*", "both train_1 and train_2"),
        ("train_cats train_dogs test_cats test_dogs", "both train_cats and train_dogs"),
        ("train/* eval/a", "'eval'"),
        ("training_set/* holdout/*", "'holdout'"),
        ("entrenamiento/* prueba/*", "may be splits or classes"),
        ("学習/* 評価/*", "may be splits or classes"),
        ("fold1/fold1/* fold2/fold2/*", "may be splits or classes"),
        ("learn/* learn check/a", "may be splits or classes"),
        ("learn/* check/A check/B", "may be splits or classes"),
        ("trainval/* test_set/*", "may be splits or classes"),
        ("trainval/* test", "test looks like a split"),
        ("labelled/* test_images", "test_images looks like a split"),
        ("data/train/* data/test/* samples", "data holds the splits"),
        ("train/train/* train/val/* test/*", "further splits"),
    ],
)
def test_layouts_that_cannot_be_used(folders, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load(make(tmp_path, folders))


@pytest.mark.parametrize(
    ("folders", "classes", "said"),
    [("cat/* dog/*", "cat dog", "may be splits"), ("car steam_train/*", "car steam_train", "as one class")],
)
def test_a_run_of_the_first_release_keeps_its_doubtful_classes(folders, classes, said, tmp_path, capsys):
    data = config_of(make(tmp_path, folders)).data
    assert load_dataset(data, history=History(FIRST)).class_names == classes.split()
    assert said in capsys.readouterr().err
    with pytest.raises(UserError, match="move them all into a folder named train"):
        load_dataset(data)


def test_a_draw_may_not_take_a_class_from_training(tmp_path):
    for seed, name in enumerate("abc"):
        save(tmp_path / name / "1.png", noise(seed))
    with pytest.raises(UserError, match="training needs one of each class"):
        load(tmp_path)
