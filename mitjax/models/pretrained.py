"""Pretrained weights, from safetensors files. Their family tells which network they hold."""

import filecmp
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx

from mitjax.errors import UserError
from mitjax.models import hub, torch_layout
from mitjax.models.cards import Card, Unfollowed
from mitjax.models.catalogue import NETWORKS
from mitjax.models.family import Contents, Family, Keys
from mitjax.models.torch_layout import Tensors

_HEAD = "fc."


class Pretrained(NamedTuple):
    """A file's contents, as float32, and the normalisation that they expect."""

    source: str
    contents: Contents
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def num_classes(self) -> int:
        """0 without a head."""
        return np.size(self.contents.tensors.get(self.contents.file_name(f"{_HEAD}bias"), ()))

    def fingerprint(self) -> str:
        """A hash of the tensors that a run starts from. The head is left out, since a run gets a new one."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._used(self.contents.tensors, with_head=False).items()):
            digest.update(name.encode() + tensor.tobytes())
        return digest.hexdigest()[:32]

    def load_into(self, model: nnx.Module, *, with_head: bool = False, remedy: str | None = None) -> None:
        _, tensors, file_name = self.contents
        variables = torch_layout.variables_by_torch_name(model)
        ours = self._used({file_name(name): name for name in variables}, with_head)
        shapes = {theirs: torch_layout.torch_shape(variables[name]) for theirs, name in ours.items()}
        if fault := _fault(self._used(tensors, with_head), shapes):
            raise UserError(f"{self.source} does not fit the network: {fault}.\n{remedy or _remedy()}")
        torch_layout.assign(model, {name: tensors[theirs] for theirs, name in ours.items()})

    def _used(self, by_name: Mapping[str, Any], with_head: bool) -> dict[str, Any]:
        head = self.contents.file_name(_HEAD)
        return {name: each for name, each in by_name.items() if with_head or not name.startswith(head)}


def read_pretrained(source: str) -> Pretrained:
    try:
        return _read(Card.read(source))
    except hub.Updated:  # The cache now points to the new commit.
        return _read(Card.read(source))


def keys_without_download(source: str, name: str | None) -> Keys:
    """For a name on the Hub. Its card is fetched only if neither `name` nor its own name tells enough."""
    files = hub.Repository(source)
    # timm publishes as timm/ARCHITECTURE.TAG.
    guess = Card(files, {"architecture": name or files.name.removeprefix("timm/")})
    try:
        return _keys_of(guess)
    except UserError:
        if keys := _keys_of(Card.read(source)):
            return keys
    raise UserError(f"Planning does not fetch {source}. Name its network with model.name.")


def _read(card: Card) -> Pretrained:
    files = card.files
    if isinstance(files, hub.Repository) and (keys := _keys_of(card)):
        NETWORKS[keys["name"]].normalisation(card)  # All that can be is refused before the long download.
    paths = files.weights(card.exported_file)
    _check_is_the_export(card, paths[0])
    tensors = _read_tensors(paths)
    # A file that tells its network by itself is not the one that Transformers saved in this folder.
    if card.model_type and files.named not in (None, hub.WEIGHTS, hub.INDEX) and _family_knowing(tensors):
        card = Card(files, {})
    keys = _keys_of(card)
    if not (family := NETWORKS[keys["name"]] if keys else _family_knowing(tensors)):
        raise UserError(
            f"{files.source} has no readable {hub.CARD} that names its network, and its tensors, which "
            f"begin with {list(tensors)[:3]}, lack a name that tells it, such as conv1.weight.\n{_remedy()}"
        )
    return Pretrained(files.source, family.read(card, keys, tensors), *family.normalisation(card))


def _keys_of(card: Card) -> Keys:
    """Empty if the card names no network. Refuses one that no family builds exactly."""
    source, name = card.files.source, card.architecture or card.model_type
    if not name:
        return {}
    try:
        if keys := next(filter(None, (family.keys_of(card) for family in NETWORKS.values())), None):
            if not (isinstance(width := keys.get("width", 1), int) and width > 0):
                raise ValueError(f"the width is {width!r}")
            return keys
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        remedy = "Give weights without that setting. If it has no effect, delete it in a local copy."
        raise UserError(
            f"mitjax cannot build the {name} of {source}: in its {hub.CARD}, {fault}.\n"
            f"{remedy if isinstance(error, Unfollowed) else _remedy()}"
        ) from error
    kind = f"timm's {name}" if card.architecture else f"of the architecture {name!r}"
    raise UserError(f"By its {hub.CARD}, {source} is {kind}, which mitjax cannot read.\n{_remedy()}")


def _family_knowing(tensors: Tensors) -> Family | None:
    return next((family for family in NETWORKS.values() if family.knows(tensors)), None)


def _remedy() -> str:
    return f"Give one of {', '.join(NETWORKS)}, as timm, torchvision, Transformers or mitjax saves it."


def _check_is_the_export(card: Card, path: Path) -> None:
    """An export may be renamed or copied. Other weights beside it must not get its normalisation."""
    exported = card.exported_file and card.files.find(card.exported_file)
    if exported and exported != path and exported.is_file() and not filecmp.cmp(exported, path, False):
        raise UserError(
            f"The {hub.CARD} beside {path} describes {exported.name}. Give {path.name} a folder of its own."
        )


def _read_tensors(files: Sequence[Path]) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for file in files:
        try:
            with safetensors.safe_open(file, "numpy") as opened:
                names = [name for name in sorted(opened.keys()) if not name.endswith("num_batches_tracked")]
                found = {name: opened.get_tensor(name) for name in names}
        except (OSError, TypeError, AttributeError, safetensors.SafetensorError) as error:
            raise UserError(
                f"Cannot read {file} as safetensors: {error}.\nGive an intact file. PyTorch's own files are "
                "pickles, which are never opened: convert them with safetensors.torch.save_file."
            ) from error
        for name, tensor in found.items():
            if not jnp.issubdtype(tensor.dtype, jnp.floating):
                raise UserError(f"The tensor {name!r} of {file} is {tensor.dtype}. Give unquantised weights.")
            if name in tensors:
                raise UserError(f"The tensor {name!r} of {file} is in another shard too. Restore the shards.")
            tensors[name] = tensor.astype(np.float32, copy=False)
    return tensors


def _fault(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> str | None:
    # A first layer, which reads the three colours, shows a wrong width or stem best.
    for name in sorted({*shapes, *tensors}, key=lambda name: (shapes.get(name, ())[1:2] != (3,), name)):
        if name not in tensors:
            return f"the tensor {name} is missing"
        if name not in shapes:
            return f"the network has no place for the tensor {name!r}"
        if tensors[name].shape != shapes[name]:
            return f"the tensor {name} has the shape {tensors[name].shape}, not {shapes[name]}"
        if not np.isfinite(tensors[name]).all():
            return f"the tensor {name} is not finite"
        if name.endswith("running_var") and tensors[name].min() < 0:
            return f"the tensor {name} holds a negative variance"
    return None
