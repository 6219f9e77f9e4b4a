"""Which held-out images several runs have in common. Labels cannot tell: any draw gives much the same."""

import collections
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from mitjax.data import copies
from mitjax.errors import UserError
from mitjax.runs.stored import StoredRun


def have_same_draw(one: StoredRun, other: StoredRun, split: str) -> bool:
    """Whether their files alone show that they have the same rows."""
    draws = {
        (run.results.get("data_fingerprint"), run.identity.get("data.split_seed")) for run in (one, other)
    }
    return len(draws) == 1 and np.array_equal(one.splits[split].labels, other.splits[split].labels)


def common_rows(runs: Sequence[StoredRun], split: str) -> list[np.ndarray]:
    """Each run's rows of the images that all have under one label, in the first run's order.

    Images go by their content. A released run without a record needs its data for that.
    """
    signatures = [run.signatures(split) for run in runs]
    rows = _matched(runs, split, [each["digest"].tolist() for each in signatures])
    if len(rows[0]) < min(map(len, signatures)):  # Some may have been saved again, or at another size.
        originals = copies.find_originals(np.concatenate(signatures))
        parts = np.split(originals, np.cumsum([len(each) for each in signatures[:-1]]))
        near = _matched(runs, split, [each.tolist() for each in parts])
        return near if len(near[0]) > len(rows[0]) else rows
    return rows


def common_test_rows(runs: Sequence[StoredRun]) -> list[np.ndarray] | None:
    """As `common_rows`, or by the files' names if data is missing. None if the runs have the same rows."""
    first, tests = runs[0], [run.splits["test"] for run in runs]
    if all(have_same_draw(first, run, "test") for run in runs):
        return None
    # The releases drew by row, so the same seed and labels gave the same rows, at any size of the images.
    draws = {
        (run.identity.get("data.split_seed"), test.labels.tobytes(), str(test.ids))
        for run, test in zip(runs, tests, strict=True)
    }
    if len(draws) == 1 and not any(run.lineage for run in runs):
        return None
    try:
        rows = common_rows(runs, "test")
    except UserError as error:
        if not all(test.ids for test in tests):
            raise UserError(
                f"The runs differ in their data or splits, so their test images must be matched. {error}"
            ) from error
        rows = _matched(runs, "test", [test.ids or () for test in tests])
    if not len(rows[0]):
        raise UserError(
            f"{first} and {runs[-1]} have no test image in common. Score both on one set of new images with "
            "`mitjax evaluate RUN --data NAME=PATH --save DIR`, and compare the saved files."
        )
    return rows


def _matched(runs: Sequence[StoredRun], split: str, keys: Sequence[Iterable[Hashable]]) -> list[np.ndarray]:
    """A key that repeats is matched in turn."""
    places = []
    for run, own in zip(runs, keys, strict=True):
        names, counts = run.class_names, collections.Counter[Hashable]()
        place: dict[Hashable, int] = {}
        for row, (key, label) in enumerate(zip(own, run.splits[split].labels, strict=True)):
            counts[labelled := (key, names[label])] += 1
            place[labelled, counts[labelled]] = row
        places.append(place)
    shared = [key for key in places[0] if all(key in each for each in places)]
    return [np.array([each[key] for key in shared], int) for each in places]
