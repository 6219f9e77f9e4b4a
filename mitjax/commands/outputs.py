"""Checks the name of a file that a command is asked to write."""

import os
from collections.abc import Sequence
from pathlib import Path

from mitjax.errors import UserError
from mitjax.predictions.load import as_path
from mitjax.runs.folder import EVALUATIONS, RELIABILITY, RUN_FILES, RunFolder

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_output(
    path: Path, suffixes: Sequence[str], inputs: Sequence[str], may_create: bool = False
) -> None:
    """Refuses, before the work starts, a path that could not or must not be written.

    With `may_create`, the caller creates the file's folder if that is missing.
    """
    try:
        for source in map(as_path, inputs):
            if isinstance(source, Path) and path.exists() and source.exists() and path.samefile(source):
                raise UserError(
                    f"{path} is one of the inputs, and would be overwritten. Choose another name."
                )
        if path.suffix.lower() not in suffixes:
            raise UserError(
                f"The name {path} does not say which format to write. End it in {', '.join(suffixes)}."
            )
        if path.is_dir():
            raise UserError(f"{path} is a folder. Give a file's name.")
        if path.exists() and _is_a_runs_record(path.resolve()):
            raise UserError(f"{path} belongs to a run, and would be overwritten. Choose another name.")
        if may_create:
            check_folder(path.parent)
        elif not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise UserError(
                f"The folder {path.parent} is missing or read-only. Create it, or choose another."
            )
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another name.") from error


def _is_a_runs_record(path: Path) -> bool:
    """All but its diagram, which can be drawn again."""
    if path.parent.name == EVALUATIONS:
        return RunFolder(path.parent.parent).holds_run()
    return path.name in RUN_FILES and path.name != RELIABILITY and RunFolder(path.parent).is_finished()


def check_folder(path: Path) -> None:
    """For a folder that is created if it is missing."""
    nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(
            f"Cannot write into {path}: {nearest} is a file, or read-only. Choose another folder."
        )
