import json
import os
import signal
import sys

import pytest

from mitjax.commands import sweep
from tests.sweeping.project import Project, has_ended, kill_tree, wait_until, workers_of
from tests.training import runs


def test_runs_end_as_in_a_plain_sweep_and_a_failure_stops_nothing(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", "highest")
    project, data = Project(tmp_path, epochs=1), f"--config.data.cache_dir={tmp_path / 'data'}"
    flags = ["--seeds=0,1", data, "--vary", "batch_size=4000,128", "--parallel=2"]
    assert sweep.main([*project.flags(), *flags]) == 2
    summary, log = capsys.readouterr()
    found = json.loads(summary)
    assert [run["state"] for run in found] == ["failed", "failed", "finished", "finished"]
    assert "batch_size=4000 is more than" in found[0]["problem"]
    assert all(line.startswith("[recipe/Net/mine") for line in log.splitlines()[:-1])
    assert len({line.split()[0] for line in log.splitlines() if "Preparing digits" in line}) == 1

    assert sweep.main([*project.flags("plain"), "--seeds=1", data]) == 0
    runs.assert_identical(project.run(1), project.run(1, "plain"))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_saves_and_stops_every_run(tmp_path, number):
    project = Project(tmp_path)
    project.hold.touch()
    with project.sweep("--seeds=0,1,2", "--parallel=2") as process:
        project.wait_until_saved([0, 1])
        first, second = workers = workers_of(process)
        assert len(os.sched_getaffinity(0)) == 1 or set(first.cpu_affinity()).isdisjoint(
            second.cpu_affinity()
        )
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # As a terminal does.
        status, _ = project.finish(process)
        if number != signal.SIGKILL:
            assert status == 128 + number
            assert project.log().count("and saved at step") == 2
            assert all(map(has_ended, workers))
        wait_until(lambda: all(map(has_ended, workers)))
    assert not project.run(2).exists()

    project.hold.unlink()
    with project.sweep("--seeds=0,1,2", "--parallel=2") as process:
        assert project.finish(process) == (0, ["finished"] * 3)
    assert project.log().count("Resuming from step") == 2
    project.assert_as_plain([0, 1, 2])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills a process with its parent")
def test_a_busy_worker_dies_with_its_sweep_and_leaves_the_run_to_a_restart(tmp_path):
    project, stuck = Project(tmp_path, epochs=1), tmp_path / "stuck"
    with project.sweep("--methods=stuck", "--parallel=2", prefix=["env", f"STUCK={stuck}"]) as process:
        wait_until(lambda: stuck.exists() or process.poll() is not None)
        (worker,) = workers_of(process)
        process.kill()
        try:
            wait_until(lambda: has_ended(worker))
        finally:
            kill_tree(worker)
    assert sweep.main([*project.flags(), "--methods=stuck"]) == 0


@pytest.mark.slow
def test_a_share_is_trained_in_parallel(tmp_path):
    project = Project(tmp_path, epochs=1)
    with project.sweep("--seeds=0,1,2,3", "--share=1/2", "--parallel=2") as process:
        assert project.finish(process) == (0, ["finished"] * 2)
    with project.sweep("--seeds=0,1,2,3", "--share=0/2", "--dry-run") as process:
        assert project.finish(process) == (0, ["new"] * 2)


@pytest.mark.slow
def test_a_killed_worker_fails_only_its_own_run(tmp_path):
    project = Project(tmp_path)
    project.hold.touch()
    with project.sweep("--seeds=0,1,2", "--parallel=2") as process:
        project.wait_until_saved([0, 1])
        workers_of(process)[0].kill()
        project.wait_until_saved([2])
        project.hold.unlink()
        status, states = project.finish(process)
    assert (status, sorted(states)) == (1, ["failed", "finished", "finished"])


@pytest.mark.slow
def test_a_run_that_ruins_its_process_is_the_last_in_it(tmp_path):
    project = Project(tmp_path, epochs=1)
    with project.sweep("--methods=ruinous,mine", "--seeds=0,1", "--parallel=2") as process:
        assert project.finish(process) == (1, ["failed"] * 2 + ["finished"] * 2)


@pytest.mark.slow
def test_a_network_on_one_core_is_rounded_as_on_all(tmp_path):
    project = Project(tmp_path)
    flags = [
        "--config=configs/digits.py:mit_a",
        "--config.num_epochs=1",
        "--config.model.width=8",
        "--seeds=0,1",
    ]
    for workdir, parallel in (("grid", 2), ("plain", 1)):
        with project.sweep(*flags, f"--parallel={parallel}", workdir=workdir) as process:
            assert project.finish(process)[0] == 0
    runs.assert_identical(*(tmp_path / name / "digits/resnet18/mit_a/seed1" for name in ("grid", "plain")))
