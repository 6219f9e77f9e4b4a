"""Mistakes end with status 2, the cause and the remedy, and leave no run behind."""

import subprocess
import sys

import pytest

from mitjax import __main__ as commands
from mitjax.config.loader import load_config
from mitjax.runs.final_config import checked

DIGITS = "--config=configs/digits.py"


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--config=configs/digits.py"),
        (f"{DIGITS}:mit-a", "Did you mean 'mit_a'"),
        ("--config=configs/cifar_10.py:erm", "Did you mean 'configs/cifar10.py'"),
        (f"{DIGITS} --config.num_epoch=1", "Did you mean 'num_epochs'"),
        (f"{DIGITS} --config.alpha=1", "Did you mean 'method.alpha'"),
        (f"{DIGITS} --config.model.name=resnet81", "Did you mean 'resnet"),
        (f"{DIGITS} config.seed=2", "--config.seed=VALUE"),
        (f"{DIGITS} --seed=2", "--config.seed=VALUE"),
        (f"{DIGITS} --work-dir=x", "Did you mean '--workdir'"),
        (f"{DIGITS} --config.seed", "has no value"),
        (f"{DIGITS} --config.seed=1.5", "whole number"),
        (f"{DIGITS} --config.seed=None", "cannot be None"),
        (f"{DIGITS} --config.dtype=float16", "bfloat16"),
        (f"{DIGITS} --config.method.alpha=0", "method.alpha is 0"),
        (f"{DIGITS} --config.method.alpha=nan", "method.alpha is nan"),
        (f"{DIGITS} --config.method.margin=1", "[0, 1)"),
        (f"{DIGITS} --config.method.margin -0.1", "[0, 1)"),
        (f"{DIGITS} --config.method.alpha=8 --config.method.margin=0.8", "fewer than one in 10,000"),
        (f"{DIGITS}:focal --config.method.gama=2", "Did you mean 'method.gamma'"),
        (f"{DIGITS}:focal --config.gamma=2", "method.OPTION"),
        (f"{DIGITS}:focal --method.gamma=2", "--config.method.gamma=VALUE"),
        (f"{DIGITS}:focal --config.method.gamma=high", "Give a finite number"),
        (f"{DIGITS}:focal --config.method.gamma=nan", "Give a finite number"),
        (f"{DIGITS}:focal --config.method.gamma=-1", "0 or more"),
        (f"{DIGITS}:cutmix --config.method.probability=2", "[0, 1]"),
        (f"{DIGITS}:manifold_mixup --config.method.mix_before=0.5", "whole number"),
        (f"{DIGITS}:manifold_mixup --config.method.mix_before=", "one or more"),
        (f"{DIGITS}:manifold_mixup --config.method.mix_before=0,6", "has 6 stages"),
        (f"{DIGITS} --config.method.alhpa=1", "Did you mean 'method.alpha'"),
        (f"{DIGITS} --config.method.origin=mitjax", "Leave it out"),
        (f"{DIGITS} --config.model.widht=1", "Did you mean 'model.width'"),
        (f"{DIGITS} --config.learning_rate=inf", "finite"),
        (f"{DIGITS} --config.num_epochs=-1", "0 or more"),
        (f"{DIGITS} --config.num_epochs=1000000000000", "at most 1,000,000"),
        (f"{DIGITS} --config.model.width=100000", "Lower model.width"),
        pytest.param(f"{DIGITS} --config.model.width={10**200}", "Lower model.width", id="huge-width"),
        (f"{DIGITS} --config.data.crop_padding=100000", "data.crop_padding is 100000"),
        (f"{DIGITS} --config.data.crop_padding=100", "more than the images' side"),
        (f"{DIGITS} --config.data.train_limit=-5", "data.train_limit"),
        (f"{DIGITS} --config.data.std=1,0,1", "data.std"),
        (f"{DIGITS} --config.batch_size=0", "above 0"),
        (f"{DIGITS} --config.batch_size=30", "multiple of 4"),
        (f"{DIGITS}:mit_a_paired --config.batch_size=12", "multiple of 8"),
        (f"{DIGITS} --config.data.train_limit=20", "more than the 20 training images"),
        (f"{DIGITS} --config.data.val_size=5000", "data.val_size"),
        (f"{DIGITS} --workdir=", "empty"),
        (f"{DIGITS} --workdir={__file__}", "--workdir"),
        ("--config=configs/cifar10.py --config.data.path=nowhere.tar", "does not exist"),
        ("--config=configs/cifar10.py --config.data.path=~no-such-user/x", "does not exist"),
        pytest.param(f"{DIGITS} --config.data.path={'x' * 300}", "too long", id="long-name"),
        (f"{DIGITS} --num-hosts=2", "Give all three"),
        (f"{DIGITS} --coordinator=127.0.0.1:1 --num-hosts=2 --host-id=2", "from 0"),
    ],
)
def test_mistakes(arguments, message, capsys, tmp_path):
    assert commands.main(["train", *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert printed.out == ""
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = (", "SyntaxError"),
        ("x = 1", "must define get_config"),
        ("import mitjax\ndef get_config():\n    mitjax.default_config().num_epoch = 1", "line 3"),
    ],
)
def test_a_broken_config_file(source, message, capsys, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    assert commands.main(["train", "--config=mine.py"]) == 2
    assert message in capsys.readouterr().err


def test_overrides_leave_nothing_stale():
    config = checked(load_config("configs/cifar10.py", {"method.name": "mixup_0.1", "data.flip": "False"}))
    assert (config.method.alpha, config.method.margin, config.data.flip) == (0.1, None, False)


def test_the_algebra_imports_nothing_heavy():
    program = """
import sys, mitjax
assert "jax" not in sys.modules
import mitjax.methods.presets
mitjax.mix, mitjax.sample_lambdas, mitjax.fit_temperature
print(sorted({"flax", "orbax", "tensorflow_datasets", "matplotlib"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
