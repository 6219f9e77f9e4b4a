"""Data that is prepared for streaming: TFDS records of the images as they came, and an index of them."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mitjax import console
from mitjax.data import builder, records
from mitjax.data.prepared import Prepared, check_labels
from mitjax.data.source import Contents, Examples, image_names
from mitjax.data.sources.user_data import SizeRange
from mitjax.data.streaming import Stream
from mitjax.errors import UserError
from mitjax.images import cropping, opening, survey
from mitjax.images import pixels as images
from mitjax.images.decoding import Decoding

FORMAT_VERSION = 1
_INDEX = "index.npz"
_RECORDS = "tfds"


class _Checked(NamedTuple):
    """The facts about one image that can be decoded."""

    digest: int
    width: int
    height: int
    num_bytes: int


@dataclasses.dataclass(frozen=True)
class Index:
    """`records_folder` lies within `folder`, unless the records are those of a TFDS data set of its own."""

    folder: Path
    records_folder: Path
    manifest: Mapping[str, Any]

    def open(self, sizes: SizeRange, min_crop_area: float) -> Prepared:
        """A run with random crops is evaluated on the middle of each picture. Any other sees all of it."""
        manifest, found = self.manifest, records.in_folder(self.records_folder, self.folder)
        size = sizes.choose(np.full(2, manifest["median_side"]))
        decoding = dataclasses.replace(
            Decoding.from_json(manifest["decoding"]),
            centre_crop=cropping.CENTRE_SHARE if min_crop_area < 1 else None,
        )
        damaged = self.folder if self.records_folder.is_relative_to(self.folder) else self.records_folder
        remedy = f"Delete {damaged} and run the same command again, to have the data prepared anew."

        def stream(split: str) -> Stream:
            count, name = len(found[split]), functools.partial(_name, self.folder, split)
            return Stream(
                count, size, decoding, min_crop_area, found[split].original, name, self.folder, remedy
            )

        return _Streamed(
            manifest["class_names"],
            {split: stream(split) for split in manifest["splits"]},
            {split: _read(self.folder, f"{split}_labels") for split in manifest["splits"]},
            manifest["fingerprint"],
            self.folder,
            decoding,
            manifest["warnings"],
        )


class _Streamed(Prepared[Stream]):
    """Its digests and its fingerprint are of the encoded images, so they hold at every size."""

    def digests(self, split: str) -> np.ndarray:
        assert self.folder
        return _read(self.folder, f"{split}_digests")

    def file_names(self, split: str) -> Sequence[str]:
        assert self.folder
        return _file_names(self.folder, split)


def load(folder: Path, given_records: Path | None) -> Index | None:
    """None unless the index is intact, and the files of the records have their sizes."""
    # The archive has a checksum for each array, and NumPy reports damage with many types.
    with contextlib.suppress(Exception), np.load(folder / _INDEX) as arrays:
        manifest = json.loads(dict(arrays)["manifest"].tobytes())
        if manifest["files"] == _file_sizes(folder) and (given_records or manifest["records"]):
            return Index(folder, given_records or folder / manifest["records"], manifest)
    return None


def write(name: str, contents: Contents, folder: Path, *, has_records: bool) -> None:
    """Decodes every image once, so that a damaged one stops the run now, and not hours later."""
    check_labels(contents)
    splits = {split: contents.splits[split] for split in sorted(contents.splits)}
    total = sum(len(examples.labels) for examples in splits.values())
    with console.progress_bar(desc=f"Checking {name}", total=total, unit=" images", leave=False) as bar:
        checked, records_folder = _check_all(splits, contents.decoding, bar.update), None
        if not has_records:
            _check_space(total, sum(int(each["num_bytes"].sum()) for each in checked.values()), folder)
            bar.set_description(f"Preparing {name}", refresh=False)
            bar.reset()
            records_folder = builder.build_encoded_records(name, contents, folder / _RECORDS, bar.update)

    arrays, fingerprint = {}, hashlib.sha256(json.dumps(list(contents.class_names)).encode())
    for split, examples in splits.items():
        arrays[f"{split}_labels"] = labels = examples.labels.astype("<i4")
        arrays[f"{split}_digests"] = digests = checked[split]["digest"]
        arrays[f"{split}_names"] = _as_array(list(examples.names))
        fingerprint.update(f"{split} {len(labels)} encoded".encode() + digests.tobytes() + labels.tobytes())
    manifest = {
        "format_version": FORMAT_VERSION,
        "class_names": list(contents.class_names),
        "splits": list(splits),
        "fingerprint": fingerprint.hexdigest()[:32],
        "median_side": float(np.median(np.sqrt(checked["train"]["width"] * checked["train"]["height"]))),
        "decoding": contents.decoding.to_json(),
        "warnings": list(contents.warnings),
        "records": records_folder and records_folder.relative_to(folder).as_posix(),
        "files": _file_sizes(folder),
    }
    np.savez(folder / _INDEX, allow_pickle=False, manifest=_as_array(manifest), **arrays)


def _check_all(
    splits: Mapping[str, Examples], decoding: Decoding, on_image: Callable[[], object]
) -> dict[str, np.ndarray]:
    """For each split, an array with the fields of `_Checked`."""
    places = [(each, row) for each in splits.values() for row in range(len(each.labels))]

    def check(position: int) -> _Checked:
        examples, row = places[position]
        original = examples.whole(row)
        original = original.read_bytes() if isinstance(original, Path) else original
        picture = opening.open_original(original)
        sides = survey.sides_of(picture)
        images.to_pixels(picture, 1, decoding)
        content = original if isinstance(original, bytes) else original.tobytes()
        digest = hashlib.sha256(content)
        digest.update(str(sides).encode())
        on_image()
        return _Checked(int.from_bytes(digest.digest()[:8]), *sides, len(content))

    names = [
        name for split, each in splits.items() for name in image_names(split, len(each.labels), each.names)
    ]
    found = np.array(images.each_or_refuse(names, check), [(field, "<u8") for field in _Checked._fields])
    ends = np.cumsum([len(each.labels) for each in splits.values()])
    return dict(zip(splits, np.split(found, ends[:-1]), strict=True))


def _check_space(count: int, needed: int, folder: Path) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise UserError(
            f"The records of {count:,} images take {needed / 1e6:,.0f} MB, and the disk has "
            f"{free / 1e6:,.0f} MB free. Set data.cache_dir to a larger disk."
        )


def _file_sizes(folder: Path) -> dict[str, int]:
    files = filter(Path.is_file, (folder / _RECORDS).rglob("*"))
    return {file.name: file.stat().st_size for file in files}


def _name(folder: Path, split: str, row: int) -> str:
    return image_names(split, row + 1, _file_names(folder, split))[row]


def _file_names(folder: Path, split: str) -> list[str]:
    return json.loads(_read(folder, f"{split}_names").tobytes())


def _read(folder: Path, name: str) -> np.ndarray:
    with np.load(folder / _INDEX) as arrays:
        return arrays[name]


def _as_array(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)
