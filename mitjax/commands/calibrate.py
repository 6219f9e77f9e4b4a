"""`mitjax calibrate`: whether saved predictions are calibrated."""

import argparse
import json
from collections.abc import Sequence

from mitjax import console
from mitjax.calibration import checks
from mitjax.calibration.predictions import ModelPredictions, Predictions
from mitjax.commands import outputs
from mitjax.commands.common import exit_status, make_parser
from mitjax.commands.prediction_flags import add_shared_options, hint_keywords
from mitjax.errors import UserError
from mitjax.files import user_path, write_atomically
from mitjax.formats import writing
from mitjax.formats.load import Hints
from mitjax.reporting.terminal import format_summary
from mitjax.runs import judging
from mitjax.text import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser(
        "calibrate",
        "Tell whether a model is calibrated, before and after fitting a temperature on validation rows.",
        "mitjax calibrate test.npy --labels y.npy --val val.npy --val-labels val_y.npy --plot plot.png",
    )
    parser.add_argument(
        "predictions", metavar="FILE_OR_RUN", help="an .npz, an .npy, a table or a run's folder"
    )
    parser.add_argument("--val", metavar="FILE", help="validation scores, on which the temperature is fitted")
    add_shared_options(parser)
    parser.add_argument(
        "--plot", type=user_path, metavar="OUT.png", help="draw reliability diagrams (or .svg, .pdf)"
    )
    parser.add_argument(
        "--save-probabilities",
        type=user_path,
        metavar="OUT.npz",
        help="write the test rows' calibrated probabilities (or .npy, .csv)",
    )
    args = parser.parse_args(argv)
    return exit_status(lambda: _calibrate(args))


def _calibrate(args: argparse.Namespace) -> None:
    checks.check_num_bins(args.bins)
    sources = (args.predictions, args.labels, args.val, args.val_labels)
    inputs = [str(judging.single_source(source)) for source in sources if source is not None]
    if args.plot:
        outputs.check_output(args.plot, outputs.PLOT_SUFFIXES, inputs)
    if args.save_probabilities:
        outputs.check_output(args.save_probabilities, writing.PROBABILITY_SUFFIXES, inputs)
    model = judging.load_model(*sources, Hints(**hint_keywords(args)))
    if args.save_probabilities and model.val is None:
        raise UserError(
            " ".join(["There are no calibrated probabilities to save.", *model.warnings, _advice(model)])
        )

    summary = judging.report(model, args.bins)
    context = "\n".join(model.assumed if model.val is not None else [*model.assumed, _advice(model)])
    if args.json:
        console.note(context)
    print(
        json.dumps(summary, indent=2) if args.json else f"{printable(context)}\n\n{format_summary(summary)}"
    )
    for warning in summary["warnings"]:
        console.warn(warning)

    if args.plot:
        from mitjax.calibration import plots  # Matplotlib takes half a second to import.

        figure = plots.reliability_figure(model.test, summary["temperature"], args.bins)
        write_atomically(args.plot, plots.render(figure, args.plot.suffix[1:].lower()))
        console.note(f"Wrote {args.plot}.")
    if args.save_probabilities and isinstance(model.test, Predictions):
        writing.save_probabilities(
            args.save_probabilities, model.test, summary["temperature"], model.class_names, model.ids
        )
        console.note(f"Wrote {args.save_probabilities}.")


def _advice(model: ModelPredictions) -> str:
    if not isinstance(model.test, Predictions):
        return "For NLL, Brier and a temperature, save every class's score, and validation rows for --val."
    return "For a temperature and the scaled figures, give validation rows with --val, or as `val_logits`."
