"""Notices damage to prepared data, quickly enough to look at every start.

A preparation is *sealed* with a checksum of its files once it is known to be right: when it is written or,
for one of the first release, when it has passed a slower check against its fingerprint. A folder has a seal
for each version of the decoding that gives its pixels.
"""

import contextlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mitjax.data import prepared
from mitjax.data.source import Contents, Examples
from mitjax.files import write_atomically
from mitjax.images.decoding import Decoding

FORMAT_VERSION = 1
_BLOCK_BYTES = 1 << 20


def seal(folder: Path, contents: Contents, decoding_version: int) -> None:
    facts = {
        "format_version": FORMAT_VERSION,
        "decoding": contents.decoding.to_json(),
        "warnings": list(contents.warnings),
    }
    record = facts | {"crc32": _checksum(folder, facts)}
    write_atomically(_seal_file(folder, decoding_version), json.dumps(record, indent=2).encode())


def load_sealed(folder: Path, decoding_version: int) -> prepared.Prepared | None:
    """None unless the folder is just as it was when it was sealed."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        facts = json.loads(_seal_file(folder, decoding_version).read_bytes())
        if facts.pop("crc32") == _checksum(folder, facts):
            return prepared.load(folder, Decoding.from_json(facts["decoding"]), facts["warnings"])
    return None


def load_unsealed(folder: Path, contents: Contents) -> prepared.Prepared | None:
    """None unless its classes, labels and names match `contents`, and its pixels its fingerprint."""
    # NumPy reports a damaged header with many types, down to those of Python's tokenizer.
    with contextlib.suppress(Exception):
        data = prepared.load(folder, contents.decoding, contents.warnings)
        is_intact = (
            data.class_names == list(contents.class_names)
            and data.labels.keys() == contents.splits.keys()
            and all(_is_intact(data, split, each) for split, each in contents.splits.items())
            and data.fingerprint == prepared.fingerprint(data.class_names, data.images, data.labels)
        )
        if is_intact:
            return data
    return None


def _seal_file(folder: Path, decoding_version: int) -> Path:
    return folder / f"seal-{decoding_version}.json"


def _is_intact(data: prepared.Prepared, split: str, examples: Examples) -> bool:
    return (
        data.images[split].dtype == np.uint8
        and np.array_equal(data.labels[split], examples.labels)
        and data.file_names(split) == list(examples.names)
        and np.array_equal(data.digests(split), prepared.digests(data.images[split]))
    )


def _checksum(folder: Path, facts: Mapping[str, Any]) -> int:
    """Of `facts` and of every file that training reads. A CRC is quick, and enough against accidents."""
    checksum = zlib.crc32(json.dumps(facts).encode())
    for path in prepared.files(folder):
        checksum = zlib.crc32(f"{path.name} {path.stat().st_size}".encode(), checksum)
        with path.open("rb", buffering=0) as file:
            while block := file.read(_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
    return checksum
