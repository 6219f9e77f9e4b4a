import functools
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys

import jax
import pytest

from mitjax.commands import plan
from mitjax.config.loader import load_config
from mitjax.data.datasets import load_dataset
from mitjax.planning import plans, tpus
from mitjax.planning.programs import Target, bytes_of_kernels, count_collectives
from mitjax.planning.tpus import count_cycles
from mitjax.runs.final_config import checked
from mitjax.training.devices import Devices
from tests.custom.record_transformers_outputs import seeded_folder

HAS_COMPILER = importlib.util.find_spec("libtpu") is not None
needs_compiler = pytest.mark.skipif(not HAS_COMPILER, reason="needs the tpu extra")


HAS_PLUG_IN = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
HAS_PTXAS = shutil.which("ptxas") or importlib.util.find_spec("nvidia")
needs_plug_in = pytest.mark.skipif(
    not (HAS_PLUG_IN and HAS_PTXAS), reason="needs JAX's CUDA plug-in and ptxas"
)
VIT_S = [
    "--config.model.name=vit",
    "--config.model.width=384",
    "--config.model.transformer=depth=12,heads=6,patch=16,grid=14",
    "--config.data.image_size=224",
    "--config.batch_size=64",
]


def compiled(config, topology, *flags, xla_flags=""):
    command = [
        sys.executable,
        "-m",
        "mitjax",
        "plan",
        f"--config={config}",
        f"--topology={topology}",
        "--json",
    ]
    return json.loads(subprocess.check_output([*command, *flags], env=os.environ | {"XLA_FLAGS": xla_flags}))


@pytest.mark.slow
@needs_plug_in
@pytest.mark.parametrize(
    ("config", "flags", "topology", "launches", "kernels", "gigabytes"),
    [
        ("cifar10", [], "h100", 132, 299, 6.1),
        ("cifar10", ["--config.one_cuda_graph=true"], "h100", 1, 299, 6.1),
        ("cifar10", [], "h100:8", 210, 430, 1.8),
        ("tinyimagenet", [], "h100", 132, 299, 2.6),
        ("cifar10_fast", [], "h100", 35, 140, 2.5),
        ("cifar10_fast", [], "h100:8", 75, 170, 0.4),
        ("cifar10", VIT_S, "h100", 1, 1000, 46),
        ("cifar10", VIT_S, "h100:8", 16, 1160, 8),
    ],
    ids=["resnet", "one-graph", "resnet-8", "tiny", "quicknet", "quicknet-8", "vit", "vit-8"],
)
def test_a_step_of_mit_a_keeps_to_its_counts(config, flags, topology, launches, kernels, gigabytes):
    found = compiled(f"configs/{config}.py:mit_a", topology, *flags)
    print(found)
    assert found["fits"]
    assert 1 <= found["launches"] <= launches
    assert found["launches"] < found["kernels"] <= kernels
    assert gigabytes / 2 < found["bytes_moved"] / 1e9 <= gigabytes
    assert set(found["collectives"]) == ({"all-reduce"} if found["devices"] > 1 else set())


@pytest.mark.slow
@needs_plug_in
def test_a_transformer_without_fused_attention():
    program = (
        "from mitjax.commands import plan; from mitjax.models import vit; vit._FUSED_HEAD_SIZES = ();"
        "plan.main()"
    )
    command = [sys.executable, "-c", program, "--config=configs/cifar10.py:mit_a", "--topology=h100", *VIT_S]
    found = json.loads(subprocess.check_output([*command, "--json"], env=os.environ | {"XLA_FLAGS": ""}))
    print(found)
    assert 50e9 < found["bytes_moved"] <= 66e9


@pytest.mark.slow
@needs_plug_in
def test_the_floor_of_a_run_and_the_users_dump(tmp_path):
    found = compiled("configs/cifar10.py:erm", "a100", xla_flags=f"--xla_dump_to={tmp_path}")
    # This ResNet-18 has 556 million products for an image, and a step does three times that, less padding.
    assert 0.8 < found["flops_per_device"] / (128 * 3 * 2 * 556e6) < 1
    step = max(found["flops_per_device"] / 312e12, found["bytes_moved"] / 2039e9)
    assert found["floor_hours"] == pytest.approx(350 * 351 * step / 3600)
    (calls,) = tmp_path.glob("*after_thunk_passes.txt")
    assert len(re.findall(r"^\d+: ", calls.read_text(), re.MULTILINE)) == found["launches"]


@pytest.mark.slow
@needs_plug_in
def test_a_batch_that_is_too_large_for_a_card():
    assert not compiled("configs/cifar10_fast.py:mit_a", "l4", "--config.batch_size=32768")["fits"]


def test_kernels_are_counted_with_what_they_read_and_write():
    hlo = """%inner (p: f32[4]) -> f32[4] {
  ROOT %inside = f32[4]{0} copy(%p)
}
ENTRY %main (x: f32[2,8]) -> pred[16] {
  %x = f32[2,8]{1,0} parameter(0)
  %narrow = bf16[2,8]{1,0} fusion(%x, %x), kind=kLoop, calls=%inner
  %conv = (bf16[2,8]{1,0}, u8[4096]{0}) custom-call(%narrow), custom_call_target="__cudnn$convForward"
  %y = bf16[2,8]{1,0} get-tuple-element(%conv), index=0
  %wrapped_slice.1 = f32[1,1]{1,0} fusion(%x), kind=kLoop, calls=%inner
  ROOT %signs = pred[16]{0} fusion(%y), kind=kLoop, calls=%inner
}"""
    assert bytes_of_kernels(hlo) == [64 + 32, 32 + 32, 4 + 4, 32 + 16]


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
        (["--topology=v5e"], "v5e:4x4"),
        (["--topology=h200"], "Did you mean 'h100'"),
        (["--topology=h100:2x4"], "h100:8"),
        (["--topology=h100:0"], "h100:8"),
        pytest.param(
            ["--topology=h100"], "'.[cuda]'", marks=pytest.mark.skipif(HAS_PLUG_IN, reason="it is here")
        ),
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
    %start = ((u8[1,3]{1,0}), u8[4,3]{1,0}) all-gather-start(%d), dimensions={0}
    %gather = u8[4,3]{1,0} all-gather-done(%start)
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
    chip = tpus.CHIPS["v5e"]
    target = Target(Devices(jax.devices()[:1]), chip.memory, functools.partial(tpus.account, chip))
    monkeypatch.setattr(plans, "find_target", lambda _: target)


@pytest.mark.slow
def test_a_frozen_transformer_is_planned_without_a_backward_pass(cpu_for_slice, tmp_path):
    def planned(preset, freeze):
        changes = {"model.pretrained": str(seeded_folder(tmp_path, "dinov2")), "model.freeze": freeze}
        changes |= {"data.path": "unread", "data.image_size": 32, "batch_size": 8}
        return plans.plan(load_config(f"configs/custom.py:{preset}", changes), "v5e:1x1", classes=3)

    tuned, frozen, unmixed = planned("mit_a", False), planned("mit_a", True), planned("erm", True)
    # A backward pass costs about two forward ones.
    assert 2 < tuned["flops_per_device"] / frozen["flops_per_device"] < 4
    # Unmixed images give the same features at every step, so a step needs no forward pass either.
    assert unmixed["flops_per_device"] < frozen["flops_per_device"] / 100
    assert "head's steps alone" in " ".join(unmixed["warnings"])
    assert "head's steps alone" not in " ".join(frozen["warnings"])


def test_the_hours_of_a_run(cpu_for_slice, monkeypatch, capsys):
    """The cycles are made up."""
    monkeypatch.setattr(tpus, "count_cycles", lambda _: 15_000_000)
    small = ["--config.model.name=quicknet", "--config.model.width=2"]
    assert plan.main(["--config=configs/cifar10.py:erm", "--topology=v5e:1x1", *small]) == 0
    # 350 epochs of 351 steps, at 10 ms each
    assert "0.341 hours for 122,850 steps" in capsys.readouterr().out


@pytest.mark.parametrize("changes", [{}, {"data.val_size": 300}, {"data.train_limit": 500}])
def test_steps_are_counted_as_a_run_counts_them(changes):
    config = checked(load_config("configs/digits.py:erm", changes | {"batch_size": 1, "num_epochs": 2}))
    assert plans._count_steps(config) == 2 * len(load_dataset(config.data).train)
