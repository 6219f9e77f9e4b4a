"""What the columns mean: the usual tools' outputs, ambiguous files, and properties of the decision."""

import collections
import io
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.special import softmax

from mitjax import calibration_report, compare_models
from mitjax.commands import calibrate
from mitjax.commands.common import make_parser
from mitjax.commands.prediction_flags import add_hint_options, hint_keywords
from mitjax.errors import UserError
from mitjax.predictions.question import Hints
from mitjax.predictions.reader import load
from tests.calibration.helpers import simulate
from tests.predictions.helpers import new_scores

ROWS = 120
LOGITS, Y3 = simulate(ROWS, 3, signal=1.5)
P3, TWO = softmax(LOGITS, axis=1), simulate(ROWS, 2, signal=1.2)
P2, Y2 = softmax(TWO[0], axis=1), TWO[1]
P, PRED2, PRED3, TOP2, TOP3 = P2[:, 1], P2.argmax(1), P3.argmax(1), P2.max(1), P3.max(1)
TREES, MAIL = np.array(["ash", "elm", "oak"]), np.array(["ham", "spam"])
MOODS, IDS = np.array(["NEGATIVE", "POSITIVE"]), np.array([f"img{row}.png" for row in range(ROWS)])
RANDOM = np.random.default_rng(7)
NOISE, UNIFORM, SHUFFLE = RANDOM.normal(size=(ROWS, 3)), RANDOM.random(ROWS), RANDOM.permutation(ROWS)
FEATURES = {"age": RANDOM.integers(20, 80, ROWS), "member": RANDOM.integers(2, size=ROWS), "bmi": NOISE[:, 0]}
TEXT = {"text": [f'It\'s "no. {row}", so; well\nthen' for row in range(ROWS)]}
BINARY, THREE = (TOP2, PRED2 == Y2), (TOP3, PRED3 == Y3)


def each(template, values, classes=range(9)):
    return {template.format(name): column for name, column in zip(classes, values.T, strict=False)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meaning")

    def saved(columns, name="p.csv", index=False):
        frame = pd.DataFrame(columns)
        (frame.to_parquet if name.endswith("parquet") else frame.to_csv)(folder / name, index=index)
        return folder / name

    return saved


def assert_reads(model, expected):
    assert model.test.confidence == approx(expected[0], abs=1e-6)
    assert model.test.correct.tolist() == expected[1].tolist()


USUAL = {
    "predict_proba": (each("{}", P3) | {"y_test": Y3, "y_pred": PRED3}, THREE),
    "classes_ as names": (each("{}", P3, TREES) | FEATURES | {"target": TREES[Y3]}, THREE),
    "classes_ as floats": (each("{}.0", P3, [1, 2, 3]) | {"target": Y3 + 1.0}, THREE),
    "classes_ as a suffix": (each("{}_proba", P3, TREES) | {"actual": TREES[Y3], "p_max": TOP3}, THREE),
    "a long prefix": (each("y_pred_proba_class_{}", P3) | {"y_true": Y3}, THREE),
    "two columns and a prediction": (each("proba_{}", P2) | {"y": Y2, "y_pred": PRED2}, BINARY),
    "the positive column": ({"y_test": Y2, "y_pred": PRED2, "y_pred_proba": P}, BINARY),
    "a low threshold": ({"y_true": Y2, "y_pred": P > 0.2, "y_score": P}, BINARY),
    "decision_function": ({"y_true": Y2, "y_pred": PRED2, "y_score": np.log(P / (1 - P))}, BINARY),
    "names and a prediction": ({"actual": MAIL[Y2], "predicted": MAIL[PRED2], "probability": 1 - P}, BINARY),
    "the top probability": ({"y_true": Y2, "y_pred": PRED2, "y_prob": TOP2}, BINARY),
    "named for the first class": ({"label": MAIL[Y2], "ham_probability": 1 - P}, BINARY),
    "the first of two numbers": ({"label": Y2, "prob_0": 1 - P}, BINARY),
    "yes and no": ({"target": np.array(["No", "Yes"])[Y2], "probability": P}, BINARY),
    "features": (
        FEATURES | each("V{}", NOISE) | {"credit_score": UNIFORM, "Class": Y2, "p_fraud": P},
        BINARY,
    ),
    "out of fold": ({"id": IDS, "kfold": np.arange(ROWS) % 5, "target": Y2, "xgb": P}, BINARY),
    "out of fold, three classes": ({"fold": np.arange(ROWS) % 5, "label": Y3} | each("oof_{}", P3), THREE),
    "pipeline": (TEXT | {"true_label": TREES[Y3], "label": TREES[PRED3], "score": TOP3}, THREE),
    "pipeline, LABEL_n": ({"target": Y3, "label": [f"LABEL_{n}" for n in PRED3], "score": TOP3}, THREE),
    "pipeline, sentiment": (TEXT | {"gold": Y2, "label": MOODS[PRED2], "score": TOP2}, BINARY),
    "pipeline, every score": (each("LABEL_{}", P3) | {"label": Y3}, THREE),
    "a label beside a prediction": ({"label": TREES[Y3], "prediction": TREES[PRED3], "score": TOP3}, THREE),
    "a class called row": (
        each("{}", P3, ["row", "id", "p"]) | {"y": np.array(["row", "id", "p"])[Y3]},
        THREE,
    ),
    "PyCaret 2": (FEATURES | {"bought": Y2, "Label": PRED2, "Score": TOP2}, BINARY),
    "PyCaret 2, raw": ({"kind": TREES[Y3], "Label": TREES[PRED3]} | each("Score_{}", P3, TREES), THREE),
    "PyCaret 1": (FEATURES | {"bought": Y2, "Label": PRED2, "Score": P}, BINARY),
    "PyCaret 3": (FEATURES | {"churn": Y2, "prediction_label": PRED2, "prediction_score": TOP2}, BINARY),
    "PyCaret 3, raw": (
        FEATURES | {"churn": Y2, "prediction_label": PRED2} | each("prediction_score_{}", P2),
        BINARY,
    ),
}


@pytest.mark.parametrize("name", ["p.csv", "p.parquet"])
@pytest.mark.parametrize("form", USUAL)
def test_the_usual_outputs_need_no_flags(saved, form, name):
    columns, expected = USUAL[form]
    for index in (False, True):
        assert_reads(load(saved(columns, name, index)), expected)


@settings(derandomize=True, max_examples=60)
@given(st.sampled_from(list(USUAL)), st.integers(40, ROWS), st.integers(1, 40), st.integers(0, 99))
def test_the_reading_does_not_depend_on_the_number_or_order_of_rows(saved, form, count, copies, seed):
    columns, (confidence, correct) = USUAL[form]
    rows = np.tile(np.random.default_rng(seed).permutation(ROWS)[:count], copies)
    assert_reads(load(saved(pd.DataFrame(columns).iloc[rows])), (confidence[rows], correct[rows]))


@settings(derandomize=True, max_examples=100)
@given(st.sampled_from(list(USUAL)), st.integers(0, ROWS - 1), st.data())
def test_one_odd_cell_changes_no_other_row(saved, form, row, data):
    columns, (confidence, _) = USUAL[form]
    frame = pd.DataFrame(columns).astype(object)
    name = data.draw(st.sampled_from(list(frame)))
    frame.loc[row, name] = data.draw(st.sampled_from([0, 1, 2, 0.5, 0.01, -3, "", *frame[name][:5]]))
    try:
        found = load(saved(frame)).test.confidence
    except UserError as error:
        assert f"row {row + 1} " in str(error) or "In the row on line" in str(error)
    else:
        assert np.delete(found, row) == approx(np.delete(confidence, row), abs=1e-6)


AMBIGUOUS = {
    "which class": ({"label": MAIL[Y2], "score": P}, BINARY),
    "which model": ({"y": Y2, "prob lr": P, "prob rf's": UNIFORM}, BINARY),
    "which label": ({"label": Y3, "target": Y3[::-1]} | each("logit_{}", LOGITS), THREE),
    "an unnamed label": ({"kind": TREES[Y3], "pred": TREES[PRED3], "confidence": TOP3}, THREE),
    "a pipeline's label": ({"mood": Y2, "label": PRED2, "score": TOP2}, BINARY),
    "features or logits": (each("V{}", NOISE) | {"Class": Y2, "xgb": P}, BINARY),
    "a feature or the score": ({"income": NOISE[:, 0], "model": P, "target": Y2}, BINARY),
    "a class or not": (each("{}", LOGITS, TREES) | {"-a, b": NOISE[:, 0], "label": TREES[Y3]}, THREE),
    "class 1 or column 1": ({"label": Y2 + 1, "prob_1": P}, BINARY),
    "plus and minus": ({"label": 2 * Y2 - 1, "score": P}, BINARY),
    "percent": ({"label": Y2, "score": 100 * P}, BINARY),
    "a confidence alone": ({"label": Y2, "confidence": P}, BINARY),
    "an unnamed prediction": ({"target": Y2, "guess": PRED2, "certainty": TOP2}, BINARY),
    "features and a confidence": (FEATURES | {"label": Y3, "pred": PRED3, "certainty": TOP3}, THREE),
    "an unnamed confidence": ({"label": Y3, "pred": PRED3, "certainty": TOP3}, THREE),
}


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_each_offered_line_of_flags_gives_its_reading_and_one_is_right(saved, form):
    columns, (confidence, correct) = AMBIGUOUS[form]
    with pytest.raises(UserError) as refusal:
        load(path := saved(columns))
    add_hint_options(parser := make_parser("", "", ""))
    is_right = []
    for reading, flags in re.findall(r"  As (.*):\n    (--.*)", str(refusal.value)):
        model = load(path, hints=Hints(**hint_keywords(parser.parse_args(shlex.split(flags)))))
        assert f" as {reading}" in model.assumed[0]
        is_right.append(np.allclose(model.test.confidence, confidence) and all(model.test.correct == correct))
    assert any(is_right)


@pytest.mark.parametrize("form", ["the positive column", "the top probability", "pipeline", "PyCaret 2"])
@pytest.mark.parametrize("count", [5, 19, 20, 100_000])
def test_few_and_many_rows_are_read_alike(saved, form, count):
    (columns, (confidence, correct)), rows = USUAL[form], np.arange(count) % ROWS
    assert_reads(load(saved(pd.DataFrame(columns).iloc[rows])), (confidence[rows], correct[rows]))


def test_a_pipeline_without_a_mistake_is_still_a_pipeline(saved):
    assert_reads(load(saved({"target": PRED2, "label": PRED2, "score": TOP2})), (TOP2, np.ones(ROWS, bool)))


@pytest.mark.parametrize("others", [FEATURES, {"ratio": UNIFORM}, each("V{}", NOISE, "123")])
def test_features_beside_predicted_labels_are_not_offered_as_scores(saved, others):
    with pytest.raises(UserError, match="no scores under a known name"):
        load(saved(others | {"y_true": Y2, "y_pred": PRED2}))


def test_a_runs_ids_are_kept_and_pickled_ones_are_left_alone(tmp_path):
    arrays = {"logits": LOGITS, "labels": Y3, "val_logits": NOISE[:50], "val_labels": Y3[:50]}
    np.savez(path := tmp_path / "logits.npz", **arrays, test_ids=IDS)
    model = load(path)
    assert (model.ids.tolist(), len(model.val), model.warnings[:1]) == (IDS.tolist(), 50, [])
    np.savez(path, **arrays, test_ids=IDS.astype(object))
    assert load(path).ids is None


@pytest.mark.parametrize("suffix", ["csv", "npz"])
@pytest.mark.parametrize(
    "classes",
    [TREES, "012", "312", "aAb", ["St.", "5%", "a (b)"], ["max", "score", "class_1"], ["-1", "a,b", "é"]],
)
def test_calibrated_outputs_are_read_again(saved, tmp_path, classes, suffix):
    classes, sets, accepted = np.array(list(classes)), P3 > 0.2, TOP3 > 0.7
    decisions = {"prediction": classes[PRED3]} | each("in_set_{}", sets * 1, classes) | {"accepted": accepted}
    path = saved({"id": IDS} | each("prob_{}", P3, classes) | decisions)
    if suffix == "npz":
        path = tmp_path / "p.npz"
        np.savez(path, id=IDS, probabilities=P3, sets=sets, accepted=accepted, class_names=classes)
    model = load(path, saved({"id": IDS[SHUFFLE], "label": classes[Y3][SHUFFLE]}, "y.csv"))
    assert_reads(model, THREE)
    found = new_scores(path, names=classes[::-1].tolist(), kind="probabilities")
    assert (found.scores, found.ids.tolist()) == (approx(P3[:, ::-1]), IDS.tolist())


def test_a_pipelines_output_alone_is_not_judged_against_itself(saved):
    path = saved({"label": [f"LABEL_{n}" for n in PRED2], "score": TOP2})
    with pytest.raises(UserError, match="looks like the model's prediction"):
        load(path)
    assert_reads(load(path, Y2), BINARY)


@pytest.mark.parametrize(
    ("columns", "keywords", "expected"),
    [
        ({"a": P3[:, 2], "b": P3[:, 0], "c": P3[:, 1], "y": Y3}, {"score_columns": ["b", "c", "a"]}, THREE),
        (
            {"p0": P3[:, 2], "p1": P3[:, 0], "p2": P3[:, 1], "y": Y3},
            {"score_columns": ["p1", "p2", "p0"]},
            THREE,
        ),
        ({"a": 1 - P, "b": UNIFORM, "y": Y2}, {"score_columns": ["a"], "positive": 0}, BINARY),
        ({"score": 1 - P, "y": Y2}, {"classes": MAIL, "positive": "ham"}, BINARY),
        ({"a": TOP3, "b": PRED3, "c": Y3}, {"prediction_column": "b", "label_column": "c"}, THREE),
        ({"conf": TOP3, "pred": TREES[PRED3], "y": Y3}, {"classes": TREES}, THREE),
    ],
)
def test_flags_name_columns_and_arrays(saved, columns, keywords, expected):
    assert_reads(load(saved(columns), hints=Hints(**keywords)), expected)
    assert calibration_report(saved(columns), **keywords)["accuracy"] == approx(expected[1].mean())
    assert compare_models(*[saved(columns)] * 2, **keywords)["accuracy"]["a"] == approx(expected[1].mean())
    if "score_columns" in keywords:
        assert_reads(load(columns, hints=Hints(**keywords)), expected)


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"predictions": LOGITS, "label_ids": Y3, "metrics": {"loss": 1.0}}, THREE),
        (collections.namedtuple("Output", "predictions label_ids metrics")(LOGITS, Y3, {}), THREE),
        ({"y_test": Y2, "y_pred": PRED2, "y_prob": P, "X_test": NOISE}, BINARY),
        ({"y_true": TREES[Y3], "y_pred_proba": P3, "classes_": TREES}, THREE),
        ({"y_true": Y3 * 10, "y_proba": P3, "classes": [0, 10, 20]}, THREE),
        ({"logits": LOGITS, "labels": Y3, "model_id": "a"}, THREE),
        ({"logits": LOGITS, "probs": P3, "labels": Y3, "train_logits": NOISE, "train_labels": Y2}, THREE),
    ],
)
def test_the_usual_arrays_need_no_flags(arrays, expected):
    assert_reads(load(arrays), expected)


def test_parquet_may_hold_each_rows_scores_as_a_list(saved):
    path = saved(
        {"logits": list(LOGITS), "label": pd.Categorical(Y3), "image": [b"\xff"] * ROWS}, "p.parquet"
    )
    assert_reads(load(path), THREE)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match="truncated"):
        load(path)


@pytest.mark.parametrize(
    ("scores", "labels", "expected"),
    [
        ({"id": IDS, "target": P}, {"id": IDS, "target": Y2, "Usage": "Public"}, BINARY),
        ({"PassengerId": range(ROWS), "Survived": P}, {"PassengerId": range(ROWS), "Survived": Y2}, BINARY),
        ({"img": IDS} | each("c{}", P3), {"classname": [f"c{n}" for n in Y3], "img": IDS}, THREE),
        (
            {"id": IDS} | each("Class_{}", P3, "123"),
            {"id": IDS, "target": [f"Class_{n + 1}" for n in Y3]},
            THREE,
        ),
        (
            {"id": IDS} | each("{}", P3, TREES),
            {"id": IDS} | each("{}", np.eye(3)[2 - Y3], TREES[::-1]),
            THREE,
        ),
        ({"name": IDS} | each("{}", P3, TREES), {"name": IDS, "tree": TREES[Y3]}, THREE),
        ({"key": IDS, "label": P}, {"label": Y2, "key": IDS}, BINARY),
        ({"filename": IDS} | each("p{}", P3), {"image_id": IDS, "label": Y3}, THREE),
    ],
)
def test_a_kaggle_submission_is_joined_to_its_solution(saved, scores, labels, expected):
    solution = pd.DataFrame(labels).iloc[SHUFFLE]
    assert_reads(load(saved(scores), saved(solution, "y.csv")), expected)
    with pytest.raises(UserError, match="no label for the id"):
        load(saved(scores), saved(solution[1:], "y.csv"))
    with pytest.raises(UserError, match="twice"):
        load(saved(scores), saved(pd.concat([solution, solution[:1]]), "y.csv"))


def test_a_fresh_index_says_nothing_about_the_rows(saved):
    labels = saved(pd.DataFrame({"label": Y3}, index=5 * SHUFFLE), "y.csv", index=True)
    assert_reads(load(saved(P3, index=True), labels), THREE)


def test_ids_are_carried_into_outputs_as_text(saved, tmp_path):
    ids = ["=1+1", 'a,"b"', *IDS[2:]]
    path = saved({"n": ids, "split": ["test", "test", "val"] * 40, "label": Y3} | each("logit_{}", LOGITS))
    for name in ("out.csv", "out.npz"):
        assert calibrate.main([str(path), "--id-column=n", f"--save-probabilities={tmp_path / name}"]) == 0
    assert np.load(tmp_path / "out.npz")["id"][:3].tolist() == [*ids[:2], ids[3]]
    assert load(tmp_path / "out.csv").ids[:3].tolist() == [*ids[:2], ids[3]]
    with pytest.raises(UserError, match="Unknown id column"):
        load(path, hints=Hints(id_column="m"))


def test_two_models_are_compared_by_id(saved):
    frame = pd.DataFrame({"id": IDS, "label": Y3} | each("logit_{}", LOGITS))
    assert compare_models(saved(frame), saved(frame.iloc[SHUFFLE], "b.csv"))["ece"]["interval"] == [0, 0]
    with pytest.raises(UserError, match="ids"):
        compare_models(saved(frame), saved(frame.assign(id=["other", *IDS[1:]]), "b.csv"))


def test_validation_classes_are_put_in_the_test_rows_order(saved):
    test = saved(each("{}", NOISE, TREES) | {"label": TREES[Y3]})
    table = saved(each("{}", LOGITS[:, ::-1], TREES[::-1]) | {"label": TREES[Y3]}, "val.csv")
    for val in (table, {"logits": LOGITS[:, ::-1], "labels": 2 - Y3, "class_names": TREES[::-1]}):
        found = load(test, val=val).val
        assert (found.calibrated_probabilities(jax.nn.log_softmax), found.labels.tolist()) == (
            approx(P3, abs=1e-6),
            Y3.tolist(),
        )
    with pytest.raises(UserError, match="Its classes are"):
        load(test, val={"logits": LOGITS, "labels": Y3, "class_names": ["ash", "elm", "yew"]})


@pytest.mark.parametrize(
    ("columns", "classes", "expected"),
    [
        (each("{}", P3[:, ::-1], TREES[::-1]) | FEATURES, TREES, P3),
        (each("prob_{}", P3) | {"label": Y3, "pred": PRED3}, TREES, P3),
        (each("V{}", P3, "123"), None, P3),
        ({"score": P, "label": MAIL[Y2]}, MAIL, P2),
        ({"prob_ham": 1 - P}, MAIL, P2),
        ({"y_true": Y2, "y_pred": PRED2, "y_prob": P}, np.array(["no", "yes"]), P2),
        (each("{}", P2[:, ::-1], MAIL[::-1]), MAIL, P2),
        ({"xgb": P}, MAIL, P2),
        ({"p": P}, None, P2),
    ],
)
def test_unlabelled_scores_come_in_the_expected_order(saved, columns, classes, expected):
    path, names = saved({"id": IDS} | columns), None if classes is None else classes.tolist()
    found = new_scores(
        path,
        count=expected.shape[1],
        names=names,
        lone_class=names[1] if names and len(names) == 2 else None,
    )
    assert found.scores == approx(expected)
    assert (found.class_names, found.ids.tolist()) == (names, IDS.tolist())


@pytest.mark.parametrize(("scores", "kind"), [(LOGITS, "logits"), (P3, "probabilities")])
def test_unlabelled_arrays_keep_their_order_and_type(tmp_path, scores, kind):
    np.save(path := tmp_path / "scores.npy", scores := scores.astype(np.float32))
    for source in (scores, path, {kind: scores}, {f"test_{kind}": scores, f"val_{kind}": NOISE}):
        found = new_scores(source, names=list(TREES), kind=kind)
        assert (found.scores.dtype, found.class_names, found.ids) == (np.float32, list(TREES), None)
        assert np.array_equal(found.scores, scores)
    assert new_scores(scores[:1], count=3, kind=kind).scores.shape == (1, 3)


def test_a_label_column_without_a_header_is_no_score(saved):
    np.savetxt(text := io.StringIO(), np.column_stack([LOGITS, Y3]))
    Path(path := saved({})).write_text(text.getvalue())
    assert new_scores(path, count=3, kind="logits").scores == approx(LOGITS)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (each("{}", LOGITS, ["ash", "elm", "yew"]), "Its classes are"),
        (each("{}", LOGITS, TREES) | {"yew": NOISE[:, 0]}, "4 classes where 3"),
        (each("logit_{}", LOGITS, TREES) | {"logit_yew": NOISE[:, 0]}, "4 classes where 3"),
        (each("logit_{}", LOGITS[:, :2]), "2 classes where 3"),
        (each("{}", P3, TREES), "holds probabilities"),
        ({"pred": TREES[PRED3], "confidence": TOP3}, "only the top label"),
    ],
)
def test_scores_of_other_classes_or_another_kind_are_refused(saved, columns, message):
    with pytest.raises(UserError, match=message):
        new_scores(saved(columns), names=list(TREES), kind="logits")
