"""From the `data` keys of a config to a data set."""

import dataclasses
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from mitjax.config.defaults import IMAGENET, OWN_DATA
from mitjax.data import cache, catalogue, grouped_splits, splits
from mitjax.data.folds import draw_folds
from mitjax.data.lineage import Lineage
from mitjax.data.quality import balancing_caveat, find_caveats
from mitjax.data.source import Source
from mitjax.data.store import SizeRange, View
from mitjax.errors import Caveat, UserError
from mitjax.images.decoding import NEWEST, Decoding
from mitjax.text import shortlist

_SIZES_FROM_SCRATCH = SizeRange(8, 128)
# ImageNet's networks shrink an image 32 times, and were trained at 224 pixels.
_SIZES_PRETRAINED = SizeRange(64, 224)
_ANY_SIZE = SizeRange(1, 4096)
_IMAGENET_IN_TFDS, _IMAGENET_VAL_SIZE = "imagenet2012", 10_000


class History(NamedTuple):
    """What decides a run's splits, besides its config. By default it is a new run, with no ancestors.

    Attributes:
        is_released: Whether a release began it, which drew one's own images by row too.
        own: The record of a run that has begun.
        parent: That of the run from which a new one starts.
    """

    decoding: Decoding = NEWEST
    is_released: bool = False
    own: Lineage | None = None
    parent: Lineage | None = None


_NEW = History()


def load_dataset(
    data: ConfigDict,
    *,
    pretrained: bool = False,
    sizes: SizeRange | None = None,
    history: History = _NEW,
) -> splits.Dataset:
    """Loads what the `data` section of a config names, and only reads that section.

    A user's own images get `data.image_size`, or else one of the network's `sizes`, or else one that suits
    a ResNet, `pretrained` or not.
    """
    is_own = data.name in (OWN_DATA, IMAGENET)
    sizes = (sizes or (_SIZES_PRETRAINED if pretrained else _SIZES_FROM_SCRATCH)) if is_own else _ANY_SIZE
    sizes = SizeRange(data.image_size, data.image_size) if data.image_size else sizes
    view = View(sizes, data.stream, data.min_crop_area, bool(data.folds), data.name == IMAGENET)
    source, path = (
        _own_source(data, history.decoding) if is_own else (catalogue.SOURCES[data.name], data.path)
    )
    collection = cache.prepare(source, path, data.cache_dir, view, history.decoding if is_own else NEWEST)
    if not is_own:  # A run names its images' files only where they are the user's own.
        collection = dataclasses.replace(collection, file_names=lambda split: [])

    if not (dataset := history.own and history.own.restore(collection, data.val_size)):
        dataset = (_split_own if is_own else _split_built_in)(collection, data, source, history)
        caveats = [*dataset.caveats, *([balancing_caveat(dataset)] if data.balanced else [])]
        dataset = dataclasses.replace(dataset, asked_val_size=data.val_size, caveats=caveats)
    if not data.folds:
        return dataset
    groups = dataset.val.rows if dataset.val.groups is None else dataset.val.groups
    return dataclasses.replace(
        dataset, folds=draw_folds(dataset.val.labels, groups, data.folds, data.split_seed)
    )


def announcements(data: ConfigDict, dataset: splits.Dataset) -> list[str]:
    """What a run on one's own images says of their splits."""
    if data.name not in (OWN_DATA, IMAGENET):
        return []
    lines = ["The data's validation split is the test set, as is usual for ImageNet."] * (
        dataset.test.origin == "val"
    )
    for title, part in (("test", dataset.test), *[("validation", dataset.val)] * (not data.folds)):
        if part.origin == "train" and len(part):
            lines.append(
                f"The data has no {title} split, so one of size {len(part):,} was held out of training, "
                f"by a stratified draw from data.split_seed={data.split_seed}."
            )
    if dataset.train.groups is not None:
        parts = dataset.train, dataset.test, *[dataset.val] * (not data.folds)
        sizes = np.bincount(np.concatenate([part.originals for part in parts if part.originals is not None]))
        if repeats := sizes.sum() - np.count_nonzero(sizes):
            lines.append(
                f"Copies among the images: {repeats:,}. Each is in its original's split; see splits.csv."
            )
    return [*lines, *(f"warning: {caveat.text}" for caveat in dataset.caveats)]


def _own_source(data: ConfigDict, decoding: Decoding) -> tuple[Source, str]:
    if data.path is not None:
        source, path = catalogue.at_path(data, decoding), data.path
    else:
        name = _IMAGENET_IN_TFDS if data.tfds_name is None else data.tfds_name
        source, path = catalogue.from_tfds(name, data.cache_dir)
    if data.name == IMAGENET:
        source = dataclasses.replace(source, val_size=_IMAGENET_VAL_SIZE)
    return source, str(path)


def _split_built_in(
    collection: splits.Collection, data: ConfigDict, source: Source, history: History
) -> splits.Dataset:
    """The paper's splits, less the held-out images that an ancestor trained on."""
    dataset = _split_by_row(collection, data, source, stratify=False)
    if data.folds:
        dataset = dataclasses.replace(dataset, val=dataset.train)
    if not (parent := history.parent):
        return dataset
    caveats: list[Caveat] = []
    val, test = (
        grouped_splits.without_inherited(part, name, parent.recognise(part.signatures()).trained, caveats)
        for name, part in (("val", dataset.val), ("test", dataset.test))
    )
    if not caveats:
        return dataset
    fingerprint = splits.fingerprint(collection, dataset.train, val, test)
    return collection.as_dataset(dataset.train, val, test, fingerprint, caveats)


def _split_own(
    collection: splits.Collection, data: ConfigDict, source: Source, history: History
) -> splits.Dataset:
    if history.is_released:
        originals = collection.likenesses().originals
        dataset = _split_by_row(collection, data, source, stratify=True, originals=originals)
    else:
        dataset = grouped_splits.split(
            collection,
            data,
            history.parent,
            recipe_val_size=source.val_size,
            tests_on_val=data.name == IMAGENET,
        )
    counts = np.bincount(dataset.train.labels, minlength=len(dataset.class_names))
    if lacking := [name for name, count in zip(dataset.class_names, counts, strict=True) if not count]:
        causes = "".join(f"\n{caveat.text}" for caveat in dataset.caveats)
        raise UserError(
            f"After the splits are drawn, training has no image of the class {shortlist(lacking)}. "
            f"Add images, lower data.val_size or raise data.train_limit.{causes}"
        )
    caveats = [*dataset.caveats, *find_caveats(collection, dataset, has_folds=bool(data.folds))]
    return dataclasses.replace(dataset, caveats=caveats)


def _split_by_row(
    collection: splits.Collection, data: ConfigDict, source: Source, stratify: bool, **columns: np.ndarray
) -> splits.Dataset:
    return splits.split(
        collection,
        seed=data.split_seed,
        recipe_val_size=source.val_size,
        val_size=0 if data.folds else data.val_size,
        train_limit=data.train_limit,
        test_limit=data.test_limit,
        stratify=stratify,
        tests_on_val=data.name == IMAGENET,
        **columns,
    )
