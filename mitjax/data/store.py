"""A store: the TFDS records of a source's images as they came, and an index of them.

Training reads nothing else. It streams the records, or maps their pixels at one size, which are a memo.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import shutil
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mitjax import console
from mitjax.data import memo, pixel_memo
from mitjax.data.image_list import ImageList, range_warnings
from mitjax.data.source import Contents, Examples, Source
from mitjax.data.splits import Collection
from mitjax.data.stream import Stream
from mitjax.errors import UserError
from mitjax.images import cropping, levels, pictures
from mitjax.images.decoding import FULL_WHITE, Decoding

FORMAT_VERSION = 2
_INDEX, _RECORDS = "index.zip", "tfds"
# The index has a row for each image. The digest is a hash of its content and its sides.
_ROW = np.dtype([("label", "<i4"), ("digest", "<u8"), ("width", "<u4"), ("height", "<u4")])
# Tiny-ImageNet, the largest of the paper's sets, stays below it.
_MANY_PIXEL_BYTES = 1_500_000_000
_STREAMING_HINT = "With --config.data.stream=true, images stay encoded and are decoded as they are needed."
_TFDS_SAMPLE = 1000


class SizeRange(NamedTuple):
    """The sides, in pixels, that prepared images may have. Each is a multiple of `step`."""

    least: int
    most: int
    step: int = 1

    def nearest(self, side: float) -> int:
        return int(np.clip(round(side / self.step) * self.step, self.least, self.most))


class View(NamedTuple):
    """How a run sees a store."""

    sizes: SizeRange
    is_streamed: bool = False
    min_crop_area: float = 1.0


@dataclasses.dataclass(frozen=True)
class Store:
    """`index` has each split's rows. `records_folder` lies in `folder`, unless the source has its own."""

    source: Source
    folder: Path
    records_folder: Path
    class_names: list[str]
    index: Mapping[str, np.ndarray]
    decoding: Decoding
    warnings: list[str]

    def file_names(self, split: str) -> list[str]:
        """Each image's file, from the data's root. Empty if they have none, and go by their rows."""
        return memo.read(self.folder / _INDEX, f"{split} files")

    def open(self, view: View) -> Collection:
        """Every image has been decoded once by the end of this, so none stops a run hours later."""
        train = self.index["train"]
        if self.source.has_records and not view.is_streamed:
            train = train[:_TFDS_SAMPLE]  # Stored runs have the size of this sample, which TFDS shuffled.
        size = view.sizes.nearest(float(np.median(np.sqrt(train["width"] * train["height"]))))
        return self._streamed(size, view.min_crop_area) if view.is_streamed else self._mapped(size)

    def _streamed(self, size: int, min_crop_area: float) -> Collection:
        """A run with random crops is evaluated on the middle of each picture. Any other sees all of it."""
        memo.remembered(self.folder, b"can be decoded", self._check)
        share = cropping.CENTRE_SHARE if min_crop_area < 1 else None
        decoding = dataclasses.replace(self.decoding, centre_crop=share)
        damaged = self.records_folder if self.source.has_records else self.folder
        remedy = f"Delete {damaged} and run the same command again, to have the data prepared anew."

        def stream(split: str) -> Stream:
            def name(row: int) -> str:
                return self._listed(split).names[row]

            count, original = len(self.index[split]), self._records[split].original
            return Stream(count, size, decoding, min_crop_area, original, name, self.folder, remedy)

        return Collection(
            self.class_names,
            {split: stream(split) for split in self.index},
            self._column("label"),
            _fingerprint(self.class_names, self.index),
            self._column("digest"),
            self.file_names,
            decoding,
            self.warnings,
        )

    def _check(self) -> None:
        images = ImageList.joined(list(map(self._listed, self.index)))
        with _progress("Checking", self.source, len(images)) as bar:
            images.check(self.decoding, bar.update)

    def _mapped(self, size: int) -> Collection:
        folder = self.folder / f"pixels-{size}"
        if not (known := pixel_memo.load(folder)):
            with memo.made_anew(folder) as partial:
                self._write_pixels(partial, size)
            known = pixel_memo.load(folder)
        assert known
        return Collection(
            self.class_names,
            known.pixels,
            self._column("label"),
            known.fingerprint,
            known.digests,
            self.file_names,
            self.decoding,
            self.warnings,
        )

    def _write_pixels(self, folder: Path, size: int) -> None:
        stored = ImageList.joined(list(map(self._listed, self.index)))
        images = ImageList(stored.names, lambda row: self.source.own_decoder(stored.original(row)))
        starts = dict(zip(self.index, np.cumsum([0, *map(len, self.index.values())]), strict=False))
        what = f"The pixels of {len(images):,} images at the size {size}"
        needed = len(images) * size * size * 3
        _check_space(what, needed, folder, f", or lower data.image_size.\n{_STREAMING_HINT}")
        if needed > _MANY_PIXEL_BYTES:
            console.note(f"{what} take {needed / 1e6:,.0f} MB of disk. {_STREAMING_HINT}")

        def decode(split: str, rows: np.ndarray) -> np.ndarray:
            bar.update(len(rows))
            return images.pixels(starts[split] + rows, size, self.decoding)

        with _progress("Decoding", self.source, len(images)) as bar:
            pixel_memo.write(folder, self.class_names, self._column("label"), decode)

    def _listed(self, split: str) -> ImageList:
        examples = Examples(self.index[split]["label"], self._records[split].original, self.file_names(split))
        return examples.listed(split)

    def _column(self, name: str) -> dict[str, np.ndarray]:
        return {split: rows[name].copy() for split, rows in self.index.items()}

    @functools.cached_property
    def _records(self) -> Mapping[str, Any]:
        from mitjax.data import records  # TFDS takes seconds to import, and known pixels need none of it.

        return records.in_folder(self.records_folder, self.folder)


def load(folder: Path, source: Source, origin: Path) -> Store | None:
    """None unless the index is intact, and the records' files look as they did. `origin` is the source's."""
    with contextlib.suppress(Exception):  # Damage to the index is reported with many types.
        manifest = memo.read(folder / _INDEX, "manifest")
        index = {split: memo.read(folder / _INDEX, split) for split in manifest["splits"]}
        if memo.is_intact(folder / _INDEX) and manifest["records_state"] == _records_state(folder):
            records = origin if source.has_records else folder / manifest["records"]
            decoding = Decoding.from_json(manifest["decoding"])
            return Store(
                source, folder, records, manifest["class_names"], index, decoding, manifest["warnings"]
            )
    return None


def find_or_write(
    contents: Contents, root: Path, source: Source, origin: Path, decoding: Decoding
) -> tuple[Store, bool]:
    """The store of these contents below `root`, and whether it had to be written."""
    contents.check_labels()
    images = contents.listed()
    with _progress("Indexing", source, len(images)) as bar:
        facts = images.each(functools.partial(_Facts.of, on_image=bar.update), range(len(images)))
    labels = np.concatenate([examples.labels for examples in contents.splits.values()])
    table = np.array(
        [(label, each.digest, *each.sides) for label, each in zip(labels, facts, strict=True)], _ROW
    )
    ends = np.cumsum([len(examples.labels) for examples in contents.splits.values()])
    index = dict(zip(contents.splits, np.split(table, ends[:-1]), strict=True))

    key = _fingerprint(contents.class_names, index), images.names, source.has_records, decoding.version
    folder = root / f"v{FORMAT_VERSION}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}"
    if known := load(folder, source, origin):
        return known, False

    ranges = [each.level_range for each in facts]
    decoding = decoding.for_training(max((each[1] for each in ranges if each), default=FULL_WHITE))
    with memo.made_anew(folder) as partial:
        num_bytes = sum(each.num_bytes for each in facts)
        manifest = {
            "format_version": FORMAT_VERSION,
            "class_names": list(contents.class_names),
            "splits": list(index),
            "decoding": decoding.to_json(),
            "warnings": range_warnings(ranges, images.names, decoding),
            "records": None if source.has_records else _write_records(contents, partial, source, num_bytes),
            "records_state": _records_state(partial),
        }
        files = {f"{split} files": list(each.files) for split, each in contents.splits.items()}
        memo.write(partial / _INDEX, {"manifest": manifest, **index, **files})
    written = load(folder, source, origin)
    assert written
    return written, True


class _Facts(NamedTuple):
    """What is known of an image before it is decoded for training."""

    digest: int
    sides: tuple[int, int]
    level_range: levels.Range | None
    num_bytes: int

    @classmethod
    def of(cls, image: pictures.Original, on_image: Callable[[], object]) -> "_Facts":
        if isinstance(image, np.ndarray):
            sides, level_range, content = (image.shape[1], image.shape[0]), None, image.tobytes()
        else:
            with pictures.opened(image) as picture:
                sides, level_range = picture.size, levels.level_range(picture)
            content = image.read_bytes() if isinstance(image, Path) else image
        digest = hashlib.sha256(content)
        digest.update(str(sides).encode())
        on_image()
        return cls(int.from_bytes(digest.digest()[:8]), sides, level_range, len(content))


def _write_records(contents: Contents, folder: Path, source: Source, num_bytes: int) -> str:
    """Returns where they lie in `folder`."""
    from mitjax.data import records

    count = sum(len(examples.labels) for examples in contents.splits.values())
    _check_space(f"The records of {count:,} images", num_bytes, folder, ".")
    with _progress("Preparing", source, count) as bar:
        written = records.write(source.name, contents, folder / _RECORDS, bar.update)
    return written.relative_to(folder).as_posix()


def _records_state(folder: Path) -> dict[str, int]:
    """A shard's size is enough, since each record has its own checksum. TFDS's descriptions have none."""
    return {
        file.name: zlib.crc32(file.read_bytes()) if file.suffix == ".json" else file.stat().st_size
        for file in filter(Path.is_file, (folder / _RECORDS).rglob("*"))
    }


def _fingerprint(class_names: Sequence[str], index: Mapping[str, np.ndarray]) -> str:
    """Of the images as they came, so it holds at every size."""
    digest = hashlib.sha256(json.dumps(list(class_names)).encode())
    for split, rows in sorted(index.items()):
        digest.update(f"{split} {len(rows)} encoded".encode())
        digest.update(rows["digest"].tobytes() + rows["label"].tobytes())
    return digest.hexdigest()[:32]


def _check_space(what: str, needed: int, folder: Path, other_remedies: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"{what} take {needed / 1e6:,.0f} MB, and the disk has {free / 1e6:,.0f} MB free. "
            f"Set data.cache_dir to a larger disk{other_remedies}"
        )


def _progress(work: str, source: Source, total: int) -> Any:
    return console.progress_bar(desc=f"{work} {source.name}", total=total, unit=" images", leave=False)
