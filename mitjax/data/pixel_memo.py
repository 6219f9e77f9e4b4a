"""The pixels of a store at one size, in files that training maps into memory. Every start checks them."""

import contextlib
import functools
import hashlib
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mitjax.data import mapped, memo

_SEAL = "seal.zip"


class PixelMemo(NamedTuple):
    """Each split's pixels. The fingerprint covers classes and labels too."""

    pixels: Mapping[str, np.ndarray]
    fingerprint: str


def load(folder: Path) -> PixelMemo | None:
    """None unless it is just as it was written."""
    with contextlib.suppress(Exception):  # Damage is reported with many types.
        seal = memo.read(folder / _SEAL, "seal")
        if seal["crc32"] == _checksum(folder):
            pixels = {
                split: np.memmap(folder / f"{split}.uint8", np.uint8, "r", shape=tuple(shape))
                for split, shape in seal["shapes"].items()
            }
            return PixelMemo(pixels, seal["fingerprint"])
    return None


def write(
    folder: Path,
    class_names: Sequence[str],
    labels: Mapping[str, np.ndarray],
    decode: Callable[[str, np.ndarray], np.ndarray],
) -> None:
    """`decode` takes a split and some of its rows."""
    pixels = {
        split: mapped.spool(functools.partial(decode, split), len(each), folder / f"{split}.uint8")
        for split, each in labels.items()
    }
    fingerprint = hashlib.sha256(json.dumps(list(class_names)).encode())
    for split, images in sorted(pixels.items()):
        fingerprint.update(f"{split} {len(images)} {images.shape[1:]}".encode())
        for chunk in mapped.chunks(images, np.arange(len(images))):
            fingerprint.update(chunk.data)
        fingerprint.update(labels[split].tobytes())
    shapes = {split: images.shape for split, images in pixels.items()}
    seal = {"shapes": shapes, "fingerprint": fingerprint.hexdigest()[:32], "crc32": _checksum(folder)}
    memo.write(folder / _SEAL, {"seal": seal})


def _checksum(folder: Path) -> int:
    """A CRC is quick, and enough against accidents."""
    checksum = 0
    for path in sorted(folder.glob("*.uint8")):
        checksum = zlib.crc32(f"{path.name} {path.stat().st_size}".encode(), checksum)
        with path.open("rb", buffering=0) as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
    return checksum
