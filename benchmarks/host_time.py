"""Measures the time that Python costs a step, which is what an accelerator would wait for.

python benchmarks/host_time.py idle       # the real loop around a step that computes nothing
python benchmarks/host_time.py command    # the whole command, on a nearly empty model
"""

import argparse
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

# One step to a call, and what an accelerator takes by default.
_COLUMNS = (("mit_a", 1), ("erm", 128), ("mit_a", 128))
_STEPS_PER_EPOCH = 351  # As on CIFAR-10

_NEARLY_EMPTY = """
from flax import nnx
import mitjax

class Tiny(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.first, self.last = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, num_classes, rngs=rngs)

    @property
    def stages(self):
        return [lambda x: nnx.relu(self.first(x.mean((1, 2)))), self.last]

def get_config(preset):
    config = mitjax.default_config(preset)
    config.model.function = f"{__file__}:Tiny"
    config.batch_size, config.learning_rate, config.num_epochs = 4, 0.01, 600
    return config
"""


def _idle_host(model: str, method: str, length: int, port: int, hosts: int, index: int) -> None:
    import jax.numpy as jnp
    import workload

    from mitjax import console
    from mitjax.training import step
    from mitjax.training.clusters import Connection, joined

    def idle(state: step.TrainState, *_: Any) -> tuple[step.TrainState, Any]:
        return state._replace(step=state.step + 1), jnp.float32(0)

    step.make_step = lambda *_: idle
    console.hide_progress()
    # An idle step touches no weight, so only the number of arrays counts, and not their size.
    sizes = {"model.name": model, "model.width": 8, "steps_per_call": length}
    config = workload.recipe(method, 32, num_epochs=3 if length == 1 else 33, **sizes)
    clock: list[float] = []
    with joined(Connection("auto", f"127.0.0.1:{port}", hosts, index) if hosts > 1 else Connection("off")):
        workload.train(config, _STEPS_PER_EPOCH, 32, lambda: clock.append(time.perf_counter()))
        print(1000 * np.diff(clock[1:]).mean() / _STEPS_PER_EPOCH, flush=True)


def _idle_milliseconds(model: str, method: str, length: int, hosts: int) -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    jobs = (json.dumps([model, method, length, port, hosts, index]) for index in range(hosts))
    commands = ([sys.executable, __file__, "idle", "--job", job] for job in jobs)
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    return max(float(worker.communicate()[0]) for worker in workers)


def idle() -> None:
    print("Mean milliseconds a step, at batch 128. MIT-A's include the device's time to draw its λs.\n")
    print("| Network | Hosts |" + "".join(f" {method}, {length} to a call |" for method, length in _COLUMNS))
    print("|---|--:|" + "--:|" * len(_COLUMNS))
    for model, hosts in itertools.product(("resnet18", "resnet152"), (1, 2)):
        cells = " | ".join(f"{_idle_milliseconds(model, *column, hosts):.2f}" for column in _COLUMNS)
        print(f"| {model} | {hosts} | {cells} |", flush=True)


def command() -> None:
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "tiny.py")
        config.write_text(_NEARLY_EMPTY)
        for length in (1, 64):
            flags = [
                f"--config={config}:mit_a",
                f"--config.steps_per_call={length}",
                f"--workdir={scratch}/{length}",
            ]
            start, settings = time.perf_counter(), os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
            subprocess.run(
                [sys.executable, "-m", "mitjax.main", *flags], env=settings, check=True, capture_output=True
            )
            seconds.append(time.perf_counter() - start)
            steps = json.loads(Path(scratch, str(length), "results.json").read_text())["steps"]
            print(
                f"steps_per_call={length}: {seconds[-1]:.1f} s for {steps:,} steps, from launch to exit",
                flush=True,
            )
    print(f"{seconds[0] / seconds[1]:.1f} times as fast")


if __name__ == "__main__":
    measures = {"idle": idle, "command": command}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        _idle_host(*json.loads(options.job))
    else:
        for name in options.measures:
            measures[name]()
