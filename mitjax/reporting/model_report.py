"""One model's report for a colleague: what `mitjax calibrate --out` writes."""

import io
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from mitjax.calibration import plots
from mitjax.calibration.classes import names_of
from mitjax.calibration.predictions import Rows
from mitjax.errors import UserError
from mitjax.evaluation.calibrated_model import CalibratedModel
from mitjax.reporting import figures, findings
from mitjax.reporting.blocks import Block, Gallery, Heading, Illustration, Items, Paragraph, Table
from mitjax.text import percent

_MOST_CLASSES_IN_A_GRID = 20
_LISTED = 24

_GLOSSARY = [
    "Confidence is the probability that the model gives its first choice. A model is calibrated if, of the "
    "rows in which it says 80%, it gets 80% right.",
    "ECE is the average gap between confidence and accuracy. Class-wise ECE checks every class's "
    "probability, and not only the first choice's. The noise floor is what a perfectly calibrated model "
    "would show on so few rows.",
    "NLL and Brier score the probabilities as a whole. AURC and AUGRC say how well confidence tells right "
    "from wrong. For all four, lower is better.",
]


def compose(result: CalibratedModel) -> Iterator[Block]:
    summary = result.summary
    rows = result.stages[findings.last_stage(summary)]
    yield Heading(1, f"Calibration of {result.model.name}")
    yield from findings.conclusions(summary)
    if summary["warnings"]:
        yield from (Heading(2, "Warnings"), Items(summary["warnings"]))
    yield Heading(2, "The figures")
    yield Paragraph(f"{findings.sizes(summary)}. {findings.about_the_calibrator(summary)}")
    yield from (findings.metric_table(summary), Items(_GLOSSARY))
    yield from _reliability(result)
    yield from _ranking(summary)
    yield from _risk(result)
    yield from _sets(summary)
    if summary["classes"]:
        yield from _classes(summary)
        yield from _confusion(result, rows)
    yield from _mistakes(result, rows)
    yield from (Heading(2, "How the input was read"), Items(summary["assumed"]))


def _reliability(result: CalibratedModel) -> Iterator[Block]:
    yield Heading(2, "Reliability")
    yield Paragraph(
        "The rows are grouped by confidence. Points under the dashed line are overconfident, and points "
        "over it underconfident. Chance alone keeps a calibrated model inside the grey band 19 times in 20."
    )
    policy = result.calibrator.policy if result.calibrator else None
    yield _picture("Accuracy against confidence", plots.reliability_figure(result.stages, policy))
    if positive := result.summary["positive_class"]:
        yield Paragraph(f"The same for the probability of the positive class, {positive['name']!r}:")
        yield _picture("The positive class's reliability", figures.positive_reliability(positive))


def _ranking(summary: findings.Summary) -> Iterator[Block]:
    yield Heading(2, "Calibrators")
    if not summary["ranking"]:
        yield Paragraph(
            "Calibrators can be ranked only with validation rows, and with enough mistakes in those."
        )
        return
    yield Paragraph(
        "Each was fitted on part of the validation rows and scored on the rest; lower is better. A gap of "
        "less than its standard error is a tie, and then the simpler calibrator is the safer choice."
    )
    yield findings.ranking_table(summary)


def _risk(result: CalibratedModel) -> Iterator[Block]:
    yield Heading(2, "Risk and coverage")
    yield Paragraph(
        "If only the most confident rows are accepted, and a person checks the rest, fewer mistakes get "
        "through. " + findings.about_abstention(result.summary)
    )
    figure = figures.risk_coverage(result.stages, result.summary["abstention"])
    yield _picture("Error against the share of rows accepted", figure)


def _sets(summary: findings.Summary) -> Iterator[Block]:
    yield Heading(2, "Set sizes")
    if not (counts := (summary["sets"] or {}).get("size_counts")):
        yield Paragraph("Prediction sets need --coverage, and both validation and test rows.")
        return
    yield Paragraph(
        f"{findings.about_sets(summary)} The promise is an average, for rows like the validation rows."
    )
    yield _picture("The share of rows with each size of set", figures.set_sizes(counts))


def _classes(summary: findings.Summary) -> Iterator[Block]:
    yield Heading(2, "By class")
    yield Paragraph(
        "Recall is the share of a class's rows that the model finds, and precision the share of its "
        "answers with that class that are right. A calibrated class has a mean probability near its true "
        "rate, and an ECE near its floor. These figures are "
        f"{'scaled' if findings.last_stage(summary) else 'unscaled'}."
    )
    yield findings.class_table(summary)


def _confusion(result: CalibratedModel, rows: Rows) -> Iterator[Block]:
    assert rows.predicted is not None
    names = [each["name"] for each in result.summary["classes"]]
    cells, counts = np.unique(result.model.test.labels * len(names) + rows.predicted, return_counts=True)
    true, predicted = np.divmod(cells, len(names))
    yield Heading(2, "Confusion matrix")
    yield Paragraph("Each row is a true class, and each column a predicted one.")
    if len(names) <= _MOST_CLASSES_IN_A_GRID:
        grid = np.zeros((len(names),) * 2, int)
        grid[true, predicted] = counts
        body = [[name, *map("{:,}".format, row)] for name, row in zip(names, grid, strict=True)]
        yield Table([["", *names], *body], np.sqrt(grid / grid.sum(axis=1, keepdims=True).clip(1)).tolist())
        return
    yield _picture("The confusion matrix", figures.confusion(true, predicted, counts, len(names)))
    if worst := [cell for cell in np.argsort(-counts, kind="stable") if true[cell] != predicted[cell]][
        :_LISTED
    ]:
        body = [[names[true[cell]], names[predicted[cell]], f"{counts[cell]:,}"] for cell in worst]
        yield from (Paragraph("The most frequent confusions:"), Table([["True", "predicted", "rows"], *body]))


def _mistakes(result: CalibratedModel, rows: Rows) -> Iterator[Block]:
    model, wrong = result.model, np.flatnonzero(~rows.correct)
    worst = wrong[np.argsort(-rows.confidence[wrong], kind="stable")[:_LISTED]]
    yield Heading(2, "The most confident mistakes")
    if not len(worst):
        yield Paragraph("The model makes no mistake on the test rows.")
        return
    yield Paragraph(f"{len(worst)} of {len(wrong):,} mistakes. Check their labels: some may be wrong.")
    columns = (
        {"Row, from 0": list(map(str, worst))} if model.ids is None else {"Id": model.ids[worst].tolist()}
    )
    names = names_of(model.class_names, len(result.summary["classes"] or ()))
    for title, classes in (("true", model.test.labels), ("predicted", rows.predicted)):
        if classes is not None and names:
            columns[title] = [names[index] for index in classes[worst]]
    columns["confidence"] = list(map(percent, rows.confidence[worst]))
    body = list(map(list, zip(*columns.values(), strict=True)))
    try:
        pixels = result.test_pictures(worst)
    except UserError as error:
        pixels = []
        yield Paragraph(f"The pictures cannot be shown. {error}")
    if not pixels:
        yield Table([list(columns), *body])
        return
    captions = [
        f"{name}: {true} taken for {predicted}, {share} sure" for name, true, predicted, share in body
    ]
    yield Gallery(list(map(_photo, captions, pixels)))


def _picture(description: str, figure: Figure) -> Illustration:
    return Illustration(description, lambda: plots.render(figure, "png"))


def _photo(caption: str, pixels: np.ndarray) -> Illustration:
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return Illustration(caption, file.getvalue)
