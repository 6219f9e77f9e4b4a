"""The readings that a group of scores allows: a score for each class, or one column of scores."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mitjax.calibration.metrics import separation
from mitjax.errors import UserError, unknown
from mitjax.predictions import columns, kinds, names
from mitjax.predictions.columns import Group
from mitjax.predictions.kinds import LOGITS, PROBABILITIES
from mitjax.predictions.names import Classes, is_integer, numbers
from mitjax.predictions.question import Question, Reading
from mitjax.predictions.sheet import Column, Sheet
from mitjax.text import shortlist

PIPELINE_NOTE = "`label` looks like the model's prediction. If so, give the true labels with --labels."
_OF_THE_LABEL = (
    "The score may be that of each row's true class. If so, save the predicted class's in its place."
)
_TOP_LOGIT = "The top label's logit gives no confidence. Save its probability, or all logits."


def every_class(question: Question, reading: Reading) -> Iterator[Reading]:
    """What is open is whether the labels name or count the columns."""
    group, is_told = reading.scores, question.hints.classes or question.hints.score_columns
    # Any columns of numbers pass for logits, so those without the name of a score may be features.
    is_open = bool(group[1:]) and not is_told and question.sheet.has_names
    is_guess = bool(group[1:]) and not is_told and question.name(group[0]).kind is None
    for each in _by_name_or_position(question, with_classes(question, reading)):
        explained = _share_explained(question, each) if is_guess or is_open else 1
        # Predictions of two classes may come from any threshold.
        if is_guess and explained <= (0.8 if each.kind == LOGITS else 0.5 * (len(group) > 2)):
            continue
        is_spare = is_guess and each.by_position and each.label_values[-1] not in question.seen
        is_spare = is_spare and each.kind == LOGITS
        is_contradicted = len(group) > 2 and explained < 0.5
        yield (
            each.doubted(f"No label refers to {each.classes[-1]!r}, which may be no class.", is_spare)
            .doubted("The predicted labels are mostly not those of the highest score.", is_contradicted)
            .doubted(
                "The columns may not be one model's logits.", is_open and _is_unlike_logits(question, each)
            )
        )


def first_of_ranked(question: Question) -> tuple[Column, Column] | None:
    """In a table of the k likeliest classes, such as `pred_1, prob_1, pred_2, …`, the first score and class.

    Its scores fall along every row, though the predicted class varies.
    """
    families: dict[str, dict[int, Column]] = defaultdict(dict)
    for column in question.free if question.sheet.is_table and question.sheet.has_names else ():
        if (found := re.fullmatch(r"(\D*)(\d{1,3})(\D*)", column.name)) and columns.width(column) == 1:
            families[f"{found[1]} {found[3]}"][int(found[2])] = column
    groups = [[family[rank] for rank in sorted(family)] for family in families.values() if len(family) > 1]
    scores = [group for group in groups if columns.is_measured(group[0]) and _fall_along_rows(group)]
    classes = [group[0] for group in groups if _hold_ranked_classes(group)]
    if not classes and scores and len(scores[0]) > 2:
        classes = [c for c in columns.named(question.free, names.PREDICTED) if len(columns.classes_in(c)) > 1]
    scores.sort(key=lambda group: question.name(group[0]).kind == LOGITS)
    return (scores[0][0], classes[0]) if scores and classes else None


def _fall_along_rows(group: Group) -> bool:
    is_numeric = len(group[0]) >= 5 and all(map(columns.is_numeric, group))
    return is_numeric and not (np.diff(columns.matrix(group).astype(np.float64)) > 0).any()


def _hold_ranked_classes(group: Group) -> bool:
    """Two columns that are one-hot count the classes from 0, and ranks count from 1."""
    if any(map(columns.fractions, group)) or len(first := columns.classes_in(group[0])) < 2:
        return False
    second = columns.classes_in(group[1])
    is_one_hot = len(first + second) == 2 and "1" not in group[0].name
    return bool(first.keys() & second) and not is_one_hot and not (group[0].texts() == group[1].texts()).any()


def _is_unlike_logits(question: Question, reading: Reading) -> bool:
    """Where nothing but their position ties columns to classes, they may be features, or several models."""
    own = _own_classes(question, reading.scores)
    if (
        reading.kind != LOGITS
        or all(map(is_integer, own))
        or any(map(question.names_a_class, reading.scores))
    ):
        return False
    assert question.label is not None
    scores = np.nan_to_num(columns.matrix(reading.scores, "values")).clip(-1e9, 1e9)
    if np.mean(scores > 0) > 0.95 and np.bincount(scores.argmax(axis=1)).max() > 0.95 * len(scores):
        return True
    if len(own) > 2 or question.seen.keys() != {"0", "1"}:
        return False
    # Of two logits, the difference tells the classes apart. Of two models' scores, each does alone.
    is_second = question.label.texts(names.canonical) == "1"
    *alone, together = (
        separation(values[is_second], values[~is_second])["auroc"]
        for values in (*scores.T, np.diff(scores)[:, 0])
    )
    return min(alone) > max(together, 0.5) + 0.15


def _by_name_or_position(question: Question, reading: Reading) -> list[Reading]:
    hints, seen, classes = question.hints, question.seen, reading.classes
    positions, by_position = numbers(len(classes)), replace(reading, by_position=True)
    if classes == positions or not seen or not all(map(is_integer, seen)):
        return [reading]
    named = Classes(classes).indices(seen)
    if not named and not all(map(is_integer, classes)):
        warning = (
            "The labels are numbers and the columns are names, so the columns count from 0 in this order: "
            f"{shortlist(classes)}. For another order, pass --classes."
        )
        is_told = hints.classes or hints.score_columns or len(reading.scores) == 1
        return [by_position if is_told else by_position.warned(warning)]
    if hints.classes or not seen.keys() <= set(positions):
        return [reading]

    are_all_named, counts_from_one = len(named) == len(seen), classes == numbers(len(classes), 1)
    if (listed := question.sheet.class_names) and question.label and columns.is_numeric(question.label):
        # A run's labels count its `class_names`, whereas scikit-learn's `classes` are the labels.
        is_run = names.key(listed.name) == "classnames" and not columns.is_numeric(listed)
        return [reading if are_all_named and not is_run else by_position]
    if not are_all_named and (counts_from_one or hints.score_columns):
        return [replace(reading, classes=positions)]
    if counts_from_one and classes != question.known_classes:
        doubt = "The labels could count from 0 or from 1."
        return [replace(reading, classes=positions).doubted(doubt), reading.doubted(doubt)]
    return [reading]


def _share_explained(question: Question, reading: Reading) -> float:
    """The share of the sheet's predicted labels that have the highest score; 1 if it has none."""
    if not (predicted := columns.named(question.free, names.PREDICTED)):
        return 1
    known, highest = Classes(reading.label_values), columns.matrix(reading.scores, "values").argmax(axis=1)
    texts, rows = predicted[0].categories
    if not known.indices(texts) or len(rows) != len(highest):
        return 1
    return float(np.mean(np.array(list(map(known.index, texts)))[rows] == highest))


def with_classes(question: Question, reading: Reading) -> Reading:
    """Names the class of each column: by --classes, else as the sheet does, else as the other rows did."""
    group, listed, known = reading.scores, question.hints.classes, list(question.known_classes)
    own, count = _own_classes(question, group), sum(map(columns.width, group))
    known = known if len(known) == count else []
    # Columns that have the wanted names keep them; any others take them in order.
    wanted = list(listed or (known if len(group) > 1 else []))
    if not all(map(is_integer, wanted)) and (order := Classes(own).order_of(wanted)):
        return replace(reading, scores=_picked(group, order), classes=wanted)
    # Against labels or classes that are numbers, `no` is 0 and `yes` is 1, in whatever order they stand.
    is_counted = all(map(is_integer, [*wanted, *question.seen])) and not question.hints.score_columns
    if len(group) == 2 and is_counted and not listed and names.no_and_yes(own) == own[::-1]:
        return replace(reading, scores=group[::-1], classes=own[::-1])
    if known and own in ([], numbers(count), numbers(count, 1)) and set(own) != set(known):
        own = numbers(count) if own and all(map(is_integer, question.seen)) else known
    classes = list(listed or own or numbers(count))
    if len(classes) != count:
        raise UserError(
            f"It has scores for {count} classes, but {len(classes)} class names. Give one name a column "
            "with --classes, or choose the columns with --score-columns."
        )
    return replace(reading, classes=classes)


def _own_classes(question: Question, group: Group) -> list[str]:
    if len(group) == 1 or not question.sheet.has_names:
        return question.saved_classes
    own, positions = [question.name(column).rest or column.name for column in group], numbers(len(group))
    repeats = len(set(own)) < len(own)
    if question.hints.score_columns and (repeats or set(own) == set(positions)):
        return positions  # The flag gives the classes' order.
    if repeats:
        repeated = next(text for text in own if own.count(text) > 1)
        raise UserError(f"More than one column stands for the class {repeated!r}. Keep one of them.")
    return own


def _picked(group: Group, order: list[int]) -> Group:
    if len(group) > 1:
        return [group[index] for index in order]
    return [Column(group[0].name, lambda: group[0].values[:, order])]


def one_score(question: Question, reading: Reading) -> Iterator[Reading]:
    """It is the predicted class's confidence, or the score of one of two classes."""
    hints, score, label = question.hints, reading.scores[0], question.label
    others = [column for column in question.free if column is not score]
    if hints.prediction_column is not None:
        if _is_logit(question, score):
            raise UserError(_TOP_LOGIT)
        yield _top(reading, columns.find(question.sheet, hints.prediction_column, "prediction column"))
    elif hints.positive is None and (predictions := _predictions(question, others)):
        for prediction in predictions:
            yield from _beside(prediction, question, reading)
    else:
        yield from _one_of_two(question, reading, _pair(question, question.seen))
        # A score that is never low may be the confidence of predictions under a name that is not known.
        is_open = question.sheet.is_table and not (hints.positive or hints.classes)
        if label is not None and is_open and _may_be_confidence(score, len(question.seen)):
            for column in columns.like(label, others):
                yield _top(reading, column).doubted("No column is named as the predicted label.")


def tells_mistakes(reading: Reading) -> bool:
    """A model is less sure where it errs. With few mistakes, or labels in another form, nothing shows."""
    assert reading.label is not None and reading.prediction is not None
    true, predicted = (each.texts(names.canonical) for each in (reading.label, reading.prediction))
    values, is_right = columns.matrix(reading.scores, "values")[:, 0], true == predicted
    if (fewest := min(is_right.sum(), (~is_right).sum())) < 10:
        return True
    auroc = separation(np.nan_to_num(values[is_right]), np.nan_to_num(values[~is_right]))["auroc"]
    return auroc > 0.5 + min(0.1, fewest**-0.5)


def pipeline_label(sheet: Sheet) -> Group:
    """The column `label`, if the score beside it shows it to be a prediction, as in pipelines and PyCaret."""
    if not sheet.is_table or not (found := columns.named(sheet.columns, {"label"})[:1]):
        return []
    label, is_pycaret = found[0], found[0].name == "Label"
    for score in sheet.columns:
        if is_pycaret and score.name.startswith("Score_"):
            return found
        name = names.parse(score.name)
        if name.is_plain and name.kind != LOGITS and columns.width(score) == 1 and columns.is_measured(score):
            is_confidence = _may_be_confidence(score, len(columns.classes_in(label)))
            return found if is_confidence or (is_pycaret and _cut(score, label)) else []
    return []


def _predictions(question: Question, others: Group) -> Group:
    if found := columns.named(others, names.PREDICTED):
        return found
    # Beside the true labels, a `label` that differs from them in some rows is a prediction too.
    true, labels = question.label, columns.named(others, {"label"})
    outputs = pipeline_label(question.sheet)
    return [c for c in labels if c in outputs or (true is not None and 0 < columns.agreement(c, true) < 1)]


def _beside(prediction: Column, question: Question, reading: Reading) -> Iterator[Reading]:
    """One class's score decides the prediction by a threshold. A confidence is never below chance."""
    score, top = reading.scores[0], _top(reading, prediction)
    name, true, predicted = question.name(score), question.seen, columns.classes_in(prediction)
    seen = true + predicted if true.keys() & predicted else max(true, predicted, key=len)
    pair, favoured, is_logit = _pair(question, seen), _cut(score, prediction), _is_logit(question, score)
    binary = list(_one_of_two(question, reading, pair, favoured))
    is_confidence = not is_logit and _may_be_confidence(score, len(seen), slack=0.1 if pair else 0.25)

    if is_logit and not pair and (question.hints.score_columns or name.kind == LOGITS):
        raise UserError(_TOP_LOGIT)
    if pair and ((favoured and not is_confidence) or name.rest in names.Classes(pair)):
        yield from binary
        if name.is_top and not is_logit and not (question.hints.classes or names.no_and_yes(pair)):
            yield top  # The rows may show only two classes of many.
    elif is_confidence or (name.is_top and not is_logit):
        is_unnamed = name.kind is None or bool(name.rest)
        top = top.doubted(f"{score.name!r} is not named as a confidence.", when=is_unnamed)
        yield top.doubted(f"{score.name!r} is often below chance, as no confidence is.", not is_confidence)
        if favoured and not name.is_top:  # as with a threshold above 0.5
            yield from binary
    elif pair and max(predicted.values(), default=0) > 0.95 * predicted.total():
        yield from binary  # Predictions of only one class say nothing about the score.
    elif name.kind is not None or question.hints.score_columns:
        for each in binary if is_logit else [*binary, top]:
            yield each.doubted(f"The predictions in {prediction.name!r} do not follow from {score.name!r}.")


def _top(reading: Reading, prediction: Column) -> Reading:
    if (len(prediction), columns.width(prediction)) != (len(reading.scores[0]), 1):
        raise UserError("Give one true label, one predicted label and one confidence a row.")
    scale = kinds.scale_of(columns.matrix(reading.scores))
    return Reading(reading.scores, reading.label, PROBABILITIES, prediction=prediction, scale=scale)


def _one_of_two(
    question: Question, reading: Reading, pair: list[str], favoured: str = ""
) -> Iterator[Reading]:
    """`favoured` is the class that the predicted labels show the score to be for."""
    hints, name = question.hints, question.name(reading.scores[0])
    if not pair:
        return
    if len(pair) == 1:  # The other class never occurs.
        other = hints.positive or name.rest
        pair = [*pair, other if other and other not in names.Classes(pair) else f"not {pair[0]}"]
    is_ordered = bool(question.listed_classes or names.no_and_yes(pair))
    if hints.positive is None:
        places = places_by_name(name.rest, pair, is_ordered) | names.Classes(pair).indices([favoured])
    elif not (places := names.Classes(pair).indices([hints.positive])):
        raise unknown("class", hints.positive, [repr(text)[1:-1] for text in pair])
    is_like_known = question.known_positive or question.known_kind
    lacks_prediction = name.is_top and not (places or hints.classes or is_like_known)
    spellings = set(map(names.key, question.label.categories[0] if question.label else pair))
    may_be_of_label = name.kind is not None and names.key(name.rest) in names.OF_THE_LABEL - spellings
    doubt = "It has a confidence but no predicted label. Add a column `pred_label`."
    by_position = question.seen.keys() <= {"0", "1"} and not any(map(names.is_integer, pair))
    for place in places or ([1, 0] if lacks_prediction else _usual_places(question, pair)):
        found = replace(reading, positive=pair[place], classes=pair, by_position=by_position)
        found = found.doubted(_OF_THE_LABEL, when=may_be_of_label and not hints.positive)
        yield found.doubted(doubt, when=lacks_prediction)


def _usual_places(question: Question, pair: list[str]) -> list[int]:
    """Whose score it is where the column does not say."""
    if question.hints.classes or question.saved_classes:
        return [1]
    natural = names.no_and_yes(pair)
    if places := names.Classes(pair).indices([question.known_positive or (natural[1] if natural else "")]):
        return list(places)
    return [1] if question.known_classes else [1, 0]


def places_by_name(rest: str, pair: list[str], is_ordered: bool) -> set[int]:
    """Which of the two classes the rest of a score's name may stand for."""
    classes, words = names.Classes(pair), names.words(rest)
    if rest in ("0", "1") and (is_ordered or all(map(names.is_integer, pair))):
        return classes.indices([rest]) | {int(rest)}  # `prob_1` may also be `predict_proba`'s second column.
    if rest not in classes and names.NEGATIONS.intersection(words):
        return {0, 1}
    return classes.indices([rest]) or classes.indices(words)


def _pair(question: Question, seen: Counter[str]) -> list[str]:
    """The two classes, or none if there are more. A few rows of a third are faults, to be reported."""
    pair = [text for text, _ in seen.most_common(2)]
    if len(question.listed_classes) > 2 or sum(seen[text] for text in pair) < 0.95 * seen.total():
        return []
    return question.listed_classes or names.no_and_yes(pair) or sorted(pair)


def _is_logit(question: Question, score: Column) -> bool:
    is_said = LOGITS in (question.hints.kind, question.name(score).kind)
    return is_said or PROBABILITIES not in kinds.possible_kinds(columns.matrix([score]))


def _may_be_confidence(score: Column, num_classes: int, slack: float = 0.05) -> bool:
    """The likeliest of K classes has a probability of at least 1 / K, in all but `slack` of the rows."""
    is_low = kinds.as_fractions(columns.matrix([score])) < 1 / max(num_classes, 2) - 0.005
    return bool(is_low.mean() < slack)


def _cut(score: Column, prediction: Column) -> str:
    """The class that is predicted where the score is above some threshold, if there is one."""
    (texts, rows), values = prediction.categories, kinds.as_fractions(columns.matrix([score], "values"))[:, 0]
    if len(commonest := np.argsort(-np.bincount(rows))[:2]) < 2:
        return ""
    low, high = sorted(commonest, key=lambda index: np.median(np.nan_to_num(values[rows == index])))
    others = values[rows == low]
    auroc = separation(values[rows == high], others)["auroc"]
    # Confidences too may be higher for one class, so scores above a half must be cut cleanly.
    return texts[high] if auroc > (0.999 if 0.5 <= np.median(others) <= 1 else 0.9) else ""
