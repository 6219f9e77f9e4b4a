"""Prepared data on disk: TFDS records, decoded once into uint8 arrays that are mapped into memory."""

import dataclasses
import hashlib
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mitjax import console
from mitjax.data.source import Contents
from mitjax.errors import UserError

FORMAT_VERSION = 1
_MANIFEST = "prepared.json"


@dataclasses.dataclass(frozen=True)
class Prepared:
    """All of a source. The fingerprint covers its classes, labels and pixels, however they were packed."""

    class_names: Sequence[str]
    images: Mapping[str, np.ndarray]
    labels: Mapping[str, np.ndarray]
    fingerprint: str
    folder: Path = Path()

    def digests(self, split: str) -> np.ndarray:
        """A 64-bit hash of each image's pixels."""
        return np.load(self.folder / f"{split}_digests.npy")

    def names(self, split: str) -> Sequence[str]:
        names = json.loads((self.folder / f"{split}_names.json").read_text())
        return names or [f"{split} image {row}" for row in range(len(self.labels[split]))]


def write(name: str, contents: Contents, folder: Path) -> None:
    from mitjax.data import builder  # TFDS takes seconds to import, and a prepared run needs none of it.

    _check_labels(contents)
    digest = hashlib.sha256(json.dumps(list(contents.class_names)).encode())
    total = sum(len(examples.labels) for examples in contents.splits.values())
    _check_space(total, contents.splits["train"].image(0), folder)
    with console.progress_bar(desc=f"Preparing {name}", total=total, unit=" images", leave=False) as bar:
        records = builder.build_records(name, contents, folder / "tfds", bar.update)
        bar.set_description(f"Decoding {name}", refresh=False)
        bar.reset()
        for split in sorted(contents.splits):
            digest.update(f"{split} {len(records[split])} {records[split][0]['image'].shape}".encode())
            _decode(records[split], folder, split, digest.update, bar.update)
            (folder / f"{split}_names.json").write_text(json.dumps(list(contents.splits[split].names)))
    manifest = {
        "format_version": FORMAT_VERSION,
        "class_names": list(contents.class_names),
        "splits": sorted(contents.splits),
        "fingerprint": digest.hexdigest()[:32],
    }
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=2))


def load(folder: Path) -> Prepared | None:
    """None unless the folder holds a whole preparation."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_text())
        images = {split: np.load(folder / f"{split}_images.npy", "r") for split in manifest["splits"]}
        labels = {split: np.load(folder / f"{split}_labels.npy") for split in manifest["splits"]}
        return Prepared(manifest["class_names"], images, labels, manifest["fingerprint"], folder)
    except (OSError, EOFError, ValueError, KeyError, TypeError):
        return None


def _check_space(count: int, image: np.ndarray, folder: Path) -> None:
    # Once as records, and once decoded.
    needed, free = 2 * count * image.nbytes, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"Preparing {count:,} images of {len(image)} pixels takes {needed / 1e6:,.0f} MB, and the disk "
            f"has {free / 1e6:,.0f} MB free. Set data.cache_dir to a larger disk, or lower data.image_size."
        )


def _check_labels(contents: Contents) -> None:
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
    records: Sequence[dict[str, Any]],
    folder: Path,
    split: str,
    on_bytes: Callable[[bytes], None],
    on_image: Callable[[], object],
) -> None:
    labels, digests = np.empty(len(records), "<i4"), np.empty(len(records), "<u8")
    header = {"descr": "|u1", "fortran_order": False, "shape": (len(records), *records[0]["image"].shape)}
    # Plain writes: on a full disk, writing through a memory map kills the process.
    with (folder / f"{split}_images.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for row in range(len(records)):
            record = records[row]
            labels[row], pixels = record["label"], record["image"].tobytes()
            file.write(pixels)
            digests[row] = int.from_bytes(hashlib.sha256(pixels).digest()[:8])
            on_bytes(pixels)
            on_image()
    on_bytes(labels.tobytes())
    np.save(folder / f"{split}_labels.npy", labels)
    np.save(folder / f"{split}_digests.npy", digests)
