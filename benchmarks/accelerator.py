"""Checks mitjax on the device at hand, and times it beside PyTorch. Each result is printed as it comes.

It replays the authors' training steps, stops and resumes a run, and times ERM and MIT-A in bfloat16. On a GPU
it does so with and without `one_cuda_graph`. On a CPU all is small, and shows only that the script works.
"""

import argparse
import concurrent.futures
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from training_speed import OURS, Job, alternate, describe_device

ROOT = Path(__file__).resolve().parents[1]
METHODS = ("erm", "mit_a")
# "cuda_graph" is channels-last and compiled, with the whole step and its optimiser in one CUDA graph.
PEERS = {"cpu": ["channels_last"], "gpu": ["cuda_graph"], "tpu": []}
LEAST_SPEED_UP, MOST_TIMES_ERM = 1.5, 1.8
# A TPU has no float64, and three steps of training amplify float32's rounding.
TOLERANCES = {"float64": 1e-6, "float32": 2e-2}

# bfloat16 has three digits, and the two ways round at different places.
ATTENTION_TOLERANCE = 3e-2

Row = tuple[str, str, bool]


class Workload(NamedTuple):
    pixels: int
    batch_size: int
    width: int
    steps: int


WORKLOADS = {
    "resnet18": Workload(32, 128, 64, 117),
    "resnet50": Workload(64, 128, 64, 64),
    "vit": Workload(224, 64, 384, 20),
}
ON_A_CPU = {
    "resnet18": Workload(32, 16, 8, 2),
    "resnet50": Workload(64, 4, 4, 2),
    "vit": Workload(32, 4, 48, 2),
}


def _replay(index: str, dtype: str, one_graph: str) -> dict[str, float]:
    import jax

    from mitjax.training.devices import Devices

    sys.path.insert(0, str(ROOT))
    from tests.training import reference

    jax.config.update("jax_enable_x64", dtype == "float64")
    jax.config.update("jax_default_matmul_precision", "highest")
    devices = Devices(jax.local_devices()[:1])
    options = devices.step_options(one_graph == "True")
    return reference.deviations(reference.CASES[int(index)], devices, dtype, options)


def _attend() -> float:
    """How far a transformer's gradients with this device's attention are from those with the plain one."""
    import jax
    from flax import nnx

    from mitjax.models.layers import Tunable, Tuning
    from mitjax.models.vit import VisionTransformer
    from mitjax.training.devices import Devices

    images, found = np.random.default_rng(0).normal(size=(4, 224, 224, 3)).astype("f"), []
    for tuning in (Tuning(), Devices().tuning):
        shape = "depth=1,heads=2,patch=16,grid=14"
        model = VisionTransformer("vit", 0, width=128, transformer=shape, dtype="bfloat16")
        model.set_attributes(Tunable, tuning=tuning)
        gradients = nnx.jit(nnx.grad(lambda model: jax.numpy.sin(model(images)).sum()))(model)
        layers = (gradients["blocks"][0][name] for name in ("query", "key", "value"))
        found.append([np.asarray(layer["kernel"][...]) for layer in layers])
    errors = [
        np.linalg.norm(ours - plain) / np.linalg.norm(plain) for plain, ours in zip(*found, strict=True)
    ]
    return float(np.max(errors))


def _train(workdir: str, stop_after_epoch: str, one_graph: str) -> None:
    import mitjax

    def on_epoch(line: dict[str, Any]) -> None:
        if line["epoch"] == int(stop_after_epoch):
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    changes = {"num_epochs": 4, "model.width": 8, "one_cuda_graph": one_graph == "True"}
    with contextlib.suppress(KeyboardInterrupt):
        mitjax.train(mitjax.load_config("configs/digits.py:mit_a", changes), workdir, on_epoch=on_epoch)


def _in_new_process(*arguments: object, xla_flags: str = "") -> Any:
    settings = {"XLA_FLAGS": f"{os.environ.get('XLA_FLAGS', '')} {xla_flags}".strip()}
    settings["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    command = [sys.executable, __file__, "--job", *map(str, arguments)]
    ended = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(ended.stderr[-2000:])
    return json.loads(ended.stdout)


def check_reference(index: int, case: dict[str, Any], dtype: str, one_graph: bool) -> Row:
    error = np.max(list(_in_new_process("replay", index, dtype, one_graph).values()))
    title = f"The authors' steps: {case['backbone']}, {case['method']}, {dtype}{', one graph' * one_graph}"
    return title, f"largest error {error:.1e}", error <= TOLERANCES[dtype]


def check_attention() -> Row:
    error = _in_new_process("attend")
    return "Fused attention", f"gradients differ by {error:.1e}", error <= ATTENTION_TOLERANCE


def check_resume(processes: int, one_graph: bool) -> Row:
    """Against a run that is never stopped, and that is not one graph."""

    def logits(workdir: Path, one_graph: bool, *stops: int) -> np.ndarray:
        for epoch in stops:
            assert not (workdir / "results.json").exists(), "The run did not stop."
            # Without this flag, two runs on a GPU differ even if neither is stopped.
            _in_new_process("train", workdir, epoch, one_graph, xla_flags="--xla_gpu_deterministic_ops=true")
        return np.load(workdir / "logits.npz")["test_logits"]

    with (
        tempfile.TemporaryDirectory() as scratch,
        concurrent.futures.ThreadPoolExecutor(processes) as threads,
    ):
        whole = threads.submit(logits, Path(scratch, "whole"), False, 0)
        resumed = threads.submit(logits, Path(scratch, "resumed"), one_graph, 2, 0)
        difference = np.abs(whole.result() - resumed.result()).max()
    title = f"A run that is stopped and resumed{', one graph' * one_graph}"
    return title, f"logits differ by {difference:.1e}", difference == 0


def print_checks(platform: str) -> bool:
    cases = json.loads((ROOT / "tests/training/reference_steps.json").read_text())["cases"]
    chosen = [(n, case) for n, case in enumerate(cases) if platform != "cpu" or case["method"] == "mit_a"]
    dtype = "float32" if platform == "tpu" else "float64"
    # A TPU serves one process at a time.
    processes = 1 if platform == "tpu" else os.cpu_count() or 1
    print("| Check | Result | Passed |\n|---|---|---|", flush=True)
    with concurrent.futures.ThreadPoolExecutor(processes) as threads:
        checks = [threads.submit(check_attention)] if platform == "gpu" else []
        for one_graph in (False, True)[: 1 + (platform == "gpu")]:
            checks.append(threads.submit(check_resume, processes, one_graph))
            checks += [threads.submit(check_reference, *each, dtype, one_graph) for each in chosen]
        passed = []
        for check in concurrent.futures.as_completed(checks):
            if error := check.exception():
                print(error, file=sys.stderr)
            title, result, is_good = ("A check that crashed", "see above", False) if error else check.result()
            print(f"| {title} | {result} | {'yes' if is_good else 'NO'} |", flush=True)
            passed.append(is_good)
    return all(passed)


def print_times(platform: str, model: str, peers: list[str], rounds: int) -> bool:
    # A transformer has no convolution, so it is one graph in any case.
    ours = OURS if platform == "gpu" and model != "vit" else OURS[:1]
    sizes = (ON_A_CPU if platform == "cpu" else WORKLOADS)[model]
    print(f"\n{model} of width {sizes.width}, {sizes.pixels} pixels, batch {sizes.batch_size}\n", flush=True)
    jobs = [
        Job(engine, method, model, *sizes, "bfloat16") for engine in (*ours, *peers) for method in METHODS
    ]
    groups = [[job] for job in jobs] if platform == "tpu" else [jobs]
    times = {
        (job.engine, job.method): 1000 * np.array([turn["seconds"] for turn in turns[1:]]) / sizes.steps
        for group in groups
        for job, turns in alternate(group, rounds, compile_together=True).items()
    }

    def ratio(first: tuple[str, str], second: tuple[str, str]) -> str:
        return f"{np.median(times[first] / times[second]):.2f}" if {first, second} <= times.keys() else ""

    print("| Engine | Method | Milliseconds a step | Speed ÷ PyTorch's | Time ÷ own ERM's |")
    print("|---|---|--:|--:|--:|")
    for key, found in times.items():
        engine, method = key
        name = engine if engine in ours else f"PyTorch, {engine}"
        spread = "{:.2f} ({:.2f}–{:.2f})".format(*np.percentile(found, [50, 25, 75]))
        timed_peers = [(peer, method) for peer in peers if (peer, method) in times]
        best = min(timed_peers, key=lambda peer: np.median(times[peer]), default=("", method))
        print(
            f"| {name} | {method} | {spread} | {ratio(best, key)} | {ratio(key, (engine, 'erm'))} |",
            flush=True,
        )
    return len(times) == len(jobs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("checks", "times"))
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=("channels_last", "compiled", "cuda_graph"),
        help="PyTorch's modes (default: its best on this device, if it is installed)",
    )
    parser.add_argument("--rounds", type=int, default=5, help="timed turns for each contender (default: 5)")
    parser.add_argument("--job", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        job, *arguments = options.job
        print(json.dumps({"replay": _replay, "attend": _attend, "train": _train}[job](*arguments)))
        return 0

    start, device = time.monotonic(), describe_device()
    platform = device["platform"]
    print(f"{device['kind']}\n", flush=True)
    passed = [options.only == "times" or print_checks(platform)]
    if options.only != "checks":
        usual = PEERS[platform] if importlib.util.find_spec("torch") else []
        peers = usual if options.peers is None else options.peers
        print(
            f"\nMedians and quartiles, in bfloat16. On a GPU, MIT-A's target is {LEAST_SPEED_UP} times "
            f"PyTorch's speed, in at most {MOST_TIMES_ERM} times our ERM's time."
        )
        passed += [print_times(platform, model, peers, options.rounds) for model in options.models]
    print(f"\nDone in {time.monotonic() - start:.0f} s.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
