"""One run to be made: from a config as the user gave it, through its folder, to its results."""

import contextlib
import copy
import dataclasses
import functools
import io
import os
import signal
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict, FrozenConfigDict

from mitjax import console
from mitjax.config import local_imports
from mitjax.config.user_code import Function
from mitjax.data.datasets import History, announcements, load_dataset
from mitjax.data.splits import Dataset
from mitjax.errors import UserError
from mitjax.models.catalogue import describe_model
from mitjax.run_files import CHECKPOINTS, CONFIG, LINEAGE, MODEL_CODE, MODEL_IMPORTS
from mitjax.runs import ancestry, folder_lock
from mitjax.runs.final_config import checked, derive_from_data, derive_from_model, image_sizes
from mitjax.runs.first_weights import loader, noting_loads
from mitjax.runs.fold_logits import FoldLogits, fold_caveats
from mitjax.runs.folder import RunFolder
from mitjax.runs.identity import PACING_KEYS, assume_code, default_workdir, describe, identity, inspect_folder
from mitjax.runs.results import library_versions, write_logs, write_results
from mitjax.runs.stored import StoredRun, is_released, stored_decoding, stored_lineage
from mitjax.runs.trained import Run
from mitjax.training import clusters, hosts
from mitjax.training.checkpoint_format import Progress
from mitjax.training.checkpoints import Checkpoints
from mitjax.training.devices import Devices
from mitjax.training.loop import Loop
from mitjax.training.process import Hooks
from mitjax.training.trainer import Trainer, check_batch_fills_devices

_PROBE = ".probe"
# Network file systems can take a moment to show a new file.
_PROBE_SECONDS = 10


class Experiment(NamedTuple):
    """The same on every host. The last two fields tell how far the run in the folder had come."""

    config: FrozenConfigDict
    dataset: Dataset
    history: History
    folder: RunFolder
    was_given_a_folder: bool
    has_weights: bool
    is_finished: bool


def train(
    config: ConfigDict,
    workdir: str | os.PathLike[str] | None = None,
    *,
    on_epoch: Callable[[dict[str, Any]], object] | None = None,
) -> Run:
    """Trains the run of `config`, resumes it, or only opens it if it is finished. The config is not changed.

    `workdir` is the run's folder; by default it lies under `runs/`. `on_epoch` gets each new line of
    `metrics.jsonl` as a dict. If it raises, or on Ctrl-C, the run is saved before the exception goes on.

        config = mitjax.load_config("configs/digits.py:mit_a")
        config.num_epochs = 5
        run = mitjax.train(config)
        run.results["accuracy"], run(images)
    """
    if on_epoch is not None and not callable(on_epoch):
        raise UserError(f"on_epoch is a {type(on_epoch).__name__}. Give a function that takes a dict.")
    clusters.require_given_gpus()
    # The program keeps its own signals. Ctrl-C is only put off until the run is saved.
    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    run = run_experiment(config, workdir, Hooks([signal.SIGINT] if is_usual else [], on_epoch))
    for warning in run.results["warnings"]:
        console.status(f"warning: {warning}")
    return run


def run_experiment(
    config: ConfigDict,
    workdir: str | os.PathLike[str] | None,
    hooks: Hooks,
    devices: Devices | None = None,
    make_trainer: Callable[..., Trainer] = Trainer,
    loaded: Sequence[str] = (),
) -> Run:
    """`loaded` are the weights that a user's model loads, which show only once it is built."""
    devices = devices or Devices()
    with noting_loads() as loads:
        experiment = _resolve(config, workdir, devices, loaded)
    final, dataset, folder = experiment.config, experiment.dataset, experiment.folder
    if experiment.is_finished:
        console.status(f"The run in {folder} is finished.")
    else:
        folds = FoldLogits(folder, dataset)
        missing = hosts.on_leader(folds.missing)
        load = None if experiment.has_weights and not missing else loader(final, dataset.class_names)
        with noting_loads() as later:
            trainer = hosts.together(
                functools.partial(make_trainer, load_pretrained=load), final, dataset, devices
            )
        sources, history = list(dict.fromkeys([*loads, *later])), experiment.history
        is_split_blindly = not (history.parent or history.own or history.is_released)
        if is_split_blindly and hosts.together(ancestry.of_parent, sources, final.data):
            return run_experiment(config, workdir, hooks, devices, make_trainer, sources)
        with _claimed(experiment):
            console.status(_announcement(final, trainer, folder))
            for fold in missing:
                folds.train(fold, trainer, hooks)
            checkpoints = Checkpoints(folder.path / CHECKPOINTS)
            loop = Loop(trainer, checkpoints, functools.partial(write_logs, folder), hooks)
            loop.run()
            logits = loop.evaluate(trainer.examples.unseen)
            hosts.on_leader(_finish, experiment, folds, devices, loop.progress, logits)
    return Run(StoredRun(folder, hosts.on_leader(folder.read_results), hosts.on_leader(folder.read_config)))


def _finish(
    experiment: Experiment,
    folds: FoldLogits,
    devices: Devices,
    progress: Progress,
    logits: dict[str, np.ndarray],
) -> None:
    dataset = experiment.dataset
    if dataset.folds is not None:
        logits["val"], seconds = folds.joined()
        progress.seconds += seconds
        dataset = dataclasses.replace(dataset, caveats=[*dataset.caveats, *fold_caveats(dataset)])
    write_results(experiment.folder, experiment.config, dataset, devices, progress, logits)


def _resolve(
    given: ConfigDict, workdir: str | os.PathLike[str] | None, devices: Devices, loaded: Sequence[str]
) -> Experiment:
    """Gives every key its final value. It prepares the data, from which some keys and the identity follow."""
    config = hosts.together(checked, given)
    named_folder = hosts.together(lambda: None if workdir is None else RunFolder(workdir))
    devices.open_channels()
    hosts.together(derive_from_model, config, hosts.on_leader(_resumed_config, named_folder))
    _refuse_early(config, named_folder, devices)

    folder = named_folder or _released_folder(config)
    stored = hosts.on_leader(lambda: folder.read_config() if folder and folder.holds_run() else None)
    history = hosts.together(_history, config, folder, stored, loaded)
    dataset = hosts.together(_load, config, history)
    for line in announcements(config.data, dataset):
        console.status(line)
    hosts.together(derive_from_data, config, dataset, history.is_released)
    hosts.require_same(identity(describe(config, dataset)))

    # The folder's name comes before the dtype, so that a run finds its folder on other hardware too.
    folder = folder or RunFolder(hosts.on_leader(default_workdir, describe(config, dataset)))
    stored_dtype = hosts.on_leader(lambda: folder.read_config()["dtype"] if folder.holds_run() else None)
    config.dtype = config.dtype or stored_dtype or devices.default_dtype()
    is_finished = hosts.on_leader(inspect_folder, folder, describe(config, dataset))
    hosts.on_leader(assume_code, folder, config.to_dict())
    has_weights = hosts.on_leader(_resumed_config, folder) is not None
    return Experiment(
        FrozenConfigDict(config), dataset, history, folder, workdir is not None, has_weights, is_finished
    )


def _refuse_early(config: ConfigDict, folder: RunFolder | None, devices: Devices) -> None:
    """Preparing data can take minutes, so whatever can be refused without it is refused first."""
    # Hosts that differed in these would take different paths through the run, and wait for each other.
    paths = {key: config[key] for key in PACING_KEYS}
    paths["has a --workdir"] = folder is not None
    hosts.require_same(identity(config) | library_versions() | paths)
    is_finished = folder and hosts.on_leader(
        lambda: inspect_folder(folder, config.to_dict(), is_complete=False)
    )
    if not is_finished and config.num_epochs and config.batch_size:
        check_batch_fills_devices(config.batch_size, len(devices))


def _resumed_config(folder: RunFolder | None) -> dict[str, Any] | None:
    """The stored config, if the run has gone far enough to hold weights of its own."""
    if folder is None or not folder.holds_run():
        return None
    has_weights = folder.is_finished() or Checkpoints(folder.path / CHECKPOINTS).steps()
    return folder.read_config() if has_weights else None


def _history(
    config: ConfigDict, folder: RunFolder | None, stored: dict[str, Any] | None, loaded: Sequence[str]
) -> History:
    """A run keeps the decoding and the splits that it began with. `stored` is its config, if it has begun."""
    history = History()
    if folder and stored:
        history = History(stored_decoding(folder, stored), is_released(stored), stored_lineage(folder))
    if history.is_released or history.own:
        return history
    sources = [config.model.pretrained] if config.model.pretrained else loaded
    return history._replace(parent=ancestry.of_parent(sources, config.data))


def _load(config: ConfigDict, history: History) -> Dataset:
    pretrained, sizes = bool(config.model.pretrained), image_sizes(config)
    return load_dataset(config.data, pretrained=pretrained, sizes=sizes, history=history)


def _released_folder(config: ConfigDict) -> RunFolder | None:
    """The default folder in which a release began this run. Its name is a hash of what that release chose."""

    def is_this_run(folder: RunFolder, stored: dict[str, Any]) -> bool:
        with contextlib.suppress(UserError):
            dataset = _load(config, History(stored_decoding(folder, stored), is_released=True))
            if dataset.fingerprint == stored["data_summary"]["fingerprint"]:
                with contextlib.redirect_stderr(io.StringIO()):  # The choices are shown once they hold.
                    derive_from_data(candidate := copy.deepcopy(config), dataset, as_released=True)
                return default_workdir(describe(candidate, dataset)) == str(folder)
        return False

    def find() -> str | None:
        for path in sorted(Path("runs").glob(f"*-seed{config.seed}-*")):
            with contextlib.suppress(UserError):
                folder = RunFolder(path.as_posix())
                if is_released(stored := folder.read_config()):
                    inspect_folder(folder, config.to_dict(), is_complete=False)
                    if is_this_run(folder, stored):
                        return str(folder)
        return None

    return RunFolder(name) if (name := hosts.on_leader(find)) else None


@contextlib.contextmanager
def _claimed(experiment: Experiment) -> Iterator[None]:
    """Takes the folder, and writes what must be in it before the first step."""
    folder, description = experiment.folder, describe(experiment.config, experiment.dataset)
    with contextlib.ExitStack() as held:
        hosts.on_leader(held.enter_context, folder_lock.exclusive(folder))
        # Another run may have used the folder since it was first looked at.
        hosts.on_leader(inspect_folder, folder, description)
        _check_shared(folder, must_be_shared=experiment.was_given_a_folder)
        hosts.on_leader(lambda: None if folder.holds_run() else folder.write_json(CONFIG, description))
        hosts.on_leader(_keep_splits, experiment)
        hosts.on_leader(_keep_model_code, folder, experiment.config)
        yield


def _check_shared(folder: RunFolder, must_be_shared: bool) -> None:
    """Training needs only the leader's folder, but another host may lead after a restart."""
    if hosts.is_alone():
        return
    token, probe = hosts.gather(uuid.uuid4().hex)[0].encode(), folder.path / _PROBE

    def sees_probe() -> bool:
        deadline = time.monotonic() + _PROBE_SECONDS
        while not (seen := probe.exists() and probe.read_bytes() == token) and time.monotonic() < deadline:
            time.sleep(0.5)
        return seen

    hosts.on_leader(lambda: folder.write(_PROBE, token))
    strangers = [str(host) for host, sees in enumerate(hosts.gather(hosts.together(sees_probe))) if not sees]
    hosts.on_leader(probe.unlink)
    if strangers:
        problem = f"Host {', '.join(strangers)} and host 0 do not see the same folder at {folder}."
        remedy = "Give every host one --workdir on a shared file system, or in a bucket (gs://...)."
        if must_be_shared:
            raise UserError(f"{problem}\n{remedy}")
        console.warn(f"{problem} The run is kept on host 0's disk alone, and is lost with it. {remedy}")


def _keep_splits(experiment: Experiment) -> None:
    """A released run has no record of its ancestors, so it gets none of its own."""
    if not experiment.history.is_released and not experiment.folder.holds(LINEAGE):
        ancestry.write_splits(experiment.folder, experiment.dataset, experiment.history.parent)


def _keep_model_code(folder: RunFolder, config: ConfigDict) -> None:
    if config.model.function and (file := Function.parse(config.model.function).file):
        folder.write(MODEL_CODE, file.read_bytes())
        if imported := local_imports.imported_by(file):
            folder.write(MODEL_IMPORTS, local_imports.packed(imported))


def _announcement(config: ConfigDict, trainer: Trainer, folder: RunFolder) -> str:
    dataset, devices = trainer.dataset, trainer.devices.describe()
    height, width, _ = dataset.image_shape
    on_hosts = f" on {devices['hosts']} hosts" if devices["hosts"] > 1 else ""
    sizes = f"{len(dataset.train):,} training, {len(dataset.val):,} validation"
    if dataset.folds is not None:
        sizes = f"{len(dataset.train):,} training ({len(dataset.val):,} in {config.data.folds} folds)"
    return (
        f"Run:     {folder}\n"
        f"Data:    {config.data.name}, {len(dataset.class_names)} classes, {height}×{width} pixels; "
        f"{sizes} and {len(dataset.test):,} test images\n"
        f"Model:   {describe_model(config)}\n"
        f"Method:  {config.method.name}\n"
        f"Devices: {devices['count']} × {devices['kind']}{on_hosts}, {config.dtype}"
    )
