"""Write a finished run's model as ONNX, with its calibrator inside, or as safetensors for PyTorch."""

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mitjax import console
from mitjax.commands import outputs
from mitjax.commands.common import make_parser
from mitjax.errors import UserError
from mitjax.exit_status import exit_status
from mitjax.files import user_path
from mitjax.predictions.fitted import FittedCalibrator, open_calibrator
from mitjax.runs.folder import RunFolder

if TYPE_CHECKING:
    from mitjax.export.network import Network
    from mitjax.runs.trained import Run


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser("export", __doc__, "mitjax export runs/pets --out pets.onnx")
    parser.add_argument(
        "run", metavar="RUN", help="a finished run's folder; the code of a run's own model is run"
    )
    parser.add_argument(
        "--out",
        type=user_path,
        required=True,
        metavar="MODEL.onnx",
        help="or MODEL.safetensors, which gets a config.json beside it",
    )
    parser.add_argument(
        "--calibrator",
        metavar="FILE.json",
        help="from `mitjax calibrate --save`, in place of the run's temperature",
    )
    arguments = parser.parse_args(argv)
    return exit_status(lambda: _export(arguments))


def _export(arguments: argparse.Namespace) -> None:
    writers = {".onnx": _to_onnx, ".safetensors": _to_safetensors}
    folder = RunFolder(arguments.run)
    folder.read_results()
    calibrator = None if arguments.calibrator is None else open_calibrator(arguments.calibrator)
    suffix, inputs = arguments.out.suffix.lower(), [arguments.calibrator] if calibrator else []
    # Safetensors need a folder of their own, so that one is created.
    outputs.check_output(arguments.out, list(writers), inputs, may_create=suffix == ".safetensors")
    # JAX loads only now, so that mistakes are answered quickly.
    writers[suffix](arguments.out, folder, calibrator)


def _to_onnx(path: Path, folder: RunFolder, calibrator: FittedCalibrator | None) -> None:
    try:
        for package in ("onnx", "onnxruntime"):
            importlib.import_module(package)
    except ImportError as error:
        raise UserError(
            f"Exporting to ONNX needs the extra `onnx` ({error}). Install it: pip install 'mitjax[onnx]', "
            "or pip install onnx onnxruntime."
        ) from error
    from mitjax.export import onnx_file

    run, network = _open(folder, calibrator)
    check = onnx_file.write(path, run, network)
    size, is_exact = run.image_size, network.config.dtype == "float32"
    console.note(
        f"Wrote {path}: from `{onnx_file.INPUT}`, uint8 [N, {size}, {size}, 3], to "
        f"{', '.join(f'`{name}`' for name in check.outputs)}, calibrated by `{run.calibrator.method}`.\n"
        f"On {sum(onnx_file.CHECKED_BATCHES)} made-up images, ONNX Runtime's probabilities are within "
        f"{check.from_float32:.1e} of the run's{'' if is_exact else ' in float32'}."
    )
    if not is_exact:
        console.warn(
            f"The export computes in float32, and the run itself in {network.config.dtype}. That rounding "
            f"moved the probabilities of those images by up to {check.from_run:.1e}."
        )


def _to_safetensors(path: Path, folder: RunFolder, calibrator: FittedCalibrator | None) -> None:
    from mitjax.export import safetensors_files

    safetensors_files.check_model(folder)
    safetensors_files.check_folder_is_free(path)
    run, network = _open(folder, calibrator)
    warning = safetensors_files.write(path, run, network)
    console.note(
        f"Wrote {path} and its config.json. The network gives logits; the calibrator is in config.json."
    )
    if warning:
        console.warn(warning)


def _open(folder: RunFolder, calibrator: FittedCalibrator | None) -> tuple["Run", "Network"]:
    from mitjax.export.network import float32_network
    from mitjax.runs.trained import open_run

    run = open_run(str(folder), calibrator)
    for warning in run.warnings:
        console.warn(warning)
    return run, float32_network(folder, run)
