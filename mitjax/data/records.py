"""TFDS records of images: written in order, and read in any order from many threads, without TensorFlow."""

import contextlib
import dataclasses
import functools
import io
import math
import resource
import struct
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordWriter
from tensorflow_datasets.core.utils import gcs_utils
from tensorflow_datasets.proto import tf_example_pb2

from mitjax.data import memo
from mitjax.data.source import SPLIT_NAMES, Contents, Examples, by_split
from mitjax.images.pictures import is_image_shape

# A stream keeps all of its shards open.
_MAX_SHARDS, _LEAST_PER_SHARD = 128, 4096
_TFRECORD_HEADER = struct.Struct("<Q4x")
_TFRECORD_FOOTER_BYTES = 4
_SPARE_FILES = 1024


@dataclasses.dataclass(frozen=True)
class _Unread:
    """TFDS holds all examples of a shard until its end, so each stands for an image that is read late."""

    examples: Examples
    row: int

    def read(self) -> Any:
        image = self.examples.original(self.row)
        return image.read_bytes() if isinstance(image, Path) else image

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.atleast_3d(self.read())


class _PlainWriter(tfds.core.ExampleWriter):
    """TFDS's own compresses each record, which gains nothing on a JPEG and takes several times as long."""

    def write(self, path: Any, examples: Iterable[tuple[int, bytes]]) -> None:
        options = "group_size:1,uncompressed,max_parallelism:1"
        with contextlib.closing(ArrayRecordWriter(str(path), options)) as writer:
            for _, example in examples:
                writer.write(example)


class _Builder(tfds.core.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Writes images as they came, shard by shard, which keeps the source's order and a flat memory.

    TFDS's usual builder shuffles in memory, and needs TensorFlow to go past 1 GB, as Tiny-ImageNet does.
    """

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, contents: Contents, data_dir: Path, on_image: Callable[[], object]) -> None:
        self._contents, self._on_image = contents, on_image
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        is_array = isinstance(self._contents.splits["train"].original(0), np.ndarray)
        features = {
            "image": _pixels_feature() if is_array else tfds.features.Image(),
            "label": tfds.features.ClassLabel(num_classes=len(self._contents.class_names)),
        }
        return tfds.core.DatasetInfo(
            builder=self, features=tfds.features.FeaturesDict(features), supervised_keys=("image", "label")
        )

    def _example_writer(self) -> _PlainWriter:
        return _PlainWriter(self.info.file_format)

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Callable[[], Iterator[Any]]]]:
        def shards(examples: Examples) -> list[Callable[[], Iterator[Any]]]:
            rows = range(len(examples.labels))
            size = max(_LEAST_PER_SHARD, math.ceil(len(rows) / _MAX_SHARDS))
            return [functools.partial(self._shard, examples, rows[start:][:size]) for start in rows[::size]]

        return {name: shards(examples) for name, examples in self._contents.splits.items()}

    def _shard(self, examples: Examples, rows: range) -> Iterator[tuple[int, dict[str, Any]]]:
        for row in rows:
            self._on_image()
            yield row, {"image": _Unread(examples, row), "label": int(examples.labels[row])}


def write(name: str, contents: Contents, data_dir: Path, on_image: Callable[[], object]) -> Path:
    """Prepares `contents` as the TFDS data set `name`. Returns its folder."""
    namespace = {"name": name, "__module__": __name__}
    named = types.new_class(
        name, (_Builder,), {"skip_registration": True}, lambda body: body.update(namespace)
    )
    # TFDS reports on standard output, which is for results.
    with contextlib.redirect_stdout(io.StringIO()), without_gcs() as download_config:
        builder = named(contents, data_dir, on_image)
        builder.download_and_prepare(download_config=download_config)
    return Path(builder.data_dir)


class Records:
    """One split, under TFDS's `name` for it. `memo_folder` keeps the places of records that have no index."""

    def __init__(self, builder: Any, name: str, memo_folder: Path | None = None) -> None:
        self.name, self._features, self._split = name, builder.info.features, builder.info.splits[name]
        # As `write` stores arrays. Those need no parser of TFDS's.
        self._has_bare_pixels = self._features["image"].to_json() == _pixels_feature().to_json()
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
        if self._has_bare_pixels:
            fields = self._fields(row)
            pixels = np.frombuffer(fields["image/value"].bytes_list.value[0], np.uint8)
            return _checked(pixels.reshape(fields["image/shape"].int64_list.value))
        decoders = {key: tfds.decode.SkipDecoding() for key in self._features if key != "image"}
        return _checked(self._features.deserialize_example_np(self._read(row), decoders=decoders)["image"])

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


@contextlib.contextmanager
def without_gcs() -> Iterator[tfds.download.DownloadConfig]:
    """Keeps TFDS from looking in its public bucket, which a new builder does with no public way to say no."""
    before, gcs_utils._is_gcs_disabled = gcs_utils._is_gcs_disabled, True
    try:
        yield tfds.download.DownloadConfig(try_download_gcs=False)
    finally:
        gcs_utils._is_gcs_disabled = before


def _pixels_feature() -> Any:
    return tfds.features.Tensor(shape=(None, None, None), dtype=np.uint8, encoding="bytes")


def _checked(image: np.ndarray) -> np.ndarray:
    if image.dtype != np.uint8 or not is_image_shape(image.shape):
        raise ValueError(f"it is {image.dtype} of the shape {image.shape}, not uint8 pixels")
    return image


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
    key = f"spans {split.name} {[file.stat().st_size for file in files]}".encode()
    spans = memo.remembered(memo_folder, key, find) if memo_folder else find()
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
