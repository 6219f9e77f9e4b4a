"""From a config as the user gave it to one in which every key has its final value."""

import os
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict

from mitjax.runs.checking import checked
from mitjax.runs.decodings import load_data
from mitjax.runs.derived import derive_from_model
from mitjax.runs.experiment import Experiment, library_versions
from mitjax.runs.folder import CHECKPOINTS, RunFolder
from mitjax.runs.identity import default_workdir, describe, identity, inspect_folder
from mitjax.training import hosts
from mitjax.training.checkpoints import Checkpoints
from mitjax.training.devices import Devices
from mitjax.training.trainer import check_batch_fills_devices


def resolve(given: ConfigDict, workdir: str | os.PathLike[str] | None, devices: Devices) -> Experiment:
    """Prepares the data on the way, since some keys and the run's identity follow from it."""
    config = hosts.together(checked, given)
    named_folder = hosts.together(lambda: None if workdir is None else RunFolder(workdir))
    devices.open_channels()
    hosts.together(derive_from_model, config, hosts.on_leader(_resumed_config, named_folder))
    _refuse_early(config, named_folder, devices)

    config, dataset = load_data(config, named_folder)
    hosts.require_same(identity(describe(config, dataset)))

    # The folder's name comes before the dtype, so that a run finds its folder on other hardware too.
    folder = named_folder or RunFolder(default_workdir(describe(config, dataset)))
    stored_dtype = hosts.on_leader(lambda: folder.read_config()["dtype"] if folder.holds_run() else None)
    config.dtype = config.dtype or stored_dtype or devices.default_dtype()
    is_finished = hosts.on_leader(inspect_folder, folder, describe(config, dataset))
    has_weights = hosts.on_leader(_resumed_config, folder) is not None
    return Experiment(
        FrozenConfigDict(config), dataset, folder, workdir is not None, has_weights, is_finished
    )


def _refuse_early(config: ConfigDict, folder: RunFolder | None, devices: Devices) -> None:
    """Preparing data can take minutes, so whatever can be refused without it is refused first."""
    # Hosts that differed in these would take different paths through the run, and wait for each other.
    paths = {
        key: config[key]
        for key in ("checkpoint_every_steps", "validate_every_epochs", "steps_per_call", "one_cuda_graph")
    }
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
