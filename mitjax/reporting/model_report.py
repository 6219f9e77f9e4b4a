"""One model's report for a colleague: what `mitjax calibrate --out` writes."""

from collections.abc import Iterator
from pathlib import PurePath

import numpy as np
from matplotlib.figure import Figure

from mitjax.calibration import plots
from mitjax.calibration.metrics import BEFORE
from mitjax.calibration.predictions import Rows
from mitjax.evaluation.calibrated_model import CalibratedModel
from mitjax.evaluation.mistakes import most_confident_mistakes
from mitjax.reporting import figures, findings, galleries, lead
from mitjax.reporting.blocks import Block, Heading, Illustration, Items, Paragraph, Table

_MOST_CLASSES_IN_A_GRID = 20
_LISTED = 24

_GLOSSARY = [
    "Confidence is the probability that the model gives its first choice. A model is calibrated if, of the "
    "rows in which it says 80%, it gets 80% right.",
    "The noise floor is the ECE that a perfectly calibrated model would show on so few rows. Class-wise ECE "
    "checks every class's probability, and not only the first choice's.",
    "Balanced accuracy counts every class alike, however rare. NLL and Brier score the probabilities as a "
    "whole, and lower is better.",
]
_OF_TWO_CLASSES = "ROC AUC and average precision say how well the scores rank positive rows above the others."


def compose(result: CalibratedModel, is_saved: bool) -> Iterator[Block]:
    summary, model = result.summary, result.model
    yield Heading(1, _title(result))
    yield from findings.first_lines(summary, result.name, is_saved)
    if warnings := findings.warnings(summary):
        yield from (Heading(2, "Warnings"), Items(warnings))
    yield from (Heading(2, "The figures"), findings.metric_table(summary))
    yield Items(
        [
            findings.about_the_figures(summary),
            *_GLOSSARY,
            *[_OF_TWO_CLASSES] * bool(summary["positive_class"]),
        ]
    )
    yield from _reliability(result)
    if summary.get("groups"):
        yield from (Heading(2, "By group"), Paragraph(_which_figures(summary)), findings.group_table(summary))
    if summary["classes"]:
        yield from _classes(summary)
        yield from _confusion(result, result.stages[lead.last_stage(summary)])
    yield from _risk(result)
    yield from _sets(summary)
    yield from _ranking(summary)
    yield Heading(2, "The most confident mistakes")
    run = result.run
    yield from galleries.of_mistakes(
        most_confident_mistakes(
            result.assessment,
            model.test.labels,
            model.class_names,
            model.ids,
            lambda rows: run.pictures("test", rows) if run else [],
        )
    )
    if run:
        yield from galleries.of_suspects(run, result.suspects)
    yield from (Heading(2, "How the input was read"), Items(summary["assumed"]))


def _title(result: CalibratedModel) -> str:
    summary = result.summary
    name = PurePath(result.name).stem
    if result.run:
        name = " on ".join(str(result.run.results.get(key, name)) for key in ("backbone", "dataset"))
    before, after = (lead.trust(summary, stage) for stage in (BEFORE, lead.last_stage(summary)))
    state = "miscalibrated" if before is lead.Trust.BOTH else before.value
    mended = " until it is scaled" * (before.is_off and after is lead.Trust.CALIBRATED)
    return f"{name}: {summary['accuracy']:.1%} accurate; {state}{mended}"


def _which_figures(summary: lead.Summary) -> str:
    return f"These figures are {'scaled' if lead.last_stage(summary) else 'unscaled'}."


def _reliability(result: CalibratedModel) -> Iterator[Block]:
    yield Heading(2, "Reliability")
    yield Paragraph(
        "The rows are grouped by confidence. Points under the dashed line are overconfident, and points "
        "over it underconfident. Chance alone keeps a calibrated model inside the grey band 19 times in 20."
    )
    policy = result.calibrator.policy if result.calibrator else None
    for stage, rows in result.stages.items():
        yield _picture("Accuracy against confidence", plots.reliability_figure({stage: rows}, policy))
    if positive := result.summary["positive_class"]:
        yield Paragraph(
            f"The same for the probability of the positive class, {positive['name']!r}, with 95% intervals:"
        )
        yield _picture("The positive class's reliability", figures.positive_reliability(result.stages))


def _ranking(summary: lead.Summary) -> Iterator[Block]:
    if not summary["ranking"]:
        return
    yield Heading(2, "Calibrators")
    yield Paragraph(
        "Each was fitted on part of the validation rows and scored on the rest; lower is better. A gap of "
        "less than its standard error is a tie, and then the simpler calibrator is the safer choice."
    )
    yield findings.ranking_table(summary)


def _risk(result: CalibratedModel) -> Iterator[Block]:
    yield Heading(2, "Risk and coverage")
    yield Paragraph(
        "If only the most confident rows are accepted, and a person checks the rest, fewer mistakes get "
        "through."
    )
    figure = figures.risk_coverage(result.stages, result.summary["abstention"])
    yield _picture("Error against the share of rows accepted", figure)


def _sets(summary: lead.Summary) -> Iterator[Block]:
    if not (counts := (summary["sets"] or {}).get("size_counts")):
        return
    yield Heading(2, "Set sizes")
    yield Paragraph(
        "An easy row gets one class, and a hard row several. A set is empty if none is likely enough."
    )
    yield _picture("The share of rows with each size of set", figures.set_sizes(counts))


def _classes(summary: lead.Summary) -> Iterator[Block]:
    yield Heading(2, "By class")
    yield Paragraph(
        "Recall is the share of a class's rows that the model finds, and precision the share of its "
        "answers with that class that are right. A calibrated class has a mean probability near its true "
        f"rate, and an ECE near its floor. {_which_figures(summary)}"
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


def _picture(description: str, figure: Figure) -> Illustration:
    return Illustration(description, lambda: plots.render(figure, "png"))
