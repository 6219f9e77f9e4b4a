"""The runs that are evaluated together, and their logits on each set, plain or by mixup inference."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import numpy as np

from mitjax.calibration.predictions import log_softmax
from mitjax.data import mapped
from mitjax.data.evaluation_set import ImageSet
from mitjax.data.source import Images
from mitjax.data.splits import Dataset, Split
from mitjax.errors import UserError
from mitjax.evaluation.mixup_inference import AsFloats, mixup_logits
from mitjax.evaluation.task import EvaluationTask
from mitjax.runs.shared_rows import common_rows, have_same_draw
from mitjax.runs.stored import StoredRun
from mitjax.runs.trained import Run
from mitjax.text import shortlist
from mitjax.training.devices import Devices
from mitjax.training.evaluation import Predictor, logits_of, map_classify

_CPU_BATCH, _ACCELERATOR_BATCH = 64, 256


class Ensemble:
    """Of one run or more. Making one loads all that it needs, so that a lack is reported before the work."""

    def __init__(
        self, task: EvaluationTask, members: Sequence[Run], sets: Mapping[str, ImageSet], scratch: Path
    ) -> None:
        self._task, self._members, self._sets, self._scratch = task, members, sets, scratch
        self._partners, self._corrupted = task.mixup_inference, task.corrupted
        num_val, num_test = (len(members[0].stored.splits[split].labels) for split in ("val", "test"))
        if self._partners and (folded := [each.stored for each in members if each.stored.config.data.folds]):
            raise UserError(
                f"Mixup inference fits its temperature on validation images, and the model of {folded[0]} "
                "has trained on those. Train without data.folds."
            )
        if self._partners and num_val < 2:
            raise UserError(
                f"Mixup inference takes its partners from the validation images, and {members[0].stored} has "
                f"{num_val}. Train with a larger data.val_size."
            )
        if self._partners or (task.corruptions and not task.data):
            for member in members:
                _data_of(member.stored)

        sizes = [each.size for each in sets.values()]
        if not task.data and self._partners:
            sizes.append(num_test)
        sizes += [sizes[0] if task.data else num_test] * len(self._corrupted)
        if self._partners:
            sizes = [num_val, *(self._partners * size for size in (*sizes, num_val))]
        self.num_passes = len(members) * sum(sizes)
        self._predictors = _predictors(members, max(sizes)) if sizes else []
        self.on_images: Callable[[int], object] = lambda count: None
        self._partner_logits: dict[Run, np.ndarray] = {}
        self._spooled: dict[object, Images] = {}

    def validation_logits(self) -> np.ndarray:
        if not self._partners:
            return average([member.stored.splits["val"].logits for member in self._members])
        return self._of_images(lambda member: _data_of(member.stored).val)

    def logits(self, name: str) -> np.ndarray:
        if name in self._sets or name in self._corrupted or self._partners:
            return self._of_images(functools.partial(self._images, name))
        return average([member.stored.splits["test"].logits for member in self._members])

    def _images(self, name: str, member: Run) -> Images:
        if name in self._corrupted:
            from mitjax.evaluation.corruptions import Corrupted

            return Corrupted(self._images(self._task.labelled[0], member), *self._corrupted[name])
        if name not in self._sets:
            return _data_of(member.stored).test
        form = member.image_size, member.decoding
        images = self._sets[name].at(*form)
        is_reused = len(self._members) > 1 or (self._corrupted and name == self._task.labelled[0])
        if is_reused and (name, form) not in self._spooled:
            pixels = mapped.spool(images.images, len(images), self._scratch / f"{len(self._spooled)}.pixels")
            self._spooled[name, form] = Split(pixels, np.arange(len(images)), np.empty(0))
        return self._spooled.get((name, form), images)

    def _of_images(self, images_for: Callable[[Run], Images]) -> np.ndarray:
        pairs = zip(self._members, self._predictors, strict=True)
        return average([self._of_member(member, predict, images_for(member)) for member, predict in pairs])

    def _of_member(self, member: Run, predict: Predictor, images: Images) -> np.ndarray:
        plain = functools.partial(logits_of, predict, on_images=self.on_images)
        if not self._partners:
            return plain(images)
        partners = _data_of(member.stored).val
        # Not the stored logits: those may come from other hardware, and the difference would be doubled.
        if member not in self._partner_logits:
            self._partner_logits[member] = plain(AsFloats(partners))
        return mixup_logits(plain, images, partners, self._partner_logits[member], self._partners)


def origin_of(task: EvaluationTask) -> str:
    """Tells whose logits these are. For one run's plain logits, it is that run's."""
    each, partners = sorted(run.origin for run in task.runs), task.mixup_inference
    is_plain = len(each) == 1 and not partners
    return each[0] if is_plain else hashlib.sha256(f"{each} {partners}".encode()).hexdigest()[:16]


def average(logits: Sequence[np.ndarray]) -> np.ndarray:
    """The logarithm of the members' mean probability. A single run's logits stay as they are."""
    if len(logits) == 1:
        return logits[0]
    return functools.reduce(np.logaddexp, map(log_softmax, logits)) - np.float32(np.log(len(logits)))


def check_members(runs: Sequence[StoredRun], splits: Sequence[str]) -> None:
    first = runs[0]
    for other in runs[1:]:
        if other.class_names != first.class_names:
            raise UserError(
                f"An ensemble's runs must share their classes. {first} has {shortlist(first.class_names)}, "
                f"and {other} has {shortlist(other.class_names)}."
            )
        for split in splits:
            if not _share_rows(first, other, split):
                title = {"val": "validation"}.get(split, split)
                raise UserError(
                    f"An ensemble's runs must share their {title} rows, and {first} and {other} do not. "
                    "Train them on the same data, with the same data.split_seed and sizes of splits."
                )


def _share_rows(one: StoredRun, other: StoredRun, split: str) -> bool:
    labels = one.splits[split].labels
    if not np.array_equal(labels, other.splits[split].labels):
        return False
    if not len(labels) or have_same_draw(one, other, split):
        return True
    for run in (one, other):
        if not run.lineage:
            _data_of(run)
    return all(np.array_equal(rows, np.arange(len(labels))) for rows in common_rows([one, other], split))


def _data_of(run: StoredRun) -> Dataset:
    try:
        return run.dataset
    except UserError as error:
        raise UserError(
            f"This needs the data on which {run} was trained. {error}\nPut it back, and run this from "
            "where training ran. A single run needs none for --data, without --mixup-inference."
        ) from error


def _predictors(members: Sequence[Run], most_images: int) -> list[Predictor]:
    """On all local devices. Members with the same network share one compilation."""
    devices, compiled, found = Devices(jax.local_devices()), {}, []
    per_device = _CPU_BATCH if devices.describe()["platform"] == "cpu" else _ACCELERATOR_BATCH
    for run in members:
        config = run.stored.config
        # A user's model may keep constants that come from the seed.
        seed = config.model.function and config.seed
        inputs = run.image_size, config.data.mean, config.data.std
        key = json.dumps([config.model.to_dict(), inputs, config.dtype, seed])
        _, weights = run.network
        if key not in compiled:
            compiled[key] = map_classify(run.forward(), devices)
        bound = functools.partial(compiled[key], devices.replicate(weights))
        found.append(
            Predictor(bound, devices, min(per_device * len(devices), most_images), len(run.class_names))
        )
    return found
