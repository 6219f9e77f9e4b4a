import importlib.util
import json
import os
import subprocess
import sys

import jax
import pytest

from mitjax.commands import plan
from mitjax.config.loading import load_config
from mitjax.data.loading import load_dataset
from mitjax.planning import plan as planning
from mitjax.planning.plan import count_collectives, count_cycles
from mitjax.runs.checking import checked
from mitjax.training.devices import Devices
from tests.custom.record_transformers_outputs import seeded_folder

HAS_COMPILER = importlib.util.find_spec("libtpu") is not None
needs_compiler = pytest.mark.skipif(not HAS_COMPILER, reason="needs the tpu extra")


def compiled(config, topology, *flags):
    command = [
        sys.executable,
        "-m",
        "mitjax",
        "plan",
        f"--config={config}",
        f"--topology={topology}",
        "--json",
    ]
    return json.loads(subprocess.check_output([*command, *flags], env=os.environ | {"XLA_FLAGS": ""}))


@pytest.mark.slow
@needs_compiler
def test_work_divides_among_chips_and_only_gradients_and_statistics_cross():
    small, large, erm = (
        compiled(f"configs/tinyimagenet.py:{preset}", topology)
        for preset, topology in [("mit_a", "v5e:2x2"), ("mit_a", "v5e:4x4"), ("erm", "v5e:4x4")]
    )
    print(small, large, erm, sep="\n")
    assert (small["devices"], large["devices"]) == (4, 16)
    assert small["flops_per_device"] >= 3.6 * large["flops_per_device"]
    assert large["flops_per_device"] <= 2.1 * erm["flops_per_device"]
    assert small["estimated_cycles"] > large["estimated_cycles"] > erm["estimated_cycles"] > 0
    # Images or activations would make the traffic depend on the batch per chip.
    assert small["collectives"].keys() == large["collectives"].keys() == {"all-reduce"}
    traffic = large["collectives"]["all-reduce"]["bytes"]
    assert traffic == small["collectives"]["all-reduce"]["bytes"]
    parameters = 11_689_512 - 513 * (1000 - 200)  # torchvision's ResNet-18, with 200 classes
    assert traffic <= 1.01 * 4 * parameters


@pytest.mark.slow
@needs_compiler
def test_a_chip_of_two_cores_is_one_device_and_a_thin_batch_is_warned_of():
    found = compiled("configs/digits.py:erm", "v4:2x2x1", "--config.model.width=4", "--config.batch_size=16")
    assert found["devices"] == 4
    assert "too thin: 4 per chip" in found["warnings"][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--topology=v5e:4x4"),
        (["--topology=v5e-16"], "v5e:4x4"),
        (["--topology=v5lite:4x4"], "Did you mean 'v5e'"),
        (["--topology=v5e:4x4", "--classes=1"], "--classes"),
        (["--topology=v5e:4x4"], "pip install '.[tpu]'"),
    ],
)
def test_mistakes(flags, message, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    assert plan.main(["--config=configs/cifar10.py", *flags]) == 2
    assert message in capsys.readouterr().err


def test_collectives_are_counted_with_their_bytes():
    hlo = """
    %all-reduce.1 = (f32[2,64]{1,0:T(2,128)}, bf16[8]{0}, f32[]) all-reduce(%a, %b, %c), to_apply=%add
    %part = f32[2,64]{1,0} get-tuple-element(%all-reduce.1), index=0
    %gather = u8[4,3]{1,0} all-gather(%d), dimensions={0}
    """
    assert count_collectives(hlo) == {
        "all-reduce": {"count": 1, "bytes": 512 + 16 + 4},
        "all-gather": {"count": 1, "bytes": 12},
    }


def test_cycles_are_added_up():
    line = '%f = f32[8]{0} fusion(%p), backend_config={"window_config":{"estimated_cycles":"N"}}\n'
    assert count_cycles(line.replace("N", "1840") + line.replace("N", "3528")) == 5368
    assert count_cycles("%f = f32[8]{0} fusion(%p)") is None


@pytest.fixture
def cpu_for_slice(monkeypatch):
    monkeypatch.setattr(
        planning, "describe_slice", lambda _: (planning._CHIPS["v5e"], Devices(jax.devices()[:1]))
    )


@pytest.mark.slow
def test_a_frozen_transformer_is_planned_without_a_backward_pass(cpu_for_slice, tmp_path):
    def flops(freeze):
        changes = {"model.pretrained": str(seeded_folder(tmp_path, "dinov2")), "model.freeze": freeze}
        changes |= {"data.path": "unread", "data.image_size": 32, "batch_size": 8}
        config = load_config("configs/custom.py", changes)
        return planning.plan(config, "v5e:1x1", classes=3)["flops_per_device"]

    # A backward pass costs about two forward ones.
    assert 2 < flops(False) / flops(True) < 4


def test_the_hours_of_a_run(cpu_for_slice, monkeypatch, capsys):
    """The cycles are made up."""
    monkeypatch.setattr(planning, "count_cycles", lambda _: 15_000_000)
    small = ["--config.model.name=quicknet", "--config.model.width=2"]
    assert plan.main(["--config=configs/cifar10.py:erm", "--topology=v5e:1x1", *small]) == 0
    # 350 epochs of 351 steps, at 10 ms each
    assert "0.341 hours for 122,850 steps" in capsys.readouterr().out


@pytest.mark.parametrize("changes", [{}, {"data.val_size": 300}, {"data.train_limit": 500}])
def test_steps_are_counted_as_a_run_counts_them(changes):
    config = checked(load_config("configs/digits.py:erm", changes | {"batch_size": 1, "num_epochs": 2}))
    assert planning._count_steps(config) == 2 * len(load_dataset(config.data).train)
