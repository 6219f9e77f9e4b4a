"""Prepared data on disk: TFDS records, decoded once into uint8 arrays that are mapped into memory."""

import dataclasses
import hashlib
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from mitjax import console
from mitjax.data import mapped
from mitjax.data.source import Contents
from mitjax.errors import UserError
from mitjax.images.decoding import NEWEST, Decoding

FORMAT_VERSION = 1
_MANIFEST = "prepared.json"
_PARTS = ("images.npy", "labels.npy", "digests.npy", "names.json")
# Tiny-ImageNet, the largest of the paper's sets, stays below it.
_VERY_LARGE_BYTES = 3_000_000_000
STREAMING_HINT = "With --config.data.stream=true, images stay encoded and are decoded as they are needed."

# Arrays, or the streams that stand in for them.
Pixels = TypeVar("Pixels")


@dataclasses.dataclass(frozen=True)
class Prepared(Generic[Pixels]):
    """All of a source. The fingerprint covers its classes, labels and pixels, however they were packed."""

    class_names: Sequence[str]
    images: Mapping[str, Pixels]
    labels: Mapping[str, np.ndarray]
    fingerprint: str
    folder: Path | None = None
    decoding: Decoding = NEWEST
    warnings: Sequence[str] = ()

    def digests(self, split: str) -> np.ndarray:
        assert self.folder
        return np.load(self.folder / f"{split}_digests.npy")

    def file_names(self, split: str) -> Sequence[str]:
        """Each image's file, from the data's root. Empty unless the source has a file for each image."""
        return json.loads((self.folder / f"{split}_names.json").read_text()) if self.folder else []


def write(name: str, contents: Contents, folder: Path) -> None:
    from mitjax.data import builder  # TFDS takes seconds to import, and a prepared run needs none of it.

    check_labels(contents)
    total = sum(len(examples.labels) for examples in contents.splits.values())
    _check_space(total, contents.splits["train"].image(0), folder)
    with console.progress_bar(desc=f"Preparing {name}", total=total, unit=" images", leave=False) as bar:
        records = builder.build_records(name, contents, folder / "tfds", bar.update)
        bar.set_description(f"Decoding {name}", refresh=False)
        bar.reset()
        for split in contents.splits:
            _decode(records[split], folder, split, bar.update)
            (folder / f"{split}_names.json").write_text(json.dumps(list(contents.splits[split].names)))
    manifest = {
        "format_version": FORMAT_VERSION,
        "class_names": list(contents.class_names),
        "splits": sorted(contents.splits),
        "fingerprint": fingerprint(contents.class_names, *_arrays(folder, list(contents.splits))),
    }
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2))


def load(folder: Path, decoding: Decoding, warnings: Sequence[str]) -> Prepared:
    """Checks nothing: `integrity` does."""
    manifest = json.loads((folder / _MANIFEST).read_text())
    images, labels = _arrays(folder, manifest["splits"])
    return Prepared(
        manifest["class_names"], images, labels, manifest["fingerprint"], folder, decoding, warnings
    )


def files(folder: Path) -> list[Path]:
    """All that is read of a preparation. TFDS's records are not, once they are decoded."""
    splits = json.loads((folder / _MANIFEST).read_text())["splits"]
    return [folder / _MANIFEST, *(folder / f"{split}_{part}" for split in splits for part in _PARTS)]


def fingerprint(
    class_names: Sequence[str], images: Mapping[str, np.ndarray], labels: Mapping[str, np.ndarray]
) -> str:
    digest = hashlib.sha256(json.dumps(list(class_names)).encode())
    for split in sorted(images):
        digest.update(f"{split} {len(images[split])} {images[split].shape[1:]}".encode())
        for chunk in mapped.chunks(images[split], np.arange(len(images[split]))):
            digest.update(chunk.tobytes())
        digest.update(labels[split].tobytes())
    return digest.hexdigest()[:32]


def digests(images: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each image's pixels."""
    rows = (image for chunk in mapped.chunks(images, np.arange(len(images))) for image in chunk)
    return np.fromiter((int.from_bytes(hashlib.sha256(row.tobytes()).digest()[:8]) for row in rows), "<u8")


def _arrays(folder: Path, splits: Sequence[str]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    images = {split: np.load(folder / f"{split}_images.npy", "r") for split in splits}
    return images, {split: np.load(folder / f"{split}_labels.npy") for split in splits}


def _check_space(count: int, image: np.ndarray, folder: Path) -> None:
    # Once as records, and once decoded.
    needed, free = 2 * count * image.nbytes, shutil.disk_usage(folder).free
    cost = f"Preparing {count:,} images of {len(image)} pixels takes {needed / 1e6:,.0f} MB"
    if needed > free:
        raise UserError(
            f"{cost}, and the disk has {free / 1e6:,.0f} MB free. "
            f"Set data.cache_dir to a larger disk, or lower data.image_size.\n{STREAMING_HINT}"
        )
    if needed > _VERY_LARGE_BYTES:
        console.note(f"{cost} of disk. {STREAMING_HINT}")


def check_labels(contents: Contents) -> None:
    num_classes = len(contents.class_names)
    for split, examples in contents.splits.items():
        if len(examples.labels) == 0:
            raise ValueError(f"its {split} split holds no images")
        for row in np.flatnonzero((examples.labels < 0) | (examples.labels >= num_classes))[:1]:
            raise ValueError(
                f"image {row} of its {split} split has the label {examples.labels[row]}, "
                f"outside 0 to {num_classes - 1}"
            )


def _decode(
    records: Sequence[dict[str, Any]], folder: Path, split: str, on_image: Callable[[], object]
) -> None:
    labels, path = np.empty(len(records), "<i4"), folder / f"{split}_images.npy"
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(records), *records[0]["image"].shape)}
    # Plain writes: on a full disk, writing through a memory map kills the process.
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for row in range(len(records)):
            record = records[row]
            labels[row] = record["label"]
            file.write(record["image"].tobytes())
            on_image()
    np.save(folder / f"{split}_labels.npy", labels)
    np.save(folder / f"{split}_digests.npy", digests(np.load(path, "r")))
