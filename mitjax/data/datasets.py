"""From the `data` keys of a config to a data set."""

import dataclasses

import numpy as np
from ml_collections import ConfigDict

from mitjax import console
from mitjax.config.defaults import IMAGENET, OWN_DATA
from mitjax.data import cache, catalogue, splits
from mitjax.data.quality import balancing_caveat, find_caveats
from mitjax.data.source import Source
from mitjax.data.store import SizeRange, View
from mitjax.errors import UserError
from mitjax.images.decoding import NEWEST, Decoding
from mitjax.text import shortlist

_SIZES_FROM_SCRATCH = SizeRange(8, 128)
# ImageNet's networks shrink an image 32 times, and were trained at 224 pixels.
_SIZES_PRETRAINED = SizeRange(64, 224)
_ANY_SIZE = SizeRange(1, 4096)
_IMAGENET_IN_TFDS, _IMAGENET_VAL_SIZE = "imagenet2012", 10_000


def load_dataset(
    data: ConfigDict,
    *,
    pretrained: bool = False,
    sizes: SizeRange | None = None,
    decoding: Decoding = NEWEST,
) -> splits.Dataset:
    """Loads what the `data` section of a config names, and only reads that section.

    A user's own images get `data.image_size`, or else one of the network's `sizes`, or else one that suits
    a ResNet, `pretrained` or not. `decoding` is the one that a stored run began with.
    """
    is_own = data.name in (OWN_DATA, IMAGENET)
    sizes = (sizes or (_SIZES_PRETRAINED if pretrained else _SIZES_FROM_SCRATCH)) if is_own else _ANY_SIZE
    sizes = SizeRange(data.image_size, data.image_size) if data.image_size else sizes
    # No other kind of run was ever read in an earlier way.
    decoding = decoding if data.name == OWN_DATA and not data.stream else NEWEST
    view = View(sizes, data.stream, data.min_crop_area)
    dataset = _load_own(data, view, decoding) if is_own else _load_built_in(data, view)
    if data.balanced:
        return dataclasses.replace(dataset, caveats=[*dataset.caveats, balancing_caveat(dataset)])
    return dataset


def _load_built_in(data: ConfigDict, view: View) -> splits.Dataset:
    source = catalogue.SOURCES[data.name]
    collection = cache.prepare(source, data.path, data.cache_dir, view)
    # A run names its images' files only where they are the user's own.
    return _split(dataclasses.replace(collection, file_names=lambda split: []), data, source, stratify=False)


def _load_own(data: ConfigDict, view: View, decoding: Decoding) -> splits.Dataset:
    if data.path is not None:
        source, path = catalogue.own_files(decoding), data.path
    else:
        name = _IMAGENET_IN_TFDS if data.tfds_name is None else data.tfds_name
        source, path = catalogue.from_tfds(name, data.cache_dir)
    if data.name == IMAGENET:
        source = dataclasses.replace(source, val_size=_IMAGENET_VAL_SIZE)
    collection = cache.prepare(source, str(path), data.cache_dir, view, decoding)
    dataset = _split(collection, data, source, stratify=True)

    counts = np.bincount(dataset.train.labels, minlength=len(dataset.class_names))
    if lacking := [name for name, count in zip(dataset.class_names, counts, strict=True) if not count]:
        raise UserError(
            f"After the splits are drawn, training has no image of the class {shortlist(lacking)}. "
            "Add images, lower data.val_size or raise data.train_limit."
        )
    if dataset.test.origin == "val":
        console.status("The data's validation split is the test set, as is usual for ImageNet.")
    for title, part in (("test", dataset.test), ("validation", dataset.val)):
        if part.origin == "train" and len(part):
            console.status(
                f"The data has no {title} split, so one of size {len(part):,} was held out of training, "
                f"by a stratified draw from data.split_seed={data.split_seed}."
            )
    caveats = find_caveats(collection, dataset)
    for caveat in caveats:
        console.status(f"warning: {caveat.text}")
    return dataclasses.replace(dataset, caveats=caveats)


def _split(collection: splits.Collection, data: ConfigDict, source: Source, stratify: bool) -> splits.Dataset:
    return splits.split(
        collection,
        seed=data.split_seed,
        recipe_val_size=source.val_size,
        val_size=data.val_size,
        train_limit=data.train_limit,
        test_limit=data.test_limit,
        stratify=stratify,
        tests_on_val=data.name == IMAGENET,
    )
