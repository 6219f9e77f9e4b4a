"""Reads the records of a prepared TFDS data set in any order and from many threads, without TensorFlow."""

import contextlib
import functools
import io
import resource
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from mitjax.data import memo
from mitjax.data.builder import without_gcs
from mitjax.data.sources.user_data import SPLIT_NAMES, by_split
from mitjax.images import pixels as images

_TFRECORD_HEADER = struct.Struct("<Q4x")
_TFRECORD_FOOTER_BYTES = 4
_SPARE_FILES = 1024


class Records:
    """One split, under TFDS's `name` for it. `memo_folder` keeps the places of records that have no index."""

    def __init__(self, builder: Any, name: str, memo_folder: Path | None = None) -> None:
        self.name, self._features, self._split = name, builder.info.features, builder.info.splits[name]
        self._read: Callable[[int], bytes]
        if builder.info.file_format in tfds.core.FileFormat.with_random_access():
            _allow_open_files(sum(each.num_shards for each in builder.info.splits.values()))
            raw = tfds.decode.DeserializeMethod.RAW_BYTES
            self._read = builder.as_data_source(name, deserialize_method=raw).__getitem__
        elif builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
            self._read = _tfrecords(self._split, memo_folder)
        else:
            raise ValueError(f"it is stored as {builder.info.file_format.value}")

    def __len__(self) -> int:
        return self._split.num_examples

    def label(self, row: int) -> int:
        return self._fields(row)["label"].int64_list.value[0]

    def original(self, row: int) -> bytes | np.ndarray:
        """The content of an image file, unless the data set stores plain pixels."""
        if isinstance(self._features["image"], tfds.features.Image):
            return self._fields(row)["image"].bytes_list.value[0]
        decoders = {key: tfds.decode.SkipDecoding() for key in self._features if key != "image"}
        image = self._features.deserialize_example_np(self._read(row), decoders=decoders)["image"]
        if image.dtype != np.uint8 or not images.is_image_shape(image.shape):
            raise ValueError(f"it is {image.dtype} of the shape {image.shape}, not uint8 pixels")
        return image

    def _fields(self, row: int) -> Any:
        # TFDS's own parser holds Python's lock for far longer, and so would hold up the other threads.
        return tf_example_pb2.Example.FromString(self._read(row)).features.feature


def of_builder(builder: Any, memo_folder: Path | None = None) -> dict[str, Records]:
    """The splits "train", "val" and "test", where it has them."""
    names = by_split(builder.info.splits, lambda name: SPLIT_NAMES.get(name.lower()))
    return {split: Records(builder, name, memo_folder) for split, name in names.items()}


def in_folder(folder: Path, memo_folder: Path) -> dict[str, Records]:
    with without_gcs():
        return of_builder(tfds.builder_from_directory(folder), memo_folder)


def _allow_open_files(count: int) -> None:
    """Each shard stays open, and ImageNet's 1,024 would use up the usual limit."""
    limit, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limit < 2 * count:
        with contextlib.suppress(ValueError, OSError):  # Then the system's own error names the limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (count + max(limit, _SPARE_FILES), most))


def _tfrecords(split: Any, memo_folder: Path | None) -> Callable[[int], bytes]:
    """TFDS's default format, which it reads only through TensorFlow."""
    files = [Path(file) for file in split.filepaths]
    find = functools.partial(_spans, files)
    spans = memo.remembered(memo_folder, f"spans {split.name}".encode(), find) if memo_folder else find()
    if len(spans) != split.num_examples:
        raise ValueError(f"records of its split {split.name} are missing")

    def read(row: int) -> bytes:
        number, start, length = spans[row].tolist()
        with files[number].open("rb") as file:
            file.seek(start)
            return file.read(length)

    return read


def _spans(files: list[Path]) -> np.ndarray:
    """Each record's file, start and length."""
    spans = []
    for number, path in enumerate(files):
        with path.open("rb") as file:
            while header := file.read(_TFRECORD_HEADER.size):
                (length,) = _TFRECORD_HEADER.unpack(header)
                spans.append((number, file.tell(), length))
                file.seek(length + _TFRECORD_FOOTER_BYTES, io.SEEK_CUR)
    return np.array(spans, np.int64)
