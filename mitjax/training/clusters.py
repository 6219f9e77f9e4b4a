"""This process's place in a pod or cluster: its GPUs, joining the other hosts, and losing them."""

import collections
import contextlib
import dataclasses
import json
import os
import re
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax._src import distributed as jax_distributed

from mitjax import console
from mitjax.errors import Interrupted, UserError, is_explained, is_out_of_memory
from mitjax.training import hosts

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
# v2 and v3, v4, v5p, v5e, v6e, TPU7x. Google's network and disk devices have the same vendor.
_TPU_CHIPS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_SLURM_GPUS = ("SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS")

# After this long without a sign from a host, the others give up.
_HEARTBEAT_SECONDS = 30
# Above the 75 of the hosts that then lose contact, since srun reports the highest status of its tasks.
_CRASHED = 80
_NETWORK_FAULT = re.compile(
    r"remote process exited|heartbeat|connection (closed|reset|refused|abort)|socket (unexpectedly )?closed"
    r"|broken pipe|timed out|\btimeout\b|no route to host|network is (down|unreachable)",
    re.IGNORECASE,
)
# XLA adds NCCL's last warning to these. It may be about the network, and have nothing to do with the error.
_LASTING_NCCL_FAULT = re.compile("unhandled cuda error|internal error|invalid (argument|usage)")


@dataclasses.dataclass(frozen=True)
class Connection:
    """The command's flags for many hosts. `docs/pod.md` explains them."""

    distributed: str = "auto"
    coordinator: str | None = None
    num_hosts: int | None = None
    host_id: int | None = None
    connect_timeout: int = 300


@contextlib.contextmanager
def joined(connection: Connection) -> Iterator[None]:
    """Starts `jax.distributed` if there are other hosts. Must come before JAX touches a device."""
    arguments = _arguments(connection)
    if arguments is None:
        require_given_gpus()
        yield
        return
    _keep_stdout_for_results()
    with _without_proxy():
        _connect(arguments, connection)
    if connection.coordinator is None and _is_one_of_many_tasks():
        _agree_on_gpus(connection.connect_timeout)
    require_given_gpus()
    if not hosts.is_leader():
        console.hide_progress()
    # A failure that the others do not share must skip JAX's shutdown, which would wait for them.
    try:
        hosts.gather(None)  # Opens the channels now, while no host is busy.
        yield
    except Interrupted:
        raise
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGINT)
    except Exception as error:
        if is_out_of_memory(error) and _is_one_of_many_tasks():
            console.note(f"error: Out of memory ({error}). Use a smaller batch, model or image size.")
            os._exit(_CRASHED)
        if is_explained(error):
            raise
        if is_lost_contact(str(error)):
            console.note(
                f"error: Lost contact with another host. Relaunch on all hosts to resume.\n({error})"
            )
            os._exit(os.EX_TEMPFAIL)
        traceback.print_exc()
        os._exit(_CRASHED)


def is_one_of_many_hosts() -> bool:
    """True under `srun` with several tasks, and on a TPU that may be part of a larger slice."""
    if _is_one_of_many_tasks():
        return True
    platforms = os.environ.get("JAX_PLATFORMS") or "tpu"
    if "tpu" not in platforms or not _has_tpu_chips():
        return False
    if workers := os.environ.get("TPU_WORKER_HOSTNAMES"):
        return "," in workers
    # A TPU VM learns the size of its slice from the metadata server. JAX asks, and a slice of one host works.
    return not os.environ.get("TPU_SKIP_MDS_QUERY")


def require_given_gpus() -> None:
    """Refuses to train on the CPU where GPUs were given or asked for, unless JAX_PLATFORMS is just `cpu`.

    JAX passes over `cuda` without a word where it sees no NVIDIA device, even if JAX_PLATFORMS names it.
    """
    platforms = jax.config.values["jax_platforms"] or ""
    is_given = any(map(os.environ.get, _SLURM_GPUS)) or re.search("cuda|gpu", platforms)
    if not is_given or platforms == "cpu":
        return
    try:
        if jax.default_backend() != "cpu":
            return
        finding = "JAX would train on the CPU"
    except (RuntimeError, AssertionError) as error:  # JAX only asserts that some platform has started.
        finding = f"JAX cannot start them ({str(error) or 'it sees none'})"
    raise UserError(
        f"This job is meant for GPUs, but on {socket.gethostname()} {finding}.\n"
        "Check that nvidia-smi lists them there, that mitjax has its `cuda` extra, and that JAX_PLATFORMS is "
        "unset or starts with cuda. To train without them, set JAX_PLATFORMS=cpu."
    )


def own_gpus() -> list[int] | None:
    """This task's GPU, by its place among those that it sees. None leaves the choice to JAX.

    JAX gives a node's Nth task the Nth GPU, which a task that Slurm has bound to a few may not have.
    """
    gpus = _gpus_to_choose_from()
    return [int(os.environ.get("SLURM_LOCALID", "0")) % len(gpus)] if gpus else None


def deal_gpus(tasks: Sequence[Sequence[str]]) -> list[int]:
    """For each task, the place of its GPU among those that it sees. Tasks with little choice go first.

    A name that is dealt twice may still mean two GPUs, since each cgroup numbers its own from 0.
    """
    uses: collections.Counter[str] = collections.Counter()
    places = [0] * len(tasks)
    for task, gpus in sorted(enumerate(tasks), key=lambda each: len(each[1])):
        if gpus:
            gpu = min(gpus, key=uses.__getitem__)
            uses[gpu] += 1
            places[task] = gpus.index(gpu)
    return places


def is_lost_contact(message: str) -> bool:
    """Whether an error says that another host or the network has gone, which a new start can mend."""
    if "NCCL" in message or "Gloo" in message:
        return bool(_NETWORK_FAULT.search(message)) and not _LASTING_NCCL_FAULT.search(message)
    return bool(re.search("heartbeat|Connection (closed|reset)", message))


def _agree_on_gpus(timeout_seconds: int) -> None:
    """Corrects `own_gpus` where tasks that see the same GPUs are not neighbours.

    Slurm may deal a node's tasks to its sockets in turn. `hosts.gather` is no use here: it starts the GPUs.
    """
    state = jax_distributed.global_state
    assert state.client
    gpus = [f"{os.environ.get('SLURM_NODEID')}/{name}" for name in _gpus_to_choose_from()]
    state.client.key_value_set(f"mitjax/gpus/{state.process_id}", json.dumps(gpus))
    if gpus:
        keys = (f"mitjax/gpus/{task}" for task in range(state.num_processes))
        tasks = [json.loads(state.client.blocking_key_value_get(key, 1000 * timeout_seconds)) for key in keys]
        jax.config.update("jax_cuda_visible_devices", str(deal_gpus(tasks)[state.process_id]))


def _gpus_to_choose_from() -> list[str]:
    """The numbers or UUIDs of the GPUs that one of several tasks sees, unless the user has chosen."""
    if not _is_one_of_many_tasks() or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return []
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()


def _is_one_of_many_tasks() -> bool:
    # A batch script has SLURM_NTASKS too, but only srun starts a step.
    return "SLURM_STEP_NODELIST" in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


def _has_tpu_chips() -> bool:
    return any(
        vendor.read_text().strip() == _GOOGLE and vendor.with_name("device").read_text().strip() in _TPU_CHIPS
        for vendor in _PCI_DEVICES.glob("*/vendor")
    )


def _keep_stdout_for_results() -> None:
    """Gloo, which carries the collectives between CPUs, logs to standard output."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(2, 1)


@contextlib.contextmanager
def _without_proxy() -> Iterator[None]:
    """gRPC would look for the coordinator through `https_proxy`. An empty `grpc_proxy` turns that off."""
    jax.config.update("jax_check_proxy_envs", False)
    name = "grpc_proxy"
    before, os.environ[name] = os.environ.get(name), ""
    try:
        yield
    finally:  # A bucket's client may need the proxy.
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def _connect(arguments: Mapping[str, Any], connection: Connection) -> None:
    # JAX's preemption service would swallow SIGTERM, on which the loop must save.
    jax.config.update("jax_enable_preemption_service", False)
    # At its own timeout JAX aborts the process with a C++ stack, so ours comes first.
    watchdog = threading.Timer(connection.connect_timeout, _give_up, [connection])
    watchdog.start()
    # Python's own handler would not run until the wait is over.
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        jax.distributed.initialize(
            **arguments,
            initialization_timeout=connection.connect_timeout + 60,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=2 * _HEARTBEAT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"Could not join the other hosts: {error}\n"
            "Give --coordinator, --num-hosts and --host-id, or --distributed=off to train on this host alone."
        ) from error
    finally:
        watchdog.cancel()
        signal.signal(signal.SIGINT, on_interrupt)


def _arguments(connection: Connection) -> dict[str, Any] | None:
    """The arguments of `jax.distributed.initialize`, or None for a host on its own."""
    address, count, index = connection.coordinator, connection.num_hosts, connection.host_id
    if connection.connect_timeout <= 0:
        raise UserError(f"--connect-timeout is {connection.connect_timeout}. Give seconds, above 0.")
    if (address, count, index) == (None, None, None):
        detected = connection.distributed == "auto" and is_one_of_many_hosts()
        return {"local_device_ids": own_gpus()} if detected or connection.distributed == "on" else None
    if connection.distributed == "off":
        raise UserError(
            "--distributed=off contradicts --coordinator, --num-hosts and --host-id. Drop one side."
        )
    if address is None or count is None or index is None:
        raise UserError("--coordinator, --num-hosts and --host-id go together. Give all three.")
    if not 0 <= index < count:
        raise UserError(f"--host-id={index} is not one of --num-hosts={count}. Number the hosts from 0.")
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or not 0 < int(port) < 2**16:
        raise UserError(f"--coordinator={address} is no address. Give host 0's as HOST:PORT.")
    is_loopback = host in ("localhost", "[::1]") or host.startswith("127.")
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address if is_loopback else None,
        "num_processes": count,
        "process_id": index,
        "cluster_detection_method": "deactivate",
    }


def _give_up(connection: Connection) -> None:
    where = f" at {connection.coordinator}" if connection.coordinator else ""
    console.note(
        f"error: The hosts did not all meet at the coordinator{where} "
        f"within {connection.connect_timeout} s.\n"
        "Start the command on every host, and check that each can reach host 0 on that port. "
        "--connect-timeout waits longer; --distributed=off trains on this host alone."
    )
    os._exit(2)
