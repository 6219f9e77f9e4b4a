"""A run as an ONNX model, from pixels to calibrated probabilities. It is checked before it is written."""

import functools
import json
import math
import runpy
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from PIL import ExifTags, Image

from mitjax.calibration.policy import Policy
from mitjax.data.augmentation import Preprocessing
from mitjax.data.image_list import ImageList
from mitjax.errors import RunError, UserError, is_out_of_memory
from mitjax.export import script
from mitjax.export.graph import Graph, tensor
from mitjax.export.network import description, float32_network
from mitjax.export.server import INPUT
from mitjax.export.translation import translate
from mitjax.outputs import Output
from mitjax.predictions.fitted_calibrator import Decisions
from mitjax.runs.trained import Run
from mitjax.training.step import make_classify
from mitjax.version import __version__

TOLERANCE = 1e-4
CHECKED_BATCHES = (1, 2, 13)

# Protocol buffers end at 2 GiB. This leaves room for the nodes.
_MAX_WEIGHT_BYTES = 2 * 10**9
_REFERENCE_BATCH = 8


class Check(NamedTuple):
    """The largest differences in a probability: from the float32 network, and from `load_run`."""

    outputs: list[str]
    from_float32: float
    from_run: float


def write(out: Output, run: Run, script_out: Output | None = None) -> Check:
    """The check runs the serving script on image files, whether or not that script is to be written."""
    config, (skeleton, weights) = run.stored.config, float32_network(run)
    preprocessing = Preprocessing.from_config(config.data)
    classify = make_classify(skeleton, preprocessing)
    content = _model(run, functools.partial(classify, weights)).SerializeToString()

    with tempfile.TemporaryDirectory(prefix="mitjax-") as scratch:
        files = _trial_files(Path(scratch), run, preprocessing)
        found = _served(Path(scratch), content, files)
        images = ImageList.of_files(files).pixels(range(len(files)), run.image_size, run.decoding)
    own = exact = _probabilities(run, run.logits, images)
    if config.dtype != "float32":
        exact = _probabilities(run, functools.partial(jax.jit(classify), weights), images)
    _compare(found, exact, run.calibrator.policy, is_own_model=bool(config.model.function))
    out.write(content)
    if script_out:
        script_out.write(script.text(script_out.target, out.target).encode())
    outputs = [name for name, value in found._asdict().items() if value is not None]
    return Check(outputs, *(_gap(found.probabilities, each) for each in (exact, own)))


def _model(run: Run, classify: Callable[[jax.Array], jax.Array]) -> onnx.ModelProto:
    graph = Graph(INPUT, (run.image_size, run.image_size, 3), np.uint8)
    pixels = tensor(graph.cast(INPUT, np.float32), jax.ShapeDtypeStruct(graph.input.shape, np.float32))
    (logits,) = translate(graph, classify, pixels)

    decisions = _decisions(run.calibrator.policy)
    results = translate(graph, lambda logits: [each(logits) for each in decisions.values()], logits)
    for name, result in zip(decisions, results, strict=True):
        graph.add_output(name, result, result.dtype)

    if graph.num_bytes() > _MAX_WEIGHT_BYTES:
        raise UserError(
            f"The weights take {graph.num_bytes() / 10**9:.1f} GB, and one ONNX file holds 2 GB. "
            "Train a smaller model, or serve this one with mitjax.load_run."
        )
    model = graph.model(producer_name="mitjax", producer_version=__version__)
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in description(run).items()})
    return model


def _decisions(policy: Policy) -> dict[str, Callable[[jax.Array], jax.Array]]:
    """Each output, from the logits. The graph holds what they share only once."""

    def logs(logits: jax.Array) -> jax.Array:
        logits = logits.astype(jnp.float32)
        return policy.log_probabilities(logits - logits.max(axis=1, keepdims=True)).astype(jnp.float32)

    outputs = {"probabilities": lambda logits: jnp.exp(logs(logits))}
    if sets := policy.set_rule:
        outputs["sets"] = lambda logits: _reaches(logs(logits), sets.thresholds)
    if accept := policy.accept_rule:
        threshold = np.array([math.inf if accept.threshold is None else accept.threshold])
        outputs["accepted"] = lambda logits: _reaches(logs(logits), threshold).any(axis=1)
    return outputs


def _reaches(logs: jax.Array, thresholds: np.ndarray) -> jax.Array:
    """Whether each probability reaches its threshold, from its logarithm.

    A threshold may lie nearer to 0 or to 1 than float32 can tell. So a low one is compared as a logarithm,
    and a high one by its distance from 1, which the other classes' probabilities add up to.
    """
    is_most = logs > math.log(0.5)
    doubt = jnp.where(is_most, 0, jnp.exp(logs)).sum(axis=1, keepdims=True)
    with np.errstate(divide="ignore"):
        least, most_doubt = np.log(thresholds.clip(min=0)), np.where(thresholds > 0.5, 1 - thresholds, -1)
    least[thresholds > 0.5] = math.inf
    return (logs >= least.astype(np.float32)) | (is_most & (doubt <= most_doubt.astype(np.float32)))


def _trial_files(folder: Path, run: Run, preprocessing: Preprocessing) -> list[Path]:
    """Coarse to fine patterns in the data's range, saved in each way that a server might get wrong.

    On plain noise, most models give a flat 0 or 1.
    """
    rng, size, files = np.random.default_rng(0), run.image_size, []
    on_its_side = Image.Exif()
    on_its_side[ExifTags.Base.Orientation] = 6
    for number, cells in enumerate(np.geomspace(2, size, sum(CHECKED_BATCHES)).astype(int)):
        shades = rng.normal(size=(cells, cells, 1)) + rng.normal(0, 0.4, (cells, cells, 3))
        pixels = 255 * (preprocessing.mean + rng.uniform(0.3, 1.2) * shades * preprocessing.std)
        kind = ("plain.png", "large.jpg", "transparent.png", "deep.png")[number % 4]
        large = min(3 * size, 2000)  # From thrice the run's size, a JPEG is shrunk as it is decoded.
        sides = (large + size, large + 3) if kind == "large.jpg" else (size + number, size)
        picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize(sides)
        if kind == "transparent.png":
            picture.putalpha(Image.linear_gradient("L").resize(sides).point(lambda level: 128 + level // 2))
        elif kind == "deep.png":
            levels = np.asarray(picture.convert("L")) / 255 * run.decoding.white_level
            picture = Image.fromarray(levels.astype(np.uint16))
        files.append(folder / f"{number}-{kind}")
        picture.save(files[-1], exif=on_its_side if kind == "large.jpg" else b"")
    return files


def _served(folder: Path, content: bytes, files: Sequence[Path]) -> Decisions:
    """What the script makes of the files, with its own copy of the code that reads them."""
    model, program = folder / "model.onnx", folder / "classify.py"
    model.write_bytes(content)
    program.write_bytes(script.text(program, model).encode())
    copied = runpy.run_path(str(program))
    try:
        server = copied["Server"](model)
        ((_, pixels),) = copied["ImageFiles"](files).batches(server.image_size, server.decoding)
        results = list(map(server.decide, np.split(pixels, np.cumsum(CHECKED_BATCHES)[:-1])))
    except Exception as error:  # ONNX Runtime's errors share no narrower type.
        if is_out_of_memory(error):
            raise
        raise RunError(
            f"ONNX Runtime cannot run the exported model, so nothing was written: {error}\n"
            "Upgrade onnxruntime, or serve the run with mitjax.load_run."
        ) from error
    parts = zip(Decisions._fields, zip(*results, strict=True), strict=True)
    return Decisions(**{name: np.concatenate(each) for name, each in parts if each[0] is not None})


def _probabilities(run: Run, logits_of: Callable, images: np.ndarray) -> np.ndarray:
    # An accelerator would multiply with only three digits.
    with jax.default_matmul_precision("highest"):
        logits = [logits_of(batch) for batch in np.split(images, len(images) // _REFERENCE_BATCH)]
    return run.calibrator.decide(np.concatenate(logits)).probabilities


def _compare(found: Decisions, expected: np.ndarray, policy: Policy, is_own_model: bool) -> None:
    if not (gap := _gap(found.probabilities, expected)) <= TOLERANCE:
        causes = (
            "\nCheck that, in evaluation mode, the model draws no random numbers, treats each image apart "
            "from the rest of its batch, and takes its type from its `dtype` argument."
        )
        raise RunError(
            f"The probabilities from ONNX Runtime differ from the run's by {gap:.1e}, where {TOLERANCE:.0e} "
            f"is allowed, so nothing was written. mitjax.load_run can serve the run.{causes * is_own_model}"
        )
    rules = {
        "sets": policy.set_rule and policy.set_rule.sets,
        "accepted": (accept := policy.accept_rule) and (lambda each: accept.accepts(each.max(axis=1))),
    }
    for name, rule in rules.items():
        given = getattr(found, name)
        if rule and ((rule(expected - TOLERANCE) & ~given) | (given & ~rule(expected + TOLERANCE))).any():
            raise RunError(f"The output `{name}` from ONNX Runtime is not the run's, so nothing was written.")


def _gap(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max())
