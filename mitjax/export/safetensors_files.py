"""A run's weights as a safetensors file, with the `config.json` that describes them beside it."""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import safetensors.numpy

from mitjax.config.defaults import flatten
from mitjax.errors import UserError
from mitjax.export.layouts import lay_out
from mitjax.export.network import FORMAT, Network, description
from mitjax.files import atomically
from mitjax.models import hub
from mitjax.models.catalogue import NETWORKS
from mitjax.models.freezing import unwrapped
from mitjax.runs.folder import RunFolder
from mitjax.runs.trained import Run


def check_model(folder: RunFolder) -> None:
    if function := flatten(folder.read_config()).get("model.function"):
        raise UserError(
            f"Only mitjax's networks can be written as safetensors, and {folder} has its own model, "
            f"{function}. Export it to ONNX: end --out in .onnx."
        )


def check_folder_is_free(path: Path) -> None:
    """The only descriptions that may be replaced are those of an earlier export to the same name."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        ours = json.loads(path.with_name(hub.CARD).read_bytes())["mitjax"]
        if (ours["format"], ours["weights"]) == (FORMAT, path.name):
            return
    for file in map(path.with_name, (hub.CARD, hub.PREPROCESSOR)):
        if file.exists():
            raise UserError(
                f"The weights need their own {hub.CARD} beside them, and {file} belongs to something else. "
                "Export into a folder of its own."
            )


def write(path: Path, run: Run, network: Network) -> str | None:
    """Returns what a reader of the files must be warned of."""
    model = network.config.model
    layout = lay_out(unwrapped(network.skeleton.for_evaluation(*network.weights)), run, network.config)
    ours = description(run) | {
        "weights": path.name,
        "model": {key: model[key] for key in ("name", *NETWORKS[model.name].options)},
        **layout.card.get("mitjax", {}),
        "calibrator_file": _calibrator_file(run),
    }
    descriptions = {hub.CARD: layout.card | {"mitjax": ours}, hub.PREPROCESSOR: layout.preprocessor}
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as files:
        for name, content in descriptions.items():
            if content:
                file = files.enter_context(atomically(path.with_name(name)))
                file.write_text(json.dumps(content, indent=2) + "\n")
        file = files.enter_context(atomically(path))
        file.write_bytes(safetensors.numpy.save(layout.tensors, {"format": "pt"}))
    return layout.warning


def _calibrator_file(run: Run) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        run.calibrator.save(file := Path(scratch, "calibrator.json"))
        return json.loads(file.read_bytes())
