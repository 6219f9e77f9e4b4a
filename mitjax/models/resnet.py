"""The paper's six ResNets. Attributes carry torchvision's names, so that weights map one to one."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from mitjax.methods.interface import forward
from mitjax.methods.mixing import Stage
from mitjax.methods.stacked import Stackable, chain
from mitjax.models import cards, torch_layout
from mitjax.models.family import Contents, Export, Family, Keys
from mitjax.models.layers import BatchNorm, Conv, Linear, max_pool
from mitjax.models.torch_layout import Tensors

MakeConv = Callable[..., Conv]

# Whether the blocks are bottlenecks, and how many each group has.
ARCHITECTURES = {
    "resnet18": (False, (2, 2, 2, 2)),
    "resnet34": (False, (3, 4, 6, 3)),
    "resnet50": (True, (3, 4, 6, 3)),
    "resnet101": (True, (3, 4, 23, 3)),
    # The authors' network of this name, which is not He et al.'s CIFAR ResNet-110.
    "resnet110": (True, (3, 4, 26, 3)),
    "resnet152": (True, (3, 8, 36, 3)),
}


class _Block(nnx.Module):
    expansion: int

    def __init__(self, inputs: int, width: int, stride: int, conv: MakeConv) -> None:
        outputs = width * self.expansion
        reshapes = stride != 1 or inputs != outputs
        self.downsample = nnx.List([conv(inputs, outputs, 1, stride), BatchNorm(outputs)] if reshapes else [])

    def residual(self, x: jax.Array, passes: int) -> jax.Array:
        raise NotImplementedError

    def __call__(self, x: jax.Array, passes: int = 1) -> jax.Array:
        residual = self.residual(x, passes)
        if self.downsample:
            conv, bn = self.downsample
            x = bn(conv(x), passes)
        return nnx.relu(residual + x.astype(residual.dtype))


class BasicBlock(_Block):
    expansion = 1

    def __init__(self, inputs: int, width: int, stride: int, conv: MakeConv) -> None:
        super().__init__(inputs, width, stride, conv)
        self.conv1, self.bn1 = conv(inputs, width, 3, stride), BatchNorm(width)
        self.conv2, self.bn2 = conv(width, width, 3), BatchNorm(width)

    def residual(self, x: jax.Array, passes: int) -> jax.Array:
        x = nnx.relu(self.bn1(self.conv1(x), passes))
        return self.bn2(self.conv2(x), passes)


class Bottleneck(_Block):
    expansion = 4

    def __init__(self, inputs: int, width: int, stride: int, conv: MakeConv) -> None:
        super().__init__(inputs, width, stride, conv)
        outputs = width * self.expansion
        self.conv1, self.bn1 = conv(inputs, width, 1), BatchNorm(width)
        self.conv2, self.bn2 = conv(width, width, 3, stride), BatchNorm(width)
        self.conv3, self.bn3 = conv(width, outputs, 1), BatchNorm(outputs)

    def residual(self, x: jax.Array, passes: int) -> jax.Array:
        x = nnx.relu(self.bn1(self.conv1(x), passes))
        x = nnx.relu(self.bn2(self.conv2(x), passes))
        return self.bn3(self.conv3(x), passes)


class ResNet(nnx.Module):
    """A ResNet on channels-last images.

    The "cifar" stem is a 3×3 convolution; the "imagenet" stem is a 7×7 one at stride 2 and a max-pool.
    Convolutions run in `dtype`. Parameters, BatchNorm's arithmetic and the head stay in at least float32.
    """

    def __init__(
        self,
        name: str,
        num_classes: int,
        *,
        width: int = 64,
        stem: str = "cifar",
        dtype: DTypeLike = jnp.float32,
        seed: int = 0,
    ) -> None:
        bottleneck, depths = ARCHITECTURES[name]
        block = Bottleneck if bottleneck else BasicBlock
        rng = np.random.default_rng(seed)
        conv = functools.partial(Conv, dtype=dtype, rng=rng)
        self.pools = stem == "imagenet"
        self.conv1 = conv(3, width, 7, 2) if self.pools else conv(3, width, 3)
        self.bn1 = BatchNorm(width)

        groups, features = [], width
        for group, depth in enumerate(depths):
            blocks = []
            for position in range(depth):
                stride = 2 if group > 0 and position == 0 else 1
                blocks.append(block(features, width * 2**group, stride, conv))
                features = width * 2**group * block.expansion
            groups.append(nnx.List(blocks))
        self.layer1, self.layer2, self.layer3, self.layer4 = groups

        self.fc = Linear(features, num_classes, rng=rng)

    @property
    def stages(self) -> list[Stage]:
        """The stem, the four residual groups and the head."""
        groups = (self.layer1, self.layer2, self.layer3, self.layer4)
        body = (chain([Stackable(block) for block in group]) for group in groups)
        return [Stackable(self._stem), *body, Stackable(self._head, is_affine=True)]

    def __call__(self, images: jax.Array) -> jax.Array:
        return forward(self.stages, images)

    def condense_for_head(self, x: jax.Array) -> jax.Array:
        """One pixel, from which the head gives the same logits."""
        return x.mean((1, 2), dtype=jnp.promote_types(x.dtype, jnp.float32), keepdims=True)

    def _stem(self, images: jax.Array, passes: int) -> jax.Array:
        x = nnx.relu(self.bn1(self.conv1(images), passes))
        return max_pool(x, 3, 2, padding=1) if self.pools else x

    def _head(self, x: jax.Array, passes: int) -> jax.Array:
        return self.fc(x.mean((1, 2), dtype=jnp.promote_types(x.dtype, jnp.float32)))


_STEM, _TIMM_WIDTH = "conv1.weight", 64
# With the prefixes of its early names, and with a tag.
_TIMM_NAME = re.compile(rf"(?:(?:gluon|ssl|swsl|tv)_)?({'|'.join(ARCHITECTURES)})(?:_v1b)?(?:\..+)?")
_FOLLOWED_IN_TIMM: dict[str, list[Any]] = {
    "in_chans": [3],
    "output_stride": [32],
    "global_pool": ["avg", "fast"],
    "cardinality": [1],
    "base_width": [64],
    "stem_type": [""],
    "replace_stem_pool": [False],
    "block_reduce_first": [1],
    "down_kernel_size": [1],
    "avg_down": [False],
    "act_layer": ["relu"],
    "norm_layer": ["batchnorm", "batchnorm2d"],
    "block_args": [{}],
}
_HARMLESS_IN_TIMM = """
    layers channels num_classes stem_width drop_rate drop_path_rate drop_block_rate zero_init_last
"""
_FOLLOWED_IN_TRANSFORMERS: dict[str, list[Any]] = {
    "layer_type": ["basic", "bottleneck"],
    "hidden_act": ["relu"],
    "downsample_in_first_stage": [False],
    "downsample_in_bottleneck": [False],
}
_NAMES_IN_TRANSFORMERS = {
    r"^conv1\.": "embedder.embedder.convolution.",
    r"^bn1\.": "embedder.embedder.normalization.",
    **{rf"^layer{n + 1}\.": f"encoder.stages.{n}.layers." for n in range(4)},
    **{rf"\.conv{n + 1}\.": f".layer.{n}.convolution." for n in range(3)},
    **{rf"\.bn{n + 1}\.": f".layer.{n}.normalization." for n in range(3)},
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
    r"^fc\.": "classifier.1.",
}


class ResNets(Family):
    """Read as timm, torchvision or Transformers saves them, and exported for timm."""

    names, options = tuple(ARCHITECTURES), ("width", "stem")

    def build(self, keys: Keys, num_classes: int, *, dtype: DTypeLike, seed: int) -> ResNet:
        return ResNet(
            keys["name"], num_classes, width=keys["width"], stem=keys["stem"], dtype=dtype, seed=seed
        )

    def num_weights(self, keys: Keys) -> int:
        """Within a tenth: a block of either kind holds about 17 weights for each pair of its channels."""
        _, depths = ARCHITECTURES[keys["name"]]
        return sum(17 * depth * (keys["width"] * 2**group) ** 2 for group, depth in enumerate(depths))

    def keys_of(self, card: cards.Card) -> Keys | None:
        settings = card.settings
        if card.model_type == "resnet":
            card.check_transformers(_FOLLOWED_IN_TRANSFORMERS, "depths embedding_size hidden_sizes")
            bottleneck, width = settings["layer_type"] == "bottleneck", settings["embedding_size"]
            if settings["hidden_sizes"] != (usual := _channels(width * (4 if bottleneck else 1))):
                raise ValueError(f"hidden_sizes is {settings['hidden_sizes']}, and not {usual}")
            return _keys(bottleneck, "depths", settings["depths"], width)
        if named := _TIMM_NAME.fullmatch(card.architecture or ""):
            bottleneck, depths = ARCHITECTURES[named[1]]
            arguments = {"global_pool": settings.get("global_pool"), **(settings.get("model_args") or {})}
            cards.check(arguments, _FOLLOWED_IN_TIMM, _HARMLESS_IN_TIMM)
            channels = arguments.get("channels") or _channels(_TIMM_WIDTH)
            if channels != _channels(channels[0]):
                raise ValueError(f"channels is {channels}, and not {_channels(channels[0])}")
            return _keys(bottleneck, "layers", arguments.get("layers") or depths, channels[0])
        return None

    def knows(self, tensors: Tensors) -> bool:
        return np.ndim(_without_prefix(tensors).get(_STEM, 0)) == 4

    def read(self, card: cards.Card, keys: Keys, tensors: Tensors) -> Contents:
        if card.model_type:
            tensors = {name.removeprefix("resnet."): each for name, each in tensors.items()}
            return Contents(keys, tensors, functools.partial(torch_layout.renamed, _NAMES_IN_TRANSFORMERS))
        if not self.knows(tensors):
            return Contents(keys, tensors)
        # timm's cards cannot tell of another first layer.
        width, _, _, kernel = (tensors := _without_prefix(tensors))[_STEM].shape
        name, stem = keys.get("name") or _nearest(tensors), "cifar" if kernel == 3 else "imagenet"
        return Contents({"name": name, "width": max(width, 1), "stem": stem}, tensors)

    def export(self, model: ResNet, keys: Keys, classifier: cards.Classifier) -> Export:
        name, width, tensors = keys["name"], keys["width"], torch_layout.torch_tensors(model)
        # PyTorch's BatchNorm keeps a count, which prediction does not use.
        norms = [each.removesuffix("running_var") for each in tensors if each.endswith("running_var")]
        tensors |= {f"{norm}num_batches_tracked": np.array(0, np.int64) for norm in norms}
        # Where the network differs from all that timm's arguments can build.
        changes = []
        if keys["stem"] == "cifar":
            changes.append("conv1 is 3x3 with stride 1 and padding 1, and there is no maxpool")
        if width != _TIMM_WIDTH:
            changes.append(f"conv1 and bn1 give {width} channels to layer1.0, and not {_TIMM_WIDTH}")
        architecture = "resnet101" if name == "resnet110" else name  # `layers` makes the difference.
        card = classifier.timm_card(architecture, first_conv="conv1", classifier="fc") | {
            "num_features": tensors["fc.weight"].shape[1],
            "model_args": {"layers": ARCHITECTURES[name][1], "channels": _channels(width)},
            "mitjax": {"changes_to_timm": changes},
        }
        warning = f"timm's ResNet takes these weights only after a change: {'; '.join(changes)}."
        return Export(tensors, card, warning=warning if changes else None)


def _channels(width: int) -> list[int]:
    return [width * 2**group for group in range(4)]


def _keys(bottleneck: bool, setting: str, depths: Sequence[int], width: int) -> Keys:
    for name, architecture in ARCHITECTURES.items():
        if architecture == (bottleneck, tuple(depths)):
            return {"name": name, "width": width, "stem": "imagenet"}
    raise ValueError(f"{setting} is {depths}, of {'bottleneck' if bottleneck else 'basic'} blocks")


def _without_prefix(tensors: Tensors) -> Tensors:
    """Wrappers such as DataParallel put their own name before every tensor's."""
    prefix = min((name.removesuffix(_STEM) for name in tensors if name.endswith(_STEM)), key=len, default="")
    is_shared = all(name.startswith(prefix) for name in tensors)
    return {name.removeprefix(prefix): each for name, each in tensors.items()} if is_shared else tensors


def _nearest(tensors: Tensors) -> str:
    """If it does not fit exactly, loading it names a tensor that differs."""
    blocks = {match[0] for name in tensors if (match := re.match(r"layer\d\.\d+\.", name))}
    found = [sum(block.startswith(f"layer{group}.") for block in blocks) for group in range(1, 5)]
    has_third = any(".conv3." in name for name in tensors)
    alike = {name: depths for name, (bottleneck, depths) in ARCHITECTURES.items() if bottleneck == has_third}
    return min(alike, key=lambda name: np.abs(np.subtract(alike[name], found)).sum())
