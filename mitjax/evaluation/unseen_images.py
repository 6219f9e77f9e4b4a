"""The images of a set that are new to the runs. The others would make the figures look too good."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mitjax.calibration.repeats import mostly_among
from mitjax.data import copies
from mitjax.data.evaluation_set import ImageSet
from mitjax.data.image_list import ImageList
from mitjax.data.lineage import Lineage
from mitjax.errors import UserError
from mitjax.runs.ancestry import lineage_of
from mitjax.runs.trained import BATCH_SIZES, Run
from mitjax.text import shortlist


class UnseenImages(NamedTuple):
    """Of each set: the images that remain, their numbers as in `SplitLogits`, and how many were left out.

    `records` know the remaining ones again.
    """

    sets: dict[str, ImageSet]
    relatives: dict[str, np.ndarray]
    left_out: dict[str, int]
    warnings: list[str]
    records: dict[str, Lineage]


def unseen_images(
    sets: Mapping[str, ImageSet], members: Sequence[Run], fitted_on: Lineage | None
) -> UnseenImages:
    """`fitted_on` has the images of a calibrator that was fitted on others than the runs' own."""
    found = UnseenImages({}, {}, {}, [], {})
    # Seeds of one model have seen the same images.
    distinct = {
        (
            run.results.get("data_fingerprint"),
            run.stored.config.data.split_seed,
            run.stored.config.data.train_limit,
            run.stored.config.model.fingerprint,
        ): run
        for run in members
    }
    lineages = [_lineage(run, sets, found.warnings) for run in distinct.values() if sets]
    lineages += [fitted_on] if fitted_on else []
    for name, whole in sets.items():
        signatures = copies.read_signatures(whole.originals, members[0].decoding)
        keys = copies.group_keys(whole.groups)
        known = [lineage.recognise(signatures, keys) for lineage in lineages]
        if whole.classes and not whole.groups and any(lineage.has_groups for lineage in lineages):
            found.warnings.append(
                f"The set {name!r} is no table with the run's data.group_column. If it has new images of "
                "groups that were trained on, its figures look too good."
            )
        is_seen = np.zeros(whole.size, bool)
        for uses in known:
            is_seen |= uses.trained | uses.validated
        seen, rows = np.flatnonzero(is_seen), np.flatnonzero(~is_seen)
        examples = shortlist([whole.originals.names[row] for row in seen.tolist()], 3)
        related = "are copies of such images" + " or in their groups" * bool(whole.groups)
        problem = (
            f"{len(seen):,} of the {whole.size:,} images of the set {name!r} trained or calibrated the "
            f"model, or {related}: {examples}."
        )
        if not len(rows):
            renaming = " If other groups have the same names, rename them." * bool(whole.groups)
            raise UserError(
                f"{problem}\nGive other images, or leave --data out for the run's own test split.{renaming}"
            )
        if len(seen):
            found.warnings.append(f"{problem} They are left out of the figures.")
        originals = known[0].originals
        relatives = copies.connected(whole.size, copies.with_firsts(originals), copies.with_firsts(keys))
        found.sets[name], found.relatives[name] = _subset(whole, rows), relatives[rows]
        found.left_out[name] = len(seen)
        found.records[name] = Lineage.of_set(
            signatures[rows], originals[rows], keys[rows] if len(keys) else keys
        )
    return found


def _lineage(run: Run, sets: Mapping[str, ImageSet], warnings: list[str]) -> Lineage:
    """As much of it as can be known. A released run must stay usable without its data."""
    stored, cause = run.stored, "It started from weights whose images are not known."
    try:
        if not (lineage := lineage_of(stored)).has_gap:
            return lineage
    except UserError as error:
        cause = str(error)
        try:
            lineage = Lineage.of(stored.dataset, None)
        except UserError:
            _refuse_its_own_data(run, sets, cause)
            lineage = Lineage.unknown()
    warnings.append(
        f"Not all images that trained {stored} are known, so the sets may hold some, and their figures may "
        f"look too good. {cause}"
    )
    return lineage


def _refuse_its_own_data(run: Run, sets: Mapping[str, ImageSet], cause: str) -> None:
    """The run's validation logits give away a set that is its data, even if that was moved or added to."""
    for name, whole in sets.items():
        pixels = whole.at(run.image_size, run.decoding)
        batches = np.array_split(np.arange(whole.size), math.ceil(whole.size / BATCH_SIZES[-1]))
        logits = np.concatenate([run.logits(list(pixels.images(rows))) for rows in batches])
        if mostly_among(run.stored.splits["val"].logits, logits):
            raise UserError(
                f"The set {name!r} holds the validation images of {run.stored}, and so probably its training "
                f"images, which cannot be told from new ones. {cause}\n"
                "Give only new images, or put the run's data back as it was."
            )


def _subset(whole: ImageSet, rows: np.ndarray) -> ImageSet:
    def taken(values: Sequence[str] | None) -> list[str] | None:
        return None if values is None else [values[row] for row in rows]

    names, original = whole.originals.names, whole.originals.original
    originals = ImageList([names[row] for row in rows], lambda row: original(int(rows[row])))
    classes, ids, groups = taken(whole.classes), taken(whole.ids), taken(whole.groups or None) or ()
    return dataclasses.replace(whole, originals=originals, classes=classes, ids=ids, groups=groups)
