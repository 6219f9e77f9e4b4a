"""Runs mitjax's commands on the study's finished runs, and adds what the tables need to results.tar.xz.

What the archive holds already is kept, so the runs can be trained and measured on different days. Only the
seeds of an ensemble must be there together.
"""

import argparse
import dataclasses
import json
import statistics
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from parts import ARCHIVE, LONG, MAIN_METHODS, MAX_ERROR, NUM_SEEDS, PARTNERS, QUICK, QUICK_METHODS, mitjax

from mitjax.calibration.bins import NUM_BINS
from mitjax.calibration.intervals import resample_after
from mitjax.calibration.policy import PolicyOptions, fit_policy
from mitjax.files import atomically
from mitjax.predictions.reader import load
from mitjax.reporting.digest import Digest

_METRICS = ("accuracy", "ece", "calibrated_ece", "calibrated_nll")
Figures = dict[str, Any]


def answer(*arguments: object) -> Figures:
    return json.loads(mitjax(*arguments, "--json"))


def digest(predictions: Path) -> Figures:
    """The resampled figures from which `compare` makes its intervals. They are far smaller than the file."""
    model = load(str(predictions))
    return Digest.of(model.test, model.val).to_json()


def after_auto(run: Path) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "auto.npz")
        auto = answer("calibrate", run, "--calibrator=auto", "--save-probabilities", file)
        return {
            "calibrator": auto["calibrator"],
            "auto_ece": auto["calibrated_ece"],
            "auto_nll": auto["calibrated_nll"],
            "digest_after_auto": digest(file),
        }


def refitting_auto(run: Path) -> Figures:
    """As `compare --calibrator auto` resamples it. With so many test rows, the fit's own noise matters."""
    model = load(str(run / "logits.npz"))
    policy = fit_policy(model.val, PolicyOptions("auto"))
    estimates = resample_after(policy, model.test, model.val, NUM_BINS)
    found = dataclasses.replace(Digest.of(model.test, None), estimates=estimates)
    return {"calibrator": policy.method, "digest": found.to_json()}


def under_stress(run: Path, unknown: str) -> Figures:
    rule = answer("calibrate", run, f"--max-error={MAX_ERROR}")["abstention"]
    shifted = answer("evaluate", run, "--corruptions", unknown)
    severities = shifted["corruptions"]["by_severity"]
    return {
        **after_auto(run),
        "aurc": json.loads((run / "results.json").read_text())["calibrated_aurc"],
        "accepted": rule.get("accepted", 0.0),
        "error_when_accepted": rule.get("error"),
        "auroc": shifted["unknown"]["cifar100"]["auroc"],
    } | {f"corrupted_{key}": statistics.fmean(each[key] for each in severities) for key in _METRICS}


def evaluated(runs: Path, *flags: str) -> Figures:
    """Of one run, or of a folder of seeds as an ensemble."""
    with tempfile.TemporaryDirectory() as scratch:
        found = answer("evaluate", runs, *flags, "--save", scratch)
        separation = {"auroc": found["unknown"]["cifar100"]["auroc"]} if found["unknown"] else {}
        figures = {key: found["sets"]["test"][key] for key in _METRICS}
        return figures | separation | {"digest": digest(Path(scratch, "test.npz"))}


def measurements(runs: Path, unknown: str) -> Iterator[tuple[Path, Callable[[], Figures]]]:
    """Each file that the finished runs allow for, and how it is made."""

    def finished(pattern: str) -> list[Path]:
        return sorted(results.parent for results in runs.glob(f"{pattern}/*/results.json"))

    for run in finished(f"{QUICK}/*"):
        yield run / "figures.json", partial(under_stress, run, unknown)
    for run in finished(f"{LONG}/*"):
        yield run / "auto.json", partial(refitting_auto, run)
    for part, methods, flags in ((QUICK, QUICK_METHODS, [unknown]), (LONG, MAIN_METHODS, [])):
        for method in methods:
            if len(finished(f"{part}/{method}")) == NUM_SEEDS:
                yield runs / part / method / "ensemble.json", partial(evaluated, runs / part / method, *flags)
    for run in finished(f"{LONG}/mixup_1.0"):
        for count in PARTNERS if run.name == "seed0" else PARTNERS[:1]:
            yield run / f"partners{count}.json", partial(evaluated, run, f"--mixup-inference={count}")


def _is_worth_keeping(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """An evaluation has hundreds of kilobytes, of which the other files hold what the tables show."""
    if "evaluations" in member.name:
        return None
    return member.replace(uname="", gname="", uid=0, gid=0, mtime=0, deep=False)


def _pack(kept: str) -> None:
    with atomically(ARCHIVE) as partial_file, tarfile.open(partial_file, "w:xz") as archive:
        archive.add(kept, ".", filter=_is_worth_keeping)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the --workdir of the study's sweeps")
    parser.add_argument("--unknown", type=Path, help="CIFAR-100's test images, which the quick runs need")
    options = parser.parse_args()
    if (options.runs / QUICK).exists() and not options.unknown:
        parser.error("the quick runs need --unknown")
    with tempfile.TemporaryDirectory() as kept:
        if ARCHIVE.exists():
            with tarfile.open(ARCHIVE) as archive:
                archive.extractall(kept, filter="data")
        mitjax("report", options.runs, "--keep", kept)
        try:
            for path, measure in measurements(options.runs, f"--unknown=cifar100={options.unknown}"):
                if not (file := Path(kept, path.relative_to(options.runs))).exists():
                    file.write_text(json.dumps(measure()))
        finally:  # What Ctrl-C leaves undone is made next time.
            _pack(kept)


if __name__ == "__main__":
    main()
