"""One checkpoint in a local folder, in the formats that `docs/config.md` describes."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from etils import epath

from mitjax.files import write_atomically
from mitjax.training.step import TrainState, Weights

VERSION = 2
# A checkpoint counts from the moment that this file is in it.
PROGRESS = "progress.json"
NUM_KEPT = 2
# A checkpoint, finished or not. The last two are what a killed save leaves, in orbax and in format 1.
FOLDER_NAME = re.compile(r"\d+|\d+\.orbax-checkpoint-tmp.*|\.incomplete")

_STATE = "state"
# For each array, orbax also writes metadata.
_OVERHEAD_BYTES = 4096
# orbax numbers its operations in one counter for the whole process.
_ONE_AT_A_TIME = threading.Lock()

Arrays = Mapping[str, np.ndarray]
State = TypeVar("State", TrainState, Weights)


class NewerFormat(Exception):
    pass


@dataclasses.dataclass
class Progress:
    """Saved with each checkpoint. The logs are written from `history`, so they never repeat an epoch."""

    step: int = 0
    epoch_loss_sum: float = 0.0
    seconds: float = 0.0
    history: list[dict[str, float | None]] = dataclasses.field(default_factory=list)

    def snapshot(self) -> "Progress":
        """A copy that another thread can write while this one goes on."""
        return dataclasses.replace(self, history=list(self.history))


def write(root: Path, state: TrainState, progress: Progress) -> None:
    """Adds a checkpoint to those in `root`. It counts only once it has been read back."""
    arrays, fields, folder = _named_arrays(state), dataclasses.asdict(progress), root / str(progress.step)
    record = {"format_version": VERSION, "checksum": _checksum(arrays, fields), "progress": fields}
    _check_room(root, sum(array.nbytes + _OVERHEAD_BYTES for array in arrays.values()))
    _write_arrays(root, progress.step, arrays)
    try:
        _read_arrays(folder, record)
    except Exception as error:
        raise OSError(f"the checkpoint did not read back as it was written: {reason(error)}") from error
    write_atomically(folder / PROGRESS, json.dumps(record, indent=2).encode())


def read(folder: Path, template: State) -> tuple[State, Progress]:
    """Reads a whole state, or only the weights, into the structure of `template`.

    orbax and tensorstore report damage with errors of many types.
    """
    record = json.loads((folder / PROGRESS).read_bytes())
    if (version := record["format_version"]) > VERSION:
        raise NewerFormat
    return _filled(template, _read_arrays(folder, record), version), Progress(**record["progress"])


def reason(error: Exception) -> str:
    first_line, _, _ = str(error).partition("\n")
    return f"{type(error).__name__}: {first_line[:160]}"


def _named_arrays(tree: Any) -> dict[str, np.ndarray]:
    """Each array under its path, such as `params.fc.bias`. orbax refuses empty ones, which hold nothing."""
    return {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size}


def _filled(template: State, arrays: Arrays, version: int) -> State:
    """The template with the stored values. Raises `ValueError` if those are of another model or optimiser."""
    if isinstance(template, Weights) and any(name.startswith("average.") for name in arrays):
        return _fill({"average": template}, arrays)["average"]
    if version > 1 or isinstance(template, Weights):
        return type(template)(**_fill(template._asdict(), arrays))
    # Format 1 knew only SGD. It stored the momentum, and the optimiser's count was the step.
    parts = template._asdict()
    parts["momentum"] = optax.tree.get(parts.pop("optimizer"), "trace")
    parts = _fill(parts, arrays)
    optimizer = optax.tree.set(template.optimizer, trace=parts.pop("momentum"), count=parts["step"])
    return TrainState(optimizer=optimizer, **parts)


def _checksum(arrays: Arrays, progress: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(progress, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _fill(parts: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    stored = {name: (x.shape, x.dtype) for name, x in arrays.items() if name.partition(".")[0] in parts}
    if stored != {name: (x.shape, x.dtype) for name, x in _named_arrays(parts).items()}:
        raise ValueError("its arrays are not those of this model and optimiser")
    return jax.tree.map_with_path(lambda path, leaf: arrays[_name(path)] if leaf.size else leaf, parts)


def _name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def _write_arrays(root: Path, step: int, arrays: Arrays) -> None:
    with _orbax() as (handler, alone):
        options = ocp.CheckpointManagerOptions(
            max_to_keep=NUM_KEPT,
            create=False,
            enable_async_checkpointing=False,
            multiprocessing_options=alone,
            # With orbax's default, a checkpoint of format 1 would count as unfinished, and never be deleted.
            temporary_path_class=ocp.path.atomicity.AtomicRenameTemporaryPath,
        )
        with ocp.CheckpointManager(root, options=options, item_handlers={_STATE: handler}) as manager:
            manager.save(step, args=ocp.args.Composite(**{_STATE: ocp.args.StandardSave(arrays)}), force=True)


def _read_arrays(folder: Path, record: dict[str, Any]) -> Arrays:
    with _orbax() as (handler, _):
        arrays = handler.restore(epath.Path(folder / _STATE))
    if _checksum(arrays, record["progress"]) != record["checksum"]:
        raise ValueError("its checksum is wrong")
    return arrays


@contextlib.contextmanager
def _orbax() -> Iterator[tuple[ocp.StandardCheckpointHandler, ocp.options.MultiprocessingOptions]]:
    """A handler and options with which orbax waits for no other host. It leaves failures for us to report."""
    host = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=host, active_processes={host})
    with _ONE_AT_A_TIME, contextlib.ExitStack() as undo:
        logger = logging.getLogger("absl")
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        yield ocp.StandardCheckpointHandler(multiprocessing_options=alone), alone


def _check_room(folder: Path, size: int) -> None:
    """Meets a full disk or quota with one clean error. orbax would print a traceback for each array."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.write(bytes(size))
