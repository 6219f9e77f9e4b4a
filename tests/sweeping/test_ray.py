"""Ray starts only in a network namespace that has nothing but loopback."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.sweeping.project import Project, has_ended, kill_tree, wait_until, workers_of

pytestmark = pytest.mark.slow
# `ray start` would look up the route to a public address, to learn the machine's own.
START = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main

ray_constants.ENABLE_RAY_CLUSTER, services.get_node_ip_address = True, lambda *_: "127.0.0.1"
main()
"""
RAY = [sys.executable, "-c", START]
ADDRESS = "127.0.1.1:6379"
# Prints its address, and then the name of each object that it gets.
BUCKET = """
from tests.training.bucket import Bucket

with Bucket() as bucket:
    print(bucket.url)
    shown = set()
    while True:
        bucket.handle_request()
        for name in set(bucket.objects.copy()) - shown:
            shown.add(name)
            print(name)
"""


class Cluster:
    def __init__(self, prefix, home, started):
        self.prefix, self._home, self._started, self._count = prefix, home, started, 0

    def add_node(self, *flags, hidden=None):
        """The first is the head. A node sees an empty folder in place of `hidden`."""
        head = ["--head", "--port=6379", "--include-dashboard=false"]
        # A script's background job ignores SIGINT.
        command = ["env", "--ignore-signal=INT", *RAY, "start", "--block", "--disable-usage-stats"]
        command += [*([f"--address={ADDRESS}"] if self._count else head), "--object-store-memory=80000000"]
        hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden]
        self._count += 1
        command += [f"--node-ip-address=127.0.1.{self._count}", f"--temp-dir={self._home}/{self._count}"]
        log = self._home / f"node{self._count}"
        with log.open("w") as output:
            node = psutil.Popen(
                [*self.prefix, *(hiding if hidden else []), *command, *flags],
                cwd=self._home,
                stdout=output,
                stderr=output,
            )
        self._started.callback(kill_tree, node)
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node

    def add_bucket(self):
        """Call before adding nodes. Returns a file that lists the bucket's objects."""
        log = self._home / "bucket"
        with log.open("w") as output:
            server = psutil.Popen([*self.prefix, sys.executable, "-c", BUCKET], stdout=output)
        self._started.callback(kill_tree, server)
        wait_until(lambda: "\n" in log.read_text())
        self.prefix += [f"STORAGE_EMULATOR_HOST={log.read_text().strip()}", "no_proxy=127.0.0.1"]
        return log


@pytest.fixture
def cluster():
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed.")
    isolating = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        "ip link set lo up && echo up && exec cat",
    ]
    with contextlib.ExitStack() as started:
        try:
            holder = started.enter_context(
                subprocess.Popen(isolating, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            )
        except FileNotFoundError:
            pytest.skip("There is no unshare.")
        if holder.stdout.readline() != "up\n":
            pytest.skip("No network namespace can be made.")
        home = Path(started.enter_context(tempfile.TemporaryDirectory()))  # Short enough for a socket's name.
        # Without this file, Ray's head asks the clouds' metadata servers, even with statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        prefix = [
            *("nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"),
            *("env", f"HOME={home}", f"TMPDIR={home}", "RAY_USAGE_STATS_ENABLED=0", "PYTHONUNBUFFERED=1"),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0",  # Ray's other processes then skip that look-up too.
            "RAY_USAGE_STATS_REPORT_URL=",  # With statistics off, the head would still report that they are.
        ]
        links = subprocess.check_output([*prefix, "ip", "-brief", "link", "show", "up"], text=True)
        assert [line.split()[0] for line in links.splitlines()] == ["lo"]
        subprocess.run([*prefix, *RAY, "get-auth-token", "--generate"], check=True, capture_output=True)
        yield Cluster(prefix, home, started)


def sweep(project, cluster, *flags):
    return project.sweep(f"--ray={ADDRESS}", *flags, prefix=cluster.prefix)


def test_a_lost_nodes_run_resumes_on_the_other(tmp_path, cluster):
    project = Project(tmp_path)
    project.hold.touch()
    cluster.add_node("--num-cpus=1", hidden=project.code)
    doomed = cluster.add_node("--num-cpus=1")
    with sweep(project, cluster, "--seeds=0,1,2") as process:
        project.wait_until_any_saved(2)
        assert len(workers_of(doomed)) == 1
        kill_tree(doomed)
        project.hold.unlink()
        assert project.finish(process) == (0, ["finished"] * 3)
    assert project.log().count("Starting on") == 4
    assert project.log().count("Resuming from step") == 1
    assert os.listdir(tmp_path / "grid") == ["recipe"]  # noqa: PTH208
    project.assert_as_plain([0, 1, 2])


def test_a_killed_run_resumes_from_a_bucket(tmp_path, cluster):
    project, objects = Project(tmp_path), cluster.add_bucket()
    project.hold.touch()
    node = cluster.add_node("--num-cpus=1")
    with sweep(project, cluster, "--workdir=gs://bucket/grid") as process:
        wait_until(lambda: "checkpoints/10/progress.json" in objects.read_text())
        workers_of(node)[0].kill()
        project.hold.unlink()
        assert project.finish(process) == (0, ["finished"])
    assert project.log().count("Resuming from step") == 1


def test_runs_share_a_gpu_and_a_signal_saves_them(tmp_path, cluster):
    """The GPU is only Ray's count of one. JAX stays on the CPU."""
    project = Project(tmp_path)
    project.hold.touch()
    node = cluster.add_node("--num-cpus=1", "--num-gpus=1")
    with sweep(project, cluster, "--seeds=0,1,2", "--parallel=2") as process:
        project.wait_until_any_saved(2)
        workers = workers_of(node)
        found = [
            (w.environ()["CUDA_VISIBLE_DEVICES"], w.environ()["XLA_CLIENT_MEM_FRACTION"]) for w in workers
        ]
        assert found == [("0", "0.3750")] * 2
        process.terminate()
        assert project.finish(process)[0] == 128 + signal.SIGTERM
        assert all(map(has_ended, workers))
    assert not list(tmp_path.glob("grid/**/results.json"))
    assert len(list(tmp_path.glob("grid/**/seed*"))) == 2

    project.hold.unlink()
    with sweep(project, cluster, "--seeds=0,1,2", "--parallel=2", "--vary", "batch_size=128,4000") as process:
        assert project.finish(process) == (2, ["finished"] * 3 + ["failed"] * 3)
    assert project.log().count("Resuming from step") == 2


def test_each_run_gets_a_tpu_chip_of_its_own(tmp_path, cluster):
    """The chips are only Ray's count of two. JAX stays on the CPU."""
    project = Project(tmp_path)
    project.hold.touch()
    # Without these four, Ray would ask Google's metadata server.
    cluster.prefix += [
        "TPU_ACCELERATOR_TYPE=v5litepod-4",
        "TPU_TOPOLOGY=2x2",
        "TPU_NAME=a",
        "TPU_WORKER_ID=0",
    ]
    node = cluster.add_node("--num-cpus=1", '--resources={"TPU": 2}')
    with sweep(project, cluster, "--seeds=0,1,2"):
        wait_until(lambda: len(workers_of(node)) == 2)
        found = [worker.environ() for worker in workers_of(node)]
    assert sorted(each["TPU_VISIBLE_CHIPS"] for each in found) == ["0", "1"]
    assert {(each["TPU_PROCESS_BOUNDS"], each["TPU_CHIPS_PER_PROCESS_BOUNDS"]) for each in found} == {
        ("1,1,1", "1,1,1")
    }


def test_a_run_waits_for_the_process_that_still_holds_its_folder(tmp_path, cluster):
    project = Project(tmp_path)
    project.hold.touch()
    cluster.add_node("--num-cpus=1")
    with project.sweep() as earlier:
        project.wait_until_saved([0])
        with sweep(project, cluster) as process:
            wait_until(lambda: "Waiting" in project.log())
            earlier.terminate()
            earlier.wait()
            project.hold.unlink()
            assert project.finish(process) == (0, ["finished"])
    project.assert_as_plain([0])


def test_a_run_that_is_out_of_memory_fails_in_the_end(tmp_path, cluster):
    project, driver = Project(tmp_path), list(cluster.prefix)
    project.hold.touch()
    cluster.prefix += ["RAY_memory_usage_threshold=0.001"]
    cluster.add_node("--num-cpus=1")
    with project.sweep(f"--ray={ADDRESS}", prefix=driver) as process:
        summary = process.communicate(timeout=600)[0]
    assert process.returncode == 1, project.log()
    assert "ran out of memory" in summary


def test_a_node_that_cannot_see_the_folder_is_refused(tmp_path, cluster):
    project = Project(tmp_path)
    (tmp_path / "grid").mkdir()
    cluster.add_node("--num-cpus=1", hidden=tmp_path / "grid")
    with sweep(project, cluster, "--seeds=0,1") as process:
        assert project.finish(process) == (2, [])
    assert "shared file system" in project.log()
    assert not list((tmp_path / "grid").iterdir())


@pytest.mark.parametrize("address", ["auto", ADDRESS])
def test_an_address_without_a_cluster_is_refused(tmp_path, cluster, address):
    project = Project(tmp_path)
    with sweep(project, cluster, f"--ray={address}") as process:
        assert project.finish(process) == (2, [])
    assert "ray start --head" in project.log()
