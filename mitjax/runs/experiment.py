"""One run, from a valid config to its results."""

import contextlib
import copy
import functools
import time
import uuid
from typing import Any

from ml_collections import ConfigDict

from mitjax import console
from mitjax.data.loading import load_dataset
from mitjax.data.splits import Dataset
from mitjax.errors import UserError
from mitjax.models.building import describe_model
from mitjax.runs import locking, results, start
from mitjax.runs.derived import derive_from_data, derive_from_model
from mitjax.runs.folder import CHECKPOINTS, CONFIG, RunFolder
from mitjax.runs.identity import default_workdir, identity, inspect_folder
from mitjax.runs.logs import write_logs
from mitjax.training import hosts
from mitjax.training.checkpoints import Checkpoints
from mitjax.training.devices import Devices
from mitjax.training.loop import Loop
from mitjax.training.trainer import Trainer, Trainers, check_batch_fills_devices

_PROBE = ".probe"
# Network file systems can take a moment to show a new file.
_PROBE_SECONDS = 10


def run(
    config: ConfigDict,
    workdir: str | None = None,
    devices: Devices | None = None,
    trainers: Trainers | None = None,
) -> tuple[RunFolder, dict[str, Any]]:
    """Trains, resumes or only reads the run of `config`, and returns its folder and its results."""
    config, devices = copy.deepcopy(config), devices or Devices()
    _check_before_data(config, workdir, devices)
    dataset = hosts.together(lambda: load_dataset(config.data, pretrained=bool(config.model.pretrained)))
    hosts.together(lambda: derive_from_data(config, dataset))
    hosts.require_same(identity(_describe(config, dataset)))
    folder = RunFolder(workdir or default_workdir(_describe(config, dataset)))
    if hosts.on_leader(lambda: inspect_folder(folder, _describe(config, dataset))):
        console.status(f"The run in {folder} is finished.")
    else:
        _train(config, dataset, devices, trainers or Trainers(), folder, must_be_shared=workdir is not None)
    return folder, hosts.on_leader(folder.read_results)


def _check_before_data(config: ConfigDict, workdir: str | None, devices: Devices) -> None:
    """Preparing data can take minutes, so whatever can be refused without it is refused first."""
    folder = hosts.together(lambda: None if workdir is None else RunFolder(workdir))
    devices.open_channels()
    resumed = hosts.on_leader(lambda: start.resumed_config(folder))
    hosts.together(lambda: derive_from_model(config, resumed))
    # Hosts that differed in these last two would take different paths through the run.
    paths = {"checkpoint_every_steps": config.checkpoint_every_steps, "has a --workdir": folder is not None}
    hosts.require_same(hosts.together(lambda: identity(config)) | results.versions() | paths)
    if folder and hosts.on_leader(
        functools.partial(inspect_folder, folder, config.to_dict(), is_complete=False)
    ):
        return
    if config.num_epochs and config.batch_size:
        check_batch_fills_devices(config.batch_size, len(devices))


def _train(
    config: ConfigDict,
    dataset: Dataset,
    devices: Devices,
    trainers: Trainers,
    folder: RunFolder,
    must_be_shared: bool,
) -> None:
    request = _describe(config, dataset)
    stored_dtype = hosts.on_leader(lambda: folder.read_config()["dtype"] if folder.holds_run() else None)
    config.dtype = config.dtype or stored_dtype or devices.default_dtype()
    is_resumed = hosts.on_leader(lambda: start.resumed_config(folder) is not None)
    network = start.without_pretrained(config) if is_resumed else config
    trainer = hosts.together(lambda: trainers.build(network, dataset, devices))

    with contextlib.ExitStack() as held:
        hosts.on_leader(lambda: held.enter_context(locking.exclusive(folder)))
        # Another run may have come and gone since the first look.
        if hosts.on_leader(lambda: inspect_folder(folder, request | {"dtype": config.dtype})):
            return
        _check_shared(folder, must_be_shared)
        hosts.on_leader(
            lambda: None if folder.holds_run() else folder.write_json(CONFIG, _describe(config, dataset))
        )
        hosts.on_leader(lambda: start.keep_model_code(folder, config))
        console.status(_announcement(config, trainer, folder))

        checkpoints = Checkpoints(folder.path / CHECKPOINTS)
        loop = Loop(
            trainer, checkpoints, config.checkpoint_every_steps, functools.partial(write_logs, folder)
        )
        loop.run()
        logits = loop.logits(dataset.val), loop.logits(dataset.test)
        hosts.on_leader(lambda: results.write_results(folder, config, trainer, loop.progress, *logits))


def _describe(config: ConfigDict, dataset: Dataset) -> dict[str, Any]:
    """The content of config.json: enough to rebuild the model without the data."""
    summary = {
        "fingerprint": dataset.fingerprint,
        "image_shape": list(dataset.image_shape),
        "class_names": list(dataset.class_names),
    }
    return config.to_dict() | {"data_summary": summary}


def _check_shared(folder: RunFolder, must_be_shared: bool) -> None:
    """Training needs only the leader's folder, but another host may lead after a restart."""
    if hosts.is_alone():
        return
    token, probe = hosts.gather(uuid.uuid4().hex)[0], folder.path / _PROBE

    def sees_probe() -> bool:
        deadline = time.monotonic() + _PROBE_SECONDS
        while not (seen := probe.exists() and probe.read_text() == token) and time.monotonic() < deadline:
            time.sleep(0.5)
        return seen

    hosts.on_leader(lambda: folder.write(_PROBE, token.encode()))
    strangers = [str(host) for host, sees in enumerate(hosts.gather(hosts.together(sees_probe))) if not sees]
    hosts.on_leader(probe.unlink)
    if strangers:
        problem = f"Host {', '.join(strangers)} and host 0 do not see the same folder at {folder}."
        remedy = "Give every host one --workdir on a shared file system, or in a bucket (gs://...)."
        if must_be_shared:
            raise UserError(f"{problem}\n{remedy}")
        console.warn(f"{problem} The run is kept on host 0's disk alone, and is lost with it. {remedy}")


def _announcement(config: ConfigDict, trainer: Trainer, folder: RunFolder) -> str:
    dataset, devices = trainer.dataset, trainer.devices.describe()
    height, width, _ = dataset.image_shape
    on_hosts = f" on {devices['hosts']} hosts" if devices["hosts"] > 1 else ""
    return (
        f"Run:     {folder}\n"
        f"Data:    {config.data.name}, {len(dataset.class_names)} classes, {height}×{width} pixels; "
        f"{len(dataset.train):,} training, {len(dataset.val):,} validation "
        f"and {len(dataset.test):,} test images\n"
        f"Model:   {describe_model(config)}\n"
        f"Method:  {config.method.name}\n"
        f"Devices: {devices['count']} × {devices['kind']}{on_hosts}, {config.dtype}"
    )
