"""The TFDS builder of every source. It writes ArrayRecord files, and needs no TensorFlow."""

import contextlib
import functools
import io
import math
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

from mitjax.data.source import Contents, Examples, Original
from mitjax.images import pixels as images

_SHARD_BYTES = 32 << 20
# A stream keeps all of its shards open.
_MAX_ENCODED_SHARDS, _LEAST_ENCODED_PER_SHARD = 128, 4096


class _ImageBuilder(tfds.core.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Writes pixels shard by shard, which keeps the source's order and a flat memory.

    TFDS's usual builder shuffles in memory, and needs TensorFlow to go past 1 GB, as Tiny-ImageNet does.
    """

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, contents: Contents, data_dir: Path, on_image: Callable[[], object]) -> None:
        self._contents = contents
        self._on_image = on_image
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _feature(self) -> Any:
        shape = self._contents.splits["train"].image(0).shape
        return tfds.features.Tensor(shape=shape, dtype=np.uint8, encoding="bytes")

    def _per_shard(self, examples: Examples) -> int:
        return max(1, _SHARD_BYTES // math.prod(self.info.features["image"].shape))

    def _image(self, examples: Examples, row: int) -> Any:
        return examples.image(row)

    def _info(self) -> tfds.core.DatasetInfo:
        features = {
            "image": self._feature(),
            "label": tfds.features.ClassLabel(num_classes=len(self._contents.class_names)),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
        )

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Callable[[], Iterator[Any]]]]:
        def shards(examples: Examples) -> list[Callable[[], Iterator[Any]]]:
            rows, size = range(len(examples.labels)), self._per_shard(examples)
            return [functools.partial(self._shard, examples, rows[start:][:size]) for start in rows[::size]]

        return {name: shards(examples) for name, examples in self._contents.splits.items()}

    def _shard(self, examples: Examples, rows: range) -> Iterator[tuple[int, dict[str, Any]]]:
        for row in rows:
            self._on_image()
            yield row, {"image": self._image(examples, row), "label": int(examples.labels[row])}


class _EncodedBuilder(_ImageBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Writes image files as they are, and arrays as PNGs."""

    def _feature(self) -> Any:
        return tfds.features.Image()

    def _per_shard(self, examples: Examples) -> int:
        return max(_LEAST_ENCODED_PER_SHARD, math.ceil(len(examples.labels) / _MAX_ENCODED_SHARDS))

    def _image(self, examples: Examples, row: int) -> Any:
        # TFDS holds all examples of a shard until its end, so each is a file that is read only once written.
        return types.SimpleNamespace(read=lambda: _encoded(examples.whole(row)))


def _encoded(original: Original) -> bytes:
    if isinstance(original, np.ndarray):
        images.as_picture(original).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()
    return original.read_bytes() if isinstance(original, Path) else original


def build_records(
    name: str, contents: Contents, data_dir: Path, on_image: Callable[[], object]
) -> dict[str, Sequence[dict[str, Any]]]:
    """Prepares the pixels of `contents` as the TFDS data set `name`. Returns a data source for each split."""
    return _build(_ImageBuilder, name, contents, data_dir, on_image).as_data_source()


def build_encoded_records(
    name: str, contents: Contents, data_dir: Path, on_image: Callable[[], object]
) -> Path:
    """Prepares the whole images of `contents` as the TFDS data set `name`. Returns its folder."""
    return Path(_build(_EncodedBuilder, name, contents, data_dir, on_image).data_dir)


def _build(base: type, name: str, *arguments: Any) -> Any:
    namespace = {"name": name, "__module__": __name__}
    builder_class = types.new_class(
        name, (base,), {"skip_registration": True}, lambda body: body.update(namespace)
    )
    # TFDS reports on standard output, which is for results.
    with contextlib.redirect_stdout(io.StringIO()), without_gcs() as download_config:
        builder = builder_class(*arguments)
        builder.download_and_prepare(download_config=download_config)
    return builder


@contextlib.contextmanager
def without_gcs() -> Iterator[tfds.download.DownloadConfig]:
    """Keeps TFDS from looking in its public bucket, which a new builder does with no public way to say no."""
    before, gcs_utils._is_gcs_disabled = gcs_utils._is_gcs_disabled, True
    try:
        yield tfds.download.DownloadConfig(try_download_gcs=False)
    finally:
        gcs_utils._is_gcs_disabled = before
