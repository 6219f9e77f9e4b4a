import pytest

from mitjax.training import clusters

STEP = {"SLURM_STEP_NODELIST": "node1", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (STEP | {"CUDA_VISIBLE_DEVICES": "3"}, [0]),
        (STEP | {"CUDA_VISIBLE_DEVICES": "2,3"}, None),
        (STEP, None),
        ({"CUDA_VISIBLE_DEVICES": "3"}, None),
    ],
)
def test_a_task_that_is_bound_to_one_gpu_takes_that(environment, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(clusters.os, "environ", environment)
        assert clusters.own_gpus() == expected
