"""Tables as pandas, R and spreadsheets write them."""

import contextlib
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.special import softmax

from mitjax.errors import UserError
from mitjax.predictions.question import Hints
from mitjax.predictions.reader import load
from tests.calibration.helpers import simulate

LOGITS, LABELS = simulate(30, 3)
PROBABILITIES = softmax(LOGITS, axis=1)
NAMES = np.array(["cat", "Crème brûlée", "dog"])


def named(prefix, values, start=0):
    return {f"{prefix}{index + start}": column for index, column in enumerate(values.T)}


def table(columns, separator=","):
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def headless(columns, separator=","):
    return table(columns, separator).split("\n", 1)[1]


NUMBERED = named("logit_", LOGITS) | {"label": LABELS}
CLEAN = table(NUMBERED)
BY_NAME = dict(zip(NAMES, LOGITS.T, strict=True))
PROBABILITY_BY_NAME = dict(zip(NAMES, PROBABILITIES.T, strict=True))
TOP = {"true_label": LABELS, "pred_label": LOGITS.argmax(axis=1), "confidence": PROBABILITIES.max(axis=1)}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(content, labels=None, **hints):
        for name, text in (("scores.npy", content), ("labels", labels or "")):  # The extension misleads.
            (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return load(folder / "scores.npy", labels and folder / "labels", hints=Hints(**hints))

    return read


def assert_is_the_model(model):
    assert model.test.confidence == approx(PROBABILITIES.max(axis=1), abs=1e-6)
    assert model.test.correct.tolist() == (LOGITS.argmax(axis=1) == LABELS).tolist()


SAME = {
    "clean": CLEAN,
    "pandas index": table({"": range(30)} | NUMBERED),
    "pandas index, read and written again": table({"Unnamed: 0": range(99, 69, -1)} | NUMBERED),
    "pandas default names": table({"": range(30)} | named("", LOGITS) | {"target": LABELS}),
    "R write.table": '"V1" "V2" "V3" "y"\n'
    + headless({"": [f'"{i + 1}"' for i in range(30)]} | NUMBERED, " "),
    "R counting from 1": table(named("X", LOGITS, start=1) | {"truth": LABELS + 1}),
    "columns from 1, labels from 0": table(named("logit_", LOGITS, start=1) | {"label": LABELS}),
    "savetxt": "# " + table(NUMBERED | {"label": [f"{label:.18e}" for label in LABELS]}, " "),
    "no header": headless(NUMBERED),
    "spaces and decimal commas": table(NUMBERED, " ").replace(".", ","),
    "the same, without a header": headless(NUMBERED, " ").replace(".", ","),
    "the same, with quotes": re.sub(r"\S+", r'"\g<0>"', table(NUMBERED, " ").replace(".", ",")),
    "copied from Markdown": f"```csv\n{CLEAN}```\n",
    "code in a cell": table({"text": ['"Run\n```sh\nls\n \n```"'] * 30} | NUMBERED),
    "title": "Model 7, test set\nExported,2024\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n", 3) + ' \n,\n"","","",""',
    "typographic minus": CLEAN.replace("-", "−"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "other columns": table({"file": ["a b.png"] * 30, "loss": LOGITS[:, 0], **NUMBERED, "pred": LABELS}),
    "logits beside probabilities": table(named("prob_", PROBABILITIES) | NUMBERED),
    "percent signs": table(
        {f"p{i}": [f"{100 * p}%" for p in PROBABILITIES[:, i]] for i in range(3)} | {"y": LABELS}
    ),
    "percent": table(named("prob_", 100 * PROBABILITIES) | {"label": LABELS}),
    "class names": table({"id": range(30), "label": np.char.upper(NAMES[LABELS])} | BY_NAME),
    "class names in cp1252": table({"label": NAMES[LABELS]} | BY_NAME).encode("cp1252"),
    "class names and a weight": table(PROBABILITY_BY_NAME | {"weight": LOGITS[:, 0], "label": NAMES[LABELS]}),
    "class names, numbers as labels": table(BY_NAME | {"label": LABELS}),
    "tidymodels": table(
        {".pred_class": NAMES[LABELS], "truth": NAMES[LABELS]}
        | {f".pred_{name}": column for name, column in PROBABILITY_BY_NAME.items()}
    ),
    "numbers as class names": table(
        dict(zip(["7", "-1", "30"], LOGITS.T, strict=True)) | {"y": np.array([7, -1, 30])[LABELS]}
    ),
    "one-hot columns": table(named("label_", np.eye(3)[LABELS]) | named("logit_", LOGITS)),
    "top label": table(TOP),
    "top label by name": table(
        {"Actual": NAMES[LABELS], "Predicted": NAMES[TOP["pred_label"]], "Score": 100 * TOP["confidence"]}
    ),
}


@pytest.mark.parametrize("form", SAME)
def test_forms_of_one_table(read, form):
    assert_is_the_model(read(SAME[form]))


@given(
    columns=st.sampled_from([NUMBERED, TOP, PROBABILITY_BY_NAME | {"label": NAMES[LABELS]}]),
    order=st.randoms(use_true_random=False),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|.", ",,"]),
    quote=st.booleans(),
    case=st.sampled_from([str, str.upper, str.title]),
    title=st.sampled_from(["", "Predictions\n\n", "sep=;\n"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]),
)
def test_quirks_in_any_combination(read, columns, order, marks, quote, case, title, newline, encoding):
    separator, decimal = marks
    cell = ('"{}"' if quote or separator == decimal else "{}").format
    columns = {
        cell(case(name)): [cell(value).replace(".", decimal) for value in columns[name]]
        for name in order.sample(list(columns), len(columns))
    }
    assert_is_the_model(read((title + table(columns, separator)).replace("\n", newline).encode(encoding)))


@given(st.integers(0, 400), st.integers(0, 400), st.text(',;"\n\t .-1ae%\x00', max_size=4))
def test_a_damaged_table_is_read_or_refused_but_never_crashes(read, start, end, noise):
    with contextlib.suppress(UserError):
        confidence = read(CLEAN[:start] + noise + CLEAN[start:end]).test.confidence
        assert ((confidence > 0) & (confidence <= 1)).all()


def test_a_table_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("mitjax.predictions.sheet.MAX_ROWS", 200)
    assert len(read(CLEAN + "1,2,3,0\n" * 170).test) == 200
    with pytest.raises(UserError, match="too large"):
        read(CLEAN + "1,2,3,0\n" * 171)


def test_a_late_cell_that_is_no_plain_number_matters_only_in_a_score(read):
    rows = table({"loss": LOGITS[:, 0]} | NUMBERED) + "0.5,1.5,2.5,3.5,2\n" * 300_000
    assert read(rows + " \nn/a,−1.5,2.5,3.5,2\n").test.correct[30:].tolist() == [True] * 300_001


def test_numbered_columns_are_ordered_by_number(read):
    logits, labels = simulate(60, 12)
    model = read(table(dict(sorted(named("logit_", logits).items())) | {"label": labels}))
    assert model.test.correct.tolist() == (logits.argmax(axis=1) == labels).tolist()


@pytest.mark.parametrize(
    ("scores", "labels"),
    [
        (headless(named("", LOGITS), " "), headless({"": LABELS})),
        (table(named("", LOGITS)), table({"": range(30), "0": LABELS})),
        (table({"": range(30)} | named("", LOGITS)), table({'""': range(1, 31), '"x"': LABELS})),
        (table(BY_NAME), headless({"": NAMES[LABELS]})),
        (headless(named("", LOGITS), " ").replace(".", ","), headless({"": LABELS})),
        (table(BY_NAME), table({"animal": NAMES[LABELS]})),
        (table(named("logit_", LOGITS)), headless(named("", np.eye(3, dtype=int)[LABELS]))),
    ],
)
def test_labels_in_a_table_of_their_own(read, scores, labels):
    assert_is_the_model(read(scores, labels))


@pytest.mark.parametrize(
    ("content", "labels", "hints"),
    [
        ("score,label\n0.9,1\n0.2,1\n", None, {}),
        ("feature_0,feature_1,score,label\n3.5,1.5,0.9,1\n4.5,2.5,0.2,1\n", None, {}),
        ("prob_1;y\n0,9;TRUE\n0,2;TRUE\n", None, {}),
        (f"logit,label\n{np.log(9)},1\n{-np.log(4)},1\n", None, {}),
        ("y_true,y_pred,y_prob\n1,1,0.9\n1,0,0.2\n", None, {}),
        ("score,label\n0.9,spam\n0.2,spam\n", None, {"classes": ["ham", "spam"]}),
        ("spam_probability,label\n0.9,1\n0.2,1\n", None, {}),
        ("confidence,label\n0.9,1\n0.2,1\n", None, {"classes": [-1, 1]}),
        ("True,False,label\n0.9,0.1,TRUE\n0.2,0.8,TRUE\n", None, {}),
        ("score\n0,9\n0,2\n", "1\n1\n", {}),
    ],
)
def test_one_column_of_scores_for_two_classes(read, content, labels, hints):
    test = read(content, labels, **hints).test
    assert (test.confidence, test.correct.tolist()) == (approx([0.9, 0.8]), [True, False])


def test_numbers_as_labels_of_named_columns_get_a_warning_and_can_be_put_in_order(read):
    content = table({f"logit_{name}": BY_NAME[name] for name in NAMES[::-1]} | {"label": LABELS})
    assert "in this order: 'dog'" in read(content).warnings[0]
    assert_is_the_model(read(content, classes=NAMES))


def test_a_split_column_divides_the_rows(read):
    model = read(table(NUMBERED | {"split": ["Val"] * 10 + ["test"] * 20}))
    assert (model.val.labels.tolist(), model.test.labels.tolist()) == (
        LABELS[:10].tolist(),
        LABELS[10:].tolist(),
    )


@pytest.mark.parametrize(
    ("content", "flag", "hints"),
    [
        (table(NUMBERED | {"target": LABELS[::-1]}), "--label-column", {"label_column": "label"}),
        (CLEAN.replace("label", "animal"), "--label-column", {"label_column": "Animal"}),
        (table(BY_NAME | {"loss": LOGITS[:, 0], "label": NAMES[LABELS]}), "--classes", {"classes": NAMES}),
        (table(NUMBERED | {"label": NAMES[LABELS]}), "--classes", {"classes": NAMES}),
        (CLEAN.replace("logit", "prob"), "--kind logits", {"kind": "logits"}),
    ],
)
def test_an_ambiguous_table_names_the_flag_that_settles_it(read, content, flag, hints):
    with pytest.raises(UserError, match=flag):
        read(content)
    assert_is_the_model(read(content, **hints))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("\n \n", "empty"),
        ("logit_0,logit_1,label\n", "no rows"),
        (CLEAN[:-30], "line 31 has 2 fields"),
        (CLEAN + "1,2,3,0,5\n", "line 32 has 5 fields"),
        (CLEAN + "\n1,NaN,3,0\n", "row 31 (line 33) hold NaN"),
        (CLEAN + "1,,3,0\n", "line 32, column 'logit_1' is empty"),
        (CLEAN + "1,#NAME?,3,0\n", "line 32, column 'logit_1' holds '#NAME?'"),
        (CLEAN + '"1,234",2,3,0\n', "points (line 2) and commas (line 32)"),
        (CLEAN + "1,2,3,\n", "row 31 (line 32) is missing"),
        (CLEAN + "1,2,3,7\n", "row 31 (line 32) is 7, out of range"),
        (table(NUMBERED | {"label": LABELS + 1}), "1-based"),
        (CLEAN.replace("logit_1", "logit_2"), "More than one column"),
        (CLEAN.replace("logit_1", "logit_5"), "no known class"),
        ("V1,V2,V3,label\n1,2,-3,1\n1,2,3,2\n", "could count from 0 or from 1"),
        ("score,label\n0,9,1\n0,2,1\n", "line 2 has 3 fields"),
        ("name,label\nTom,1\n", "no scores under a known name"),
        ("confidence,label\n0.9,1\n", "no predicted label"),
        (table({"score": [*PROBABILITIES[1:, 0], -3], "label": LABELS % 2}), "row 30 (line 31) is -3"),
        ("y_true,y_pred,y_prob\n-,-,-\n1,1,0.9\n1,0,0.2\n", "line 2, column 'y_prob' holds '-'"),
        (table(TOP) + "1,1,1.7\n", "row 31 (line 32) is 1.7"),
        (table(TOP) + "1,,0.7\n", "row 31 (line 32) are '1', ''"),
        (table(TOP | {"pred_label": NAMES[LABELS]}), "both as class indices"),
        (table(NUMBERED | {"split": ["train"] * 30}), "is 'train'"),
        (bytes(range(256)), "neither text"),
        ('{"logits": [[1, 2]]}', "JSON"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_faulty_table_is_refused_with_the_place(read, content, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(content)
