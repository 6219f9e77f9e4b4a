"""slurm.sh under Slurm itself: one node with four made-up GPUs, in a namespace that has only loopback.

It needs root, and Debian's slurmctld, slurmd and slurm-client.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.launch.world import LAUNCH, wait_until
from tests.training import runs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid() != 0, reason="needs Slurm and root"),
]

SETTINGS = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
AuthInfo=cred_expire=5
GresTypes=gpu
NodeName=localhost CPUs=32 Gres=gpu:made_up:4
PartitionName=all Nodes=ALL Default=YES
"""
# Slurm resolves no name on a machine whose only address is 127.0.0.1.
DAEMONS = "hostname localhost; ip link set lo up; ip addr add 127.0.0.2/8 dev lo; slurmctld -D & slurmd -D"
SHOWS_GPUS = '#!/bin/sh\n[ "$1" = -c ] || echo "sees $CUDA_VISIBLE_DEVICES"\n'


class Cluster:
    def __init__(self, folder, pid):
        self.folder, self._pid = folder, pid

    def run(self, *command, **environment):
        enter = [
            "nsenter",
            f"--target={self._pid}",
            "--net",
            "--uts",
            "--pid",
            "--mount",
            f"--wd={Path.cwd()}",
        ]
        environment = os.environ | {"SLURM_CONF": str(self.folder / "slurm.conf")} | environment
        return subprocess.run(
            [*enter, *command], env=environment, capture_output=True, text=True, timeout=900, check=False
        )

    def submit(self, options, flags=(), python=Path(sys.executable), **environment):
        """Waits for the job's last end, and gives its status and output."""
        output = self.folder / "output"
        output.write_text("")
        command = ["sbatch", "--wait", f"--output={output}", *options.split(), LAUNCH / "slurm.sh", *flags]
        result = self.run(*command, PATH=f"{python.parent}:{os.environ['PATH']}", **environment)
        return result.returncode, result.stderr + output.read_text()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder))
    (folder / "gres.conf").write_text(f"Name=gpu Type=made_up File={folder}/gpu[0-3]\n")
    for number in range(4):
        (folder / f"gpu{number}").symlink_to(os.devnull)
    apart = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    with (folder / "log").open("w") as log:
        daemons = subprocess.Popen([*apart, "bash", "-c", f"{DAEMONS}; exit"], env=environment, stderr=log)
    try:
        wait_until((folder / "slurmd.pid").exists)
        made = Cluster(folder, int(Path(f"/proc/{daemons.pid}/task/{daemons.pid}/children").read_text()))
        wait_until(lambda: "idle" in made.run("sinfo").stdout)
        yield made
    finally:
        daemons.kill()  # The namespace ends, and with it every process of the cluster.
        daemons.wait()


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ("", ["0"]),
        ("--array=0-0", ["0"]),
        ("--gpus=1", ["0"]),
        ("--gres=gpu:4", ["0,1,2,3"]),
        ("--gres=gpu:made_up:2", ["0,1"]),
        ("--gpus=2", ["0,1"]),
        ("--gpus-per-node=3", ["0,1,2"]),
        ("--gpus=2 --ntasks=2", ["0,1", "0,1"]),
        ("--gpus-per-node=2 --ntasks-per-node=2", ["0,1", "0,1"]),
        # Before Slurm 23.11, the script drops the binding.
        ("--gpus-per-task=1 --ntasks=2", ["0,1", "0,1"]),
        ("--gpus=2 --ntasks=2 --gpu-bind=single:1", ["0,1", "0,1"]),
        ("--gpus=1 --time=5", ["0"]),
    ],
)
def test_tasks_see_the_gpus_that_were_asked_for(cluster, tmp_path, options, seen):
    (tmp_path / "python").write_text(SHOWS_GPUS)
    (tmp_path / "python").chmod(0o755)
    status, output = cluster.submit(options, python=tmp_path / "python", JAX_PLATFORMS="")
    assert status == 0, output
    assert sorted(line[5:] for line in output.splitlines() if line.startswith("sees ")) == seen, output


@pytest.mark.parametrize(("options", "starts"), [("--gpus=1", 2), ("--gpus=1 --array=0-1", 4)])
def test_an_outage_requeues_the_job_up_to_the_limit(cluster, tmp_path, options, starts):
    (tmp_path / "python").write_text(f'{SHOWS_GPUS}[ "$1" = -c ] || exit 75\n')
    (tmp_path / "python").chmod(0o755)
    status, output = cluster.submit(options, python=tmp_path / "python", MITJAX_MAX_REQUEUES="1")
    assert (status, output.count("sees ")) == (75, starts), output


def test_two_tasks_meet_behind_a_proxy_save_before_the_limit_and_resume(cluster, tmp_path):
    flags = runs.flags(tmp_path / "run", "erm", {"num_epochs": 100_000, "checkpoint_every_steps": 1000})
    proxy = "http://127.0.0.1:9"
    options = "--gpus=2 --ntasks=2 --time=3"
    status, output = cluster.submit(options, flags, https_proxy=proxy, MITJAX_MAX_REQUEUES="1")
    assert status == 138, output
    assert "on 2 hosts" in output and "back in the queue" in output and "Resuming from step" in output
    assert output.count("Stopped by SIGUSR1 and saved") == 4, output
