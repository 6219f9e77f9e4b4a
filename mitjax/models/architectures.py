"""The shape of a vision transformer."""

import dataclasses
import math

from mitjax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Transformer:
    """A vision transformer's shape, but for its width. The key `model.transformer` holds it as text.

    Attributes:
        patch: A patch's side, in pixels.
        grid: The patches along a side that have a learnt position. Other grids are interpolated from these.
        mlp: The hidden width of each block's MLP; 0 is four times the network's width.
        gated: 1 if that MLP is a SwiGLU.
        epsilon: LayerNorm's.
    """

    depth: int = 4
    heads: int = 2
    patch: int = 4
    grid: int = 8
    mlp: int = 0
    gated: int = 0
    epsilon: float = 1e-6

    @classmethod
    def parse(cls, text: str | None, width: int | None = None) -> "Transformer":
        """From "depth=12,heads=6". What it leaves out keeps its default."""
        kinds = {name: type(value) for name, value in vars(cls()).items()}
        try:
            pairs = [part.split("=") for part in (text or "").replace(",", " ").split()]
            shape = cls(**{name: kinds[name](value) for name, value in pairs})
            if not shape._is_possible():
                raise ValueError
        except (KeyError, ValueError) as error:
            raise UserError(f"model.transformer cannot be {text!r}. Give some or all of {cls()}.") from error
        if width and width % shape.heads:
            raise UserError(
                f"model.width={width} cannot be shared among the {shape.heads} heads of model.transformer. "
                f"Give a multiple of {shape.heads}."
            )
        return shape

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in vars(self).items())

    def hidden(self, width: int) -> int:
        return self.mlp or 4 * width

    def num_weights(self, width: int) -> int:
        block = 4 * width + (2 + self.gated) * self.hidden(width)
        return width * (self.depth * block + self.grid**2 + 3 * self.patch**2)

    def check_sides(self, *sides: int) -> None:
        for side in sides:
            if side % self.patch:
                below = side // self.patch * self.patch
                raise UserError(
                    f"The network cuts images into patches of {self.patch} pixels, which do not divide "
                    f"a side of {side}. Resize them, to {f'{below} or ' * bool(below)}{below + self.patch} "
                    "for example. In a run, data.image_size does that."
                )

    def _is_possible(self) -> bool:
        least = min(self.depth, self.heads, self.patch, self.grid)
        return least > 0 and self.mlp >= 0 and self.gated in (0, 1) and 0 < self.epsilon < math.inf


# Moved to `mitjax.models.resnet`.
ARCHITECTURES = {"resnet18": (False, (2, 2, 2, 2)), "resnet34": (False, (3, 4, 6, 3))}
ARCHITECTURES |= {f"resnet{n}": (True, (3, 4, third, 3)) for n, third in ((50, 6), (101, 23), (110, 26))}
ARCHITECTURES["resnet152"] = (True, (3, 8, 36, 3))
