"""Training, validation and test rows, and their draw by row: the paper's, and that of released runs."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

import numpy as np

from mitjax import console
from mitjax.data import mapped
from mitjax.data.copies import Likenesses
from mitjax.data.stream import Stream
from mitjax.errors import Caveat, UserError
from mitjax.images.decoding import NEWEST, Decoding

TEST_SHARE = 0.2
# What a run records of each row of a `Split`.
COLUMNS = ("rows", "groups", "originals", "group_keys")


def _unknown(*_: str) -> NoReturn:
    raise NotImplementedError("These images come from no store.")


@dataclasses.dataclass(frozen=True)
class Collection:
    """All images of a source at one size, in the splits that it came with.

    Attributes:
        fingerprint: Covers the classes, labels and images, however they were packed.
        digests: A 64-bit hash of each image as it came.
        file_names: Gives a split's files, from the data's root. Empty unless each image has a file.
        group_names: Gives a split's values of `data.group_column`, if there is one.
        signatures: Gives a split's signatures, as in `copies`.
        likenesses: Gives those of all images, one split after the other.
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
    group_names: Callable[[str], Sequence[str]] = lambda split: []
    signatures: Callable[[str], np.ndarray] = _unknown
    likenesses: Callable[[], Likenesses] = _unknown

    def splits(self, **columns: np.ndarray) -> dict[str, "Split"]:
        """Whole. Each of the `columns` runs through all of them."""
        found, start = {}, 0
        for name, labels in self.labels.items():
            names = functools.partial(self.file_names, name)
            signatures = functools.partial(self.signatures, name)
            own = {key: values[start : start + len(labels)] for key, values in columns.items()}
            found[name] = Split(
                self.images[name], np.arange(len(labels)), labels, name, names, signatures, **own
            )
            start += len(labels)
        return found

    def as_dataset(
        self, train: "Split", val: "Split", test: "Split", fingerprint: str, caveats: Sequence[Caveat] = ()
    ) -> "Dataset":
        return Dataset(
            train, val, test, self.class_names, fingerprint, caveats, self.decoding, None, self.fingerprint
        )


@dataclasses.dataclass(frozen=True)
class Split:
    """Some rows of the stored split `origin`. The pixels stay on disk until `images` asks for them.

    Attributes:
        groups: A number for each row, shared by those that must stay in one split. None unless the splits
            were drawn by group.
        originals: A number for each row, shared by the copies of one picture. None for a built-in data set.
        group_keys: A hash of each row's value of `data.group_column`, by which other runs know its group.
    """

    pixels: np.ndarray | Stream
    rows: np.ndarray
    labels: np.ndarray
    origin: str = "train"
    read_names: Callable[[], Sequence[str]] = list
    read_signatures: Callable[[], np.ndarray] = _unknown
    groups: np.ndarray | None = None
    originals: np.ndarray | None = None
    group_keys: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def relatives(self) -> np.ndarray | None:
        """A number that rows share if they are not independent. A released run knows only its copies."""
        return self.originals if self.groups is None else self.groups

    def images(self, positions: np.ndarray | slice) -> np.ndarray:
        """As they are evaluated, with nothing random about them."""
        pixels, rows = self.pixels, self.rows[positions]
        return pixels.take(rows) if isinstance(pixels, Stream) else mapped.take(pixels, rows)

    def chunks(self) -> Iterator[np.ndarray]:
        """All images, a few at a time."""
        pixels = self.pixels
        return pixels.chunks(self.rows) if isinstance(pixels, Stream) else mapped.chunks(pixels, self.rows)

    def file_names(self) -> list[str] | None:
        """Each row's file, from the data's root, as `train/cat/1.jpg`. None unless each image has a file."""
        names = self.read_names()
        return [names[row] for row in self.rows] if names else None

    def names(self) -> list[str]:
        return self.file_names() or [f"{self.origin} image {row}" for row in self.rows]

    def signatures(self) -> np.ndarray:
        return self.read_signatures()[self.rows]

    def subset(self, positions: np.ndarray) -> "Split":
        positions = np.sort(positions)
        columns = {name: getattr(self, name) for name in ("labels", *COLUMNS)}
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
    """A run's images.

    Attributes:
        fingerprint: Covers the images and, unless the config alone fixes them, their splits.
        folds: With `data.folds`, that of each validation row. Those rows are then training rows too.
        source_fingerprint: Covers only the images.
        asked_val_size: `data.val_size`, before it was derived.
    """

    train: Split
    val: Split
    test: Split
    class_names: Sequence[str]
    fingerprint: str
    caveats: Sequence[Caveat] = ()
    decoding: Decoding = NEWEST
    folds: np.ndarray | None = None
    source_fingerprint: str = ""
    asked_val_size: int | None = None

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
    **columns: np.ndarray,
) -> Dataset:
    """Draws the missing splits from the training images, then takes the limits as class-balanced subsets.

    The paper's validation set is a plain random draw. With `stratify`, it keeps the classes' proportions.
    """
    whole = with_test(data.splits(**columns), tests_on_val)
    # A stream each, so that changing one size moves no other split.
    test_rng, val_rng, train_limit_rng, test_limit_rng = np.random.default_rng(seed).spawn(4)

    train, test = whole["train"], whole.get("test")
    if test is None:
        positions = _stratified_order(train.labels, test_rng)[: math.ceil(TEST_SHARE * len(train))]
        train, test = train.without(positions), train.subset(positions)

    if "val" in whole:
        val = limit(whole["val"], val_size, val_rng.random, "data.val_size")
    else:
        val_size = size_of_val(val_size, recipe_val_size, len(train))
        order = _stratified_order(train.labels, val_rng) if stratify else val_rng.permutation(len(train))
        train, val = train.without(order[:val_size]), train.subset(order[:val_size])

    train = limit(train, train_limit, train_limit_rng.random, "data.train_limit")
    test = limit(test, test_limit, test_limit_rng.random, "data.test_limit")
    return data.as_dataset(train, val, test, data.fingerprint)


def with_test(given: Mapping[str, Split], tests_on_val: bool) -> dict[str, Split]:
    """With `tests_on_val`, a given validation split stands in for a missing test split."""
    stands_in = tests_on_val and "test" not in given
    return {"test" if stands_in and name == "val" else name: each for name, each in given.items()}


def size_of_val(asked: int | None, recipe_val_size: int, available: int) -> int:
    if asked is not None and asked >= available:
        raise UserError(
            f"data.val_size={asked} leaves none of the {available:,} images to train on. Lower it."
        )
    return min(recipe_val_size, available // 10) if asked is None else asked


def limit(examples: Split, most: int | None, draw: Callable[[int], np.ndarray], key: str) -> Split:
    """A class-balanced subset. `draw` gives that many numbers, by which the rows are ordered."""
    if most is None:
        return examples
    if most > len(examples):
        console.warn(f"{key}={most} is more than the {len(examples):,} images there are; using them all.")
    turns = _turns_within_class(examples.labels, draw)
    return examples.subset(np.lexsort((draw(len(turns)), turns))[:most])


def fingerprint(data: Collection, *chosen: Split) -> str:
    """That of the images alone if the training, validation and test rows are just their own three splits."""
    whole = [(name, len(data.labels.get(name, ()))) for name in ("train", "val", "test")]
    if [(each.origin, len(each)) for each in chosen] == whole:
        return data.fingerprint
    digest = hashlib.sha256(data.fingerprint.encode())
    for each in chosen:
        digest.update(f"{each.origin} {len(each)}".encode() + each.rows.astype("<i8").tobytes())
    return digest.hexdigest()[:32]


def _stratified_order(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An order whose every beginning holds the classes in their overall proportions.

    One example of each class comes at the very end, so that a draw leaves it to training.
    """
    turns, sizes = _turns_within_class(labels, rng.random), np.bincount(labels)[labels]
    return np.lexsort((rng.random(len(labels)), (turns + 0.5) / sizes, turns == sizes - 1))


def _turns_within_class(labels: np.ndarray, draw: Callable[[int], np.ndarray]) -> np.ndarray:
    """Numbers the examples of each class 0, 1, 2, … at random."""
    order = np.lexsort((draw(len(labels)), labels))
    turns = np.empty(len(labels), int)
    turns[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return turns
