"""One run to be made: what is trained, on what data, where, and with which libraries."""

import importlib.metadata
import platform
from typing import NamedTuple

from ml_collections import FrozenConfigDict

from mitjax.data.splits import Dataset
from mitjax.runs.folder import RunFolder
from mitjax.version import __version__

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tensorflow-datasets", "numpy")


class Experiment(NamedTuple):
    """The same on every host. The last two fields tell how far the run in the folder had come."""

    config: FrozenConfigDict
    dataset: Dataset
    folder: RunFolder
    was_given_a_folder: bool
    has_weights: bool
    is_finished: bool


def library_versions() -> dict[str, str]:
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"mitjax": __version__, "python": platform.python_version(), **libraries}
