"""Pretrained ResNets, from safetensors files in the layout of timm and torchvision."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx
from jax.typing import DTypeLike

from mitjax.errors import UserError
from mitjax.models import hub, torch_layout
from mitjax.models.architectures import ARCHITECTURES
from mitjax.models.resnet import ResNet

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_STEM, _HEAD = "conv1.weight", "fc."
_REMEDY = f"Give the weights of one of {', '.join(ARCHITECTURES)}, named as in timm and torchvision."


@dataclasses.dataclass(frozen=True)
class Weights:
    """A file's tensors, as float32 in PyTorch's layout, and the normalisation that they expect."""

    source: str
    tensors: Mapping[str, np.ndarray]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def network(self) -> dict[str, Any]:
        """The name, width and stem of the nearest ResNet. `check` tells whether it is an exact fit."""
        width, _, _, kernel = self.tensors[_STEM].shape
        blocks = {match[0] for name in self.tensors if (match := re.match(r"layer\d\.\d+\.", name))}
        depths = [sum(block.startswith(f"layer{group}.") for block in blocks) for group in range(1, 5)]
        bottleneck = any(".conv3." in name for name in self.tensors)
        alike = {name: each.depths for name, each in ARCHITECTURES.items() if each.bottleneck == bottleneck}
        name = min(alike, key=lambda name: np.abs(np.subtract(alike[name], depths)).sum())
        return {"name": name, "width": max(width, 1), "stem": "cifar" if kernel == 3 else "imagenet"}

    def fingerprint(self) -> str:
        """A hash of the tensors that a run starts from. The head is left out, since a run gets a new one."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self._used(with_head=False).items()):
            digest.update(name.encode() + tensor.tobytes())
        return digest.hexdigest()[:32]

    def check(self, name: str, width: int, stem: str) -> None:
        """Refuses a network that the tensors do not fit."""
        if fault := self._fault(ResNet(name, 1, width=width, stem=stem), with_head=False):
            is_implied = {"name": name, "width": width, "stem": stem} == self.network()
            remedy = "Leave out model.name, model.width and model.stem, which the weights imply."
            raise UserError(
                f"{self.source} does not fit {name} of width {width} with the {stem} stem: {fault}.\n"
                f"{_REMEDY if is_implied else remedy}"
            )

    def load_into(self, model: nnx.Module, *, with_head: bool) -> None:
        if fault := self._fault(model, with_head):
            raise UserError(f"{self.source} does not fit the network: {fault}.\n{_REMEDY}")
        torch_layout.assign(model, self._used(with_head))

    def _used(self, with_head: bool) -> dict[str, np.ndarray]:
        return {name: each for name, each in self.tensors.items() if with_head or not name.startswith(_HEAD)}

    def _fault(self, model: nnx.Module, with_head: bool) -> str | None:
        tensors = self._used(with_head)
        shapes = {
            name: torch_layout.torch_shape(variable)
            for name, variable in torch_layout.variables_by_torch_name(model).items()
            if with_head or not name.startswith(_HEAD)
        }
        # The stem first, since a wrong width or stem shows best there.
        for name in sorted(shapes.keys() | tensors.keys(), key=lambda name: (name != _STEM, name)):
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


def load_pretrained(
    source: str | os.PathLike[str],
    num_classes: int | None = None,
    *,
    dtype: DTypeLike = jnp.float32,
    seed: int = 0,
) -> ResNet:
    """The ResNet of a Hugging Face name or a safetensors file, in evaluation mode.

    It keeps its own head, unless `num_classes` asks for a new one, which is drawn from `seed`.
    It takes normalised, channels-last images, and has `stages`.
    """
    weights = read_weights(os.fspath(source))
    outputs = num_classes or len(np.atleast_1d(weights.tensors.get(f"{_HEAD}bias", 0)))
    model = ResNet(num_classes=outputs, dtype=dtype, seed=seed, **weights.network())
    weights.load_into(model, with_head=num_classes is None)
    model.eval()
    return model


def read_weights(source: str) -> Weights:
    file = hub.find_weights(source)
    tensors = _read_tensors(file)
    # Wrappers such as DataParallel put their own name before every tensor's.
    prefix = min((name.removesuffix(_STEM) for name in tensors if name.endswith(_STEM)), key=len, default="")
    prefix = prefix if all(name.startswith(prefix) for name in tensors) else ""
    tensors = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    if _STEM not in tensors or tensors[_STEM].ndim != 4:
        raise UserError(
            f"{source} lacks the tensor {_STEM}, a ResNet's first convolution. "
            f"Its tensors begin with {list(tensors)[:3]}.\n{_REMEDY}"
        )
    return Weights(source, tensors, *_normalisation(source, file.with_name(hub.CARD)))


def _read_tensors(file: Path) -> dict[str, np.ndarray]:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            names = [name for name in sorted(opened.keys()) if not name.endswith("num_batches_tracked")]
            tensors = {name: opened.get_tensor(name) for name in names}
    except (OSError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Cannot read {file} as safetensors: {error}.\nGive an intact file. PyTorch's own files are "
            "pickles, which are never opened: convert them with safetensors.torch.save_file."
        ) from error
    for name, tensor in tensors.items():
        if not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise UserError(f"The tensor {name!r} of {file} is {tensor.dtype}. Give unquantised weights.")
    return {name: tensor.astype(np.float32, copy=False) for name, tensor in tensors.items()}


def _normalisation(source: str, card_file: Path) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """From timm's description beside the weights, or else ImageNet's."""
    try:
        card = json.loads(card_file.read_bytes())
        architecture = str(card["architecture"])
        mean, std = (tuple(map(float, card["pretrained_cfg"][key])) for key in ("mean", "std"))
    except (OSError, ValueError, KeyError, TypeError):
        return _IMAGENET_MEAN, _IMAGENET_STD
    # These have a plain ResNet's tensors, and another computation.
    if re.search(r"resnet(blur|aa)", architecture):
        raise UserError(f"{source} is a {architecture}, which pools in another way.\n{_REMEDY}")
    return mean, std
