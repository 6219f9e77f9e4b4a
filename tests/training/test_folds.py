"""`data.folds`: every image gets logits from a model that never drew it."""

import signal

import jax
import numpy as np
import pytest

import mitjax
from mitjax.config.loader import load_config
from mitjax.data.folds import draw_folds
from mitjax.errors import Interrupted, UserError
from mitjax.runs.experiment import run_experiment
from mitjax.runs.trained import open_run
from mitjax.training.devices import Devices
from mitjax.training.process import Hooks
from mitjax.training.trainer import Trainer
from tests.training import runs

# With a pixel of its own for each image, a model learns all that it is shown, and nothing about the rest.
MODEL = """
from flax import nnx

class Net(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.fc = nnx.Linear(192, num_classes, kernel_init=nnx.initializers.zeros, rngs=rngs)

    @property
    def stages(self):
        return [lambda x: x.reshape(len(x), -1), self.fc]
"""
COUNT, CLASSES = 60, 3


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    root = tmp_path_factory.mktemp("folds")
    (root / "net.py").write_text(MODEL)
    images = np.tile(255 * np.eye(64, dtype=np.uint8)[:COUNT].reshape(-1, 8, 8, 1), 3)
    np.savez(root / "data.npz", images=images, labels=np.arange(COUNT) % CLASSES)
    return {
        **{"data.path": root / "data.npz", "data.cache_dir": root / "cache", "data.folds": 3},
        **{
            "data.mean": (0,),
            "data.std": (1,),
            "data.crop_padding": 0,
            "model.function": f"{root}/net.py:Net",
        },
        **{"num_epochs": 3, "batch_size": 8, "learning_rate": 0.5, "checkpoint_every_steps": 0},
    }


def train(workdir, keys, preset="erm", devices=1, make_trainer=Trainer):
    config = load_config(f"configs/custom.py:{preset}", keys)
    return run_experiment(
        config, workdir, Hooks([signal.SIGUSR1]), Devices(jax.devices()[:devices]), make_trainer
    )


@pytest.fixture(scope="module")
def whole(keys, tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), keys)


@pytest.mark.parametrize("seed", range(20))
def test_folds_keep_groups_and_class_shares(seed):
    rng = np.random.default_rng(seed)
    count, labels = rng.integers(2, 8), rng.geometric(0.3, 200) - 1
    folds = draw_folds(labels, np.arange(200), count, seed)
    table = np.array([np.bincount(folds[labels == label], minlength=count) for label in set(labels)])
    assert np.ptp(table, axis=1).max() <= 1 and np.ptp(table.sum(0)) <= 2

    groups = rng.integers(rng.integers(20, 100), size=200)
    folds = draw_folds(labels, groups, count, seed)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups)) and set(folds) == set(range(count))


def test_fewer_groups_than_folds_are_refused():
    with pytest.raises(UserError, match="there are 3"):
        draw_folds(np.arange(30) % 2, np.arange(30) % 3, 5, 0)


def assert_out_of_fold(run):
    """A model gives the same logits to all images that it never saw, and others to each that it did."""
    dataset, logits = run.stored.dataset, run.stored.splits["val"].logits
    assert len(logits) == run.results["n_train"] == COUNT - run.results["n_test"]
    for fold in range(3):
        np.testing.assert_allclose(np.ptp(logits[dataset.folds == fold], axis=0), 0, atol=1e-6)
    assert len(np.unique(logits.round(5), axis=0)) == 3
    served = open_run(run.path).logits(dataset.train.images(slice(None)))
    assert (served.argmax(1) == dataset.train.labels).mean() > 0.9


def test_no_model_saw_its_fold_and_the_served_one_saw_all(whole):
    assert_out_of_fold(whole)
    assert sum("approximately" in warning for warning in whole.results["warnings"]) == 1
    assert [epoch["val_nll"] for epoch in runs.epochs(whole.path)] == [None] * 3


@pytest.mark.parametrize(
    ("preset", "changes", "devices"),
    [
        ("mixup_sc", {"data.balanced": True}, 1),
        ("erm", {"data.stream": True}, 1),
        ("erm", {"steps_per_call": 4}, 2),
        ("erm", {"model.freeze": True, "data.stream": True}, 2),
    ],
)
def test_no_way_of_drawing_images_reaches_into_the_fold(preset, changes, devices, keys, tmp_path):
    assert_out_of_fold(train(tmp_path, keys | changes, preset, devices))


def test_the_served_model_is_that_of_a_run_without_validation(whole, keys, tmp_path):
    plain = train(tmp_path, keys | {"data.folds": 0, "data.val_size": 0})
    np.testing.assert_array_equal(*(run.stored.splits["test"].logits for run in (whole, plain)))


def test_only_the_first_fold_compiles(keys, tmp_path, caplog, monkeypatch):
    without, counts = Trainer.without, []

    def compiled_for_devices():
        return sum(line.startswith("Compiling") and "NamedSharding" in line for line in caplog.messages)

    def noted(*arguments):
        counts.append(compiled_for_devices())
        return without(*arguments)

    monkeypatch.setattr(Trainer, "without", noted)
    with jax.log_compiles():
        train(tmp_path, keys)
    assert counts[0] < counts[1] == compiled_for_devices()


@pytest.mark.parametrize(("steps", "place"), [(20, "in fold 2 of 3"), (58, r"of 18\.")])
def test_a_stopped_run_resumes_to_the_same_bits(steps, place, whole, keys, tmp_path, monkeypatch):
    advance, calls = Trainer.advance, []

    def counted(*arguments):
        calls.append(None)
        if len(calls) == steps:
            signal.raise_signal(signal.SIGUSR1)
        return advance(*arguments)

    monkeypatch.setattr(Trainer, "advance", counted)
    with pytest.raises(Interrupted, match=place):
        train(tmp_path, keys)
    train(tmp_path, keys)
    assert len(calls) == 4 * 18
    runs.assert_identical(tmp_path, whole.path)
    assert not list((tmp_path / "checkpoints/folds").rglob("progress.json"))


def test_a_fold_whose_logits_are_damaged_is_trained_again(whole, keys, tmp_path, capsys):
    train(tmp_path, keys)
    (tmp_path / "results.json").unlink()
    (tmp_path / "checkpoints/folds/1.npz").write_bytes(b"PK")
    train(tmp_path, keys)
    assert "trained again" in capsys.readouterr().err
    runs.assert_identical(tmp_path, whole.path)


def test_tiny_classes_are_named_and_the_batch_fits(keys, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(11, 8, 8, 3), dtype=np.uint8)
    np.savez(tmp_path / "few.npz", images=images, labels=[0] * 5 + [1] * 5 + [2])
    few = keys | {"data.path": tmp_path / "few.npz", "data.folds": 2}
    with pytest.raises(UserError, match="largest fold"):
        train(tmp_path / "run", few)
    run = train(tmp_path / "run", few | {"batch_size": None})
    assert any("class 2 lie in one fold" in text.replace("'", "") for text in run.results["warnings"])


@pytest.mark.slow
def test_two_hosts_that_are_killed_in_a_fold_resume_to_the_model_of_two_devices(keys, tmp_path):
    keys = keys | {"model.freeze": True, "checkpoint_every_steps": 4, "data.mean": 0, "data.std": 1}
    flags = ["--config=configs/custom.py:erm", f"--workdir={tmp_path}/hosts"]
    flags += [f"--config.{key}={value}" for key, value in keys.items()]
    with runs.started(flags, flags) as processes:
        runs.wait_for(tmp_path / "hosts/checkpoints/folds/1/4/progress.json", processes)
    done = runs.complete(flags, flags)
    assert [each.returncode for each in done] == [0, 0], done
    assert "fold 1 of 3" not in done[0].stderr
    train(tmp_path / "devices", keys | {"data.mean": (0,), "data.std": (1,)}, devices=2)
    np.testing.assert_allclose(runs.logits(tmp_path / "hosts"), runs.logits(tmp_path / "devices"), atol=1e-5)


def test_no_fold_validates_on_what_an_ancestor_trained_on(keys, tmp_path):
    with np.load(keys["data.path"]) as data:
        np.savez(tmp_path / "half.npz", images=data["images"][:30], labels=data["labels"][:30])
    parent = train(tmp_path / "parent", keys | {"data.path": tmp_path / "half.npz"})
    child = train(tmp_path / "child", keys | {"model.pretrained": str(parent.path)})

    def lit_pixels(split):
        return set(split.images(slice(None))[..., 0].reshape(len(split), -1).argmax(1))

    seen, dataset = lit_pixels(parent.stored.dataset.train), child.stored.dataset
    assert seen < lit_pixels(dataset.train) and lit_pixels(dataset.val) == lit_pixels(dataset.train) - seen
    assert len(np.unique(child.stored.splits["val"].logits.round(5), axis=0)) == 3


def test_an_ensemble_averages_out_of_fold_logits_and_mixup_inference_is_refused(whole, keys, tmp_path):
    other = train(tmp_path / "other", keys | {"seed": 1})
    mitjax.evaluate([whole.path, other.path], save=tmp_path / "saved")
    with np.load(tmp_path / "saved/test.npz") as saved:
        assert len(np.unique(saved["val_logits"].round(4), axis=0)) == 3
    with pytest.raises(UserError, match=r"data\.folds"):
        mitjax.evaluate(whole.path, mixup_inference=2)
    plain = train(tmp_path / "plain", keys | {"data.folds": 0})
    with pytest.raises(UserError, match="validation rows"):
        mitjax.evaluate([whole.path, plain.path])
