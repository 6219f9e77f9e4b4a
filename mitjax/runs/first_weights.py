"""The weights that a run starts from: those of a file, or of a finished run."""

import contextlib
import contextvars
import copy
import functools
import hashlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from ml_collections import ConfigDict

from mitjax.buckets import is_remote
from mitjax.errors import UserError
from mitjax.files import user_path
from mitjax.models.cards import Card
from mitjax.models.catalogue import NETWORKS, LoadPretrained
from mitjax.models.frozen import unwrapped
from mitjax.models.pretrained import read_pretrained
from mitjax.runs.stored import StoredRun
from mitjax.runs.trained import Run
from mitjax.text import shortlist

_LOADS = contextvars.ContextVar[list[str]]("loads")


class SourceRun:
    """A finished run, as the start of another. Its checkpoint is read on first use."""

    def __init__(self, source: str) -> None:
        stored = StoredRun.open(source)
        self._run, self.folder, self.config = Run(stored), stored.folder, stored.config
        self.class_names, self.image_size = stored.class_names, stored.image_size

    def has_classes(self, class_names: Sequence[str]) -> bool:
        return sorted(class_names) == sorted(self.class_names)

    def fingerprint(self) -> str:
        """A hash of the weights and the classes. The head counts, since it may be kept."""
        digest = hashlib.sha256(repr(self.class_names).encode())
        for name, array in sorted(self._arrays.items()):
            digest.update(name.encode() + array.tobytes())
        return digest.hexdigest()[:32]

    def new_network(self, num_classes: int, **changes: Any) -> nnx.Module:
        """The run's network, untrained and not frozen. `changes` are keys of its config."""
        config = copy.deepcopy(self.config)
        config.update_from_flattened_dict(changes | {"model.freeze": False})
        return self._run.new_network(config, num_classes)

    def load_into(self, model: nnx.Module, class_names: Sequence[str] | None) -> None:
        """With `class_names`, the head is loaded too, and its outputs are put in their order."""
        arrays, variables = dict(self._arrays), _variables(model)
        if class_names is None:
            for name in self._class_axes():
                arrays.pop(name), variables.pop(name, None)
        elif not self.has_classes(class_names):
            raise UserError(
                f"The head of {self.folder} cannot be kept, since the classes differ in "
                f"{shortlist(sorted({*class_names} ^ {*self.class_names}))}. Leave model.keep_head out."
            )
        elif list(class_names) != self.class_names:
            order = [self.class_names.index(name) for name in class_names]
            for name, axes in self._class_axes().items():
                for axis in axes:
                    arrays[name] = arrays[name].take(order, axis)
        for name in sorted(arrays.keys() | variables.keys()):
            there, here = (each[name].shape if name in each else "absent" for each in (arrays, variables))
            if there != here:
                raise UserError(
                    f"The run in {self.folder} does not fit the model: {name} is {there} there, and {here} "
                    "here. Give that run's model, with the same options and data.image_size."
                )
            variables[name].set_value(jnp.asarray(arrays[name], variables[name].dtype))

    @functools.cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        skeleton, weights = self._run.network
        variables = _variables(unwrapped(skeleton.for_evaluation(*weights)))
        return {name: np.asarray(variable.get_value()) for name, variable in variables.items()}

    def _class_axes(self) -> dict[str, list[int]]:
        """The head's arrays, and their axes that grow with the classes. That holds for any user's model."""
        grown = _variables(self.new_network(len(self.class_names) + 1))
        return {
            name: np.flatnonzero(np.not_equal(array.shape, grown[name].shape)).tolist()
            for name, array in self._arrays.items()
            if array.shape != grown[name].shape
        }


def is_run(source: str) -> bool:
    try:
        return is_remote(source) or (
            user_path(source).is_dir() and "data_summary" in Card.read(source).settings
        )
    except UserError:  # Reading the weights reports a damaged card. A resumed run no longer needs it.
        return False


def loader(config: ConfigDict, class_names: Sequence[str]) -> LoadPretrained | None:
    if not (source := config.model.pretrained):
        return None
    if is_run(source):
        return lambda model: SourceRun(source).load_into(
            model, class_names if config.model.keep_head else None
        )
    return lambda model: read_pretrained(source).load_into(model)


@contextlib.contextmanager
def noting_loads() -> Iterator[list[str]]:
    """Yields the sources that `load_pretrained` is given meanwhile, as by a user's model."""
    sources: list[str] = []
    token = _LOADS.set(sources)
    try:
        yield sources
    finally:
        _LOADS.reset(token)


def load_pretrained(
    source: str | os.PathLike[str],
    num_classes: int | None = None,
    *,
    dtype: DTypeLike = jnp.float32,
    seed: int = 0,
) -> nnx.Module:
    """The network of a Hugging Face name, a safetensors file or a finished run, in evaluation mode.

    It keeps its own head, unless `num_classes` asks for a new one, which is drawn from `seed`. A transformer
    without a head gives its class token. It takes normalised, channels-last images, and has `stages`.
    """
    _LOADS.get([]).append(source := os.fspath(source))
    if is_run(source):
        run = SourceRun(source)
        model = run.new_network(num_classes or len(run.class_names), dtype=jnp.dtype(dtype).name, seed=seed)
        run.load_into(model, None if num_classes else run.class_names)
    else:
        weights = read_pretrained(source)
        keys, outputs = weights.contents.keys, num_classes or weights.num_classes()
        if not outputs and NETWORKS[keys["name"]].needs_head:
            raise UserError(f"{source} has no head. Give num_classes, for a new one.")
        model = NETWORKS[keys["name"]].build(keys, outputs, dtype=dtype, seed=seed)
        weights.load_into(model, with_head=not num_classes)
    model.eval()
    return model


def _variables(model: nnx.Module) -> dict[str, nnx.Variable]:
    state = nnx.state(model, nnx.Not(nnx.RngState))
    return {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}
