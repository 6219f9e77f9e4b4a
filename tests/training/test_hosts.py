"""Real processes that join over loopback."""

import json
import re
import shutil
import signal

import numpy as np
import pytest

from mitjax.methods.presets import PRESETS
from mitjax.training import clusters
from tests.training import runs

slow = pytest.mark.slow
# Rounding differences grow from step to step in a ReLU network, so runs are compared after three.
SHORT = {"num_epochs": 1, "data.train_limit": 96, "checkpoint_every_steps": 2}


def assert_same_model(workdir, expected):
    np.testing.assert_allclose(runs.logits(workdir), runs.logits(expected), atol=1e-4)
    assert runs.epochs(workdir)[-1]["train_loss"] == pytest.approx(
        runs.epochs(expected)[-1]["train_loss"], 1e-4
    )


def succeed(*commands, **options):
    hosts = runs.complete(*commands, **options)
    assert [host.returncode for host in hosts] == [0] * len(hosts), hosts
    return hosts


@pytest.mark.parametrize(
    "preset", [name if name == "mit_a" else pytest.param(name, marks=slow) for name in PRESETS]
)
def test_one_device_four_devices_and_two_hosts_train_the_same_model(preset, tmp_path):
    runs.train(tmp_path / "one", preset, SHORT)
    runs.train(tmp_path / "four", preset, SHORT, devices=4)
    assert_same_model(tmp_path / "four", tmp_path / "one")

    command = runs.flags(tmp_path / "hosts", preset, SHORT)
    leader, follower = succeed(command, command, devices=2)
    assert_same_model(tmp_path / "hosts", tmp_path / "one")
    assert json.loads((tmp_path / "hosts" / "results.json").read_text())["devices"]["hosts"] == 2
    assert leader.stdout.startswith(f"{preset}, resnet18")
    assert follower.stdout == ""
    assert "step" not in follower.stderr

    # The checkpoint of step 2, written by two hosts, resumes on one device.
    shutil.rmtree(tmp_path / "hosts" / "checkpoints" / "3")
    (tmp_path / "hosts" / "results.json").unlink()
    runs.train(tmp_path / "hosts", preset, SHORT)
    assert_same_model(tmp_path / "hosts", tmp_path / "one")


@pytest.fixture(scope="module")
def two_undisturbed_hosts(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("two")
    succeed(*[runs.flags(workdir, "erm")] * 2)
    return workdir


@slow
@pytest.mark.parametrize("host", [0, 1])
def test_sigterm_to_one_host_saves_all_at_one_step(host, two_undisturbed_hosts, tmp_path):
    commands = [runs.flags(tmp_path, "erm")] * 2
    with runs.started(*commands) as processes:
        runs.wait_for(tmp_path / "checkpoints" / "5" / "progress.json", processes)
        processes[host].terminate()
        hosts = runs.finish(processes)
    assert [each.returncode for each in hosts] == [128 + signal.SIGTERM] * 2
    (step,) = {re.search(r"saved at step (\d+)", each.stderr)[1] for each in hosts}
    assert int(step) < 24
    assert (tmp_path / "checkpoints" / step).is_dir()
    succeed(*commands)
    runs.assert_identical(tmp_path, two_undisturbed_hosts)


@slow
def test_grouped_steps_on_two_hosts_stop_for_a_signal_and_resume_with_another_length(tmp_path):
    def commands(name, length):
        changes = {"num_epochs": 12, "checkpoint_every_steps": 4, "steps_per_call": length}
        return [runs.flags(tmp_path / name, "erm", changes)] * 2

    succeed(*commands("whole", 4))
    with runs.started(*commands("stopped", 4)) as processes:
        runs.wait_for(tmp_path / "stopped" / "checkpoints" / "4" / "progress.json", processes)
        processes[1].terminate()
        hosts = runs.finish(processes)
    assert [each.returncode for each in hosts] == [128 + signal.SIGTERM] * 2
    (step,) = {re.search(r"saved at step (\d+)", each.stderr)[1] for each in hosts}
    assert int(step) < 96
    leader, _ = succeed(*commands("stopped", 2))
    assert f"Resuming from step {step} " in leader.stderr
    runs.assert_identical(tmp_path / "stopped", tmp_path / "whole")


@slow
@pytest.mark.parametrize(("host", "in_a_save"), [(1, False), (0, True), (1, True)])
def test_kill_9_of_one_host(host, in_a_save, two_undisturbed_hosts, tmp_path):
    commands = [runs.flags(tmp_path, "erm")] * 2
    with runs.started(*commands) as processes:
        runs.wait_for(tmp_path / "checkpoints" / "5" / "progress.json", processes)
        if in_a_save:
            runs.wait_for_a_save(tmp_path, processes)
        processes[host].kill()
        survivor = runs.finish(processes)[1 - host]
    assert survivor.returncode not in (0, 1, 2, 80), survivor.stderr
    succeed(*commands)
    runs.assert_identical(tmp_path, two_undisturbed_hosts)


@slow
def test_two_hosts_fall_back_from_a_damaged_checkpoint(two_undisturbed_hosts, tmp_path):
    workdir = shutil.copytree(two_undisturbed_hosts, tmp_path / "run")
    (workdir / "results.json").unlink()
    (workdir / "checkpoints" / "24" / "state" / "manifest.ocdbt").write_bytes(b"")
    leader, _ = succeed(*[runs.flags(workdir, "erm")] * 2)
    assert "24 is damaged" in leader.stderr
    runs.assert_identical(workdir, two_undisturbed_hosts)


@slow
def test_hosts_wait_for_one_that_compiles_slowly(tmp_path):
    (tmp_path / "late.py").write_text("""
import time, jax, mitjax
from mitjax.training.loop import Loop

def get_config(preset):
    run = Loop._votes
    def late(self, stop):
        time.sleep(40 * jax.process_index() * (self.progress.step + len(self._in_flight) == 0))
        return run(self, stop)
    Loop._votes = late
    return mitjax.default_config(preset)
""")
    command = [*runs.flags(tmp_path / "run", "erm", SHORT), f"--config={tmp_path / 'late.py'}:erm"]
    succeed(command, command, devices=2)


@slow
def test_the_bare_command_trains_on_hosts_that_share_no_disk(two_undisturbed_hosts, tmp_path):
    disks = [tmp_path / "a", tmp_path / "b"]
    for disk in disks:
        disk.mkdir()
    leader, _ = succeed(*[runs.flags(None, "erm", {"data.cache_dir": "cache"})] * 2, cwd=disks)
    assert "do not see the same folder" in leader.stderr
    runs.assert_identical(next(disks[0].glob("runs/*")), two_undisturbed_hosts)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("--config.seed=1", "seed: 0 on host 0, 1 on host 1"),
        pytest.param("--config.seed=x", "seed cannot be 'x'", marks=slow),
        pytest.param("--config.data.path={tmp}/missing", "does not exist", marks=slow),
        pytest.param("--config.data.path={tmp}/digits.csv.gz", "fingerprint", marks=slow),
        pytest.param("--workdir={tmp}/elsewhere", "do not see the same folder", marks=slow),
    ],
)
def test_hosts_that_disagree_are_all_told(difference, message, tmp_path):
    np.savetxt(tmp_path / "digits.csv.gz", np.arange(500 * 65).reshape(500, 65) // 65 % 10, "%d", ",")
    command = runs.flags(tmp_path / "run", "erm")
    for host in runs.complete(command, [*command, difference.format(tmp=tmp_path)]):
        assert host.returncode == 2, host.stderr
        assert message in host.stderr
        assert "Traceback" not in host.stderr
    assert not (tmp_path / "run" / "config.json").exists()


@pytest.mark.parametrize("host", [pytest.param(0, marks=slow), 1])
def test_hosts_that_never_meet(host, tmp_path):
    joining = [f"--coordinator=127.0.0.1:{runs.free_port()}", "--num-hosts=2", f"--host-id={host}"]
    (alone,) = runs.complete([*runs.flags(tmp_path), *joining, "--connect-timeout=1"])
    assert alone.returncode == 2
    assert "did not all meet at the coordinator at 127.0.0.1" in alone.stderr


@pytest.mark.parametrize(
    ("device", "environment", "expected"),
    [
        (None, {}, False),
        ("0x0042", {}, False),  # Google's network card, on a VM without a TPU.
        (None, {"TPU_WORKER_HOSTNAMES": "a,b"}, False),
        ("0x0063", {}, True),
        ("0x0063", {"TPU_WORKER_HOSTNAMES": "a,b"}, True),
        ("0x0063", {"TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ("0x0063", {"JAX_PLATFORMS": "cpu"}, False),
        (None, {"SLURM_JOB_ID": "1", "SLURM_NTASKS": "4"}, False),
        (None, {"SLURM_STEP_NODELIST": "n1", "SLURM_STEP_NUM_TASKS": "1"}, False),
        (None, {"SLURM_STEP_NODELIST": "n[1-2]", "SLURM_STEP_NUM_TASKS": "4"}, True),
    ],
)
def test_recognising_a_pod(device, environment, expected, tmp_path, monkeypatch):
    if device:
        (tmp_path / "0000:00:04.0").mkdir()
        (tmp_path / "0000:00:04.0" / "vendor").write_text("0x1ae0\n")
        (tmp_path / "0000:00:04.0" / "device").write_text(f"{device}\n")
    monkeypatch.setattr(clusters, "_PCI_DEVICES", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(clusters.os, "environ", environment)
        assert clusters.is_one_of_many_hosts() == expected
