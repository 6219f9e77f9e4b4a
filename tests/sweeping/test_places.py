import os

import hypothesis
import pytest
from hypothesis import strategies as st

from mitjax.errors import RunError, UserError
from mitjax.sweeps import places


def divided(platform, chips, count, **variables):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", variables)
        patch.setattr(os, "sched_getaffinity", lambda _: set(chips), raising=False)
        patch.setattr(places, "_survey", lambda: (platform, list(chips)))
        return places.divide_machine(count)


def values(found, name):
    return [place.variables.get(name) for place in found]


@pytest.mark.parametrize(
    ("chips", "count", "visible", "layout"),
    [
        (4, 4, ["0", "1", "2", "3"], "1,1,1"),
        (4, 3, ["0", "1", "2"], "1,1,1"),
        (4, 2, ["0,1", "2,3"], "1,2,1"),
        (8, 2, ["0,1,2,3", "4,5,6,7"], "2,2,1"),
    ],
)
def test_each_process_is_a_tpu_slice_of_its_own(chips, count, visible, layout):
    found = divided("tpu", range(chips), count)
    assert values(found, "TPU_VISIBLE_CHIPS") == visible
    assert values(found, "JAX_PLATFORMS") == ["tpu,cpu"] * count
    for kind in ("PROCESS", "HOST"):
        assert values(found, f"TPU_CHIPS_PER_{kind}_BOUNDS") == [layout] * count
        assert values(found, f"TPU_{kind}_BOUNDS") == ["1,1,1"] * count


def test_tpu_chips_are_not_shared():
    with pytest.raises(UserError, match="--parallel=4 or less"):
        divided("tpu", range(4), 5)


def test_only_the_gpus_and_the_memory_that_the_user_allowed_are_divided():
    found = divided("gpu", [0, 1], 3, CUDA_VISIBLE_DEVICES="5,GPU-a", XLA_PYTHON_CLIENT_MEM_FRACTION=".9")
    assert values(found, "CUDA_VISIBLE_DEVICES") == ["5", "GPU-a", "5"]
    assert list(map(float, values(found, "XLA_PYTHON_CLIENT_MEM_FRACTION"))) == [0.45, 0.9, 0.45]
    assert values(found, "XLA_CLIENT_MEM_FRACTION") == [None] * 3


@hypothesis.given(gpus=st.integers(1, 8), count=st.integers(1, 20))
def test_no_gpu_is_overfilled_or_shared_needlessly(gpus, count):
    fractions = {}
    for place in divided("gpu", range(gpus), count):
        own = place.variables["CUDA_VISIBLE_DEVICES"].split(",")
        assert 128 % len(own) == 0
        for gpu in own:
            fractions.setdefault(gpu, []).append(float(place.variables["XLA_CLIENT_MEM_FRACTION"]))
    assert all(sum(each) == pytest.approx(0.75, abs=0.002) for each in fractions.values())
    assert max(map(len, fractions.values())) == -(-count // gpus)


def test_cores_are_divided_and_the_number_of_threads_is_kept():
    found = divided("cpu", [2, 3, 4, 5, 8], 2)
    assert [place.cores for place in found] == [[2, 3], [4, 5]]
    assert values(found, "PJRT_NPROC") == ["5", "5"]
    assert [place.cores for place in divided("cpu", [2, 3], 3)] == [[2], [3], [2]]


def test_a_platform_that_cannot_start_is_named(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "abacus")
    with pytest.raises(RunError, match="abacus"):
        places.divide_machine(2)


def test_a_run_that_ray_gave_a_gpu_insists_on_it(monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    assert places.Portion("GPU", 1).place(["3"]).variables["JAX_PLATFORMS"] == "cuda,cpu"


@pytest.mark.parametrize(
    ("nodes", "per_node", "expected"),
    [
        ([{"CPU": 8}, {"CPU": 96, "TPU": 4}], None, ("TPU", 1)),
        ([{"TPU": 8}, {"TPU": 4}], 2, ("TPU", 2)),
        ([{"GPU": 6}], 2, ("GPU", 2)),
        ([{"GPU": 2}], 12, ("GPU", 0.1666)),
        ([{"memory": 1}, {"CPU": 12}], 2, ("CPU", 6)),
    ],
)
def test_what_a_ray_task_asks_for(nodes, per_node, expected):
    assert places.divide_cluster(nodes, per_node) == expected
