"""Many steps in one call to the devices, so that they do not wait for Python between two steps.

Every call of a run has the same length. One program then serves, and a step gives the same bits wherever in
a call it falls. A call that must end early, as at an epoch's end, fills its length with idle steps.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mitjax.data.batches import RawExamples
from mitjax.methods.interface import Method
from mitjax.training import step
from mitjax.training.bundles import Bundles, Bundling

_CALLS_PER_TABLE = 16
# The calls over which lengths are compared.
_SAMPLED_CALLS = 2000


class Votes(NamedTuple):
    """A host's requests to all hosts: to stop for a signal, or to save a checkpoint."""

    stop_signal: int = 0
    save: int = 0


class Report(NamedTuple):
    """What a call tells every host: each step's loss, and the highest of the hosts' votes."""

    losses: Any
    votes: Any


class Inputs(NamedTuple):
    """A call's batches, along a leading axis, and how many of them are real.

    If the devices hold the training images, the batches give row numbers in place of pixels.
    """

    a: RawExamples
    b: RawExamples
    count: Any


def spans(first: int, last: int, length: int, periods: Sequence[int]) -> Iterator[range]:
    """The steps of each call. A call ends at every multiple of a period, where the host needs the state."""
    while first < last:
        end = min(first + length, last, *(first - first % period + period for period in periods))
        yield range(first, end)
        first = end


def choose_length(most: int, last: int, periods: Sequence[int]) -> int:
    """The length, up to `most`, that wastes least on idle steps and on calls. A call counts as one step."""
    stretches = np.array([len(s) for s in itertools.islice(spans(0, last, last, periods), _SAMPLED_CALLS)])
    return min(range(1, most + 1), key=lambda length: (-(-stretches // length) * (length + 1)).sum())


def table_of(first_step: Any, length: int) -> Any:
    """The first step of the table of draws that covers a call."""
    return first_step - first_step % (_CALLS_PER_TABLE * length)


def make_draw_table(method: Method, length: int) -> Callable[[jax.Array, jax.Array], Any]:
    """(seed, a table's first step) -> that step, and the method's draws for many calls.

    Sampling loops until it succeeds, and a GPU waits for the host at each turn. So it stays out of the step.
    """

    def draw_table(seed: jax.Array, first_step: jax.Array) -> Any:
        steps = first_step + jnp.arange((_CALLS_PER_TABLE + 1) * length, dtype=first_step.dtype)
        # ERM draws nothing, and on several hosts pmap fails without an output.
        return first_step, jax.vmap(lambda number: step.draw(method, seed, number))(steps)

    return draw_table


def make_call(
    train_step: step.Step, bundling: Bundling, length: int, image_shape: Sequence[int]
) -> Callable[[Bundles, jax.Array | None, Inputs, Any, jax.Array], tuple[Bundles, Report]]:
    """(state, the training images or None, inputs, table of draws, votes) -> (state, report)."""

    def train_steps(
        held: Bundles, pixels: jax.Array | None, inputs: Inputs, table: Any, votes: jax.Array
    ) -> tuple[Bundles, Report]:
        table_start, draws = table

        def advance(held: Bundles, index: jax.Array | int) -> tuple[Bundles, jax.Array]:
            state = bundling.unpack(held)
            a, b = jax.tree.map(lambda each: each[index], (inputs.a, inputs.b))
            if pixels is not None:
                a, b = (x._replace(images=pixels[x.images].reshape(-1, *image_shape)) for x in (a, b))
            drawn = jax.tree.map(lambda each: each[state.step - table_start], draws)
            state, loss = train_step(state, (a, b), drawn)
            return bundling.pack(state), loss

        def advance_or_idle(held: Bundles, index: jax.Array) -> tuple[Bundles, jax.Array]:
            advanced, loss = advance(held, index)
            # A branch would save the work, but a GPU would wait for the host to choose it.
            is_real = index < inputs.count
            return jax.tree.map(lambda new, old: jnp.where(is_real, new, old), advanced, held), loss

        if length == 1:  # Within a loop, a CPU's convolutions are many times slower.
            held, losses = advance(held, 0)
        else:
            held, losses = jax.lax.scan(advance_or_idle, held, jnp.arange(length))
        # Votes ride along with the steps, so that all hosts act on them after the same one. The step's number
        # makes their exchange wait for the loop: a CPU would mix up two exchanges that ran at once.
        agreed = jax.lax.pmax(jnp.append(votes, bundling.unpack(held).step), step.BATCH_AXIS)[:-1]
        return held, Report(losses.reshape(length), agreed)

    return train_steps
