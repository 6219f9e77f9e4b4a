"""The logits of each named set: of one run or an ensemble, plain or by mixup inference."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from mitjax.calibration.predictions import log_softmax
from mitjax.data import mapped
from mitjax.data.named_sets import ImageSet
from mitjax.data.source import Images
from mitjax.data.splits import Split
from mitjax.errors import UserError
from mitjax.evaluation.members import Member, predictors
from mitjax.evaluation.request import Request
from mitjax.training.evaluation import Predictor, logits_of
from mitjax.training.mixup_inference import AsFloats, mixup_logits


class Scorer:
    """Making one loads all that it will need, so that whatever is missing is reported before the work."""

    def __init__(
        self, request: Request, members: Sequence[Member], sets: Mapping[str, ImageSet], scratch: Path
    ) -> None:
        self._request, self._members, self._sets, self._scratch = request, members, sets, scratch
        self._partners, self._corrupted, first = request.mixup_inference, request.corrupted, members[0]
        if self._partners and len(first.val.labels) < 2:
            raise UserError(
                f"Mixup inference takes its partners from the validation images, and {first.folder} has "
                f"{len(first.val.labels)}. Train with a larger data.val_size."
            )
        if self._partners or (request.corruptions and not request.data):
            _ = [member.dataset for member in members]

        sizes = [each.size for each in sets.values()]
        if not request.data and self._partners:
            sizes.append(len(first.test.labels))
        sizes += [sizes[0] if request.data else len(first.test.labels)] * len(self._corrupted)
        if self._partners:
            sizes = [
                len(first.val.labels),
                *(self._partners * size for size in (*sizes, len(first.val.labels))),
            ]
        self.num_passes = len(members) * sum(sizes)
        self._predictors = predictors(members, max(sizes)) if sizes else []
        self.on_images: Callable[[int], object] = lambda count: None
        self._partner_logits: dict[int, np.ndarray] = {}
        self._spooled: dict[object, Images] = {}

    def validation_logits(self) -> np.ndarray:
        if not self._partners:
            return average([member.val.logits for member in self._members])
        return self._of_images(lambda member: member.dataset.val)

    def logits(self, name: str) -> np.ndarray:
        if name in self._sets or name in self._corrupted or self._partners:
            return self._of_images(functools.partial(self._images, name))
        return average([member.test.logits for member in self._members])

    def _images(self, name: str, member: Member) -> Images:
        if name in self._corrupted:
            from mitjax.data.corruptions import Corrupted

            return Corrupted(self._images(self._request.labelled[0], member), *self._corrupted[name])
        if name not in self._sets:
            return member.dataset.test
        form = member.run.image_size, member.run.decoding
        images = self._sets[name].at(*form)
        is_reused = len(self._members) > 1 or (self._corrupted and name == self._request.labelled[0])
        if is_reused and (name, form) not in self._spooled:
            pixels = mapped.spool(images.images, len(images), self._scratch / f"{len(self._spooled)}.pixels")
            self._spooled[name, form] = Split(pixels, np.arange(len(images)), np.empty(0))
        return self._spooled.get((name, form), images)

    def _of_images(self, images_for: Callable[[Member], Images]) -> np.ndarray:
        pairs = zip(self._members, self._predictors, strict=True)
        return average([self._of_member(member, predict, images_for(member)) for member, predict in pairs])

    def _of_member(self, member: Member, predict: Predictor, images: Images) -> np.ndarray:
        plain = functools.partial(logits_of, predict, on_images=self.on_images)
        if not self._partners:
            return plain(images)
        partners = member.dataset.val
        # Not the stored logits: those may come from other hardware, and the difference would be doubled.
        if id(member) not in self._partner_logits:
            self._partner_logits[id(member)] = plain(AsFloats(partners))
        return mixup_logits(plain, images, partners, self._partner_logits[id(member)], self._partners)


def average(logits: Sequence[np.ndarray]) -> np.ndarray:
    """The logarithm of the members' mean probability. A single run's logits stay as they are."""
    if len(logits) == 1:
        return logits[0]
    return functools.reduce(np.logaddexp, map(log_softmax, logits)) - np.float32(np.log(len(logits)))
