"""Times mitjax beside PyTorch, on whatever device is present. `docs/speed.md` has the figures.

Each contender has a process of its own, and they take turns at an epoch, so that all meet the same noise.
"""

import argparse
import concurrent.futures
import contextlib
import importlib.util
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

METHODS = ("erm", "mixup_1.0", "mit_l", "mit_a", "mit_a_paired")
# "compiled" is channels-last with torch.compile. "autocast" is the same in bfloat16, which is quicker on a
# CPU with matrix units for that type. `accelerator.py` adds "cuda_graph".
PEERS = ("eager", "channels_last", "compiled", "autocast")
RESNETS = ("resnet18", "resnet50")
OURS = ("mitjax", "mitjax, one graph")
VIT_S = "depth=12,heads=6,patch=16,grid={grid}"
_MATRIX_SIDE = 4096


class Job(NamedTuple):
    engine: str  # one of OURS, or a mode of PyTorch
    method: str
    model: str
    pixels: int
    batch_size: int
    width: int
    steps: int
    dtype: str = "float32"


def _take_turns(facts: Callable[[], dict[str, Any]]) -> Iterator[None]:
    """Yields when it is this process's turn, and reports on the turn when it is resumed."""
    while sys.stdin.readline():
        start = time.perf_counter()
        yield
        print(json.dumps({"seconds": time.perf_counter() - start, **facts()}), flush=True)
    sys.exit()


def _work_as_mitjax(job: Job) -> None:
    import jax
    import workload

    from mitjax import console
    from mitjax.training import feeding

    prefetch, waits = feeding.prefetch, [0.0]

    def timed_prefetch(*arguments: Any) -> Iterator[Any]:
        batches = prefetch(*arguments)
        while True:
            start, batch = time.perf_counter(), next(batches)
            waits[0] += time.perf_counter() - start
            yield batch

    def facts() -> dict[str, Any]:
        on_device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
        waited, waits[0] = waits[0], 0.0
        return {"peak": on_device or workload.peak_resident_bytes(), "waited": waited}

    feeding.prefetch = timed_prefetch
    console.hide_progress()
    sizes = {"model.name": job.model, "model.width": job.width, "batch_size": job.batch_size}
    sizes["one_cuda_graph"] = job.engine == OURS[1]
    if job.model == "vit":
        sizes["model.transformer"] = VIT_S.format(grid=job.pixels // 16)
    config = workload.recipe(job.method, job.pixels, num_epochs=10_000, dtype=job.dtype, **sizes)
    workload.train(config, job.steps, job.pixels, _take_turns(facts).__next__)


def _work_as_pytorch(job: Job) -> None:
    import torch
    import torch_peer

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if job.model == "vit":
        model = torch_peer.vit(job.width, job.pixels)
    else:
        model = torch_peer.resnet(job.model, "cifar" if job.pixels == 32 else "imagenet", job.width)
    step = torch_peer.make_step(job.method, model, job.pixels, job.batch_size, job.engine, device, job.dtype)
    for _ in _take_turns(lambda: {"peak": torch_peer.peak_bytes(device)}):
        [step() for _ in range(job.steps)][-1].item()


def _describe_device() -> None:
    import jax

    matrix, multiply = jax.numpy.ones((_MATRIX_SIDE,) * 2), jax.jit(jax.numpy.matmul)
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - start)
    peak = jax.local_device_count() * 2 * _MATRIX_SIDE**3 / min(seconds)
    print(json.dumps({"platform": jax.default_backend(), "kind": jax.devices()[0].device_kind, "peak": peak}))


def direct_flops(job: Job) -> float:
    """Per image, forward and backward, as direct convolutions need them. Winograd's need fewer."""
    from mitjax.models.resnet import ARCHITECTURES

    bottleneck, depths = ARCHITECTURES[job.model]
    side, stem = (
        (job.pixels, 27 * job.pixels**2) if job.pixels == 32 else (job.pixels // 4, 147 * job.pixels**2 / 4)
    )
    products, inputs = 0.0, job.width
    for group, depth in enumerate(depths):
        width = job.width * 2**group
        outputs = 4 * width if bottleneck else width
        for position in range(depth):
            before, side = side, side // (2 if group and not position else 1)
            if bottleneck:
                products += before**2 * inputs * width + side**2 * width * (9 * width + outputs)
            else:
                products += side**2 * 9 * width * (inputs + width)
            products += side**2 * inputs * outputs * (inputs != outputs)
            inputs = outputs
    passes = 2 if job.method in ("mit_l", "mit_a") else 1
    return passes * 2 * (3 * products + 2 * stem * job.width)


def describe_device() -> dict[str, Any]:
    """From a process of its own, so that this one leaves the device free."""
    return json.loads(_python("--job", "device").communicate()[0])


def _python(*arguments: str) -> subprocess.Popen[str]:
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command, pipe = [sys.executable, __file__, *arguments], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | settings)


def alternate(
    jobs: list[Job], rounds: int, compile_together: bool = False
) -> dict[Job, list[dict[str, Any]]]:
    """Each job's turns, of which the first compiles. A job that fails is left out."""
    turns: dict[Job, list[dict[str, Any]]] = {job: [] for job in jobs}
    with contextlib.ExitStack() as running:
        workers: dict[Job, Any] = {}

        def take_turn(job: Job) -> None:
            if job not in workers:
                workers[job] = running.enter_context(_python("--job", json.dumps(job)))
            print(file=workers[job].stdin, flush=True)
            if answer := workers[job].stdout.readline():
                turns[job].append(json.loads(answer))
            else:
                print(
                    f"{job.engine} failed on {job.model} with {job.method}, and is left out.", file=sys.stderr
                )
                del turns[job]

        with concurrent.futures.ThreadPoolExecutor(len(jobs) if compile_together else 1) as threads:
            list(threads.map(take_turn, jobs))
        for number in range(rounds):
            for job in list(turns)[:: 1 if number % 2 else -1]:
                take_turn(job)
    return turns


def print_table(turns: dict[Job, list[dict[str, Any]]], peak_flops: float) -> None:
    seconds = {job: np.array([turn["seconds"] for turn in found[1:]]) for job, found in turns.items()}

    def ratio(first: Job, second: Job) -> str:
        if first not in seconds or second not in seconds:
            return ""
        return "{:.2f} ({:.2f}–{:.2f})".format(*np.percentile(seconds[first] / seconds[second], [50, 25, 75]))

    print(
        "| Method | Engine | Images/s | Speed ÷ compiled | Speed ÷ autocast | Speed ÷ compiled MIT-A "
        "| Time ÷ own ERM | Of peak | Input wait | Compile, s | Memory, GB |\n|---|---|" + "--:|" * 9
    )
    for job, found in turns.items():
        speed, low, high = np.percentile(job.steps * job.batch_size / seconds[job], [50, 25, 75])
        peer, waited = job._replace(engine="compiled"), sum(turn.get("waited", 0) for turn in found[1:])
        cells = [
            job.method,
            job.engine,
            f"{speed:.1f} ({low:.1f}–{high:.1f})",
            ratio(peer, job),
            ratio(job._replace(engine="autocast"), job),
            ratio(peer._replace(method="mit_a"), job),
            ratio(job, job._replace(method="erm")),
            f"{speed * direct_flops(job) / peak_flops:.0%}",
            f"{waited / seconds[job].sum():.2%}" if job.engine == "mitjax" else "",
            f"{max(found[0]['seconds'] - np.median(seconds[job]), 0):.0f}",
            f"{found[-1]['peak'] / 1e9:.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument(
        "--best", nargs="*", default=["mit_a"], choices=METHODS, help="to time in all of PyTorch's modes"
    )
    parser.add_argument("--alone", action="store_true", help="leave PyTorch out")
    parser.add_argument("--models", nargs="+", default=RESNETS, choices=RESNETS)
    parser.add_argument("--pixels", nargs="+", type=int, default=[32, 64], choices=[32, 64])
    parser.add_argument("--batch-size", type=int, help="(default: 128, but 32 for ResNet-50 on a CPU)")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--steps", type=int, help="in an epoch (default: 1 on a CPU, else 100)")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job == "device":
        return _describe_device()
    if options.job:
        job = Job(*json.loads(options.job))
        return _work_as_mitjax(job) if job.engine in OURS else _work_as_pytorch(job)

    device = describe_device()
    print(f"{device['kind']}; a large matrix product reaches {device['peak'] / 1e9:,.0f} GFLOP/s.")
    print("Medians, with quartiles in brackets.")
    has_peer = bool(importlib.util.find_spec("torch")) and device["platform"] != "tpu" and not options.alone
    steps = options.steps or (1 if device["platform"] == "cpu" else 100)
    for model, pixels in itertools.product(options.models, options.pixels):
        is_heavy = model != "resnet18" and device["platform"] == "cpu"
        batch_size = options.batch_size or (32 if is_heavy else 128)
        # All at once would not fit in memory.
        tables = [(("mitjax", "compiled")[: 1 + has_peer], options.methods)]
        tables += [(("mitjax", *PEERS), [method]) for method in options.best if has_peer]
        for engines, methods in tables:
            sizes = model, pixels, batch_size, options.width, steps
            jobs = [Job(engine, method, *sizes) for engine in engines for method in methods]
            # A TPU serves one process at a time.
            groups = [[job] for job in jobs] if device["platform"] == "tpu" else [jobs]
            turns = {
                job: found for group in groups for job, found in alternate(group, options.rounds).items()
            }
            print(f"\n{model}, width {options.width}, {pixels} pixels, batch {batch_size}\n")
            print_table(turns, device["peak"])


if __name__ == "__main__":
    main()
