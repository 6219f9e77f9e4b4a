"""A run as an ONNX model, from pixels to calibrated probabilities. It is checked before it is written."""

import functools
import json
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import onnx
import onnxruntime
from PIL import Image

from mitjax.data.augmentation import Preprocessing
from mitjax.errors import RunError, UserError, is_out_of_memory
from mitjax.export.graph import Graph, tensor
from mitjax.export.network import description, float32_network
from mitjax.export.translation import translate
from mitjax.outputs import Output
from mitjax.predictions.fitted_calibrator import FittedCalibrator
from mitjax.runs.trained import Run
from mitjax.training.step import make_classify
from mitjax.version import __version__

INPUT, TOLERANCE = "images", 1e-4
CHECKED_BATCHES = (1, 2, 13)

# Protocol buffers end at 2 GiB. This leaves room for the nodes.
_MAX_WEIGHT_BYTES = 2 * 10**9
_REFERENCE_BATCH = 8


class Check(NamedTuple):
    """The largest differences in a probability: from the float32 network, and from `load_run`."""

    outputs: list[str]
    from_float32: float
    from_run: float


def write(out: Output, run: Run) -> Check:
    config, (skeleton, weights) = run.stored.config, float32_network(run)
    preprocessing = Preprocessing.from_config(config.data)
    classify = make_classify(skeleton, preprocessing)
    content = _model(run, functools.partial(classify, weights)).SerializeToString()

    images = _trial_images(run.image_size, preprocessing)
    outputs = _served(content, images)
    served = exact = _probabilities(run, run.logits, images)
    if config.dtype != "float32":
        exact = _probabilities(run, functools.partial(jax.jit(classify), weights), images)
    _compare(outputs, exact, run.calibrator, is_own_model=bool(config.model.function))
    out.write(content)
    return Check(list(outputs), *(_gap(outputs["probabilities"], each) for each in (exact, served)))


def _model(run: Run, classify: Callable[[jax.Array], jax.Array]) -> onnx.ModelProto:
    graph = Graph(INPUT, (run.image_size, run.image_size, 3), np.uint8)
    pixels = tensor(graph.cast(INPUT, np.float32), jax.ShapeDtypeStruct(graph.input.shape, np.float32))
    (logits,) = translate(graph, classify, pixels)

    policy = run.calibrator.policy
    rules = _rules(run.calibrator)

    def decide(logits: jax.Array) -> list[jax.Array]:
        probabilities = run.calibrator(logits.astype(float))
        return [probabilities, *(rule(probabilities) for rule in rules.values())]

    # A threshold may lie nearer to 1 than float32 can tell, and isotonic curves are steep.
    with jax.enable_x64(bool(rules) or policy.method == "isotonic"):
        probabilities, *decisions = translate(graph, decide, logits)
    graph.add_output("probabilities", probabilities, np.float32)
    for name, decision in zip(rules, decisions, strict=True):
        graph.add_output(name, decision, np.bool_)

    if graph.num_bytes() > _MAX_WEIGHT_BYTES:
        raise UserError(
            f"The weights take {graph.num_bytes() / 10**9:.1f} GB, and one ONNX file holds 2 GB. "
            "Train a smaller model, or serve this one with mitjax.load_run."
        )
    model = graph.model(producer_name="mitjax", producer_version=__version__)
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in description(run).items()})
    return model


def _rules(calibrator: FittedCalibrator) -> dict[str, Callable]:
    """The outputs that follow from the probabilities."""
    rules: dict[str, Callable] = {}
    if sets := calibrator.policy.set_rule:
        rules["sets"] = sets.sets
    if accept := calibrator.policy.accept_rule:
        rules["accepted"] = lambda probabilities: accept.accepts(probabilities.max(axis=1))
    return rules


def _trial_images(size: int, preprocessing: Preprocessing) -> np.ndarray:
    """Coarse to fine patterns, in the data's range. On plain noise, most models give a flat 0 or 1."""
    rng, images = np.random.default_rng(0), []
    for cells in np.geomspace(2, size, sum(CHECKED_BATCHES)).astype(int):
        shades = rng.normal(size=(cells, cells, 1)) + rng.normal(0, 0.4, (cells, cells, 3))
        pixels = 255 * (preprocessing.mean + rng.uniform(0.3, 1.2) * shades * preprocessing.std)
        pattern = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        images.append(np.asarray(pattern.resize((size, size), Image.Resampling.BICUBIC)))
    return np.stack(images)


def _served(content: bytes, images: np.ndarray) -> dict[str, np.ndarray]:
    batches = np.split(images, np.cumsum(CHECKED_BATCHES)[:-1])
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        results = [session.run(None, {INPUT: batch}) for batch in batches]
    except Exception as error:  # Its errors share no narrower type.
        if is_out_of_memory(error):
            raise
        raise RunError(
            f"ONNX Runtime cannot run the exported model, so nothing was written: {error}\n"
            "Upgrade onnxruntime, or serve the run with mitjax.load_run."
        ) from error
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(np.concatenate, zip(*results, strict=True)), strict=True))


def _probabilities(run: Run, logits_of: Callable, images: np.ndarray) -> np.ndarray:
    # An accelerator would multiply with only three digits.
    with jax.default_matmul_precision("highest"):
        logits = [logits_of(batch) for batch in np.split(images, len(images) // _REFERENCE_BATCH)]
    return run.calibrator.decide(np.concatenate(logits)).probabilities


def _compare(
    outputs: dict[str, np.ndarray], expected: np.ndarray, calibrator: FittedCalibrator, is_own_model: bool
) -> None:
    if not (gap := _gap(outputs["probabilities"], expected)) <= TOLERANCE:
        causes = (
            "\nCheck that, in evaluation mode, the model draws no random numbers, treats each image apart "
            "from the rest of its batch, and takes its type from its `dtype` argument."
        )
        raise RunError(
            f"The probabilities from ONNX Runtime differ from the run's by {gap:.1e}, where {TOLERANCE:.0e} "
            f"is allowed, so nothing was written. mitjax.load_run can serve the run.{causes * is_own_model}"
        )
    for name, rule in _rules(calibrator).items():
        surely, possibly = rule(expected - TOLERANCE), rule(expected + TOLERANCE)
        if (surely & ~outputs[name]).any() or (outputs[name] & ~possibly).any():
            raise RunError(f"The output `{name}` from ONNX Runtime is not the run's, so nothing was written.")


def _gap(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.abs(found - expected).max())
