"""`mitjax calibrate`: whether saved predictions are calibrated, and a calibrator that mends them."""

import argparse
import json
from collections.abc import Mapping, Sequence

from mitjax import console
from mitjax.calibration import checks
from mitjax.calibration.calibrators import CALIBRATORS
from mitjax.calibration.policy import AUTO, PolicyOptions
from mitjax.calibration.predictions import ModelPredictions, Predictions
from mitjax.commands.common import make_parser
from mitjax.commands.prediction_flags import add_shared_options, hint_keywords
from mitjax.errors import UserError
from mitjax.evaluation.calibrated_model import CalibratedModel, calibrate, claim_suspects
from mitjax.evaluation.mistakes import suspects_csv
from mitjax.evaluation.saved_predictions import find_one
from mitjax.exit_status import exit_status
from mitjax.outputs import PAGE_SUFFIXES, PLOT_SUFFIXES, Output, Outputs
from mitjax.predictions import score_files
from mitjax.predictions.question import Hints
from mitjax.reporting import findings, renderers

_SUFFIXES = {
    "save": (".json",),
    "out": PAGE_SUFFIXES,
    "plot": PLOT_SUFFIXES,
    "save_probabilities": score_files.PROBABILITY_SUFFIXES,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(
        "calibrate",
        "Tell whether a model is calibrated, before and after fitting a calibrator on validation rows.",
        "mitjax calibrate test.csv --val val.csv --calibrator auto --max-error 0.05 --save calibrator.json",
    )
    parser.add_argument(
        "predictions", metavar="FILE_OR_RUN", help="an .npz, an .npy, a table or a run's folder"
    )
    parser.add_argument("--val", metavar="FILE", help="validation scores, on which the calibrator is fitted")
    parser.add_argument(
        "--by", metavar="COLUMN", help="also judge each value of this column, and compare them"
    )
    add_shared_options(parser)

    add = parser.add_argument_group("what to fit").add_argument
    add("--calibrator", choices=[*CALIBRATORS, AUTO], help="default: temperature; auto cross-validates all")
    add("--coverage", type=float, metavar="0.9", help="give sets that hold the true class this often")
    add("--per-class", action="store_true", help="keep that coverage for every class")
    add("--max-error", type=float, metavar="0.05", help="defer rows until the rest err at most this often")

    add = parser.add_argument_group("what to write").add_argument
    add("--save", metavar="OUT.json", help="the calibrator, for `apply` and `predict`")
    add("--out", metavar="OUT.html", help="a report in one file")
    add("--plot", metavar="OUT.png", help="reliability diagrams (or .svg, .pdf)")
    add(
        "--save-probabilities",
        metavar="OUT.npz",
        help="the test rows' calibrated probabilities (or .npy, .csv)",
    )
    add("--suspects", metavar="OUT.csv", help="a run's held-out images, from the likeliest to be mislabelled")
    args = parser.parse_args(argv)
    return exit_status(lambda: _calibrate(args))


def _calibrate(args: argparse.Namespace) -> None:
    checks.check_num_bins(args.bins)
    options = PolicyOptions(args.calibrator, args.coverage, args.per_class, args.max_error)
    saved, val = find_one(args.predictions), None if args.val is None else find_one(args.val)
    outputs = Outputs([*saved.inputs(), *(val.inputs() if val else ()), args.labels, args.val_labels])
    files = {
        flag: outputs.claim(name, suffixes)
        for flag, suffixes in _SUFFIXES.items()
        if (name := getattr(args, flag)) is not None
    }
    if args.suspects is not None:
        files["suspects"] = claim_suspects(outputs, args.suspects, saved)
    hints = Hints(**hint_keywords(args))
    model = saved.load(args.labels, val, args.val_labels, hints, by=args.by)
    if args.save_probabilities and model.val is None:
        raise UserError(
            " ".join(["There are no calibrated probabilities to save.", *model.warnings, _advice(model)])
        )

    result = calibrate(saved, model, options, args.bins, must_fit=bool(args.save), must_rank=bool(args.out))
    if args.json:
        console.note("\n".join(model.assumed if result.calibrator else [*model.assumed, _advice(model)]))
    for warning in findings.warnings(result.summary):
        console.warn(warning)
    # Files first, so that a reader who leaves early, as `head` does, costs none of them.
    _write_files(files, result)
    if args.json:
        print(json.dumps(result.summary, indent=2))
    else:
        figures = findings.compose(result.summary, result.name, "save" in files, options.method == AUTO)
        print(renderers.terminal(figures))


def _write_files(files: Mapping[str, Output], result: CalibratedModel) -> None:
    model, calibrator = result.model, result.calibrator
    if (file := files.get("save")) and calibrator:
        file.write(calibrator.to_text().encode())
    if (file := files.get("save_probabilities")) and calibrator and isinstance(model.test, Predictions):
        probabilities = model.test.calibrated_probabilities(calibrator.policy.log_probabilities)
        score_files.write_probabilities(file, probabilities, model.test.labels, model.class_names, model.ids)
    if file := files.get("suspects"):
        file.write(suspects_csv(result.suspects))
    # Matplotlib takes half a second to import.
    if file := files.get("plot"):
        from mitjax.calibration import plots

        figure = plots.reliability_figure(result.stages, result.assessment.policy)
        file.write(plots.render(figure, file.suffix[1:]))
    if file := files.get("out"):
        from mitjax.reporting import model_report

        file.write(renderers.html(model_report.compose(result, "save" in files)).encode())
    for file in files.values():
        console.note(f"Wrote {file}.")


def _advice(model: ModelPredictions) -> str:
    if not isinstance(model.test, Predictions):
        return "For NLL, Brier and a temperature, save every class's score, and validation rows for --val."
    return "For a temperature and the scaled figures, give validation rows with --val, or as `val_logits`."
