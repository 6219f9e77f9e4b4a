"""`mitjax COMMAND ...`"""

import importlib
import sys
from collections.abc import Sequence

from mitjax import console
from mitjax.commands.common import replace_closed_streams
from mitjax.errors import unknown
from mitjax.version import __version__

# Each is a module of this package, imported only when it is run.
_COMMANDS = {
    "train": "train a classifier, fit its temperature and report",
    "calibrate": "tell whether saved predictions are calibrated, and fit a calibrator",
    "apply": "apply a saved calibrator to new scores",
    "compare": "tell whether one model really beats another",
    "predict": "label images with a trained run, with calibrated confidence",
    "evaluate": "score runs on other, corrupted or unknown images, alone or as an ensemble",
    "export": "write a trained run as ONNX or safetensors, to serve it without mitjax",
    "plan": "compile a training step for GPUs or TPUs, and tell whether it fits",
    "sweep": "train a grid of methods, backbones and seeds",
    "report": "draw the paper's tables and figures from a folder of runs",
}


def _usage() -> str:
    commands = "\n".join(f"  {name:<10} {purpose}" for name, purpose in _COMMANDS.items())
    return (
        f"usage: mitjax COMMAND [--help] ...\n\ncommands:\n{commands}\n\n"
        "example:\n  mitjax train --config=configs/digits.py:mit_a"
    )


def main(argv: Sequence[str] | None = None) -> int:
    replace_closed_streams()
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else _usage())
        return 0
    if command not in _COMMANDS:
        console.note(f"error: {unknown('command', command, _COMMANDS)}")
        return 2
    return importlib.import_module(f"mitjax.commands.{command}").main(arguments)
