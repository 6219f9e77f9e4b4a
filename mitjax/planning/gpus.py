"""NVIDIA's cards, as XLA's compiler sees them. It needs JAX's CUDA plug-in and `ptxas`, but no card."""

import dataclasses
import functools
import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from mitjax.errors import UserError
from mitjax.planning.programs import Target, bytes_of_kernels, count_collectives, peak_bytes
from mitjax.training.devices import Devices
from mitjax.training.trainer import Trainer

_KIB, _MIB, _GIB = 2**10, 2**20, 2**30
_MOST_CARDS = 64
# JAX takes this share of a card's memory, unless its environment gives another.
_USUAL_SHARE = 0.75
_INSTALL = "On Linux, run this in the checkout: pip install '.[cuda]'"


class _Card(NamedTuple):
    """NVIDIA's figures. `flops` are for dense bfloat16; float32 runs as TF32, at half of that."""

    title: str
    memory_gib: float
    bandwidth: float
    flops: float
    capability: tuple[int, int]
    cores: int
    fpus_per_core: int
    threads_per_core: int
    shared_kib: int
    cache_mib: int
    gigahertz: float


CARDS = {
    "a100": _Card("A100-SXM4-80GB", 79.2, 2_039e9, 312e12, (8, 0), 108, 64, 2048, 164, 40, 1.41),
    "h100": _Card("H100 80GB HBM3", 79.1, 3_352e9, 989e12, (9, 0), 132, 128, 2048, 228, 50, 1.98),
    "l4": _Card("L4", 22.0, 300e9, 121e12, (8, 9), 58, 128, 1536, 100, 48, 2.04),
}


def target(name: str, count: str) -> Target:
    if not re.fullmatch(r"([1-9]\d?)?", count) or int(count or 1) > _MOST_CARDS:
        raise UserError(f"{count!r} is no number of cards from 1 to {_MOST_CARDS}. Write {name} or {name}:8.")
    card = CARDS[name]
    jax.devices()  # Registers the plug-in.
    try:
        layout = topologies.get_topology_desc(
            name, "cuda", target_config=_describe(card), topology=f"1x1x{count or 1}"
        )
    except (RuntimeError, NotImplementedError) as error:
        raise UserError(f"Planning for a GPU needs JAX's CUDA plug-in ({error}). {_INSTALL}") from error
    devices = Devices(layout.devices)
    devices.tuning = dataclasses.replace(
        devices.tuning, fused_attention=lambda *inputs, **_: _like_cudnn(*inputs)
    )
    given = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION")
    share = float(given or _USUAL_SHARE)
    return Target(devices, round(share * card.memory_gib * _GIB), functools.partial(_account, card))


def _describe(card: _Card) -> str:
    major, minor = card.capability
    return f"""
    platform_name: "CUDA" device_description_str: "NVIDIA {card.title}"
    dnn_version_info {{ major: 9 minor: 12 }}
    gpu_device_info {{
      cuda_compute_capability {{
        major: {major} minor: {minor} feature_extension: {"ACCELERATED_FEATURES" if major >= 9 else "NONE"}
      }}
      core_count: {card.cores} fpus_per_core: {card.fpus_per_core} clock_rate_ghz: {card.gigahertz}
      device_memory_size: {card.memory_gib * _GIB:.0f} memory_bandwidth: {card.bandwidth:.0f}
      l2_cache_size: {card.cache_mib * _MIB}
      threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {card.threads_per_core}
      registers_per_block_limit: 65536 registers_per_core_limit: 65536
      shared_memory_per_block: {48 * _KIB} shared_memory_per_core: {card.shared_kib * _KIB}
      shared_memory_per_block_optin: {(card.shared_kib - 1) * _KIB}
      block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
      driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
      dnn_version: "9.12.0"
    }}"""


def _account(card: _Card, trainer: Trainer) -> dict[str, Any]:
    compiled, launches = _compile(trainer)
    hlo = compiled.as_text() or ""
    kernels, flops = bytes_of_kernels(hlo), _count_flops(trainer)
    peak_flops = card.flops if trainer.config.dtype == "bfloat16" else card.flops / 2
    return {
        "flops_per_device": flops,
        "bytes_per_device": peak_bytes(compiled),
        "collectives": count_collectives(hlo),
        "launches": launches,
        "kernels": len(kernels),
        "bytes_moved": sum(kernels),
        "floor_step_seconds": max(flops / peak_flops, sum(kernels) / card.bandwidth),
    }


def _compile(trainer: Trainer) -> tuple[jax.stages.Compiled, int]:
    """The step, and its launches from the host. Only the compiler's dump lists those."""
    lowered = trainer.lower_step()
    jax.config.update("jax_enable_compilation_cache", False)  # A program from the cache would leave no dump.
    with tempfile.TemporaryDirectory() as dump:
        options: dict[str, Any] = trainer.compiler_options | {
            # Without a card nothing can be timed, and Triton's matrix products have no default.
            "xla_gpu_autotune_level": 0,
            "xla_gpu_enable_triton_gemm": False,
            "xla_dump_to": dump,
            "xla_dump_hlo_as_text": True,
            "xla_dump_hlo_module_re": ".*",
        }
        try:
            compiled = lowered.compile(options)
        except jax.errors.JaxRuntimeError as error:
            if not re.search("ptxas|PTX compilation|libdevice", str(error)):
                raise
            raise UserError(f"Planning for a GPU needs NVIDIA's `ptxas`. {_INSTALL}\n{error}") from error
        for flag in shlex.split(os.environ.get("XLA_FLAGS", "")):
            if flag.startswith("--xla_dump_to="):  # Our option took the place of the user's.
                shutil.copytree(dump, flag.partition("=")[2], dirs_exist_ok=True)
        calls = next(Path(dump).glob("*after_thunk_passes.txt")).read_text()
    return compiled, len(re.findall(r"^\d+: k", calls, re.MULTILINE))


def _count_flops(trainer: Trainer) -> int:
    """The plug-in counts none without a card. A CPU counts those of the same step, without compiling it."""
    cpu = Devices(jax.devices("cpu")[:1])
    cpu.tuning = dataclasses.replace(trainer.devices.tuning, fused_attention=None)
    work = Trainer(trainer.config, trainer.dataset, cpu).lower_step().cost_analysis()
    assert work is not None
    return round(work["flops"] / len(trainer.devices))


@jax.custom_vjp
def _like_cudnn(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """Moves the same arrays as cuDNN's attention, in one kernel each way. That itself needs a card."""
    query, key, value = jax.lax.optimization_barrier((query, key, value))
    return jax.lax.optimization_barrier(query * key + value)


def _forwards(*inputs: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    output = _like_cudnn(*inputs)
    return output, (*inputs, output)


def _backwards(kept: tuple[jax.Array, ...], gradient: jax.Array) -> tuple[jax.Array, ...]:
    *inputs, output, gradient = jax.lax.optimization_barrier((*kept, gradient))
    return jax.lax.optimization_barrier(tuple(each * gradient + output for each in inputs))


_like_cudnn.defvjp(_forwards, _backwards)
