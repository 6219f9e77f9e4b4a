"""TPU slices, as their compiler sees them."""

import functools
import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from mitjax.errors import UserError
from mitjax.planning.programs import Target, count_collectives, peak_bytes
from mitjax.training.devices import Devices
from mitjax.training.trainer import Trainer

_GIB = 2**30
# A TPU pads a convolution's batch to a multiple of 8.
_LEAST_PAIRS_PER_CHIP = 8


class _Chip(NamedTuple):
    accelerator_type: str
    cores: int
    memory: int
    hertz: float


# A clock rate is the chip's peak FLOP/s over its matrix units' work in a cycle. The v6e's is assumed.
CHIPS = {
    "v4": _Chip("v4", 2, 32 * _GIB, 1.05e9),
    "v5e": _Chip("v5litepod", 1, 16 * _GIB, 1.5e9),
    "v5p": _Chip("v5p", 2, 95 * _GIB, 1.75e9),
    "v6e": _Chip("v6e", 1, 32 * _GIB, 1.75e9),
}


def target(name: str, shape: str) -> Target:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){1,2}", shape):
        raise UserError(f"A slice of {name} needs a shape. Write it as v5e:4x4 or v4:2x2x2.")
    if importlib.util.find_spec("libtpu") is None:
        raise UserError(
            "Planning needs the TPU compiler. On Linux, run this in the checkout: pip install '.[tpu]'"
        )
    chip, chips, topology = CHIPS[name], math.prod(map(int, shape.split("x"))), f"{name}:{shape}"
    # With these, the compiler asks no metadata server and takes no chip.
    os.environ |= {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": f"{chip.accelerator_type}-{chips * chip.cores}",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    try:
        # The compiler assumes hosts of four chips.
        layout: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if chips == 1 else {}
        if chip.cores == 2:
            layout["chip_config_name"] = "megacore"  # One device a chip, as on the real ones.
        devices = Devices(topologies.get_topology_desc(topology, "tpu", **layout).devices)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"The TPU compiler knows no {topology}: {str(error).splitlines()[0]}\n"
            "Shapes are like 2x2 or 4x8 for v5e and v6e, and like 2x2x1 or 4x4x4 for v4 and v5p."
        ) from error
    return Target(devices, chip.memory, functools.partial(account, chip), _LEAST_PAIRS_PER_CHIP)


def account(chip: _Chip, trainer: Trainer) -> dict[str, Any]:
    try:
        compiled = trainer.lower_step().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return {"fits": False, "bytes_per_device": _bytes_wanted(str(error))}
    work, hlo = compiled.cost_analysis(), compiled.as_text() or ""
    assert work is not None
    cycles = count_cycles(hlo)
    return {
        "flops_per_device": round(work["flops"]),
        "bytes_per_device": peak_bytes(compiled),
        "collectives": count_collectives(hlo),
        "estimated_cycles": cycles,
        "estimated_step_seconds": cycles and cycles / chip.hertz,
    }


def _bytes_wanted(message: str) -> int | None:
    """The compiler gives no account of a step that does not fit, only this message."""
    if match := re.search(r"(?:Used |temporaries \()([\d.]+)([MGT])", message):
        return round(float(match[1]) * 1024 ** ("MGT".index(match[2]) + 2))
    match = re.search(r"size=(\d+)", message)
    return int(match[1]) if match else None


def count_cycles(hlo: str) -> int | None:
    """The sum of the estimates that the TPU compiler writes beside its operations, if it wrote any."""
    return sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', hlo))) or None
