"""Training, validation and test rows, all fixed by `data.split_seed`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from mitjax import console
from mitjax.data import mapped
from mitjax.data.stream import Stream
from mitjax.errors import Caveat, UserError
from mitjax.images.decoding import NEWEST, Decoding

_TEST_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class Collection:
    """All images of a source at one size, in the splits that it came with.

    Attributes:
        fingerprint: Covers the classes, labels and images, however they were packed.
        digests: A 64-bit hash of each image: of its pixels or, if it is streamed, of its content.
        file_names: Gives a split's files, from the data's root. Empty unless each image has a file.
        warnings: What the user should hear at every start.
    """

    class_names: Sequence[str]
    images: Mapping[str, np.ndarray | Stream]
    labels: Mapping[str, np.ndarray]
    fingerprint: str
    digests: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    file_names: Callable[[str], Sequence[str]] = lambda split: []
    decoding: Decoding = NEWEST
    warnings: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Split:
    """Some rows of the stored split `origin`. The pixels stay on disk until `images` asks for them.

    Attributes:
        groups: A number for each row, which rows that must stay together share. Like the next two, it is
            None unless the splits were drawn by group.
        keys: A hash of each row's group, which outlasts changes to other images.
        inherited: Whether an ancestor of the run trained on each row's group.
    """

    pixels: np.ndarray | Stream
    rows: np.ndarray
    labels: np.ndarray
    origin: str = "train"
    read_names: Callable[[], Sequence[str]] = list
    groups: np.ndarray | None = None
    keys: np.ndarray | None = None
    inherited: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def images(self, positions: np.ndarray | slice) -> np.ndarray:
        """As they are evaluated, with nothing random about them."""
        pixels, rows = self.pixels, self.rows[positions]
        return pixels.take(rows) if isinstance(pixels, Stream) else mapped.take(pixels, rows)

    def chunks(self) -> Iterator[np.ndarray]:
        """All images, a few at a time."""
        pixels = self.pixels
        return pixels.chunks(self.rows) if isinstance(pixels, Stream) else mapped.chunks(pixels, self.rows)

    def uncropped(self) -> "Split":
        """The same rows as whole pictures, each stretched to a square."""
        pixels = self.pixels
        return dataclasses.replace(self, pixels=pixels.uncropped()) if isinstance(pixels, Stream) else self

    def file_names(self) -> list[str] | None:
        """Each row's file, from the data's root, as `train/cat/1.jpg`. None unless each image has a file."""
        names = self.read_names()
        return [names[row] for row in self.rows] if names else None

    def subset(self, positions: np.ndarray) -> "Split":
        positions = np.sort(positions)
        columns = {name: getattr(self, name) for name in ("rows", "labels", "groups", "keys", "inherited")}
        return dataclasses.replace(
            self, **{name: column[positions] for name, column in columns.items() if column is not None}
        )

    def without(self, positions: np.ndarray) -> "Split":
        return self.subset(np.delete(np.arange(len(self)), positions))

    def positions_in(self, whole: "Split") -> np.ndarray:
        """Of a subset of `whole`."""
        return np.flatnonzero(np.isin(whole.rows, self.rows))

    def mean_image(self) -> np.ndarray:
        """On a scale of 0 to 1."""
        return self._total("image", lambda chunk: chunk.sum(0, dtype=np.int64)) / (255 * len(self))

    def channel_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and standard deviation, on a scale of 0 to 1."""
        counts = self._total("levels", _count_levels)
        shares, levels = counts / counts.sum(1, keepdims=True), np.arange(256) / 255
        mean = shares @ levels
        return mean, np.sqrt(np.maximum(shares @ levels**2 - mean**2, 0))

    def _total(self, title: str, of_chunk: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A stream keeps the sum, which would otherwise have it decode every image at every start."""

        def add_up() -> np.ndarray:
            return functools.reduce(np.add, map(of_chunk, self.chunks()))

        return (
            self.pixels.remembered(title, self.rows, add_up) if isinstance(self.pixels, Stream) else add_up()
        )


def _count_levels(pixels: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(pixels[..., channel].ravel(), minlength=256) for channel in range(3)])


@dataclasses.dataclass(frozen=True)
class Dataset:
    """With `folds`, which gives each validation image's fold, those images are among the training images."""

    train: Split
    val: Split
    test: Split
    class_names: Sequence[str]
    fingerprint: str
    caveats: Sequence[Caveat] = ()
    decoding: Decoding = NEWEST
    folds: np.ndarray | None = None

    @property
    def held_out(self) -> dict[str, Split]:
        """The sets that are evaluated when training ends, under their names in logits.npz."""
        return {"val": self.val, "test": self.test}

    @property
    def unseen(self) -> dict[str, Split]:
        """Those of `held_out` that the served model does not train on."""
        return self.held_out if self.folds is None else {"test": self.test}

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.train.pixels.shape[1:]


def split(
    data: Collection,
    *,
    seed: int,
    recipe_val_size: int,
    val_size: int | None = None,
    train_limit: int | None = None,
    test_limit: int | None = None,
    stratify: bool = False,
    tests_on_val: bool = False,
) -> Dataset:
    """Draws the missing splits from the training images, then takes the limits as class-balanced subsets.

    The paper's validation set is a plain random draw. With `stratify`, it keeps the classes' proportions.
    With `tests_on_val`, a given validation split stands in for a missing test split.
    """
    whole = {
        name: Split(data.images[name], np.arange(len(y)), y, name, functools.partial(data.file_names, name))
        for name, y in data.labels.items()
    }
    if tests_on_val and "val" in whole and "test" not in whole:
        whole["test"] = whole.pop("val")
    # A stream each, so that changing one size moves no other split.
    test_rng, val_rng, train_limit_rng, test_limit_rng = np.random.default_rng(seed).spawn(4)

    train, test = whole["train"], whole.get("test")
    if test is None:
        positions = _stratified_order(train.labels, test_rng)[: math.ceil(_TEST_SHARE * len(train))]
        train, test = train.without(positions), train.subset(positions)

    if "val" in whole:
        val = _limit(whole["val"], val_size, val_rng, "data.val_size")
    else:
        if val_size is None:
            val_size = min(recipe_val_size, len(train) // 10)
        if val_size >= len(train):
            raise UserError(
                f"data.val_size={val_size} leaves none of the {len(train):,} images to train on. Lower it."
            )
        order = _stratified_order(train.labels, val_rng) if stratify else val_rng.permutation(len(train))
        train, val = train.without(order[:val_size]), train.subset(order[:val_size])

    train = _limit(train, train_limit, train_limit_rng, "data.train_limit")
    test = _limit(test, test_limit, test_limit_rng, "data.test_limit")
    return Dataset(train, val, test, data.class_names, data.fingerprint, decoding=data.decoding)


def _limit(examples: Split, limit: int | None, rng: np.random.Generator, key: str) -> Split:
    if limit is None:
        return examples
    if limit > len(examples):
        console.warn(f"{key}={limit} is more than the {len(examples):,} images there are; using them all.")
    turns = _turns_within_class(examples.labels, rng)
    return examples.subset(np.lexsort((rng.random(len(turns)), turns))[:limit])


def _stratified_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An order whose every beginning holds the classes in their overall proportions.

    One example of each class comes at the very end, so that a draw leaves it to training.
    """
    turns, sizes = _turns_within_class(labels, rng), np.bincount(labels)[labels]
    return np.lexsort((rng.random(len(labels)), (turns + 0.5) / sizes, turns == sizes - 1))


def _turns_within_class(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Numbers the examples of each class 0, 1, 2, … at random."""
    order = np.lexsort((rng.random(len(labels)), labels))
    turns = np.empty(len(labels), int)
    turns[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return turns
