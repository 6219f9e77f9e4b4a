"""Compile one training step for GPUs or TPUs, without data, chips or a network, and report its cost."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mitjax import console
from mitjax.commands.common import make_parser
from mitjax.commands.config_flags import parse_with_config
from mitjax.errors import UserError
from mitjax.exit_status import exit_status


def _format(plan: Mapping[str, Any]) -> str:
    def gibibytes(key: str) -> str:
        return "unknown" if plan[key] is None else f"{plan[key] / 2**30:.3g} GiB"

    def run(hours: float | None) -> str:
        if hours is None:
            return "unknown; give the number of images as --config.data.train_limit, and --config.num_epochs"
        return f"{hours:.3g} hours for {plan['steps']:,} steps, without the traffic between chips"

    verdict = "it fits" if plan["fits"] else "it does not fit; lower batch_size or use more chips"
    images = f", and {gibibytes('image_bytes')} of images," if plan["image_bytes"] else ""
    rows = {
        "Chips": f"{plan['topology']}: {plan['devices']} in all, in {plan['dtype']}",
        "Batch per chip": f"{plan['pairs_per_device']} images or pairs",
        "Peak memory per chip": (
            f"{gibibytes('bytes_per_device')}{images} of {gibibytes('memory_per_device')} usable: {verdict}"
        ),
    }
    if plan["flops_per_device"]:
        rows["Work per chip"] = f"{plan['flops_per_device'] / 1e9:.4g} GFLOP a step"
        exchanges = [
            f"{x['count']} × {kind}, {x['bytes'] / 2**20:.1f} MiB" for kind, x in plan["collectives"].items()
        ]
        rows["Collectives"] = "; ".join(exchanges) or "none"
    if plan["kernels"]:
        rows["Launches"] = f"{plan['launches']:,} from the host, for {plan['kernels']:,} kernels"
        rows["Bytes moved"] = f"{plan['bytes_moved'] / 1e9:.3g} GB a step"
        rows["Floor for a step"] = f"{1000 * plan['floor_step_seconds']:.3g} ms, at the card's peak rates"
        rows["Floor for the run"] = f"{run(plan['floor_hours'])}. Expect it to take longer"
    if plan["estimated_cycles"]:
        rows["Estimated step"] = f"{plan['estimated_cycles'] / 1e6:.3g} million cycles"
        rows["Estimated run"] = run(plan["estimated_hours"])
    return "\n".join(f"{name:<22}{value}" for name, value in rows.items()) + "\n\nCompiled, not run."


def _plan(argv: Sequence[str] | None) -> None:
    example = "mitjax plan --config=configs/tinyimagenet.py:mit_a --topology=h100"
    parser = make_parser("plan", __doc__, example)
    parser.add_argument("--topology", metavar="CHIPS", help="such as h100, a100:8, l4, v5e:4x4 or v4:2x2x2")
    parser.add_argument("--classes", type=int, metavar="N", help="the number of classes in your own data")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parse_with_config(parser, argv)
    if arguments.topology is None:
        raise UserError("No chips were named. Add --topology=h100 or --topology=v5e:4x4, for example.")

    import jax

    # Before anything touches a device: with a chip's compiler installed, JAX would look for real chips.
    jax.config.update("jax_platforms", "cpu")
    from mitjax.config.loader import load_config
    from mitjax.planning.plans import plan

    config = load_config(arguments.config, arguments.overrides)
    result = plan(config, arguments.topology, arguments.classes)
    for warning in result["warnings"]:
        console.warn(warning)
    print(json.dumps(result, indent=2) if arguments.json else _format(result))


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status(lambda: _plan(argv))
