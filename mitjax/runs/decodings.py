"""Loads a run's data with the decoding that the run began with. A new run gets the newest."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from mitjax import console
from mitjax.data.decoding import FIRST, FIRST_VERSION, NEWEST_VERSION, Decoding
from mitjax.data.loading import load_dataset
from mitjax.data.sources import custom, layout
from mitjax.data.splits import Dataset
from mitjax.errors import UserError
from mitjax.runs.derived import derive_from_data
from mitjax.runs.folder import CONFIG, RESTORE, RunFolder
from mitjax.runs.identity import DEFAULT_PARENT, default_workdir, describe, differences
from mitjax.training import hosts

# The content of config.json, by the path of the run's folder.
StoredRuns = Mapping[str, Mapping[str, Any]]
# A config in which the keys that follow from the data are filled in, and that data.
Loaded = tuple[ConfigDict, Dataset]


def load_data(config: ConfigDict, folder: RunFolder | None, sweep_runs: StoredRuns) -> Loaded:
    """`sweep_runs` are from `with_first_decoding`. A new run of a sweep follows them, to stay comparable."""
    load = functools.cache(functools.partial(_load, config))
    if config.data.name != custom.NAME:
        return load(NEWEST_VERSION)
    version = hosts.on_leader(_stored_version, folder)
    if version is None:
        runs = sweep_runs if folder else hosts.on_leader(_with_these_settings, config)
        is_continued = _may_be_on(runs, config, load) and _are_continued(runs, load, by_name=folder is None)
        version = FIRST_VERSION if is_continued else NEWEST_VERSION
    if version == FIRST_VERSION:
        console.status(
            "This continues work of the first release, so the images are read as they were then. "
            "A new --workdir gets the newest decoding."
        )
    return load(version)


def with_first_decoding(parent: str, pattern: str) -> StoredRuns:
    """The runs below `parent` on a user's own images that have the first decoding, and real classes."""
    runs = {}
    # What cannot be read is reported if a run comes to use that folder.
    with contextlib.suppress(Exception):
        for file in RunFolder(parent).path.glob(f"{pattern}/{CONFIG}"):
            with contextlib.suppress(KeyError, TypeError, ValueError):
                stored = RunFolder(file.parent).read_config()
                summary = stored["data_summary"]
                names = summary["class_names"]
                # That release could take split folders for classes.
                is_sound = not layout.name_several_splits(names) or not all(map(layout.split_of, names))
                if is_sound and Decoding.from_json(summary.get("decoding")) == FIRST:
                    runs[str(file.parent)] = stored
    return runs


def _load(config: ConfigDict, version: int) -> Loaded:
    config, pretrained = copy.deepcopy(config), bool(config.model.pretrained)
    dataset = hosts.together(
        lambda: load_dataset(config.data, pretrained=pretrained, decoding_version=version)
    )
    hosts.together(derive_from_data, config, dataset)
    return config, dataset


def _stored_version(folder: RunFolder | None) -> int | None:
    if folder is None or not folder.holds_run():
        return None
    stored = folder.read_config()
    try:
        return Decoding.from_json(stored["data_summary"].get("decoding")).version
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{CONFIG} in {folder} is damaged ({error}). {RESTORE}") from error


def _with_these_settings(config: ConfigDict) -> StoredRuns:
    runs, wanted = with_first_decoding(DEFAULT_PARENT, f"{custom.NAME}-*"), config.to_dict()
    return {name: run for name, run in runs.items() if not differences(run, wanted, is_complete=False)}


def _may_be_on(runs: StoredRuns, config: ConfigDict, load: Callable[[int], Loaded]) -> bool:
    """The first decoding is slow, so it is not tried for runs that were plainly made on other images."""
    # Hosts may have the data at different paths, and must all take the same way.
    has_same_path = hosts.on_leader(
        lambda: any(run["data"]["path"] == config.data.path for run in runs.values())
    )
    return has_same_path or any(
        run["data_summary"]["class_names"] == load(NEWEST_VERSION)[1].class_names for run in runs.values()
    )


def _are_continued(runs: StoredRuns, load: Callable[[int], Loaded], by_name: bool) -> bool:
    """Only the data can tell, since a default folder's name depends on the fingerprint."""
    try:
        config, dataset = load(FIRST_VERSION)
    except UserError:
        return False
    if by_name:
        name = default_workdir(describe(config, dataset)).removeprefix(DEFAULT_PARENT)
        return any(path.endswith(name) for path in runs)
    return any(run["data_summary"].get("fingerprint") == dataset.fingerprint for run in runs.values())
