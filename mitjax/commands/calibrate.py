"""`mitjax calibrate`: whether saved predictions are calibrated, and a calibrator that mends them."""

import argparse
import json
from collections.abc import Sequence

from mitjax import console
from mitjax.calibration import checks
from mitjax.calibration.calibrators import CALIBRATORS
from mitjax.calibration.policy import AUTO, Request
from mitjax.calibration.predictions import ModelPredictions, Predictions
from mitjax.commands import outputs
from mitjax.commands.common import make_parser
from mitjax.commands.prediction_flags import add_shared_options, hint_keywords
from mitjax.errors import UserError
from mitjax.evaluation import judging
from mitjax.evaluation.calibrating import Calibration, calibrate
from mitjax.exit_status import exit_status
from mitjax.files import user_path, write_atomically
from mitjax.predictions import writing
from mitjax.predictions.load import Hints
from mitjax.reporting.terminal import format_summary
from mitjax.text import printable

_OUTPUTS = {
    "save": (".json",),
    "out": (".html", ".htm"),
    "plot": outputs.PLOT_SUFFIXES,
    "save_probabilities": writing.PROBABILITY_SUFFIXES,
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
    add_shared_options(parser)

    add = parser.add_argument_group("what to fit").add_argument
    add("--calibrator", choices=[*CALIBRATORS, AUTO], help="default: temperature; auto cross-validates all")
    add("--coverage", type=float, metavar="0.9", help="give sets that hold the true class this often")
    add("--per-class", action="store_true", help="keep that coverage for every class")
    add("--max-error", type=float, metavar="0.05", help="defer rows until the rest err at most this often")

    add = parser.add_argument_group("what to write").add_argument
    add("--save", type=user_path, metavar="OUT.json", help="the calibrator, for `apply` and `predict`")
    add("--out", type=user_path, metavar="OUT.html", help="a report in one file")
    add("--plot", type=user_path, metavar="OUT.png", help="reliability diagrams (or .svg, .pdf)")
    add(
        "--save-probabilities",
        type=user_path,
        metavar="OUT.npz",
        help="the test rows' calibrated probabilities (or .npy, .csv)",
    )
    args = parser.parse_args(argv)
    return exit_status(lambda: _calibrate(args))


def _calibrate(args: argparse.Namespace) -> None:
    checks.check_num_bins(args.bins)
    request = Request(args.calibrator, args.coverage, args.per_class, args.max_error)
    sources = (args.predictions, args.labels, args.val, args.val_labels)
    inputs = [file for source in sources if source is not None for file in judging.files_of(source)]
    for flag, suffixes in _OUTPUTS.items():
        if path := getattr(args, flag):
            outputs.check_output(path, suffixes, inputs)
    model = judging.load_model(*sources, Hints(**hint_keywords(args)))
    if args.save_probabilities and model.val is None:
        raise UserError(
            " ".join(["There are no calibrated probabilities to save.", *model.warnings, _advice(model)])
        )

    run, origin = judging.run_of(args.predictions), judging.origin_of(args.predictions)
    result = calibrate(
        model, request, args.bins, run, origin=origin, must_fit=bool(args.save), must_rank=bool(args.out)
    )
    context = "\n".join(model.assumed if result.calibrator else [*model.assumed, _advice(model)])
    if args.json:
        console.note(context)
    for warning in result.summary["warnings"]:
        console.warn(warning)
    # Files first, so that a reader who leaves early, as `head` does, costs none of them.
    _write_files(args, result)
    if args.json:
        print(json.dumps(result.summary, indent=2))
    else:
        print(
            f"{printable(context)}\n\n{format_summary(result.summary, shows_ranking=request.method == AUTO)}"
        )


def _write_files(args: argparse.Namespace, result: Calibration) -> None:
    model, calibrator = result.model, result.calibrator
    if args.save and calibrator:
        calibrator.save(args.save)
    if args.save_probabilities and calibrator and isinstance(model.test, Predictions):
        probabilities = model.test.calibrated_probabilities(calibrator.policy.log_probabilities)
        writing.save_probabilities(
            args.save_probabilities, probabilities, model.test.labels, model.class_names, model.ids
        )
    # Matplotlib takes half a second to import.
    if args.plot:
        from mitjax.calibration import plots

        figure = plots.reliability_figure(result.stages, calibrator.policy if calibrator else None)
        write_atomically(args.plot, plots.render(figure, args.plot.suffix[1:].lower()))
    if args.out:
        from mitjax.reporting import formats, model_report

        write_atomically(args.out, formats.page(model_report.compose(result)).encode())
    for path in filter(None, (getattr(args, flag) for flag in _OUTPUTS)):
        console.note(f"Wrote {path}.")


def _advice(model: ModelPredictions) -> str:
    if not isinstance(model.test, Predictions):
        return "For NLL, Brier and a temperature, save every class's score, and validation rows for --val."
    return "For a temperature and the scaled figures, give validation rows with --val, or as `val_logits`."
