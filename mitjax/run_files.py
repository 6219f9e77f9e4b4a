"""The names in a run's folder, and whether a path is one of them. `docs/config.md` describes the files."""

import json
import os
from pathlib import Path

CONFIG = "config.json"
EPOCH_LOG = "metrics.jsonl"
EVENTS = "events.out.tfevents.mitjax"
CHECKPOINTS = "checkpoints"
LOGITS = "logits.npz"
RELIABILITY = "reliability.png"
RESULTS = "results.json"
SPLITS = "splits.csv"
LINEAGE = "lineage.npz"
EVALUATIONS = "evaluations"
MODEL_CODE = "model_code.py"
MODEL_IMPORTS = "model_imports.zip"
ASSUMED_CODE = "assumed_code.json"
LOCK = ".lock"
DIGEST = "digest.json"  # stands for the logits, in a copy that `report --keep` made

PARTS = (
    CONFIG,
    EPOCH_LOG,
    EVENTS,
    CHECKPOINTS,
    LOGITS,
    RELIABILITY,
    RESULTS,
    SPLITS,
    LINEAGE,
    EVALUATIONS,
    MODEL_CODE,
    MODEL_IMPORTS,
    ASSUMED_CODE,
    DIGEST,
)

_MAX_RECORD_BYTES = 2**28


def run_that_owns(path: Path) -> Path | None:
    """The folder of the run in which this absolute path is a part, or would become one.

    Other files in that folder, such as a calibrator that was saved there, are the user's.
    """
    for part in (path, *path.parents):
        # Some disks ignore letter case.
        if part.name.casefold() in PARTS and is_run(part.parent):
            return part.parent
        # A run may link to checkpoints on another disk.
        if _is_checkpoint(part):
            return part
    return None


def is_run(folder: Path) -> bool:
    """Any one sign is enough, since a run may be stopped or damaged. Other programs use the same names."""
    return (
        _is_record(folder / CONFIG)
        # On its own, results.json may be what a user kept of `train --json`.
        or (_is_record(folder / RESULTS) and any((folder / name).exists() for name in (LOGITS, DIGEST)))
        or os.path.lexists(folder / EVENTS)
        or any(map(_is_checkpoint, (folder / CHECKPOINTS).glob("*")))
    )


def _is_checkpoint(folder: Path) -> bool:
    return folder.name.isdecimal() and (folder / "state").is_dir() and (folder / "progress.json").is_file()


def _is_record(file: Path) -> bool:
    if not file.is_file() or file.stat().st_size > _MAX_RECORD_BYTES:
        return False
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        return False
    # A saved calibrator has a version too, and also names its format.
    return isinstance(content, dict) and "format_version" in content and "format" not in content
