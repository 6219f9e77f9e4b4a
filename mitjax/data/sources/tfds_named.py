"""The source behind `data.tfds_name`: any TFDS data set with the features `image` and `label`."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from mitjax import console
from mitjax.data import cache, records
from mitjax.data.source import Contents, Examples, Found, check_classes
from mitjax.errors import UserError, is_disk_full
from mitjax.text import shortlist

# A colon before a name, as in `huggingface:mnist`. One before a number gives the version.
_NAMESPACE = re.compile(r":(?![\d*.]*(/|$))")


def fetch(name: str, cache_dir: str | None) -> tuple[Found, Path]:
    """Has TFDS prepare the data set if need be. Returns its files, and the folder that holds them."""
    if _NAMESPACE.search(name):
        raise UserError(
            f"data.tfds_name {name!r} is a community data set, whose code would be fetched and run. "
            "Import its builder in a config file, or save its images in class folders."
        )
    with _explained(name), records.without_gcs() as download_config:
        builder = _builder(name, cache_dir)
        _check_features(name, builder.info.features)
        if not builder.is_prepared():
            console.note(f"TFDS is preparing {name} in {builder.data_dir}")
            builder.download_and_prepare(download_config=download_config, file_format="array_record")

    def read() -> Contents:
        with _explained(name):
            return _read(builder)

    folder = Path(builder.data_dir)
    return Found(sorted(filter(Path.is_file, folder.iterdir())), read), folder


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


def _read(builder: Any) -> Contents:
    if not (found := records.of_builder(builder)):
        raise ValueError(f"its splits are {shortlist(list(builder.info.splits))}, and none is train")
    splits: dict[str, Examples] = {}
    for split in (each for each in ("train", "val", "test") if each in found):
        labels = np.array([found[split].label(row) for row in range(len(found[split]))], int)
        if split != "train" and (labels < 0).all():
            console.warn(f"Ignoring the split {found[split].name} of {builder.name}, which has no labels.")
        else:
            splits[split] = Examples(labels, found[split].original)
    contents = Contents(list(builder.info.features["label"].names), splits)
    check_classes(contents)
    return contents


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
