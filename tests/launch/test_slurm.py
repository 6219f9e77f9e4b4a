import os
import shutil
import signal
import sys

import pytest

from tests.launch.world import AWKWARD_WORDS, LAUNCH, finish, wait_until

REQUEUE = ["requeue", "77"]


@pytest.fixture
def job(world):
    """The script as Slurm runs it: a copy, away from its neighbours."""
    world.environment |= {
        "SLURM_JOB_ID": "77",
        "SLURM_NTASKS": "4",
        "SLURM_NTASKS_PER_NODE": "2",
        "SLURM_GPUS_ON_NODE": "2",
        "SLURM_CPUS_PER_TASK": "6",
    }
    return shutil.copy(LAUNCH / "slurm.sh", world.folder / "slurm_script")


def test_tasks_get_the_flags_verbatim(world, job):
    assert world.run(job, *AWKWARD_WORDS).returncode == 0
    assert world.calls("python") == [["-m", "mitjax.main", *AWKWARD_WORDS]]
    assert {"--cpus-per-task=6", "--kill-on-bad-exit=0"} < set(world.calls("srun")[0])
    assert (world.folder / "setting-0").read_text().endswith(" cuda,cpu\n")


@pytest.mark.parametrize(
    ("status", "requeued"),
    [(0, False), (1, False), (2, False), (75, True), (80, False), (137, False), (138, True), (143, True)],
)
def test_requeues_only_after_an_outage_or_a_save_on_a_signal(world, job, status, requeued):
    world.plan(str(status))
    assert world.run(job).returncode == status
    assert (REQUEUE in world.calls("scontrol")) == requeued


def test_a_cancelled_job_waits_for_the_save_and_stays_cancelled(world, job):
    world.plan("train")
    script = world.start(job, JOB_STATE="COMPLETING")
    world.host_pid(0)
    os.killpg(script.pid, signal.SIGTERM)
    assert finish(script).returncode == 143
    assert world.saved(0)
    assert REQUEUE not in world.calls("scontrol")


@pytest.mark.parametrize("environment", [{"SLURM_RESTART_COUNT": "20"}, {"REQUEUE_STATUS": "1"}])
def test_says_so_when_the_job_is_not_requeued(world, job, environment):
    world.plan("138")
    result = world.run(job, **environment)
    assert result.returncode == 138
    assert "Submit it again" in result.stderr


@pytest.mark.parametrize(("limit", "notice"), [(60, 15), (300, 75), (4 * 3600, 300)])
def test_the_notice_fits_the_time_limit(world, job, limit, notice):
    # A clock that only `sleep` moves.
    (world.folder / "now").write_text("1000")
    for tool, code in (("date", "cat now"), ("sleep", "echo $(($(cat now) + $1)) >now")):
        (world.folder / "bin" / tool).write_text(f"#!/bin/sh\n{code}\n")
        (world.folder / "bin" / tool).chmod(0o755)
    (world.folder / "bin/srun").write_text(
        "#!/bin/sh\nuntil [ -e calls-scancel ]; do env -i sleep 0.02; done"
    )
    assert world.run(job, END_TIME=str(1000 + limit)).returncode == 0
    assert world.calls("scancel") == [["--signal=USR1", "77"]]
    assert int((world.folder / "now").read_text()) == 1000 + limit - notice


@pytest.mark.parametrize("end", ["Unknown", "99999999999"])
def test_a_job_that_ends_early_gets_no_notice(world, job, end):
    world.plan("train")
    script = world.start(job, END_TIME=end)
    wait_until(lambda: ["show", "job", "77"] in world.calls("scontrol"))
    world.let_hosts_finish()
    assert finish(script).returncode == 0
    assert not world.calls("scancel")


def test_a_job_that_named_no_gpu_queues_for_one_unless_it_wants_the_cpu(world, job):
    assert world.run(job, SLURM_GPUS_ON_NODE="").returncode == 0
    assert world.calls("scontrol") == [REQUEUE, ["update", "JobId=77", "Gres=gpu:1"]]
    assert not world.calls("srun")
    assert world.run(job, SLURM_GPUS_ON_NODE="", JAX_PLATFORMS="cpu").returncode == 0
    assert world.calls("srun")


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"SLURM_VERSION": "23.11.0"}, ["--gres-flags=allow-task-sharing"]),
        ({"SLURM_GRES_FLAGS": "enforce-binding"}, ["--gres-flags=enforce-binding,allow-task-sharing"]),
        ({"SLURM_VERSION": "23.02.7"}, []),
        ({"SLURM_NTASKS": "1"}, []),
    ],
)
def test_tasks_can_reach_each_others_gpus(world, job, environment, expected):
    assert world.run(job, **environment).returncode == 0
    assert [flag for flag in world.calls("srun")[0] if flag.startswith("--g")] == expected


def test_an_older_srun_binds_no_gpus(world, job):
    (world.folder / "bin/srun").write_text('#!/bin/sh\necho "$SLURM_GPUS_PER_TASK$SLURM_GPU_BIND"')
    binding = {"SLURM_GPUS_PER_TASK": "1", "SLURM_GPU_BIND": "closest"}
    assert world.run(job, **binding).stdout == "1closest\n"
    assert world.run(job, **binding, SLURM_VERSION="22.05.8").stdout == "\n"


def test_a_lone_task_may_take_several_gpus(world, job):
    assert world.run(job, SLURM_NTASKS="1", SLURM_NTASKS_PER_NODE="1").returncode == 0


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"SLURM_JOB_ID": ""}, "sbatch"),
        ({"SLURM_GPUS_ON_NODE": "8"}, "2 tasks and 8 GPUs"),
        ({"SLURM_NTASKS": "", "SLURM_NTASKS_PER_NODE": "", "SLURM_JOB_NUM_NODES": "2"}, "1 tasks and 2 GPUs"),
        ({"SLURM_GPUS_ON_NODE": "", "SLURM_RESTART_COUNT": "1"}, "--gpus=1"),
        ({"SLURM_GPUS_ON_NODE": "", "REQUEUE_STATUS": "1"}, "--gpus=1"),
        ({"MITJAX_MAX_REQUEUES": "many"}, "whole number"),
        ({"MITJAX_IS_MISSING": "1"}, "Activate"),
    ],
)
def test_mistakes_start_no_task(world, job, environment, message):
    result = world.run(job, **environment)
    assert result.returncode == 2
    assert message in result.stderr
    assert not world.calls("srun")


ARRAY = {"SLURM_NTASKS": "1", "SLURM_ARRAY_JOB_ID": "77", "SLURM_ARRAY_TASK_ID": "4"}
ARRAY |= {"SLURM_ARRAY_TASK_MIN": "1", "SLURM_ARRAY_TASK_MAX": "4", "SLURM_ARRAY_TASK_COUNT": "4"}


def test_a_job_of_an_array_sweeps_its_share_and_requeues_only_itself(world, job):
    world.plan("138")
    assert world.run(job, *AWKWARD_WORDS, **ARRAY).returncode == 138
    assert world.calls("python") == [["-m", "mitjax", "sweep", "--share=3/4", *AWKWARD_WORDS]]
    assert ["requeue", "77_4"] in world.calls("scontrol")


@pytest.mark.parametrize("wrong", [{"SLURM_ARRAY_TASK_COUNT": "3"}, {"SLURM_NTASKS": "4"}])
def test_an_array_with_gaps_or_many_tasks_is_refused(world, job, wrong):
    assert world.run(job, **ARRAY | wrong).returncode == 2
    assert not world.calls("srun")


@pytest.mark.parametrize(
    ("array", "flags", "platforms"),
    [({}, [], ""), (ARRAY, ["--seeds=0,1,2,3"], "cuda"), (ARRAY, ["--seeds=0,1,2,3", "--parallel=2"], "")],
)
def test_a_job_that_finds_none_of_its_gpus_stops(world, job, array, flags, platforms):
    (world.folder / "bin/python").write_text('#!/bin/sh\nexec "$REAL_PYTHON" "$@"\n')
    world.environment |= array | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    result = world.run(job, "--config=configs/digits.py", "--workdir=run", *flags, JAX_PLATFORMS=platforms)
    assert result.returncode == 2
    assert "error: This job is meant for GPUs" in result.stderr
    assert REQUEUE not in world.calls("scontrol")
    assert not (world.folder / "run").exists()


def test_a_host_of_a_pod_sweeps_its_share(world):
    assert world.run(LAUNCH / "pod_sweep.sh", "--seeds=0").returncode == 2
    assert world.run(LAUNCH / "pod_sweep.sh", "1/4", *AWKWARD_WORDS).returncode == 0
    assert world.calls("python") == [["-m", "mitjax", "sweep", "--share=1/4", *AWKWARD_WORDS]]
    assert (world.folder / "setting-0").read_text().endswith(" tpu,cpu\n")
