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
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mitjax import console
from mitjax.data import copies, memo, pixel_memo
from mitjax.data.image_list import ImageList, range_warnings
from mitjax.data.source import Contents, Examples, Source
from mitjax.data.splits import Collection
from mitjax.data.stream import Stream
from mitjax.errors import UserError
from mitjax.images import cropping, levels, pictures, thumbnails
from mitjax.images.decoding import Decoding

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
    """How a run sees a store. One that `joins_val` sees a given validation split as the end of training."""

    sizes: SizeRange
    is_streamed: bool = False
    min_crop_area: float = 1.0
    joins_val: bool = False
    tests_on_val: bool = False


@dataclasses.dataclass(frozen=True)
class Store:
    """`index` has each split's rows. `records_folder` lies in `folder`, unless the source has its own.

    `pixel_size` is that of the run's pixels, unless it streams. The thumbnails come of the same decoding.
    """

    source: Source
    folder: Path
    records_folder: Path
    class_names: list[str]
    index: Mapping[str, np.ndarray]
    decoding: Decoding
    warnings: list[str]
    has_groups: bool = False
    joins_val: bool = False
    pixel_size: int | None = None

    def open(self, view: View) -> Collection:
        """Every image has been decoded once by the end of this, so none stops a run hours later."""
        train = self.index["train"]
        if self.source.has_records and not view.is_streamed:
            train = train[:_TFDS_SAMPLE]  # Stored runs have the size of this sample, which TFDS shuffled.
        size = view.sizes.nearest(float(np.median(np.sqrt(train["width"] * train["height"]))))
        has_val = "val" in self.index and ("test" in self.index or not view.tests_on_val)
        seen = dataclasses.replace(
            self, joins_val=view.joins_val and has_val, pixel_size=None if view.is_streamed else size
        )
        return seen._streamed(size, view.min_crop_area) if view.is_streamed else seen._mapped(size)

    @property
    def _parts(self) -> dict[str, list[str]]:
        """The stored splits that make up each of the run's."""
        parts = {split: [split] for split in self.index}
        if self.joins_val:
            parts["train"] += parts.pop("val")
        return parts

    def _collection(
        self, images: Mapping[str, np.ndarray | Stream], fingerprint: str, decoding: Decoding
    ) -> Collection:
        if self.has_groups:  # Which images share a group counts, and not what it is called.
            firsts: dict[str, int] = {}
            numbers = [
                firsts.setdefault(name, len(firsts)) for split in images for name in self._groups(split)
            ]
            fingerprint = hashlib.sha256(json.dumps([fingerprint, numbers]).encode()).hexdigest()[:32]
        return Collection(
            self.class_names,
            images,
            self._column("label"),
            fingerprint,
            self._column("digest"),
            self._file_names,
            decoding,
            self.warnings,
            self._groups,
            self._signatures,
            self._likenesses,
        )

    def _streamed(self, size: int, min_crop_area: float) -> Collection:
        """A run with random crops is evaluated on the middle of each picture. Any other sees all of it."""
        memo.remembered(self.folder, b"can be decoded", lambda: len(self._thumbnails()))
        share = cropping.CENTRE_SHARE if min_crop_area < 1 else None
        decoding = dataclasses.replace(self.decoding, centre_crop=share)
        damaged = self.records_folder if self.source.has_records else self.folder
        remedy = f"Delete {damaged} and run the same command again, to have the data prepared anew."

        def stream(split: str) -> Stream:
            def name(row: int) -> str:
                return self._listed(self._parts[split]).names[row]

            records = [self._records[part] for part in self._parts[split]]
            rows = ImageList.joined([ImageList([""] * len(each), each.original) for each in records])
            return Stream(len(rows), size, decoding, min_crop_area, rows.original, name, self.folder, remedy)

        streams = {split: stream(split) for split in self._parts}
        return self._collection(streams, _fingerprint(self.class_names, self.index), decoding)

    def _mapped(self, size: int) -> Collection:
        folder = self.folder / (f"pixels-{size}" + "-joined" * self.joins_val)
        if not (known := pixel_memo.load(folder)):
            with memo.made_anew(folder) as partial:
                self._write_pixels(partial, size)
            known = pixel_memo.load(folder)
        assert known
        return self._collection(known.pixels, known.fingerprint, self.decoding)

    def _write_pixels(self, folder: Path, size: int) -> None:
        images = self._decodable()
        what = f"The pixels of {len(images):,} images at the size {size}"
        needed = len(images) * size * size * 3
        _check_space(what, needed, folder, f", or lower data.image_size.\n{_STREAMING_HINT}")
        if needed > _MANY_PIXEL_BYTES:
            console.note(f"{what} take {needed / 1e6:,.0f} MB of disk. {_STREAMING_HINT}")
        places, small = self._places(), np.empty(len(images), thumbnails.THUMBNAIL)
        both = functools.partial(thumbnails.with_pixels, size=size, decoding=self.decoding)

        def decode(split: str, rows: np.ndarray) -> np.ndarray:
            bar.update(len(rows))
            found, pixels = zip(*images.each(both, places[split][rows].tolist()), strict=True)
            small[places[split][rows]] = np.frombuffer(b"".join(found), small.dtype)
            return np.stack(pixels)

        with _progress("Decoding", self.source, len(images)) as bar:
            pixel_memo.write(folder, self.class_names, self._column("label"), decode)
        self._remembered("thumbnails", lambda: small)

    def _thumbnails(self) -> np.ndarray:
        def decode(image: pictures.Original, on_image: Callable[[], object]) -> bytes:
            on_image()
            if self.pixel_size:
                return thumbnails.with_pixels(image, self.pixel_size, self.decoding)[0]
            return thumbnails.thumbnail(image, self.decoding)

        def decode_all() -> np.ndarray:
            images = self._decodable()
            with _progress("Checking", self.source, len(images)) as bar:
                found = images.each(functools.partial(decode, on_image=bar.update), range(len(images)))
            return np.frombuffer(b"".join(found), thumbnails.THUMBNAIL)

        return self._remembered("thumbnails", decode_all)

    def _signatures(self, split: str) -> np.ndarray:
        return copies.as_signatures(self._column("digest")[split], self._thumbnails()[self._places()[split]])

    def _likenesses(self) -> copies.Likenesses:
        def find() -> np.ndarray:
            digests = np.concatenate([rows["digest"] for rows in self.index.values()])
            return np.stack(copies.find_likenesses(copies.as_signatures(digests, self._thumbnails())))

        found = self._remembered("copies", find)
        return copies.Likenesses(*found[:, np.concatenate(list(self._places().values()))])

    def _remembered(self, title: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        return memo.remembered(self.folder, f"{title} {copies.VERSION} {self.pixel_size}".encode(), compute)

    def _places(self) -> dict[str, np.ndarray]:
        """Where each split's rows lie among all stored images."""
        ends = np.cumsum([len(rows) for rows in self.index.values()])
        stored = dict(zip(self.index, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
        return {
            split: np.concatenate([stored[part] for part in parts]) for split, parts in self._parts.items()
        }

    def _column(self, name: str) -> dict[str, np.ndarray]:
        return {
            split: np.concatenate([self.index[part][name] for part in parts])
            for split, parts in self._parts.items()
        }

    def _file_names(self, split: str) -> list[str]:
        """Each image's file, from the data's root. Empty if they have none, and go by their rows."""
        return self._texts("files", self._parts[split])

    def _groups(self, split: str) -> list[str]:
        return self._texts("groups", self._parts[split]) if self.has_groups else []

    def _texts(self, kind: str, parts: Iterable[str]) -> list[str]:
        return [text for part in parts for text in memo.read(self.folder / _INDEX, f"{part} {kind}")]

    def _decodable(self) -> ImageList:
        stored = self._listed(self.index)
        return ImageList(stored.names, lambda row: self.source.own_decoder(stored.original(row)))

    def _listed(self, parts: Iterable[str]) -> ImageList:
        def listed(part: str) -> ImageList:
            files = self._texts("files", [part])
            return Examples(self.index[part]["label"], self._records[part].original, files).listed(part)

        return ImageList.joined(list(map(listed, parts)))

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
            class_names, warnings = manifest["class_names"], manifest["warnings"]
            has_groups = manifest.get("has_groups", False)
            return Store(source, folder, records, class_names, index, decoding, warnings, has_groups)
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

    groups = {f"{split} groups": list(each.groups) for split, each in contents.splits.items() if each.groups}
    key = [_fingerprint(contents.class_names, index), images.names, source.has_records, decoding.version]
    key += groups.values()
    folder = root / f"v{FORMAT_VERSION}-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}"
    if known := load(folder, source, origin):
        return known, False

    ranges = [each.level_range for each in facts]
    brightest = max((each[1] for each in ranges if each), default=None)
    decoding = decoding.for_training(brightest, any(each.is_floating for each in facts))
    with memo.made_anew(folder) as partial:
        num_bytes = sum(each.num_bytes for each in facts)
        manifest = {
            "format_version": FORMAT_VERSION,
            "class_names": list(contents.class_names),
            "splits": list(index),
            "has_groups": bool(groups),
            "decoding": decoding.to_json(),
            "warnings": range_warnings(ranges, images.names, decoding),
            "records": None if source.has_records else _write_records(contents, partial, source, num_bytes),
            "records_state": _records_state(partial),
        }
        files = {f"{split} files": list(each.files) for split, each in contents.splits.items()}
        memo.write(partial / _INDEX, {"manifest": manifest, **index, **files, **groups})
    written = load(folder, source, origin)
    assert written
    return written, True


class _Facts(NamedTuple):
    """What is known of an image before it is decoded for training."""

    digest: int
    sides: tuple[int, int]
    level_range: levels.Range | None
    is_floating: bool
    num_bytes: int

    @classmethod
    def of(cls, image: pictures.Original, on_image: Callable[[], object]) -> "_Facts":
        if isinstance(image, np.ndarray):
            sides, level_range, content = (image.shape[1], image.shape[0]), None, image.tobytes()
            is_floating = False
        else:
            with pictures.opened(image) as picture:
                sides, level_range = picture.size, levels.level_range(picture)
                is_floating = picture.mode == "F"
            content = image.read_bytes() if isinstance(image, Path) else image
        on_image()
        return cls(copies.digest(content, sides), sides, level_range, is_floating, len(content))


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
