"""Loads a run's data with the decoding that the run began with. A new run gets the newest."""

import contextlib
import copy
import functools
import os
from typing import Any

from ml_collections import ConfigDict

from mitjax import console
from mitjax.config.defaults import OWN_DATA
from mitjax.data.decoding import FIRST_VERSION, NEWEST_VERSION, Decoding
from mitjax.data.loading import load_dataset
from mitjax.data.splits import Dataset
from mitjax.errors import UserError
from mitjax.runs.derived import derive_from_data
from mitjax.runs.folder import CONFIG, RESTORE, RunFolder
from mitjax.runs.identity import DEFAULT_PARENT, check_same_run, default_workdir, describe
from mitjax.training import hosts

# A config in which the keys that follow from the data are filled in, and that data.
Loaded = tuple[ConfigDict, Dataset]


def load_data(config: ConfigDict, folder: RunFolder | None) -> Loaded:
    if config.data.name != OWN_DATA:
        return _load(config, NEWEST_VERSION)
    loaded = _load(config, hosts.on_leader(_version_for, folder)) if folder else _load_by_default_name(config)
    if loaded[1].decoding.version == FIRST_VERSION:
        console.status(
            "This continues work of the first release, so the images are read as they were then. "
            "A new --workdir gets the newest decoding."
        )
    return loaded


def _load(config: ConfigDict, version: int) -> Loaded:
    config, pretrained = copy.deepcopy(config), bool(config.model.pretrained)
    dataset = hosts.together(
        lambda: load_dataset(config.data, pretrained=pretrained, decoding_version=version)
    )
    hosts.together(derive_from_data, config, dataset)
    return config, dataset


def _version_for(folder: RunFolder) -> int:
    """A new run in a sweep, at DATA/MODEL/METHOD/SEED, follows the others, to stay comparable."""
    if folder.holds_run():
        return _stored_version(folder)
    sweep = folder.path.parent.parent.parent
    for file in sweep.glob(f"*/*/seed*/{CONFIG}") if sweep.name == OWN_DATA else ():
        with contextlib.suppress(UserError):  # That run's own turn reports it.
            return _stored_version(RunFolder(file.parent))
    return NEWEST_VERSION


def _stored_version(folder: RunFolder) -> int:
    stored = folder.read_config()
    try:
        return Decoding.from_json(stored["data_summary"].get("decoding")).version
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{CONFIG} in {folder} is damaged ({error}). {RESTORE}") from error


def _load_by_default_name(config: ConfigDict) -> Loaded:
    """That name depends on the pixels, so only the first decoding can find a run of the first release."""
    newest = functools.cache(lambda: _load(config, NEWEST_VERSION))
    runs = hosts.on_leader(_first_runs_with_settings, config)
    # That decoding is slow, so it is not tried for runs that were plainly made on other images.
    if hosts.on_leader(lambda: any(run["data"]["path"] == config.data.path for run in runs.values())) or any(
        run["data_summary"].get("class_names") == newest()[1].class_names for run in runs.values()
    ):
        with contextlib.suppress(UserError):
            first = _load(config, FIRST_VERSION)
            if os.path.basename(default_workdir(describe(*first))) in runs:
                return first
    return newest()


def _first_runs_with_settings(config: ConfigDict) -> dict[str, Any]:
    """The content of config.json, by the name of the run's folder."""
    runs = {}
    for file in RunFolder(DEFAULT_PARENT).path.glob(f"{OWN_DATA}-*/{CONFIG}"):
        with contextlib.suppress(UserError):
            folder = RunFolder(file.parent)
            if _stored_version(folder) == FIRST_VERSION:
                check_same_run(folder, config.to_dict(), is_complete=False)
                runs[file.parent.name] = folder.read_config()
    return runs
