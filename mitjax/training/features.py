"""A frozen body's output for each image, which is computed once. The head then trains on that."""

import dataclasses
import math
import tempfile
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.interpreters import partial_eval
from ml_collections import ConfigDict

from mitjax import console
from mitjax.data.augmentation import Preprocessing
from mitjax.data.splits import Dataset, Split
from mitjax.methods import baselines, rivals
from mitjax.methods.interface import Method, forward, stages_of
from mitjax.methods.presets import find_preset
from mitjax.models.frozen import unwrapped
from mitjax.training.evaluation import Predictor, batches_of, outputs_of_batches
from mitjax.training.step import Skeleton, Weights

# Their losses see only the logits of images as they are. Another method may change what any stage takes.
_PLAIN_METHODS = (baselines.erm, rivals.focal)
# Of the temporary file. It is fixed, so that a run that resumes on another machine takes the same path.
_MOST_BYTES = 16 * 2**30
# A prime, which no other axis is likely to have.
_TRIAL_BATCH = 211


def has_fixed_features(config: ConfigDict) -> bool:
    """Whether the body is frozen, and sees an image in the same way in every epoch."""
    data = config.data
    is_augmented = data.flip or data.crop_padding or data.min_crop_area < 1
    is_plain = find_preset(config.method.name).build in _PLAIN_METHODS
    return config.model.freeze and is_plain and not is_augmented


def on_head(method: Method) -> Method:
    return method._replace(loss=lambda stages, pairs, draws: method.loss(stages[-1:], pairs, draws))


def run_body(skeleton: Skeleton, preprocessing: Preprocessing, weights: Weights, images: Any) -> Any:
    model = skeleton.for_evaluation(*weights)
    features = forward(stages_of(model)[:-1], preprocessing.normalize(images))
    return getattr(unwrapped(model), "condense_for_head", lambda whole: whole)(features)


class Features:
    """They lie in a temporary file, so the memory does not grow with the images.

    Attributes:
        dataset: The same splits, with float32 features in place of pixels. They are zero until `fill`.
    """

    def __init__(self, images: Dataset, skeleton: Skeleton, form: jax.ShapeDtypeStruct) -> None:
        self._skeleton, self._dtype, self._unread = skeleton, form.dtype, _distinct_splits(images)
        self._file = tempfile.TemporaryFile(prefix="mitjax-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        count = sum(map(len, self._unread.values()))
        self._file.truncate(_bytes(count, form))
        table = np.memmap(self._file, np.float32, "r", shape=(count, *form.shape[1:]))

        splits, start = {}, 0
        for name, split in self._unread.items():
            splits[name] = Split(table, start + np.arange(len(split)), split.labels)
            start += len(split)
        if images.folds is not None:
            splits["val"] = splits["train"].subset(images.val.positions_in(images.train))
        self.dataset = dataclasses.replace(
            images, train=splits["train"], val=splits["val"], test=splits["test"]
        )

    @classmethod
    def find(
        cls, images: Dataset, skeleton: Skeleton, preprocessing: Preprocessing, weights: Weights
    ) -> "Features | None":
        """None unless the body gives one array with a row for each image, and draws nothing at random."""

        def body(streams: nnx.State, weights: Weights, batch: jax.Array) -> Any:
            return run_body(skeleton._replace(streams=streams), preprocessing, weights, batch)

        batch = jax.ShapeDtypeStruct((_TRIAL_BATCH, *images.image_shape), np.uint8)
        traced, form = jax.make_jaxpr(body, return_shape=True)(skeleton.streams, weights, batch)
        if getattr(form, "shape", ())[:1] != (_TRIAL_BATCH,) or not jnp.issubdtype(form.dtype, jnp.floating):
            return None
        _, are_read = partial_eval.dce_jaxpr(traced.jaxpr, [True])
        is_random = any(are_read[: len(jax.tree.leaves(skeleton.streams))])
        count = sum(map(len, _distinct_splits(images).values()))
        return None if is_random or _bytes(count, form) > _MOST_BYTES else cls(images, skeleton, form)

    def fill(self, body: Predictor) -> None:
        """Runs the body over every image. A second call does nothing."""
        splits, self._unread = self._unread.values(), {}
        if not splits:
            return
        self._file.seek(0)
        with console.progress_bar(desc="Features", total=sum(map(len, splits)), unit=" images") as bar:
            for split in splits:
                # Plain writes: on a full disk, writing through a memory map kills the process.
                for features in outputs_of_batches(body, batches_of(body, split)):
                    self._file.write(features.astype(np.float32).tobytes())
                    bar.update(len(features))
        self._file.flush()

    def as_given(self, key: jax.Array, images: jax.Array, positions: jax.Array) -> jax.Array:
        """Stands in for a step's augmentation, whose `images` are now features."""
        return images.astype(self._dtype)

    def classify(self, weights: Weights, features: jax.Array) -> jax.Array:
        head = stages_of(self._skeleton.for_evaluation(*weights))[-1]
        return head(features.astype(self._dtype)).astype(jnp.float32)


def _distinct_splits(dataset: Dataset) -> dict[str, Split]:
    return {"train": dataset.train} | dataset.unseen


def _bytes(count: int, form: jax.ShapeDtypeStruct) -> int:
    return count * math.prod(form.shape[1:]) * np.float32().nbytes
