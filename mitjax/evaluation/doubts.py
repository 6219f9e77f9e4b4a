"""Reasons to distrust an evaluation's figures."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mitjax.calibration.policy import Policy
from mitjax.config.defaults import IMAGENET
from mitjax.data.named_sets import ImageSet
from mitjax.data.quality import MIN_VAL_SIZE
from mitjax.data.sources.layout import split_of
from mitjax.evaluation.members import Member, fingerprint
from mitjax.evaluation.request import Request

_SAME_LOGIT, _COMPARED_CLASSES = 5e-5, 8


def about_the_calibrator(request: Request, members: Sequence[Member], policy: Policy | None) -> Iterator[str]:
    if request.calibrator:
        yield from request.calibrator.warnings
        if request.calibrator.inputs.run not in (None, fingerprint(members, request.mixup_inference)):
            yield (
                "The calibrator was fitted on other logits than these, so its confidences and guarantees do "
                "not hold. Write them with --save DIR, and fit one with "
                "`mitjax calibrate DIR/NAME.npz --save`."
            )
    elif len(members) == 1 and not request.mixup_inference:
        yield from members[0].run.warnings
    elif policy is None:
        yield "The runs had no validation images, so there is no temperature: the confidences are unscaled."
    else:
        yield from policy.warnings
        if policy.n_fit < MIN_VAL_SIZE:
            yield (
                f"The validation set of {policy.n_fit} images is too small to fit a temperature, so the "
                f"confidences may be far off. Train with {MIN_VAL_SIZE} or more."
            )


def about_a_set(
    name: str, path: Path, found: ImageSet, logits: np.ndarray, val_logits: np.ndarray, member: Member
) -> Iterator[str]:
    yield from (f"The set {name!r}: {warning}" for warning in found.warnings)
    if found.classes is None:
        return
    if _lies_in_training_data(path, found, member) or _repeats(logits, val_logits):
        yield (
            f"The set {name!r} holds images that trained or calibrated the model, so its figures look too "
            "good. Leave --data out for the run's own test split."
        )


def _lies_in_training_data(path: Path, found: ImageSet, member: Member) -> bool:
    trained_on = member.config.data.path
    if not trained_on or not path.resolve().is_relative_to(root := Path(trained_on).resolve()):
        return False
    splits = {found.split, *map(split_of, path.resolve().relative_to(root).parts)} - {None}
    # An ImageNet run is tested on the folder `val`.
    is_tested_on_val = member.test.ids and split_of(member.test.ids[0].split("/")[0]) == "val"
    tested = "val" if member.config.data.name == IMAGENET and is_tested_on_val else "test"
    return tested not in splits and (bool(splits) or path.resolve() == root)


def _repeats(logits: np.ndarray, val_logits: np.ndarray) -> bool:
    """Whether most validation images are in the set, wherever it lies: they have the same logits."""
    from scipy.spatial import KDTree  # Slow to import.

    distinct = np.unique(val_logits[:, :_COMPARED_CLASSES].round(3), axis=0, return_index=True)[1]
    if len(distinct) < 10:
        return False
    tree = KDTree(np.nan_to_num(logits[:, :_COMPARED_CLASSES], neginf=-1e9))
    sought = np.nan_to_num(val_logits[distinct, :_COMPARED_CLASSES], neginf=-1e9)
    return bool(np.isfinite(tree.query(sought, p=np.inf, distance_upper_bound=_SAME_LOGIT)[0]).mean() > 0.8)
