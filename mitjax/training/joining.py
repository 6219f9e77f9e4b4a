"""Joins the hosts of a pod or cluster, and ends this process when the others cannot go on."""

import contextlib
import dataclasses
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from mitjax import console
from mitjax.errors import Interrupted, UserError, is_explained
from mitjax.training import clusters, hosts

# After this long without a sign from a host, the others give up.
_HEARTBEAT_SECONDS = 30
# Above the 75 of the hosts that then lose contact, since srun reports the highest status of its tasks.
_CRASHED = 80
_LOST_CONTACT = re.compile("Gloo|NCCL|heartbeat|Connection (closed|reset)")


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
        yield
        return
    _keep_stdout_for_results()
    with _without_proxy():
        _connect(arguments, connection)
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
        if is_explained(error):
            raise
        if _LOST_CONTACT.search(str(error)):
            console.note(
                f"error: Lost contact with another host. Relaunch on all hosts to resume.\n({error})"
            )
            os._exit(os.EX_TEMPFAIL)
        traceback.print_exc()
        os._exit(_CRASHED)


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
        detected = connection.distributed == "auto" and clusters.is_one_of_many_hosts()
        return (
            {"local_device_ids": clusters.own_gpus()} if detected or connection.distributed == "on" else None
        )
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
