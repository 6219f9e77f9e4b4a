"""A user's folder, with a preset and a model of their own, and sweeps of it as real processes."""

import contextlib
import json
import subprocess
import sys
import time

import psutil

from tests.training import runs

CONFIG = """
import ctypes
import os
import signal

import mitjax


def plain(setting):
    def loss(stages, pairs, _):
        return mitjax.cross_entropy(mitjax.forward(stages, pairs.a), pairs.ya)

    return mitjax.Method(mitjax.random_partners, loss)


def ruinous(setting):
    def loss(*_):
        mitjax.forward = None  # As a fault on a GPU does, this ruins every later run of the process.
        raise RuntimeError("illegal memory access")

    return mitjax.Method(mitjax.random_partners, loss)


def stuck(setting):
    def loss(stages, pairs, _):
        if "STUCK" in os.environ:  # Like a long compilation that holds the GIL and hears no signal.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            open(os.environ["STUCK"], "w").close()
            ctypes.PyDLL(None).sleep(3600)
        return mitjax.cross_entropy(mitjax.forward(stages, pairs.a), pairs.ya)

    return mitjax.Method(mitjax.random_partners, loss)


mitjax.register_preset("mine", plain)
mitjax.register_preset("stuck", stuck)
mitjax.register_preset("ruinous", ruinous)


def get_config(preset="mine"):
    config = mitjax.default_config(preset)
    config.model.function = "net.py:Net"
    config.num_epochs, config.checkpoint_every_steps = {epochs}, 10
    return config
"""
NET = """
import itertools
import os
import time

import jax
from flax import nnx

calls = itertools.count()


def linger():
    if next(calls) > 12 and os.path.exists({hold!r}):
        time.sleep(2)


class Net(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.layer = nnx.Linear(192, num_classes, rngs=rngs)

    def __call__(self, x):
        jax.debug.callback(linger)
        return self.layer(x.reshape(len(x), -1))
"""


class Project:
    """While the file `hold` exists, its runs crawl after their first checkpoint."""

    def __init__(self, root, epochs=5):
        self.root, self.code, self.hold = root, root / "code", root / "hold"
        self.code.mkdir()
        (self.code / "recipe.py").write_text(CONFIG.format(epochs=epochs))
        (self.code / "net.py").write_text(NET.format(hold=str(self.hold)))

    def flags(self, workdir="grid"):
        return [f"--config={self.code / 'recipe.py'}", f"--workdir={self.root / workdir}", "--json"]

    def run(self, seed, workdir="grid"):
        return self.root / workdir / "recipe" / "Net" / "mine" / f"seed{seed}"

    @contextlib.contextmanager
    def sweep(self, *flags, workdir="grid", prefix=()):
        command = [*prefix, sys.executable, "-m", "mitjax", "sweep", *self.flags(workdir), *flags]
        with (self.root / "log").open("w") as log:
            process = psutil.Popen(
                command, cwd=self.code, stdout=subprocess.PIPE, stderr=log, text=True, process_group=0
            )
        try:
            yield process
        finally:
            kill_tree(process)
            process.communicate()

    def finish(self, process):
        """The exit status, and each run's state."""
        summary = process.communicate(timeout=600)[0]
        print(self.log())
        return process.returncode, [run["state"] for run in json.loads(summary or "[]")]

    def log(self):
        return (self.root / "log").read_text()

    def wait_until_saved(self, seeds):
        wait_until(lambda: all(any(self.run(seed).glob("checkpoints/*0/progress.json")) for seed in seeds))

    def wait_until_any_saved(self, count):
        """Ray does not promise to start the first runs first."""
        saved = "grid/*/*/*/*/checkpoints/*0/progress.json"
        wait_until(lambda: len({file.parents[2] for file in self.root.glob(saved)}) >= count)

    def assert_as_plain(self, seeds):
        with self.sweep(f"--seeds={','.join(map(str, seeds))}", workdir="plain") as plain:
            assert self.finish(plain)[0] == 0
        for seed in seeds:
            runs.assert_identical(self.run(seed), self.run(seed, "plain"))


def wait_until(condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def workers_of(process):
    def is_worker(child):
        with contextlib.suppress(psutil.Error):
            return "mitjax.sweeps" in child.cmdline()

    return list(filter(is_worker, process.children(recursive=True)))


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def kill_tree(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
