import os
import sys

import hypothesis
import jax
import pytest
from hypothesis import strategies as st

from mitjax.errors import UserError
from mitjax.training import clusters
from tests.launch.world import finish
from tests.training import runs

STEP = {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_STEP_NUM_TASKS": "4"}
TASK = """
import jax
from mitjax.training import clusters

with clusters.joined(clusters.Connection(connect_timeout=50)):
    print(jax.config.values["jax_cuda_visible_devices"])
"""
DOOMED_PAIR = """
import os, sys
from mitjax.training import clusters, hosts

with clusters.joined(clusters.Connection("auto", sys.argv[1], 2, int(sys.argv[2]))):
    if not hosts.is_leader():
        os._exit(9)
    hosts.gather(None)
"""


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (STEP | {"CUDA_VISIBLE_DEVICES": "3"}, [0]),
        (STEP | {"CUDA_VISIBLE_DEVICES": "2,3"}, [0]),
        (STEP | {"CUDA_VISIBLE_DEVICES": "GPU-c,GPU-d", "SLURM_LOCALID": "3"}, [1]),
        (STEP | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [2]),
        (STEP | {"CUDA_VISIBLE_DEVICES": "2,3", "JAX_LOCAL_DEVICE_IDS": "0,1"}, None),
        (STEP, None),
        ({"CUDA_VISIBLE_DEVICES": "3"}, None),
    ],
)
def test_a_task_takes_a_gpu_that_it_sees(environment, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(clusters.os, "environ", {"SLURM_LOCALID": "2"} | environment)
        assert clusters.own_gpus() == expected


@hypothesis.given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms())
def test_tasks_in_any_order_on_any_sockets_get_a_gpu_each(sockets, random):
    tasks = [[f"{at}-{gpu}" for gpu in range(size)] for at, size in enumerate(sockets) for _ in range(size)]
    tasks[0] = sorted({gpu for seen in tasks for gpu in seen}, reverse=True)  # One is not bound.
    random.shuffle(tasks)
    assert len({seen[at] for seen, at in zip(tasks, clusters.deal_gpus(tasks), strict=True)}) == len(tasks)


def test_real_tasks_that_alternate_between_sockets_agree_on_their_gpus(world):
    port = runs.free_port()
    job = STEP | {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "3", "SLURM_NODEID": "0", "JAX_PLATFORMS": "cpu"}
    job |= {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    job |= {"PYTHONPATH": os.pathsep.join(sys.path)}
    tasks = [
        world.start(
            sys.executable, "-c", TASK, **job, SLURM_PROCID=n, SLURM_LOCALID=n, CUDA_VISIBLE_DEVICES=seen
        )
        for n, seen in (("0", "GPU-a,GPU-b"), ("1", "GPU-c,GPU-d"), ("2", "GPU-a,GPU-b"))
    ]
    assert [finish(task).stdout for task in tasks] == ["0\n", "0\n", "1\n"]


@pytest.mark.parametrize(
    ("given", "platforms", "found", "stops"),
    [
        ({"SLURM_GPUS_ON_NODE": "1"}, None, "cpu", True),
        ({"SLURM_STEP_GPUS": "0"}, "", "cpu", True),
        ({"SLURM_JOB_GPUS": "0"}, "cpu,cuda", "cpu", True),
        ({}, "cuda,cpu", "cpu", True),
        ({}, "cuda", AssertionError(), True),
        ({}, "gpu", RuntimeError("Unable to initialize backend"), True),
        ({"SLURM_GPUS_ON_NODE": "1"}, "cuda,cpu", "gpu", False),
        ({"SLURM_GPUS_ON_NODE": "1"}, "cpu", "cpu", False),
        ({"SLURM_JOB_ID": "1"}, None, "cpu", False),
    ],
)
def test_only_an_explicit_cpu_leaves_given_gpus_unused(given, platforms, found, stops, monkeypatch):
    def backend():
        if isinstance(found, Exception):
            raise found
        return found

    before = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", platforms)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(clusters.os, "environ", given)
            patch.setattr(jax, "default_backend", backend)
            if stops:
                with pytest.raises(UserError, match="JAX_PLATFORMS=cpu"):
                    clusters.require_given_gpus()
            else:
                clusters.require_given_gpus()
    finally:
        jax.config.update("jax_platforms", before)


def test_a_host_that_loses_another_reports_an_outage(world):
    address = f"127.0.0.1:{runs.free_port()}"
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    hosts = [world.start(sys.executable, "-c", DOOMED_PAIR, address, host, **settings) for host in "01"]
    survivor = finish(hosts[0])
    assert survivor.returncode == 75, survivor.stderr


def nccl(result, warning=""):
    return (
        f"INTERNAL: NCCL operation ncclGroupEnd() failed: {result}. "
        f"Last NCCL warning(error) log entry (may be unrelated) '{warning}'."
    )


@pytest.mark.parametrize(
    ("message", "is_outage"),
    [
        (nccl("remote process exited or there was a network error"), True),
        (nccl("timeout"), True),
        (nccl("unhandled system error", "socketStartConnect: Connect failed : No route to host"), True),
        (nccl("unhandled system error", "Error while creating shared memory segment"), False),
        (nccl("unhandled cuda error", "Cuda failure 2 'out of memory'"), False),
        (nccl("unhandled cuda error", "Connection closed by remote peer"), False),
        (nccl("invalid usage", "Duplicate GPU detected"), False),
        (nccl("invalid argument"), False),
        (nccl("internal error - please report this issue to the NCCL developers"), False),
        ("Unable to load NCCL library. Multi-GPU collectives will not work.", False),
        ("Gloo all-reduce failed: Connection closed by peer [127.0.0.1]:4242", True),
        ("Gloo context initialization failed: Unable to find address for: eth9", False),
        ("The following tasks are unhealthy (stopped sending heartbeats)", True),
        ("The model's own server timed out", False),
    ],
)
def test_only_faults_of_the_network_are_outages(message, is_outage):
    assert clusters.is_lost_contact(message) == is_outage


def test_a_task_that_is_out_of_memory_outranks_those_that_lose_it(monkeypatch):
    """srun reports the highest status, and 75 would queue the job again."""
    monkeypatch.setenv("SLURM_STEP_NODELIST", "node")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    for name in ("_keep_stdout_for_results", "_connect", "_agree_on_gpus"):
        monkeypatch.setattr(clusters, name, lambda *_: None)
    monkeypatch.setattr(os, "_exit", sys.exit)
    with pytest.raises(SystemExit) as ended, clusters.joined(clusters.Connection()):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 GiB")
    assert ended.value.code > os.EX_TEMPFAIL
