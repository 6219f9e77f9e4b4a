import jax
import pytest

from mitjax.models.layers import Tuning
from mitjax.training.devices import Devices
from tests.training.reference import CASES, deviations

TUNINGS = {"cpu": Tuning(), "gpu": Tuning(for_gpu=True), "tpu": Tuning(stacks_mixes=False)}
TOLERANCES = {"loss": 1e-6, "gradients": 1e-6, "statistics": 1e-8, "logits": 1e-6}


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64():
        yield


def cases_on_each_path():
    for case in CASES:
        for path in TUNINGS:
            is_quick = path == "cpu" or (case["method"], case["backbone"]) == ("mit_a", "resnet18")
            name = f"{case['backbone']}-{case['method']}-{path}"
            yield pytest.param(case, path, id=name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("case", "path"), list(cases_on_each_path()))
def test_the_authors_steps(case, path, monkeypatch):
    if path != "cpu":
        # GPUs and TPUs take the default branch, which is XLA's convolution.
        monkeypatch.setattr(
            jax.lax, "platform_dependent", lambda *arguments, default, **_: default(*arguments)
        )
    # XLA's float64 convolution is a plain loop, which is too slow without the optimiser.
    options = {"xla_backend_optimization_level": 3 * (path != "cpu")}
    # Two devices, so that the reference also proves the synchronised BatchNorm.
    devices = Devices(jax.devices()[:2])
    devices.tuning = TUNINGS[path]
    found = deviations(case, devices, compiler_options=options)
    for kind, tolerance in TOLERANCES.items():
        assert found[kind] <= tolerance, kind
