"""Short recipes for a user's own images. They never depend on the devices, so a run can change those."""

import math
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from mitjax.config.defaults import OWN_DATA

_KINDS_OF_SGD = ("sgd", "nesterov")
OPTIMIZERS_WITH_RATES = (*_KINDS_OF_SGD, "adamw")


class Recipe(NamedTuple):
    """It trains for about `steps` steps, within the range of `epochs`.

    Attributes:
        adamw_rate, sgd_rate: The learning rate for either kind of optimiser. SGD's is for batches of 128
            or more, and shrinks with smaller ones.
        warmup: The share of the run in which the rate rises.
        head: The recipe whose rate the head takes, if the body's is too low for a head that is new.
    """

    title: str
    steps: int
    epochs: tuple[int, int]
    adamw_rate: float
    sgd_rate: float
    optimizer: str = "adamw"
    schedule: str = "cosine"
    warmup: float = 0.0
    head: "Recipe | None" = None

    def choices(
        self, config: ConfigDict, num_images: int, image_size: int, largest_batch: float = math.inf
    ) -> dict[str, Any]:
        """A value for each key of the recipe, to suit those that `config` already has."""
        batch_size = config.batch_size or choose_batch_size(num_images)
        while not config.batch_size and batch_size > max(largest_batch, 1):
            batch_size //= 2
        fewest, most = self.epochs
        num_epochs = min(max(math.ceil(self.steps / max(1, num_images // batch_size)), fewest), most)
        optimizer = config.optimizer or self.optimizer
        rate = config.learning_rate or self._rate(optimizer, batch_size)
        # The other configs bring their own recipes, in which None means one rate for the whole network.
        head = self.head if optimizer in OPTIMIZERS_WITH_RATES and config.data.name == OWN_DATA else None
        head_rate = head._rate(optimizer, batch_size) if head else 0
        return {
            "num_epochs": num_epochs,
            "batch_size": batch_size,
            "optimizer": self.optimizer,
            "learning_rate": rate,
            "head_learning_rate": head_rate if head_rate > rate else None,
            "schedule": self.schedule,
            "warmup_epochs": round(self.warmup * (config.num_epochs or num_epochs), 2),
            "data.crop_padding": image_size // 8,
            "model.stem": "cifar" if image_size < 64 else "imagenet",
        }

    def _rate(self, optimizer: str, batch_size: int) -> float:
        # AdamW's is the lower rate, so an optimiser that we do not know is less likely to diverge with it.
        return self.sgd_rate * min(batch_size, 128) / 128 if optimizer in _KINDS_OF_SGD else self.adamw_rate


class Recipes(NamedTuple):
    """A family of networks has one for each way to start. The defaults suit convolutional networks."""

    from_scratch: Recipe = Recipe("training from scratch", 1000, (15, 30), 1e-3, 0.1, "sgd", "step")
    fine_tuning: Recipe = Recipe("fine-tuning", 300, (5, 20), 3e-4, 0.1, "sgd", "step")
    frozen: Recipe = Recipe("training a head on a frozen network", 300, (3, 20), 1e-2, 0.1)

    def choose(self, model: ConfigDict) -> Recipe:
        return self.frozen if model.freeze else self.fine_tuning if model.pretrained else self.from_scratch


def choose_batch_size(num_images: int) -> int:
    """A power of two: 32 to 128 as the data grows, and less where 32 would leave under four steps."""
    if num_images >= 2048:
        return 128 if num_images >= 8192 else 64
    return min(32, 2 ** int(math.log2(max(num_images / 4, min(num_images, 8)))))
