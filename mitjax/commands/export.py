"""Write a finished run's model as ONNX, with its calibrator inside, or as safetensors for PyTorch."""

import argparse
import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mitjax import console
from mitjax.commands.common import make_parser
from mitjax.errors import UserError
from mitjax.exit_status import exit_status
from mitjax.export import script
from mitjax.outputs import Output, Outputs
from mitjax.predictions.fitted_calibrator import FittedCalibrator, open_calibrator
from mitjax.runs.stored import StoredRun

if TYPE_CHECKING:
    from mitjax.runs.trained import Run


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("export", __doc__, "mitjax export runs/pets --out pets.onnx")
    parser.add_argument(
        "run", metavar="RUN", help="a finished run's folder; the code of a run's own model is run"
    )
    parser.add_argument(
        "--out",
        required=True,
        metavar="MODEL.onnx",
        help="or MODEL.safetensors, which gets a config.json beside it",
    )
    parser.add_argument(
        "--calibrator",
        metavar="FILE.json",
        help="from `mitjax calibrate --save`, in place of the run's temperature",
    )
    parser.add_argument(
        "--script", metavar="FILE.py", help="also write a script that serves the ONNX model without mitjax"
    )
    arguments = parser.parse_args(argv)
    return exit_status(lambda: _export(arguments))


def _export(arguments: argparse.Namespace) -> None:
    stored = StoredRun.open(arguments.run)
    calibrator = None if arguments.calibrator is None else open_calibrator(arguments.calibrator)
    outputs = Outputs([arguments.run, arguments.calibrator])
    # Safetensors need a folder of their own, so that one is created.
    is_safetensors = arguments.out.lower().endswith(".safetensors")
    out = outputs.claim(arguments.out, (".onnx", ".safetensors"), may_create_folder=is_safetensors)
    script_out = None
    if arguments.script is not None:
        if is_safetensors or not arguments.script.endswith(".py"):
            raise UserError("--script writes Python that serves ONNX. End it in .py, and --out in .onnx.")
        # Unlike a model, a .py file may well be the user's own work.
        script_out = outputs.claim(arguments.script, is_ours=script.is_script)
    # JAX loads only now, so that mistakes are answered quickly.
    if is_safetensors:
        _to_safetensors(outputs, out, stored, calibrator)
    else:
        _to_onnx(out, script_out, stored, calibrator)


def _to_onnx(
    out: Output, script_out: Output | None, stored: StoredRun, calibrator: FittedCalibrator | None
) -> None:
    try:
        for package in ("onnx", "onnxruntime"):
            importlib.import_module(package)
    except ImportError as error:
        raise UserError(
            f"Exporting to ONNX needs the extra `onnx` ({error}). Install it: pip install 'mitjax[onnx]', "
            "or pip install onnx onnxruntime."
        ) from error
    from mitjax.export import onnx_file

    run = _open(stored, calibrator)
    check = onnx_file.write(out, run, script_out)
    size, is_exact = run.image_size, stored.config.dtype == "float32"
    console.note(
        f"Wrote {out}: from `{onnx_file.INPUT}`, uint8 [N, {size}, {size}, 3], to "
        f"{', '.join(f'`{name}`' for name in check.outputs)}, calibrated by `{run.calibrator.method}`.\n"
        f"On {sum(onnx_file.CHECKED_BATCHES)} made-up image files, ONNX Runtime's probabilities are within "
        f"{check.from_float32:.1e} of the run's{'' if is_exact else ' in float32'}."
    )
    if script_out:
        console.note(f"Wrote {script_out}, which needs only: pip install onnxruntime numpy pillow")
    if not is_exact:
        console.warn(
            f"The export computes in float32, and the run itself in {stored.config.dtype}. That rounding "
            f"moved the probabilities of those images by up to {check.from_run:.1e}."
        )


def _to_safetensors(
    outputs: Outputs, out: Output, stored: StoredRun, calibrator: FittedCalibrator | None
) -> None:
    from mitjax.export import safetensors_files

    files = safetensors_files.claim(outputs, out, stored)
    warnings = safetensors_files.write(files, _open(stored, calibrator))
    console.note(
        f"Wrote {out} and its config.json. The network gives logits; the calibrator is in config.json.\n"
        "Give another library's preprocessing only upright, opaque images of 8 bits."
    )
    for warning in warnings:
        console.warn(warning)


def _open(stored: StoredRun, calibrator: FittedCalibrator | None) -> "Run":
    from mitjax.runs.trained import Run

    run = Run(stored, calibrator)
    for warning in run.warnings:
        console.warn(warning)
    return run
