"""metrics.jsonl and the TensorBoard events. Both are written whole, from the history of the epochs."""

import functools
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mitjax.runs.folder import EVENTS, METRICS, RunFolder
from mitjax.training.progress import Progress

_TAGS = {
    "train_loss": "train/loss",
    "learning_rate": "train/learning_rate",
    "val_accuracy": "val/accuracy",
    "val_nll": "val/nll",
    "val_ece": "val/ece",
}


def write_logs(folder: RunFolder, progress: Progress) -> None:
    folder.write(METRICS, "".join(json.dumps(epoch) + "\n" for epoch in progress.history).encode())
    # tensorboardX imports PyTorch where that is installed, so it waits until there is something to write.
    records = b"".join(map(_record, _events(progress.history))) if progress.history else b""
    # In place: a running TensorBoard holds the file open, and would not notice a replacement.
    (folder.path / EVENTS).write_bytes(records)


def _events(history: Sequence[Mapping[str, Any]]) -> Iterator[bytes]:
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary

    yield Event(file_version="brain.Event:2").SerializeToString()
    for epoch in history:
        values = [
            Summary.Value(tag=tag, simple_value=epoch[key])
            for key, tag in _TAGS.items()
            if epoch[key] is not None
        ]
        yield Event(
            step=epoch["step"], wall_time=epoch["time"], summary=Summary(value=values)
        ).SerializeToString()


@functools.lru_cache(maxsize=4096)
def _record(event: bytes) -> bytes:
    """Frames an event as a TFRecord. tensorboardX's writer thread could not report a full disk."""
    from tensorboardX.record_writer import masked_crc32c

    length = struct.pack("<Q", len(event))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, event))
