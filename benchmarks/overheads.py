"""Measures what surrounds the step: the input path, starting up, memory over time, and a TPU's cycles.

python benchmarks/overheads.py input start memory
python benchmarks/overheads.py tpu    # needs the tpu extra, but no chip
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np


def input_path() -> None:
    """Reads and transfers the pairs of MIT-A from a file of Tiny-ImageNet's size."""
    import jax
    import workload

    from mitjax.training.devices import Devices
    from mitjax.training.trainer import Trainer

    config = workload.recipe("mit_a", 64, steps_per_call=1)
    trainer = Trainer(config, workload.random_images(100_000, 64), Devices())
    speeds, calls = [], trainer.feeder.inputs_from(0)
    for _ in range(5):
        start = time.perf_counter()
        for _, inputs in itertools.islice(calls, trainer.steps_per_epoch):
            jax.block_until_ready(inputs)
        speeds.append(trainer.steps_per_epoch * config.batch_size / (time.perf_counter() - start))
    print("Input path: {:,.0f} images/s ({:,.0f} to {:,.0f})".format(*np.percentile(speeds, [50, 0, 100])))


def start() -> None:
    with tempfile.TemporaryDirectory() as cache:
        first, second = (_in_new_process("first_step", XDG_CACHE_HOME=cache) for _ in range(2))
    for clock, cold in first.items():
        print(f"Start, {clock}: {cold:.1f} s, then {second[clock]:.1f} s: {second[clock] / cold:.2f}")


def first_step() -> None:
    launched = time.perf_counter()
    import workload

    import mitjax.runs.experiment  # noqa: F401  (all that the command imports)
    from mitjax.training import process
    from mitjax.training.devices import Devices
    from mitjax.training.trainer import Trainer

    process.step_on_main_thread()
    process.use_compilation_cache()
    trainer = Trainer(
        workload.recipe("mit_a", 32, steps_per_call=1), workload.random_images(128, 32), Devices()
    )
    called = time.perf_counter()
    trainer.lower_step().compile()
    ready = time.perf_counter()
    print(json.dumps({"from launch": ready - launched, "tracing and compiling": ready - called}))


def memory() -> None:
    peaks = _in_new_process("many_epochs")
    print(", ".join(f"{peak / 1e6:,.0f} MB after {epochs} epochs" for epochs, peak in peaks.items()))


def many_epochs() -> None:
    import workload

    peaks: list[int] = []
    config = workload.recipe("mit_a", 32, num_epochs=20)
    workload.train(config, 1, 32, lambda: peaks.append(workload.peak_resident_bytes()))
    print(json.dumps({2: peaks[2], 20: peaks[20]}))


def tpu() -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    import workload
    from mitjax.planning.plan import plan

    cycles = {}
    for method in ("erm", "mit_a"):
        cycles[method] = plan(workload.recipe(method, 32, dtype="bfloat16"), "v5e:1x1")["estimated_cycles"]
        print(
            f"{method}: {cycles[method]:,} cycles, {cycles[method] / cycles['erm']:.2f} of ERM's", flush=True
        )


def _in_new_process(name: str, **settings: str) -> dict[str, float]:
    return json.loads(subprocess.check_output([sys.executable, __file__, name], env=os.environ | settings))


if __name__ == "__main__":
    measures = {"input": input_path, "start": start, "memory": memory, "tpu": tpu}
    measures |= {"first_step": first_step, "many_epochs": many_epochs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measures", nargs="+", choices=measures)
    for name in parser.parse_args().measures:
        measures[name]()
