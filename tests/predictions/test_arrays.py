"""Predictions in NumPy's files."""

import io
import pickle
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.special import softmax

from mitjax.errors import UserError
from mitjax.evaluation.calibrated_model import calibration_report
from mitjax.predictions.reader import load
from tests.calibration.helpers import plain_ece, plain_nll, simulate, splits

LOGITS, LABELS = simulate(60)
PROBABILITIES = softmax(LOGITS, axis=1)
NAMES = np.array(["a", "b", "c", "d"])


def saved(save, *array, **arrays):
    file = io.BytesIO()
    save(file, *array, **arrays)
    return file.getvalue()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("arrays") / "predictions.csv"  # The extension misleads.

    def holding(content):
        path.write_bytes(content)
        return path

    return holding


@pytest.mark.parametrize(
    "arrays",
    [
        {"logits": LOGITS, "labels": LABELS, "notes": np.array({"never": "read"})},
        {"test_probabilities": PROBABILITIES, "test_labels": LABELS.astype(np.float32)},
        {"Logits_Test": np.asfortranarray(LOGITS).astype(">f8"), "y_test": LABELS[:, None]},
        {"scores": np.log(PROBABILITIES), "targets": np.eye(4, dtype=bool)[LABELS]},
        {"logits": LOGITS[:, None] + 1e6, "labels": LABELS[None], "preds": LABELS},
        {"logits": LOGITS, "labels": NAMES[LABELS].astype("S"), "class_names": NAMES},
        {"logits": LOGITS, "labels": LABELS, "class_names": np.array(["1", "10", "2", "3"])},
        {"logits": np.pad(LOGITS, ((0, 0), (0, 1)), constant_values=-np.inf), "labels": LABELS},
        {"val_logits": LOGITS, "val_labels": LABELS},
    ],
    ids=" ".join,
)
def test_forms_of_one_archive(file, arrays):
    report = calibration_report(file(saved(np.savez_compressed, **arrays)))
    assert (report["ece"], report["nll"]) == approx((plain_ece(LOGITS, LABELS), plain_nll(LOGITS, LABELS)))
    assert report["temperature"] is None


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "logits", [(LOGITS * 5000).astype(np.float16), (LOGITS * 9).astype(np.int8), LOGITS * 1e200]
)
def test_narrow_types_and_large_values_do_not_overflow(logits):
    report = calibration_report(logits, LABELS)
    assert (report["ece"], report["nll"]) == approx((plain_ece(logits, LABELS), plain_nll(logits, LABELS)))


@pytest.mark.parametrize(("classes", "decimals"), [(3, 1), (10, 2), (100, 2), (1000, 3)])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_rounded_probabilities_count_as_given(classes, decimals, dtype):
    logits, labels = simulate(100, classes, sharpness=1.5)
    rounded = softmax(logits, axis=1).round(decimals).astype(dtype)
    report = calibration_report(rounded, labels)
    assert report["kind"] == "probabilities"
    assert report["mean_confidence"] == approx(rounded.max(axis=1).mean(dtype=float))
    assert report["brier"] == approx(((rounded - np.eye(classes)[labels]) ** 2).sum(axis=1).mean(), abs=1e-6)


def test_a_true_class_of_probability_zero_gives_a_finite_nll_and_a_warning():
    report = calibration_report([[1.0, 0.0], [1.0, 0.0]], [0, 1])
    assert report["nll"] == approx(-np.log(1e-12) / 2)
    assert "probability 0 in 1 rows" in report["warnings"][0]


def test_suspicious_input_is_read_with_a_warning():
    assert "--kind probabilities" in load({"logits": PROBABILITIES, "labels": LABELS}).warnings[0]
    logits, labels = simulate(500)
    assert "no better than chance" in load(logits, labels[::-1]).warnings[0]


@pytest.mark.parametrize(
    "scores",
    [1 / (1 + np.exp(-LOGITS)), np.column_stack([np.arange(60) + 2, LOGITS])],
    ids=["sigmoids", "an index column"],
)
def test_doubtful_scores_ask_for_the_kind(scores):
    with pytest.raises(UserError, match="--kind logits"):
        load(scores, LABELS)


@pytest.mark.parametrize("rows", [np.s_[:], np.s_[::-1], np.s_[:100]], ids=["copy", "reordered", "part"])
def test_no_temperature_is_fitted_on_test_rows(rows):
    logits, labels = simulate(sharpness=3.0)
    report = calibration_report(logits, labels, val=logits[rows], val_labels=labels[rows])
    assert (report["temperature"], report["calibrated_ece"]) == (None, None)
    assert "repeat the test rows" in report["warnings"][0]


@given(st.integers(0, 1000), st.integers(2, 3), st.integers(0, 3))
def test_coarse_scores_that_recur_are_not_taken_for_test_rows(seed, classes, decimals):
    data = {key: values.round(decimals) for key, values in splits(600, classes, seed=seed).items()}
    assert load(data).val is not None


def test_a_pickle_is_never_loaded(file, tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    checkpoint = io.BytesIO()
    with zipfile.ZipFile(checkpoint, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Touches()))
    objects = np.array([Touches()])
    pickles = pickle.dumps(Touches()), saved(np.save, objects), saved(np.savez, logits=objects, labels=[0])
    for content in (*pickles, checkpoint.getvalue()):
        with pytest.raises(UserError, match="holds a pickle"):
            load(file(content))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("shape", [(1_000_000, 1_000), (20_000_000, 2), (10**15, 10**15)])
def test_the_size_limit_is_applied_from_the_header(file, shape):
    header = saved(
        np.lib.format.write_array_header_1_0, {"shape": shape, "descr": "<f4", "fortran_order": False}
    )
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("logits.npy", header)
    for content in (header, zipped.getvalue()):
        with pytest.raises(UserError, match="limit is 500,000,000 scores"):
            load(file(content))


@given(st.floats(0.01, 0.99))
def test_a_truncated_file_is_refused(file, share):
    for content in (saved(np.save, LOGITS), saved(np.savez, logits=LOGITS, labels=LABELS)):
        with pytest.raises(UserError, match="truncated"):
            load(file(content[: int(share * len(content))]), LABELS)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (LOGITS, {}, "--labels"),
        (LOGITS.argmax(axis=1), {"labels": LABELS}, "Predicted labels alone"),
        (LOGITS, {"labels": LABELS, "val": LOGITS}, "--val-labels"),
        (LOGITS, {"labels": LABELS, "val_labels": LABELS}, "--val"),
        (LOGITS, {"labels": LABELS[1:]}, "60 rows of scores but 59 labels"),
        (LOGITS, {"labels": LABELS, "val": LOGITS[:, :2], "val_labels": LABELS % 2}, "2 classes"),
        (LOGITS, {"labels": LABELS, "kind": "logit"}, "Did you mean 'logits'"),
        (LOGITS, {"labels": LABELS, "classes": ["a", "b"]}, "4 classes, but 2 class names"),
        ({"arr_0": LOGITS, "arr_1": LABELS}, {}, "'arr_0', 'arr_1'. Name them"),
        ({"logits": LOGITS, "labels": LABELS, "val_labels": LABELS}, {}, "no `val_logits`"),
        ("ftp://localhost/a.npz", {}, "neither a local path"),
        ("~lock.npz", {}, "Cannot read ~lock.npz"),
        ("missing.npz", {}, "Cannot read missing.npz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_incomplete_input_is_refused(source, options, message):
    with pytest.raises(UserError, match=message):
        calibration_report(source, **options)
