"""The one module that knows about `jax.pmap` and its leading axis of devices."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from mitjax.models.layers import Tuning
from mitjax.training import hosts
from mitjax.training.step import BATCH_AXIS

T = TypeVar("T")

_AMPERE = 8
_CUDNN_ATTENTION = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
# XLA's own list, and convolutions. An option replaces that list, and cannot add to it.
_IN_ONE_GRAPH = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,CONVOLUTION"


class Devices:
    """The devices of all hosts, which share each batch out in equal parts. By default, all that JAX sees."""

    def __init__(self, devices: Sequence[jax.Device] | None = None) -> None:
        self._all = sorted(devices or jax.devices(), key=lambda device: device.process_index)
        self._is_local = np.array([device.process_index == jax.process_index() for device in self._all])
        self._local = [device for device, is_local in zip(self._all, self._is_local, strict=True) if is_local]
        self._sharding = jax.NamedSharding(jax.sharding.Mesh(self._local, (BATCH_AXIS,)), jax.P(BATCH_AXIS))
        self.constant = functools.lru_cache(lambda value: self.replicate(np.int32(value)))
        first = self._all[0]
        capability = str(getattr(first, "compute_capability", "")).split(".")[0]
        self._nvidia_generation = int(capability) if capability.isdigit() else 0
        self.tuning = Tuning(
            stacks_mixes=first.platform != "tpu",  # By its compiler's estimate, a TPU would lose.
            for_gpu=first.platform == "gpu",
            fused_attention=_CUDNN_ATTENTION if self._nvidia_generation >= _AMPERE else None,
        )

    def __len__(self) -> int:
        return len(self._all)

    def describe(self) -> dict[str, Any]:
        first = self._all[0]
        hosts = len({device.process_index for device in self._all})
        return {"platform": first.platform, "kind": first.device_kind, "count": len(self), "hosts": hosts}

    @property
    def is_cpu(self) -> bool:
        return self._all[0].platform == "cpu"

    def memory_bytes(self) -> int:
        """What each device can hold: the least of any host, so that all hosts decide alike."""
        if self.is_cpu:
            own = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // len(self._local)
        else:
            own = min((device.memory_stats() or {}).get("bytes_limit", 0) for device in self._local)
        return min(hosts.gather(own))

    def default_dtype(self) -> str:
        """bfloat16 where the hardware multiplies it natively: TPUs, and NVIDIA GPUs from Ampere on."""
        is_native = self._all[0].platform == "tpu" or self._nvidia_generation >= _AMPERE
        return "bfloat16" if is_native else "float32"

    def step_options(self, one_cuda_graph: bool) -> dict[str, Any]:
        """For the compiler of the training step alone. The rest of the process keeps its XLA_FLAGS."""
        if not self._nvidia_generation:
            return {}
        if one_cuda_graph:
            return {"xla_gpu_enable_command_buffer": _IN_ONE_GRAPH, "xla_gpu_graph_min_graph_size": 1}
        # XLA makes a graph of five kernels or more, and BatchNorm leaves only four between two convolutions.
        is_chosen = "xla_gpu_graph_min_graph_size" in os.environ.get("XLA_FLAGS", "")
        return {} if is_chosen else {"xla_gpu_graph_min_graph_size": 2}

    def map(self, function: Callable[..., T], *, donate_state: bool = False) -> Callable[..., T]:
        """Maps a function of one device. `donate_state` lets it reuse the memory of its first argument."""
        return jax.pmap(function, BATCH_AXIS, devices=self._all, donate_argnums=(0,) if donate_state else ())

    def with_options(self, mapped: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
        """A mapped function that compiles with those options, for the shapes of its first call."""
        if not options:
            return mapped
        program, parts = None, (jax.sharding.Mesh(self._all, (BATCH_AXIS,)), jax.P(BATCH_AXIS))

        def call(*arguments: Any) -> Any:
            nonlocal program
            program = program or mapped.lower(*arguments).compile(dict(options))
            if self._is_local.all():
                return program(*arguments)
            # Unlike pmap itself, its compiled program takes and gives the arrays of all hosts.
            outputs = program(*multihost_utils.host_local_array_to_global_array(arguments, *parts))
            return multihost_utils.global_array_to_host_local_array(outputs, *parts)

        return call

    def open_channels(self) -> None:
        """Connects the hosts' devices early. CPUs wait only 30 s for that, and a compilation takes longer."""
        if not self._is_local.all():
            self.fetch(self.map(lambda x: jax.lax.pmax(x, BATCH_AXIS))(self.replicate(np.int32(0))))

    def lower(self, mapped: Any, *arguments_of_one_device: Any) -> jax.stages.Lowered:
        def on_all(leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(self), *leaf.shape), leaf.dtype)

        return mapped.lower(*jax.tree.map(on_all, arguments_of_one_device))

    def share(self, rows: np.ndarray) -> np.ndarray:
        """This host's part of a global batch, as [local devices, rows per device, ...]."""
        return rows.reshape(len(self), -1, *rows.shape[1:])[self._is_local]

    def put(self, shares: T) -> T:
        return jax.device_put(shares, self._sharding)

    def replicate(self, tree: T) -> T:
        # A real copy: on a CPU the devices may use NumPy's memory as it is, and donation overwrites it.
        return self.put(jax.tree.map(lambda leaf: np.stack([np.asarray(leaf)] * len(self._local)), tree))

    def broadcast(self, array: np.ndarray) -> jax.Array:
        """Like `replicate`, for a large array that is never donated. The host makes no copies of it."""
        shape = (len(self._local), *array.shape)
        return jax.make_array_from_callback(shape, self._sharding, lambda _: array[None])

    def fetch(self, replicated: T) -> T:
        """The first device's copy, as NumPy arrays. Waits for it."""
        first = jax.device_get(jax.tree.map(lambda leaf: leaf.addressable_data(0), replicated))
        return jax.tree.map(lambda leaf: np.array(leaf[0]), first)
