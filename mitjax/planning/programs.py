"""What a compiler's text of a program tells about one step."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from mitjax.training.devices import Devices
from mitjax.training.trainer import Trainer

_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*?)\)(?:, |$)", re.MULTILINE)
_COLLECTIVES = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"


class Target(NamedTuple):
    """Chips to compile for.

    Attributes:
        memory: What a run may use of each.
        account: Compiles a trainer's step, and gives the keys of a plan that this compiler can fill.
        least_pairs: A smaller batch for each chip is padded to this.
    """

    devices: Devices
    memory: int
    account: Callable[[Trainer], dict[str, Any]]
    least_pairs: int = 1


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    memory = compiled.memory_analysis()
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes


def count_collectives(hlo: str) -> dict[str, dict[str, int]]:
    """For each kind of exchange between chips in a compiled program, its count and its bytes."""
    found: dict[str, dict[str, int]] = {}
    for results, kind in re.findall(rf"= (.*?) ({_COLLECTIVES})(?:-done)?\(", hlo):
        total = found.setdefault(kind, {"count": 0, "bytes": 0})
        total["count"] += 1
        total["bytes"] += _bytes_of(results)
    return found


def bytes_of_kernels(hlo: str) -> list[int]:
    """What each of a GPU's kernels reads and writes: the sizes of its operands and its results."""
    sizes, kernels = {}, []
    for name, results, operation, operands in _INSTRUCTION.findall(hlo[hlo.index("\nENTRY") :]):
        if operation == "custom-call":
            results = re.sub(r"[us]8\[\d+\]", "", results)  # A library's scratch memory.
        sizes[name] = _bytes_of(results)
        if name.startswith("wrapped_slice"):  # Its operand may be all the gradients, after their exchange.
            kernels.append(2 * sizes[name])
        elif operation in ("custom-call", "fusion", "copy", "sort", "while"):
            read = sum(sizes[each] for each in set(re.findall(r"%([\w.-]+)", operands)))
            kernels.append(read + sizes[name])
    return kernels


def _bytes_of(shapes: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z](\d+))\[([\d,]*)\]", shapes)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sides.split(",")))) for bits, sides in arrays
    )
