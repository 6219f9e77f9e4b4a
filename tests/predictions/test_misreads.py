"""Ordinary files that invite a wrong reading. Each is read rightly, or refused with its cause."""

import argparse
import re
import shlex

import jax
import numpy as np
import pandas as pd
import pytest
from pytest import approx

import mitjax
from mitjax.commands.prediction_flags import add_hint_options, hint_keywords
from mitjax.errors import UserError
from mitjax.predictions.question import Hints
from mitjax.predictions.reader import load
from tests.predictions.helpers import new_scores
from tests.predictions.test_meaning import (
    BINARY,
    IDS,
    MAIL,
    MOODS,
    NOISE,
    P2,
    P3,
    PRED2,
    PRED3,
    ROWS,
    SHUFFLE,
    THREE,
    TOP2,
    TOP3,
    TREES,
    UNIFORM,
    Y2,
    Y3,
    P,
    assert_reads,
    each,
)

SHARES = np.random.default_rng(3).dirichlet(np.ones(3), ROWS)
NUMBERS, LOGIT = 500 + np.arange(ROWS), np.log(P / (1 - P))
PYCARET = {"survived": Y2, "prediction_label": PRED2, "prediction_score": TOP2}


@pytest.fixture
def csv(tmp_path):
    def saved(columns, name="p.csv"):
        pd.DataFrame(columns).to_csv(tmp_path / name, index=False)
        return tmp_path / name

    return saved


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (each("topic_{}", SHARES) | {"y_true": Y2, "y_prob": P}, BINARY),
        (each("{}", SHARES, TREES) | {"target": Y3, "pred": PRED3, "confidence": TOP3}, THREE),
        ({"true_label": np.array(["neg", "pos"])[Y2], "label": MOODS[PRED2], "score": TOP2}, BINARY),
        ({"class": 2 + Y3} | PYCARET, BINARY),
        ({"y": SHUFFLE % 2} | PYCARET, BINARY),
        ({"label": Y2, "prob_yes": P, "prob_no": 1 - P}, BINARY),
        ({"p_value": UNIFORM, "target": Y2, "model": P}, BINARY),
        ({"label": np.array(["win", "loss"])[Y2], "prob_loss": P}, BINARY),
        ({"y_true": Y2, "log_prob": np.log(P), "y_prob": P}, BINARY),
        (each("prob_{}", P3, [1.0, 1.5, 2.5]) | {"label": np.array([1.0, 1.5, 2.5])[Y3]}, THREE),
        (each("Status_{}", P3, TREES) | {"label": TREES[Y3]}, THREE),
        (each("target_{}", np.eye(2, dtype=int)[Y2], MAIL) | {"label": MAIL[Y2], "p_spam": P}, BINARY),
    ],
)
def test_the_right_columns_are_read(csv, columns, expected):
    assert_reads(load(csv(columns)), expected)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"y_true": Y2, "log_prob": np.log(P)}, "one log-probability"),
        ({"y_true": Y2, "prob_true": P2[range(ROWS), Y2]}, "each row's true class"),
        ({"y_true": Y2, "sample_weight": UNIFORM}, "no scores"),
        ({"target": Y2, "logit_lr": LOGIT, "logit_rf": LOGIT + NOISE[:, 0]}, "one model's logits"),
        ({"height": 170 + NOISE[:, 0], "girth": 70 + NOISE[:, 1], "label": Y2}, "one model's logits"),
        ({"true_label": Y3 + 1, "pred": PRED3, "confidence": TOP3}, "count from 1"),
        ({"actual": MAIL[Y2], "predicted": MOODS[PRED2], "confidence": TOP2}, "spelled like"),
        (each("prob_{}", P3[:, ::-1]) | {"label": Y3, "pred": (PRED3 + 1) % 3}, "not those of the highest"),
    ],
)
def test_a_doubtful_file_is_refused(csv, columns, cause):
    with pytest.raises(UserError, match=cause):
        load(csv(columns))


@pytest.mark.parametrize("name", ["sample_weight", "Weight", "w", "count"])
def test_weights_are_refused_with_the_flag_that_goes_on_without_them(csv, name):
    weights = {name: 1 + 19 * Y2}
    with pytest.raises(UserError, match=rf"(?s)'{name}' may hold weights.*--score-columns prob$"):
        load(path := csv({"prob": P, "label": Y2} | weights))
    assert name in load(path, hints=Hints(score_columns=["prob"])).warnings[0]
    with pytest.raises(UserError, match=r"--label-column label$"):
        load(P, csv({"label": Y2} | weights))
    model = load(csv({"prob": P, "label": Y2, name: 1, "birth_weight": NUMBERS % 7}))
    assert model.assumed[0].endswith(f"Not used: '{name}', 'birth_weight'.")


def test_an_unused_array_of_the_validation_rows_is_named_too():
    arrays = {"test_prob": P, "test_label": Y2, "val_prob": 1 - P, "val_label": Y2}
    assert len(load(arrays).assumed) == 1
    assert load(arrays | {"val_age": NUMBERS}).assumed[1].endswith("Not used: 'val_age'.")


RANKS, FALLING = np.argsort(-P3), -np.sort(-P3)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"label": Y2, "pred": PRED2, "confidence": UNIFORM, "y_prob": P}, BINARY),
        ({"label": Y2, "pred": PRED2, "confidence": (1 + UNIFORM) / 2, "score": P}, BINARY),
        ({"label": Y2, "pred": PRED2, "confidence": (1 + UNIFORM) / 2, "xgb": P}, BINARY),
        ({"label": Y3, "pred": PRED3, "confidence": (1 + UNIFORM) / 2, "score": TOP3}, THREE),
        ({"label": Y3} | each("pred_{}", RANKS, "123") | each("prob_{}", FALLING, "123"), THREE),
        ({"label": Y3, "pred": PRED3} | each("prob_{}", FALLING, "123"), THREE),
        ({"label": Y3} | each("class{}", RANKS, "12") | each("score{}", FALLING, "12"), THREE),
        ({"y": TREES[Y3]} | each("top{}", TREES[RANKS], "123") | each("p{}", FALLING, "123"), THREE),
        ({"label": Y3} | each("top{}_class", RANKS, "12") | each("top{}_prob", FALLING, "12"), THREE),
        ({"true_label": Y3} | each("label_{}", RANKS, "123") | each("score_{}", FALLING, "123"), THREE),
        ({"label": Y3} | each("top_{}", RANKS, "123") | each("top_{}_conf", FALLING, "123"), THREE),
    ],
)
def test_a_feature_called_confidence_and_a_table_of_the_top_classes_are_not_misread(csv, columns, expected):
    try:
        found = [load(path := csv(columns))]
    except UserError as refusal:
        add_hint_options(parser := argparse.ArgumentParser())
        lines = [shlex.split(line) for line in re.findall(r"\n    (--.*)", str(refusal))]
        found = [load(path, hints=Hints(**hint_keywords(parser.parse_args(line)))) for line in lines]
        found = [model for model in found if "scores in 'confidence'" not in model.assumed[0]]
    assert found
    for model in found:
        assert_reads(model, expected)


def test_the_column_of_groups_is_no_score_and_no_weight(csv):
    model = load(csv({"label": Y2, "prob": P, "count": np.where(Y2, 7.0, np.nan)}), by="count")
    assert model.groups.tolist() == np.where(Y2, "7", "").tolist()


def test_listed_classes_settle_labels_that_count_from_one(csv):
    path = csv({"true_label": Y3 + 1, "label": [f"LABEL_{each}" for each in PRED3], "score": TOP3})
    assert_reads(load(path, hints=Hints(classes=["1", "2", "3"])), THREE)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"id": NUMBERS}, {"customer": NUMBERS}),
        ({"image": IDS}, {"name": IDS}),
        ({"": NUMBERS}, {"PassengerId": NUMBERS}),
        ({"store": NUMBERS // 10, "day": NUMBERS % 10},) * 2,
        ({"model_id": 7, "customer": NUMBERS},) * 2,
    ],
)
def test_rows_are_joined_on_whatever_tells_them_apart(csv, ours, theirs):
    labels = csv(pd.DataFrame(theirs | {"label": Y2}).iloc[SHUFFLE], "y.csv")
    assert_reads(load(csv(ours | {"prob": P}), labels), BINARY)


def test_an_index_that_pandas_only_describes_is_an_id(tmp_path):
    scores = pd.DataFrame({"prob": P}, pd.RangeIndex(500, 500 + ROWS, name="id"))
    labels = pd.DataFrame({"id": NUMBERS, "label": Y2}).iloc[SHUFFLE]
    scores.to_parquet(tmp_path / "p.parquet")
    for source in (tmp_path / "p.parquet", scores, scores.reset_index()):
        assert mitjax.calibration_report(source, labels)["accuracy"] == approx(BINARY[1].mean())


def test_a_one_hot_solution_is_matched_to_the_scores_by_name(csv):
    solution = csv({"id": IDS} | each("{}", np.eye(3, dtype=int)[Y3][:, ::-1], TREES[::-1]), "y.csv")
    assert_reads(load(csv({"id": IDS} | each("prob_{}", P3, TREES)), solution), THREE)


def test_a_calibrator_remembers_whose_score_it_was_fitted_on(csv, tmp_path):
    mitjax.fit_calibrator(csv({"label": Y2, "prob_0": 1 - P}), method="none").save(tmp_path / "c.json")
    calibrator = mitjax.load_calibrator(tmp_path / "c.json")
    for found in (calibrator(P2), calibrator(1 - P), jax.jit(calibrator)(1 - P)):
        assert found == approx(P2, abs=1e-6)
    assert calibrator(csv({"prob_yes": P, "prob_no": 1 - P})) == approx(P2)


@pytest.mark.parametrize(
    ("columns", "names", "kind"),
    [
        ({"score": P}, ["spam", "ham"], "probabilities"),
        ({"confidence": TOP2}, None, "probabilities"),
        ({"age": NOISE[:, 0], "height": NOISE[:, 1]}, None, "logits"),
    ],
)
def test_unlabelled_scores_are_not_guessed_at(csv, columns, names, kind):
    with pytest.raises(UserError, match=r"do not settle|only the top label"):
        new_scores(csv(columns), count=2, names=names, kind=kind)


def test_ids_come_out_as_they_were_typed(csv):
    assert new_scores(csv({"id": ["1.10", "1.1"], "prob": P[:2]})).ids.tolist() == ["1.10", "1.1"]
