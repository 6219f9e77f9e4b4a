"""metrics.jsonl and the TensorBoard events. Both are written whole, from the history of the epochs."""

import functools
import json
import tempfile
from pathlib import Path

from mitjax.runs.folder import EPOCH_LOG, EVENTS, RunFolder
from mitjax.training.progress import Progress


def write_logs(folder: RunFolder, progress: Progress) -> None:
    lines = [json.dumps(epoch) + "\n" for epoch in progress.history]
    folder.write(EPOCH_LOG, "".join(lines).encode())
    # In place: a running TensorBoard holds the file open, and would not notice a replacement.
    (folder.path / EVENTS).write_bytes(b"".join(map(_events, lines)))


@functools.lru_cache(maxsize=65536)
def _events(line: str) -> bytes:
    """One epoch's records. The writer gets a scratch folder, since it chooses its own file's name."""
    from tensorboardX import SummaryWriter  # It imports PyTorch where that is installed, which takes seconds.

    epoch = json.loads(line)
    tags = {"train_loss": "train/loss", "learning_rate": "train/learning_rate"}
    tags |= {key: key.replace("_", "/", 1) for key in epoch if key.startswith("val_")}
    with tempfile.TemporaryDirectory() as scratch:
        with SummaryWriter(scratch) as writer:
            for key, tag in tags.items():
                if epoch[key] is not None:
                    writer.add_scalar(tag, epoch[key], epoch["step"], walltime=epoch["time"])
        return next(Path(scratch).iterdir()).read_bytes()
