"""Loads a run's data with the decoding that the run began with. A new run gets the newest."""

import copy

from ml_collections import ConfigDict

from mitjax.data.loading import load_dataset
from mitjax.data.splits import Dataset
from mitjax.errors import UserError
from mitjax.images.decoding import NEWEST, Decoding
from mitjax.runs.derived import derive_from_data, image_sizes
from mitjax.runs.folder import CONFIG, RESTORE, RunFolder
from mitjax.training import hosts


def load_data(config: ConfigDict, folder: RunFolder | None) -> tuple[ConfigDict, Dataset]:
    """Returns a config in which the keys that follow from the data are filled in, and that data."""
    decoding = Decoding.from_json(hosts.on_leader(_stored_decoding, folder))
    config, pretrained = copy.deepcopy(config), bool(config.model.pretrained)
    dataset = hosts.together(
        lambda: load_dataset(config.data, pretrained=pretrained, sizes=image_sizes(config), decoding=decoding)
    )
    hosts.together(derive_from_data, config, dataset)
    return config, dataset


def data_of_finished(config: ConfigDict, folder: RunFolder) -> Dataset:
    _, dataset = load_data(config, folder)
    if dataset.fingerprint != folder.read_results()["data_fingerprint"]:
        raise UserError("The data has changed since the run was trained.")
    return dataset


def _stored_decoding(folder: RunFolder | None) -> dict[str, float]:
    if folder is None or not folder.holds_run():
        return NEWEST.to_json()
    stored = folder.read_config()
    try:
        return Decoding.from_json(stored["data_summary"].get("decoding")).to_json()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"Cannot use the {CONFIG} in {folder} ({error}). {RESTORE}") from error
