"""A run's weights as a safetensors file, with the `config.json` that describes them beside it."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple

import safetensors.numpy

from mitjax.errors import UserError
from mitjax.export.network import FORMAT, description, float32_network
from mitjax.images.decoding import FULL_WHITE, Decoding
from mitjax.models import hub
from mitjax.models.cards import Classifier
from mitjax.models.catalogue import export_network
from mitjax.outputs import Output, Outputs
from mitjax.runs.ancestry import EXPORTED_RUN, keep_for_export
from mitjax.runs.stored import StoredRun
from mitjax.runs.trained import Run

# The file is in Transformers' form and has no mark of ours, so it is known by holding just these keys.
_PREPROCESSOR_KEYS = frozenset(
    {"image_processor_type", "size", "resample", "do_center_crop", "crop_size", "image_mean", "image_std"}
)


class ExportFiles(NamedTuple):
    weights: Output
    card: Output
    preprocessor: Output


def claim(outputs: Outputs, weights: Output, run: StoredRun) -> ExportFiles:
    """The only descriptions that may be replaced are those of an earlier export to the same name."""
    if function := run.config.model.function:
        raise UserError(
            f"Only mitjax's networks can be written as safetensors, and {run} has its own model, "
            f"{function}. Export it to ONNX: end --out in .onnx."
        )
    card, preprocessor = map(weights.path.with_name, (hub.CARD, hub.PREPROCESSOR))

    def is_our_card(path: Path) -> bool:
        ours = json.loads(path.read_bytes())["mitjax"]
        return (ours["format"], ours["weights"]) == (FORMAT, weights.path.name)

    def is_our_preprocessor(path: Path) -> bool:
        has_one = is_our_card(card) and "model_type" in json.loads(card.read_bytes())
        return has_one and json.loads(path.read_bytes()).keys() == _PREPROCESSOR_KEYS

    return ExportFiles(
        weights,
        outputs.claim(card, is_ours=is_our_card, may_create_folder=True),
        outputs.claim(preprocessor, is_ours=is_our_preprocessor, may_create_folder=True),
    )


def write(files: ExportFiles, run: Run) -> list[str]:
    """Returns what a reader of the files must be warned of."""
    config, (skeleton, weights) = run.stored.config, float32_network(run)
    classifier = Classifier(
        run.class_names, run.image_size, run.decoding.centre_crop, config.data.mean, config.data.std
    )
    layout = export_network(skeleton.for_evaluation(*weights), config, classifier)
    obstacle = _obstacle(run.decoding)
    preprocessor = None if obstacle else layout.preprocessor
    ours = description(run) | {
        "mean": list(config.data.mean),
        "std": list(config.data.std),
        "weights": files.weights.path.name,
        **layout.card.get("mitjax", {}),
        "calibrator_file": json.loads(run.calibrator.to_text()),
    }
    descriptions = {files.card: layout.card | {"mitjax": ours}, files.preprocessor: preprocessor}
    # None of the files changes until all are written.
    with contextlib.ExitStack() as written:
        for file, content in descriptions.items():
            if content:
                stream = written.enter_context(file.open())
                stream.write(json.dumps(content, indent=2).encode() + b"\n")
                stream.flush()
        tensors = safetensors.numpy.save(layout.tensors, {"format": "pt", EXPORTED_RUN: run.stored.origin})
        written.enter_context(files.weights.open()).write(tensors)
    if not preprocessor:  # An earlier export's would describe other weights.
        files.preprocessor.path.unlink(missing_ok=True)
    keep_for_export(run.stored)
    warnings = [layout.warning] if layout.warning else []
    if obstacle:
        outcome = f"So no {hub.PREPROCESSOR} was written. " if layout.preprocessor else ""
        warnings.append(
            f"The run {obstacle}, which neither timm's nor Transformers' preprocessing can do. {outcome}"
            "Prepare images as `mitjax.resize` in config.json says, or export to ONNX with --script."
        )
    return warnings


def _obstacle(decoding: Decoding) -> str | None:
    """What keeps another library from reading even plain images of the run's kind as the run does."""
    if decoding.has_deep_images or decoding.white_level < FULL_WHITE:
        return f"takes {decoding.white_level:,} for white in 16-bit images, and 1 in floating-point ones"
    return "crops large images and leaves small ones whole" if decoding.centre_crop else None
