"""Mixup inference: the test-time method from which the paper starts. Its exact form is ours [inferred].

An image x is mixed with a partner b, and the partner's share is taken out of the logits again:

    (f(λ·x + (1 − λ)·b) − (1 − λ)·f(b)) / λ

For an affine f, that is f(x). The result is the mean over several partners, which differ from image to image.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from mitjax.data.source import Images

# On the validation images of one small MIT-A model, 0.5 cost 14 points of accuracy and 0.8 under one.
LAMBDA = 0.8

_MIXES_AT_ONCE = 2**14


@dataclasses.dataclass(frozen=True)
class AsFloats:
    """Unmixed images of the mixes' type, so that one compilation serves both."""

    whole: Images

    def __len__(self) -> int:
        return len(self.whole)

    def images(self, positions: np.ndarray) -> np.ndarray:
        return self.whole.images(positions).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class _Mixes:
    """Mix i is of the image at `rows[i]` and the partner at `partner_rows[i]`."""

    own: Images
    partners: Images
    rows: np.ndarray
    partner_rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def images(self, positions: np.ndarray) -> np.ndarray:
        own, partners = (
            self.own.images(self.rows[positions]),
            self.partners.images(self.partner_rows[positions]),
        )
        return np.float32(LAMBDA) * own + np.float32(1 - LAMBDA) * partners


def mixup_logits(
    logits_of: Callable[[Images], np.ndarray],
    images: Images,
    partners: Images,
    partner_logits: np.ndarray,
    count: int,
) -> np.ndarray:
    """If `images` are the partners themselves, none is mixed with itself, as no new image could be."""
    rng, is_self, parts = np.random.default_rng(0), images is partners, []
    step = max(1, _MIXES_AT_ONCE // count)
    for start in range(0, len(images), step):
        rows = np.arange(start, min(start + step, len(images))).repeat(count)
        drawn = rng.integers(len(partners) - is_self, size=len(rows))
        drawn += is_self & (drawn >= rows)
        mixed = logits_of(_Mixes(images, partners, rows, drawn))
        decoupled = (mixed - (1 - LAMBDA) * partner_logits[drawn]) / LAMBDA
        parts.append(decoupled.reshape(-1, count, decoupled.shape[1]).mean(axis=1))
    return np.concatenate(parts)
