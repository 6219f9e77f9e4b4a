"""The shapes of the paper's six ResNets."""

from typing import NamedTuple


class Architecture(NamedTuple):
    bottleneck: bool
    depths: tuple[int, int, int, int]

    def num_weights(self, width: int, **_: object) -> int:
        """Within a tenth: a block of either kind holds about 17 weights for each pair of its channels."""
        return sum(17 * depth * (width * 2**group) ** 2 for group, depth in enumerate(self.depths))


ARCHITECTURES = {
    "resnet18": Architecture(False, (2, 2, 2, 2)),
    "resnet34": Architecture(False, (3, 4, 6, 3)),
    "resnet50": Architecture(True, (3, 4, 6, 3)),
    "resnet101": Architecture(True, (3, 4, 23, 3)),
    # The authors' network of this name, which is not He et al.'s CIFAR ResNet-110.
    "resnet110": Architecture(True, (3, 4, 26, 3)),
    "resnet152": Architecture(True, (3, 8, 36, 3)),
}
