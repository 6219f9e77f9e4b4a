"""How the devices hold a state: as a plain list of arrays.

Taking Flax's own tree apart would cost the host milliseconds at every call. A GPU also spends a kernel on
each array that a step writes, however small, so there the small ones are joined into a few vectors. And its
convolutions' weights lie in cuDNN's order, which saves transposing and copying them at every step.
"""

import itertools
from typing import Any

import jax
import numpy as np

Bundles = list[jax.Array]

_MOST_SMALL_VALUES = 2**16
# XLA fuses the work on a bundle into one kernel only while that has under a hundred operands.
_ARRAYS_IN_A_BUNDLE = 48
_OUTPUTS_FIRST, _OUTPUTS_LAST = (3, 0, 1, 2), (1, 2, 3, 0)


class Bundling:
    """Converts between a tree like `example` and its bundles, on the host or within a step."""

    def __init__(self, example: Any, *, for_gpu: bool) -> None:
        self._for_gpu = for_gpu
        leaves, self._structure = jax.tree.flatten(example)
        self._shapes = jax.eval_shape(lambda each: self._turned(each, _OUTPUTS_FIRST), leaves)
        small: dict[np.dtype, list[int]] = {}
        self._groups: list[list[int]] = []
        for index, leaf in enumerate(leaves):
            if for_gpu and np.ndim(leaf) and leaf.size <= _MOST_SMALL_VALUES:
                small.setdefault(leaf.dtype, []).append(index)
            else:
                self._groups.append([index])
        for each in small.values():
            starts = range(0, len(each), _ARRAYS_IN_A_BUNDLE)
            self._groups += [each[start : start + _ARRAYS_IN_A_BUNDLE] for start in starts]

    def pack(self, tree: Any) -> Bundles:
        leaves = self._turned(jax.tree.leaves(tree), _OUTPUTS_FIRST)

        def joined(group: list[int]) -> jax.Array:
            # The host's arrays must stay on the host.
            return leaves[group[0]].__array_namespace__().concat([leaves[index].ravel() for index in group])

        return [joined(group) if len(group) > 1 else leaves[group[0]] for group in self._groups]

    def unpack(self, bundles: Bundles) -> Any:
        leaves = {}
        for group, bundle in zip(self._groups, bundles, strict=True):
            edges = itertools.accumulate((self._shapes[index].size for index in group), initial=0)
            for index, (start, end) in zip(group, itertools.pairwise(edges), strict=True):
                is_joined = len(group) > 1
                leaves[index] = bundle[start:end].reshape(self._shapes[index].shape) if is_joined else bundle
        in_order = [leaves[index] for index in sorted(leaves)]
        return jax.tree.unflatten(self._structure, self._turned(in_order, _OUTPUTS_LAST))

    def _turned(self, leaves: list[jax.Array], axes: tuple[int, ...]) -> list[jax.Array]:
        return [leaf.transpose(axes) if self._for_gpu and np.ndim(leaf) == 4 else leaf for leaf in leaves]
