"""A run's network in float32, and the facts that whoever serves it must know."""

import copy
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from mitjax.runs.trained import Run
from mitjax.training import step
from mitjax.version import __version__

FORMAT, FORMAT_VERSION = "mitjax export", 1

_TO_RGB = (
    "Apply the EXIF rotation, multiply 16-bit levels by 255 / {white}, put transparent parts on white and "
    "convert to 8-bit RGB."
)
_STRETCH = (
    "Then stretch the whole image to {size}x{size} pixels with Pillow's bicubic filter, without cropping."
)
_CROP = (
    "Then take the middle square with the side max(round({share} * shorter), min({size}, shorter)), where "
    "shorter is the image's shorter side, as the box of Pillow's bilinear resize to {size}x{size} pixels."
)


def float32_network(run: Run) -> tuple[step.Skeleton, step.Weights]:
    """Few runtimes compute in bfloat16, and none would round just as XLA does."""
    if run.stored.config.dtype == "float32":
        return run.network
    wide = copy.deepcopy(run.stored.config)
    wide.dtype = "float32"
    skeleton, template = step.split_model(run.new_network(wide, len(run.class_names)))
    return skeleton, jax.tree.map(
        lambda weight, like: jnp.asarray(weight, like.dtype), run.network[1], template
    )


def description(run: Run) -> dict[str, Any]:
    """What both formats store beside the weights. Keys that do not apply are left out."""
    policy, share, white = run.calibrator.policy, run.decoding.centre_crop, run.decoding.white_level
    facts = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "mitjax_version": __version__,
        "class_names": run.class_names,
        "image_size": run.image_size,
        "resize": f"{_TO_RGB} {_CROP if share else _STRETCH}".format(
            size=run.image_size, share=share, white=white
        ),
        "white_level": white,
        "decoding": dataclasses.asdict(run.decoding),
        "calibrator": policy.method,
        "warnings": run.warnings,
    }
    if policy.method == "temperature":
        facts["temperature"] = policy.parameters
    if sets := policy.set_rule:
        facts |= {"coverage": sets.coverage, "set_thresholds": sets.thresholds.tolist()}
    if accept := policy.accept_rule:
        facts |= {"max_error": accept.max_error, "threshold": accept.threshold}
    return facts
