"""What mitjax must know about a family of networks. A family is a subclass, and a row in `catalogue.py`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from mitjax.config.recipe import Recipes
from mitjax.models import cards, torch_layout
from mitjax.models.torch_layout import Tensors

# The config's keys below `model` that pick one network: its `name`, and its family's `options`.
Keys = Mapping[str, Any]


class Contents(NamedTuple):
    """Which network a file holds. `file_name` maps a name in `torch_layout` to that in `tensors`."""

    keys: Keys
    tensors: Tensors
    file_name: Callable[[str], str] = str


class Export(NamedTuple):
    """`card` and `preprocessor` are the contents of `config.json` and `preprocessor_config.json`."""

    tensors: dict[str, np.ndarray]
    card: dict[str, Any]
    preprocessor: dict[str, Any] | None = None
    warning: str | None = None


class Family:
    """`names` and `build` are enough to train a network, export it, and start from that export.

    Attributes:
        names: The values of `model.name` that stand for its networks.
        options: The other keys below `model` that they read.
        recipes: How they are trained on a user's own images.
        needs_head: False if `build` takes 0 classes, and then gives features.
    """

    names: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    recipes = Recipes()
    needs_head = True

    def build(self, keys: Keys, num_classes: int, *, dtype: DTypeLike, seed: int) -> nnx.Module:
        """A module with `stages`. Its last layer, which pretrained weights leave new, is named `fc`."""
        raise NotImplementedError

    def num_weights(self, keys: Keys) -> int:
        """An estimate, by which a network too large for the machine is refused unbuilt."""
        return 0

    def canonical(self, keys: Keys) -> Keys:
        """The options that can be written in several ways, each in the one way that a run stores."""
        return {}

    def sides(self, keys: Keys) -> range | None:
        """The sides among which a user's own images get theirs. None leaves that to the data."""
        return None

    def check_side(self, keys: Keys, side: int) -> None:
        """Refuses a size of image that the network cannot take."""

    def keys_of(self, card: cards.Card) -> Keys | None:
        """None if the card is another family's. It must `cards.check` all that bears on the logits."""
        if card.architecture not in self.names:
            return None
        return {key: card.settings["mitjax"]["model"][key] for key in ("name", *self.options)}

    def knows(self, tensors: Tensors) -> bool:
        """Whether tensors that have no card are this family's. `read` then gets no `keys`."""
        return False

    def read(self, card: cards.Card, keys: Keys, tensors: Tensors) -> Contents:
        return Contents(keys, tensors)

    def normalisation(self, card: cards.Card) -> cards.Normalisation:
        return card.normalisation()

    def export(self, model: Any, keys: Keys, classifier: cards.Classifier) -> Export:
        name = keys["name"]
        warning = f"Neither timm nor Transformers has {name}. To serve it without mitjax, export it to ONNX."
        return Export(torch_layout.torch_tensors(model), classifier.timm_card(name), warning=warning)
