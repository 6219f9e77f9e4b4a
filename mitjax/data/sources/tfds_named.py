"""The source behind `data.tfds_name`: any TFDS data set with the features `image` and `label`."""

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from mitjax import console
from mitjax.data import cache, records
from mitjax.data.builder import without_gcs
from mitjax.data.source import Contents, Examples, Source, image_names
from mitjax.data.sources import custom
from mitjax.data.sources.user_data import SizeRange, check_classes
from mitjax.errors import UserError, is_disk_full
from mitjax.images import levels, opening, survey
from mitjax.images import pixels as images
from mitjax.text import shortlist

_IMAGES_MEASURED = 1000
# A colon before a name, as in `huggingface:mnist`. One before a number gives the version.
_NAMESPACE = re.compile(r":(?![\d*.]*(/|$))")


def fetch(name: str, cache_dir: str | None, sizes: SizeRange, decoding_version: int) -> tuple[Source, Path]:
    """Has TFDS prepare the data set if need be. Returns a source, and the folder that it reads."""
    if _NAMESPACE.search(name):
        raise UserError(
            f"data.tfds_name {name!r} is a community data set, whose code would be fetched and run. "
            "Import its builder in a config file, or save its images in class folders."
        )
    with _explained(name), without_gcs() as download_config:
        builder = _builder(name, cache_dir)
        _check_features(name, builder.info.features)
        if not builder.is_prepared():
            console.note(f"TFDS is preparing {name} in {builder.data_dir}")
            builder.download_and_prepare(download_config=download_config, file_format="array_record")

    def read(_: Sequence[Path]) -> Contents:
        with _explained(name):
            return _read(builder, sizes, decoding_version)

    def select(folder: Path) -> list[Path]:
        return sorted(file for file in folder.iterdir() if file.is_file())

    remedy = "Delete that folder to have TFDS prepare it again, or choose another data.tfds_name."
    source = dataclasses.replace(
        custom.own_files(sizes, decoding_version), read=read, select=select, has_records=True, remedy=remedy
    )
    return source, Path(builder.data_dir)


def _builder(name: str, cache_dir: str | None) -> Any:
    """Looks in TFDS's own folder too, where a user's data sets already are."""
    chosen, usual = (cache.cache_root(folder).parent for folder in (cache_dir, None))
    top = re.split("[/:]", name)[0]
    return tfds.builder(name, data_dir=usual if (usual / top).is_dir() else chosen)


def _check_features(name: str, features: Any) -> None:
    found = dict(features.items()) if isinstance(features, tfds.features.FeaturesDict) else {}
    has_images = isinstance(found.get("image"), tfds.features.Image | tfds.features.Tensor)
    if not has_images or not isinstance(found.get("label"), tfds.features.ClassLabel):
        raise UserError(
            f"The TFDS data set {name} has the features {shortlist(list(found))}. "
            "Choose one with an `image`, and a `label` that is a ClassLabel."
        )


def _read(builder: Any, sizes: SizeRange, decoding_version: int) -> Contents:
    if not (splits := records.of_builder(builder)):
        raise ValueError(f"its splits are {shortlist(list(builder.info.splits))}, and none is train")
    labels = {}
    for split, each in splits.items():
        found = np.array([each.label(row) for row in range(len(each))], int)
        if split != "train" and (found < 0).all():
            console.warn(f"Ignoring the split {each.name} of {builder.name}, which has no labels.")
        else:
            labels[split] = found
    class_names = list(builder.info.features["label"].names)
    check_classes(class_names, labels["train"])

    def picture(split: str, row: int) -> Any:
        # Encoded images take the way of a user's files, whatever their mode or depth.
        return opening.open_original(splits[split].original(row))

    counts = {split: len(labels.get(split, ())) for split in ("train", "val", "test")}
    places = [(split, row) for split, count in counts.items() for row in range(count)]
    titles = [name for split, count in counts.items() for name in image_names(split, count)]
    headers = images.each_or_refuse(titles, lambda position: survey.Header.of(picture(*places[position])))
    # TFDS stores its records shuffled, so the first are a fair sample.
    sample = headers[: min(_IMAGES_MEASURED, len(labels["train"]))]
    size = sizes.choose(np.array([header.size for header in sample]))
    decoding = survey.choose_decoding(headers, decoding_version)

    def pixels(split: str, row: int) -> np.ndarray:
        with opening.leniently():
            return images.to_pixels(picture(split, row), size, decoding)

    return Contents(
        class_names,
        {
            split: Examples(each, functools.partial(pixels, split), original=splits[split].original)
            for split, each in labels.items()
        },
        decoding,
        levels.range_warnings([each.level_range for each in headers], titles, decoding),
        is_as_at_first=survey.decodes_as_at_first(headers, size, decoding),
    )


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        # TFDS reports on standard output, which is for results.
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except UserError:
        raise
    except tfds.core.DatasetNotFoundError as error:
        nearest = re.search(r"Did you mean: \S+ -> (\S+)", str(error))
        raise UserError(
            f"TFDS knows no data set {name!r}.{f' Did you mean {nearest[1]!r}?' if nearest else ''}\n"
            "Give one of its catalogue, one prepared in its folder, or one whose builder your config imports."
        ) from error
    except Exception as error:  # A builder is a program of its own, and can fail in any way.
        if is_disk_full(error):
            raise
        if isinstance(error, ImportError) and re.search(r"\btensorflow\b", str(error), re.IGNORECASE):
            raise UserError(
                f"The TFDS builder of {name} needs TensorFlow. Install mitjax's extra `tensorflow`: "
                'in its checkout, pip install ".[tensorflow]"'
            ) from error
        raise UserError(
            f"Cannot read the TFDS data set {name}: {type(error).__name__}: {str(error).strip()[:600]}\n"
            "Mend that, or save its images in class folders and give data.path."
        ) from error
