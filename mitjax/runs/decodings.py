"""Loads a run's data with the decoding that the run began with. A new run gets the newest."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from mitjax import console
from mitjax.config.defaults import OWN_DATA
from mitjax.data.loading import load_dataset
from mitjax.data.splits import Dataset
from mitjax.errors import UserError
from mitjax.images.decoding import FIRST_VERSION, NEWEST_VERSION, Decoding
from mitjax.runs.derived import derive_from_data, image_sizes
from mitjax.runs.folder import CONFIG, RESTORE, RunFolder
from mitjax.runs.identity import DEFAULT_PARENT, check_same_run, default_workdir, describe
from mitjax.training import hosts

# A config in which the keys that follow from the data are filled in, and that data.
Loaded = tuple[ConfigDict, Dataset]


def load_data(config: ConfigDict, folder: RunFolder | None) -> Loaded:
    if config.data.name != OWN_DATA or config.data.stream:
        return _load(config, NEWEST_VERSION)
    if folder:
        config, dataset = _load(config, hosts.on_leader(_version_for, config, folder))
    else:
        config, dataset = _load_for_default_folder(config)
    if dataset.decoding.version == FIRST_VERSION:
        console.status(
            "This continues work of the first release, so the images are read as they were then. "
            "A new --workdir gets the newest decoding."
        )
    return config, dataset


def data_of_finished(config: ConfigDict, folder: RunFolder) -> Dataset:
    _, dataset = load_data(config, folder)
    if dataset.fingerprint != folder.read_results()["data_fingerprint"]:
        raise UserError("The data has changed since the run was trained.")
    return dataset


def _load(config: ConfigDict, version: int) -> Loaded:
    config, pretrained = copy.deepcopy(config), bool(config.model.pretrained)
    dataset = hosts.together(
        lambda: load_dataset(
            config.data, pretrained=pretrained, sizes=image_sizes(config), decoding_version=version
        )
    )
    hosts.together(derive_from_data, config, dataset)
    return config, dataset


def _version_for(config: ConfigDict, folder: RunFolder) -> int:
    """A new run in a sweep, at MODEL/METHOD/SEED, follows the others, to stay comparable with them."""
    if folder.holds_run():
        return _stored_version(folder)
    model = folder.path.parent.parent
    if folder.path.name != f"seed{config.seed}" or model.name not in (config.model.name, "pretrained"):
        return NEWEST_VERSION
    files = model.parent.glob(f"*/*/seed*/{CONFIG}")
    follows = any(_names_same_data(run.read_config(), config) for run in _runs_of_first_version(files))
    return FIRST_VERSION if follows else NEWEST_VERSION


def _load_for_default_folder(config: ConfigDict) -> Loaded:
    """The folder's name depends on the pixels, so only the first decoding finds a run that began with it."""
    load = functools.cache(functools.partial(_load, config))
    candidates = hosts.on_leader(_candidates, config)
    # That decoding is slow, so it is not tried for runs that were plainly made on other images.
    if any(
        _names_same_data(stored, config)
        or stored["data_summary"].get("class_names") == load(NEWEST_VERSION)[1].class_names
        for stored in candidates.values()
    ):
        with contextlib.suppress(UserError):  # Some data can be read by the newest alone.
            if default_workdir(describe(*load(FIRST_VERSION))) in candidates:
                return load(FIRST_VERSION)
    return load(NEWEST_VERSION)


def _candidates(config: ConfigDict) -> dict[str, Any]:
    """The default folders with these settings and the first decoding, each with its config.json."""
    candidates = {}
    for run in _runs_of_first_version(RunFolder(DEFAULT_PARENT).path.glob(f"{OWN_DATA}-*/{CONFIG}")):
        with contextlib.suppress(UserError):
            check_same_run(run, config.to_dict(), is_complete=False)
            candidates[f"{DEFAULT_PARENT}/{run.path.name}"] = run.read_config()
    return candidates


def _runs_of_first_version(config_files: Iterable[epath.Path]) -> Iterator[RunFolder]:
    for file in config_files:
        with contextlib.suppress(UserError):  # Damage to another run does not concern this one.
            if _stored_version(run := RunFolder(file.parent)) == FIRST_VERSION:
                yield run


def _stored_version(folder: RunFolder) -> int:
    stored = folder.read_config()
    try:
        return Decoding.from_json(stored["data_summary"].get("decoding")).version
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"Cannot use the {CONFIG} in {folder} ({error}). {RESTORE}") from error


def _names_same_data(stored: dict[str, Any], config: ConfigDict) -> bool:
    return all(stored.get("data", {}).get(key) == config.data[key] for key in ("name", "path", "tfds_name"))
