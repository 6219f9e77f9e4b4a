"""A tiny real run, in this process or as real processes."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import jax
import numpy as np

from mitjax.config.loader import load_config
from mitjax.runs.experiment import run_experiment
from mitjax.training.devices import Devices
from mitjax.training.process import take_over

# 3 epochs of 8 steps. The 21 and 37 rows of validation and test fill no batch evenly.
TINY = {
    "model.width": 2,
    "num_epochs": 3,
    "batch_size": 32,
    "learning_rate": 0.002,
    "checkpoint_every_steps": 5,
    "data.train_limit": 260,
    "data.val_size": 21,
    "data.test_limit": 37,
    "data.flip": True,
    "data.crop_padding": 1,
}


def tiny_config(preset="mit_a", changes=None):
    return load_config(f"configs/digits.py:{preset}", TINY | (changes or {}))


def train(workdir, preset="mit_a", changes=None, devices=1):
    config, hooks = tiny_config(preset, changes), take_over()
    return run_experiment(config, str(workdir), hooks, Devices(jax.devices()[:devices])).results


def flags(workdir, preset="mit_a", changes=None):
    overrides = [f"--config.{key}={value}" for key, value in (TINY | (changes or {})).items()]
    return [
        f"--config=configs/digits.py:{preset}",
        *([f"--workdir={workdir}"] if workdir else []),
        *overrides,
    ]


@contextlib.contextmanager
def started(*commands, devices=1, cwd=None):
    """Starts `mitjax.main` once for each list of flags. Several join over loopback, as hosts."""
    port, processes = free_port(), []
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    }
    try:
        for host, arguments in enumerate(commands):
            joining = [f"--coordinator=127.0.0.1:{port}", f"--num-hosts={len(commands)}", f"--host-id={host}"]
            command = [
                sys.executable,
                "-m",
                "mitjax.main",
                *arguments,
                *(joining if len(commands) > 1 else []),
            ]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            processes.append(subprocess.Popen(command, env=environment, cwd=cwd and cwd[host], **pipes))
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def finish(processes):
    outputs = [process.communicate(timeout=600) for process in processes]
    return [
        subprocess.CompletedProcess(p.args, p.returncode, *o) for p, o in zip(processes, outputs, strict=True)
    ]


def complete(*commands, **options):
    with started(*commands, **options) as processes:
        return finish(processes)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(path, processes):
    while not path.exists():
        assert all(process.poll() is None for process in processes), finish(processes)
        time.sleep(0.002)


def logits(workdir):
    with np.load(workdir / "logits.npz") as saved:
        return np.concatenate([saved["val_logits"], saved["test_logits"]])


def epochs(workdir):
    """metrics.jsonl, without its clocks."""
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in ("seconds", "time")} for line in lines]


def assert_identical(workdir, expected):
    np.testing.assert_array_equal(logits(workdir), logits(expected))
    assert epochs(workdir) == epochs(expected)


def wait_for_a_save(workdir, processes):
    while not any(not name.isdecimal() for name in os.listdir(workdir / "checkpoints")):  # noqa: PTH208
        assert all(process.poll() is None for process in processes), finish(processes)
        time.sleep(0.002)


def snapshot(folder):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")
    }
