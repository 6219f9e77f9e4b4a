"""Runs mitjax's commands on the study's finished runs, and adds what the tables need to results.tar.xz.

What the archive holds already is kept, so the runs can be trained and measured on different days. Until a
method has all its seeds, waiting/ holds the logits that their ensemble will need.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mitjax.calibration.metrics import separation
from mitjax.calibration.predictions import from_logits
from mitjax.evaluation.ensemble import average
from mitjax.predictions.reader import load
from mitjax.reporting.digest import Digest

ARCHIVE = Path(__file__).with_name("results.tar.xz")
WAITING = ARCHIVE.with_name("waiting")
QUICK = "cifar10_fast/quicknet"
METHODS = ("erm", "mixup_1.0", "mit_a", "mit_a_paired")
NUM_SEEDS = 3
MAX_ERROR = 0.02
_METRICS = ("accuracy", "ece", "calibrated_ece", "calibrated_nll")
_LOGITS, _LABELS = ("val_logits", "test_logits"), ("val_labels", "test_labels")


def mitjax(*arguments: object) -> str:
    command = [sys.executable, "-m", "mitjax", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def digest(predictions: Path) -> dict[str, Any]:
    """The resampled figures from which `compare` makes its intervals. They are far smaller than the file."""
    model = load(str(predictions))
    return Digest.of(model.test, model.val).to_json()


class Study:
    def __init__(self, runs: Path, unknown: Path) -> None:
        self.unknown = "--unknown", f"cifar100={unknown}"
        self.answers = runs / ".measured"

    def ask(self, name: str, *arguments: object) -> dict[str, Any]:
        """A command's answer is saved, so that a script that was stopped repeats nothing."""
        saved = self.answers / f"{name}.json"
        if not saved.exists():
            saved.parent.mkdir(parents=True, exist_ok=True)
            saved.write_text(mitjax(*arguments, "--json"))
        return json.loads(saved.read_text())

    def one_run(self, run: Path) -> dict[str, Any]:
        name = f"{run.parent.name}-{run.name}"
        probabilities = self.answers / f"{name}.npz"
        flags = "--calibrator=auto", "--save-probabilities", probabilities
        auto = self.ask(f"{name}-auto", "calibrate", run, *flags)
        rule = self.ask(f"{name}-abstention", "calibrate", run, f"--max-error={MAX_ERROR}")["abstention"]
        shifted = self.ask(f"{name}-shift", "evaluate", run, "--corruptions", *self.unknown)
        severities = shifted["corruptions"]["by_severity"]
        return {
            "calibrator": auto["calibrator"],
            "auto_ece": auto["calibrated_ece"],
            "auto_nll": auto["calibrated_nll"],
            "aurc": json.loads((run / "results.json").read_text())["calibrated_aurc"],
            "accepted": rule.get("accepted", 0.0),
            "error_when_accepted": rule.get("error"),
            "auroc": shifted["unknown"]["cifar100"]["auroc"],
            "digest_after_auto": digest(probabilities),
        } | {f"corrupted_{key}": statistics.fmean(each[key] for each in severities) for key in _METRICS}

    def logits(self, run: Path) -> dict[str, Any]:
        name = f"{run.parent.name}-{run.name}"
        self.ask(f"{name}-logits", "evaluate", run, *self.unknown, "--save", self.answers / name)
        known, unknown = (np.load(self.answers / name / f"{each}.npz") for each in ("test", "cifar100"))
        return {key: known[key] for key in (*_LOGITS, *_LABELS)} | {"unknown": unknown["test_logits"]}

    def ensemble(self, method: str, seeds: Sequence[Path]) -> dict[str, Any]:
        """What `mitjax evaluate` gives for the seeds together, without needing their networks."""
        members = list(map(np.load, seeds))
        arrays: dict[str, Any] = {key: average([each[key] for each in members]) for key in _LOGITS}
        np.savez(file := self.answers / f"{method}.npz", **arrays, **{k: members[0][k] for k in _LABELS})
        found = self.ask(f"{method}-ensemble", "calibrate", file)
        confidences = (
            from_logits(logits, np.zeros(len(logits), int)).confidence_at(found["temperature"])
            for logits in (arrays["test_logits"], average([each["unknown"] for each in members]))
        )
        return {key: found[key] for key in _METRICS} | {
            "auroc": separation(*confidences)["auroc"],
            "digest": digest(file),
        }


def _is_worth_keeping(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """An evaluation has hundreds of kilobytes, of which figures.json holds what the tables show."""
    if "evaluations" in member.name:
        return None
    return member.replace(uname="", gname="", uid=0, gid=0, mtime=0, deep=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the --workdir of the study's sweeps")
    parser.add_argument("unknown", type=Path, help="a folder or an archive of CIFAR-100's test images")
    options = parser.parse_args()
    study = Study(options.runs, options.unknown)
    with tempfile.TemporaryDirectory() as kept:
        if ARCHIVE.exists():
            with tarfile.open(ARCHIVE) as archive:
                archive.extractall(kept, filter="data")
        mitjax("report", options.runs, "--keep", kept)
        WAITING.mkdir(exist_ok=True)
        for run in sorted(results.parent for results in options.runs.glob(f"{QUICK}/*/*/results.json")):
            figures = Path(kept, run.relative_to(options.runs), "figures.json")
            if not figures.exists():
                figures.write_text(json.dumps(study.one_run(run)))
                np.savez_compressed(WAITING / f"{run.parent.name}-{run.name}.npz", **study.logits(run))
        used = []
        for method in METHODS:
            if len(seeds := sorted(WAITING.glob(f"{method}-seed*.npz"))) == NUM_SEEDS:
                Path(kept, QUICK, method, "ensemble.json").write_text(
                    json.dumps(study.ensemble(method, seeds))
                )
                used += seeds
        with tarfile.open(partial := ARCHIVE.with_suffix(".partial"), "w:xz") as archive:
            archive.add(kept, ".", filter=_is_worth_keeping)
        partial.replace(ARCHIVE)
    for file in used:
        file.unlink()


if __name__ == "__main__":
    main()
