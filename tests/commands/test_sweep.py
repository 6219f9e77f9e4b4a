import json
import sys

import hypothesis
import jax
import pytest
from hypothesis import strategies as st

from mitjax import train
from mitjax.commands import sweep
from mitjax.errors import PassingFault
from mitjax.runs import experiment
from mitjax.sweeps import grid as cells
from tests.training import runs

CONFIG = """
import mitjax
from flax import nnx


class Small(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.layer = nnx.Linear(192, num_classes, rngs=rngs)
        self.gain = {gain}

    def __call__(self, x):
        return self.gain * self.layer(x.reshape(len(x), -1))


def get_config(preset="erm"):
    config = mitjax.default_config(preset)
    config.model.function = "small.py:Small"
    config.num_epochs = 1
    return config
"""


def write_config(folder, gain="1.0"):
    (folder / "small.py").write_text(CONFIG.format(gain=gain))
    return f"--config={folder / 'small.py'}"


def swept(capsys, *flags):
    status = sweep.main([*flags, "--json"])
    return status, json.loads(capsys.readouterr().out)


def states(found):
    return [cell["state"] for cell in found]


def expand(spec="configs/digits.py", backbones=None, methods=None, vary=(), seeds=None):
    return cells.Grid(spec, {}, cells.parse_axes(backbones, methods, vary, seeds), "grid").cells()


def test_a_failure_stops_nothing_and_a_second_call_touches_no_finished_run(tmp_path, capsys):
    grid = tmp_path / "grid"
    flags = [write_config(tmp_path), f"--workdir={grid}", "--seeds=0,1", "--vary", "learning_rate=1e38,0.1"]
    assert states(swept(capsys, *flags, "--dry-run")[1]) == ["new"] * 4
    assert not grid.exists()

    status, found = swept(capsys, *flags)
    assert (status, states(found)) == (1, ["failed", "failed", "finished", "finished"])
    assert "diverged" in found[0]["problem"]
    assert states(swept(capsys, *flags, "--dry-run")[1]) == ["unfinished"] * 2 + ["finished"] * 2
    assert states(swept(capsys, *flags, "--dry-run", "--config.num_epochs=2")[1]) == ["blocked"] * 4

    first, second = (grid / "small" / "Small" / "erm" / f"seed{seed}" for seed in (0, 1))
    before, logits = runs.snapshot(first), runs.logits(second)
    (second / "results.json").unlink()
    status, again = swept(capsys, *flags[:-2])
    assert (status, states(again)) == (0, ["finished"] * 2)
    assert runs.snapshot(first) == before
    assert (runs.logits(second) == logits).all()


def test_a_run_that_an_outage_cut_off_resumes(tmp_path, capsys, monkeypatch):
    def outage(*_):
        raise PassingFault("The bucket does not answer.")

    flags = [write_config(tmp_path), f"--workdir={tmp_path / 'grid'}"]
    with monkeypatch.context() as patch:
        patch.setattr(experiment, "write_results", outage)
        status, found = swept(capsys, *flags)
    assert (status, states(found), found[0]["problem"]) == (75, ["unfinished"], "The bucket does not answer.")
    assert swept(capsys, *flags)[0] == 0


@pytest.fixture
def traced_steps(monkeypatch):
    names, differentiate = [], jax.value_and_grad
    monkeypatch.setattr(
        jax, "value_and_grad", lambda f, **k: names.append(f.__name__) or differentiate(f, **k)
    )
    return lambda: names.count("loss_of")


def test_seeds_share_a_compilation_and_end_as_they_would_alone(tmp_path, capsys, traced_steps):
    _, found = swept(capsys, write_config(tmp_path), f"--workdir={tmp_path / 'grid'}", "--seeds=0,1,2")
    assert traced_steps() == 1
    assert len({cell["results"]["nll"] for cell in found}) == 3
    (last,) = expand(str(tmp_path / "small.py"), seeds="2")
    assert train(last.config, tmp_path / "alone").results["nll"] == found[2]["results"]["nll"]


def test_a_model_that_differs_outside_its_state_is_compiled_again(tmp_path, capsys, traced_steps):
    config = write_config(tmp_path, gain="1 + __import__('random').random()")
    assert swept(capsys, config, f"--workdir={tmp_path / 'grid'}", "--seeds=0,1")[0] == 0
    assert traced_steps() == 2


def test_the_papers_grid_has_198_cells():
    backbones = "resnet18,resnet50,resnet110,resnet152"
    grids = [
        *(
            expand(f"configs/{n}.py", backbones, "paper")
            for n in ("svhn", "cifar10", "cifar100", "tinyimagenet")
        ),
        expand("configs/tinyimagenet_pretrained.py", "resnet18,resnet152", "paper"),
    ]
    assert len({cell.workdir for grid in grids for cell in grid}) == 198
    assert grids[-1][-1].config.model.pretrained == "timm/resnet152.a1_in1k"


def test_values_that_change_nothing_make_no_run():
    grid = expand(methods="erm,mit_a,erm", vary=["method.alpha=0.5,.50,1"], seeds="3,03")
    assert [(cell.name, cell.config.method.alpha) for cell in grid] == [
        ("digits/resnet18/erm/seed3", None),
        ("digits/resnet18/mit_a,method.alpha=0.5/seed3", 0.5),
        ("digits/resnet18/mit_a/seed3", 1.0),
    ]


def test_a_warning_that_many_cells_share_is_given_once_a_sweep(capsys):
    for _ in range(2):
        expand(methods="erm,label_smoothing", vary=["method.alpha=0.5,1,2"])
        assert capsys.readouterr().err.splitlines() == [
            f"warning: The preset {name} does not use method.alpha; ignoring it."
            for name in ("erm", "label_smoothing")
        ]


def test_any_value_gets_a_folder_of_its_own_inside_the_sweep():
    paths = f"data.path=../../a b,..%2F..%2Fa b,{'x' * 300}1,{'x' * 300}2"
    grid = expand(vary=[paths, "decay_at=(0.5,0.75),[0.5]"])
    assert len({cell.name for cell in grid}) == 8
    assert {tuple(cell.config.decay_at) for cell in grid} == {(0.5, 0.75), (0.5,)}
    assert all(len(parts := c.name.split("/")) == 4 and max(map(len, parts)) < 255 for c in grid)


@hypothesis.given(models=st.integers(1, 9), seeds=st.integers(1, 4), count=st.integers(1, 40))
def test_shares_cover_the_grid_once(models, seeds, count):
    grid = [cells.Cell(f"{model}/seed{seed}", "", None) for model in range(models) for seed in range(seeds)]
    shares = [cells.take_share(grid, f"{index}/{count}") for index in range(count)]
    assert sorted(cell for share in shares for cell in share) == sorted(grid)
    assert sum(map(bool, shares)) == min(count, len(grid))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--methods=erm,mit"], "Did you mean 'mit_"),
        (["--methods=erm,"], "empty value"),
        (["--backbones=resnet18,resnet19"], "Did you mean 'resnet18'"),
        (["--seeds=0,x"], "seed cannot be 'x'"),
        (["--seeds=0,-1"], "seed is -1"),
        (["--seeds=0", "--config.seed=1"], "both swept and set"),
        (["--vary", "alpha=1,2"], "Did you mean 'method.alpha'"),
        (["--vary", "method.alpha=1,-1"], "method.alpha is -1"),
        (["--vary", "method.alpha"], "no values"),
        (["--vary", "seed=1", "--seeds=2"], "swept twice"),
        (["--share=4/4"], "0/4"),
        (["--parallel=0"], "1 or more"),
        (["--parallel=2", "--methods=erm,mit"], "Did you mean 'mit_"),
        (["--ray="], "--ray=auto"),
        (["--workdir="], "--workdir=runs/grid"),
    ],
)
def test_mistakes_train_nothing(tmp_path, capsys, flags, message):
    assert sweep.main(["--config=configs/digits.py", f"--workdir={tmp_path}", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_without_ray_its_extra_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert sweep.main(["--config=configs/digits.py", f"--workdir={tmp_path}", "--ray=auto"]) == 2
    assert "pip install '.[ray]'" in capsys.readouterr().err
