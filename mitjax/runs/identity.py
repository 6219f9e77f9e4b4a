"""A run's identity: its config and its data's fingerprint, without paths or checkpoint frequency."""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from mitjax import console
from mitjax.config.defaults import default_config, flatten, is_option
from mitjax.data.splits import Dataset
from mitjax.errors import UserError
from mitjax.run_files import ASSUMED_CODE
from mitjax.runs.folder import RunFolder

# They say how a run is made, and not what it is.
PACING_KEYS = ("checkpoint_every_steps", "validate_every_epochs", "steps_per_call", "one_cuda_graph")
# Nor do paths. Weights and code count by `model.fingerprint`.
INCIDENTAL_KEYS = frozenset(
    {"format_version", *PACING_KEYS, "data.path", "data.cache_dir", "model.pretrained", "model.function"}
    | {"data.image_folder", "data.file_column", "data.label_column", "data.group_column"}
    | {"data.assume_unseen"}
)
# The releases did not record these.
CODE_KEYS = ("method.fingerprint", "optimizer_fingerprint", "model.imports_fingerprint")
TITLES = {
    "data_summary.fingerprint": "the data (its fingerprint)",
    "model.fingerprint": "the content of model.pretrained or model.function (its fingerprint)",
    "method.fingerprint": "the code of your method (its fingerprint)",
    "optimizer_fingerprint": "the code of your optimiser (its fingerprint)",
    "model.imports_fingerprint": "the files that your model imports (their fingerprint)",
    "method.origin": "whose preset it is (None: your own)",
}
_NOT_SET = "not set"


def identity(config: Mapping[str, Any]) -> dict[str, Any]:
    """Takes a config, with or without the `data_summary` of config.json.

    A key that was added after a run was stored counts as its default.
    """
    values = flatten(default_config()) | flatten(config)
    return {
        key: value
        for key, value in values.items()
        if key not in INCIDENTAL_KEYS
        and (not key.startswith("data_summary.") or key.endswith(".fingerprint"))
    }


def describe(config: ConfigDict, dataset: Dataset) -> dict[str, Any]:
    """The content of config.json: enough to rebuild the model without the data."""
    summary = {
        "fingerprint": dataset.fingerprint,
        "image_shape": list(dataset.image_shape),
        "class_names": list(dataset.class_names),
        "decoding": dataset.decoding.to_json(),
    }
    return config.to_dict() | {"data_summary": summary}


def default_workdir(description: Mapping[str, Any]) -> str:
    """That of a released run, if there is one whose code may be this."""
    values = identity(description)
    if any(map(values.get, CODE_KEYS)):
        released = RunFolder(_workdir(values | dict.fromkeys(CODE_KEYS)))
        if released.holds_run() and all(code == values[key] for key, code in code_in(released).items()):
            return str(released)
    return _workdir(values)


def code_in(folder: RunFolder) -> dict[str, str]:
    """The fingerprints of the user's code in that run, where they are known."""
    values = flatten(folder.read_config()) | (
        folder.read_json(ASSUMED_CODE) if folder.holds(ASSUMED_CODE) else {}
    )
    return {key: values[key] for key in CODE_KEYS if values.get(key)}


def assume_code(folder: RunFolder, description: Mapping[str, Any]) -> None:
    """A released run is taken to have the code with which it is first met, so that later edits are noticed.

    That stays out of its identity, so a report never averages it with runs whose code is known.
    """
    code = {key: value for key, value in identity(description).items() if key in CODE_KEYS and value}
    if code and folder.holds_run() and not code_in(folder):
        console.warn(
            f"An earlier mitjax began the run in {folder}, and kept no record of the code of your method, "
            "your optimiser or your model's imports. If you have edited that since, give another --workdir."
        )
        with contextlib.suppress(OSError):  # A finished run may be read-only.
            folder.write_json(ASSUMED_CODE, code)


def _workdir(values: Mapping[str, Any]) -> str:
    """Hashes only what differs from the defaults, so that a new config key moves no run."""
    defaults = flatten(default_config())
    changed = {key: value for key, value in values.items() if is_option(key) or value != defaults.get(key)}
    digest = hashlib.sha256(json.dumps(changed, sort_keys=True).encode()).hexdigest()[:8]
    name = "-".join(values[key] for key in ("data.name", "model.name", "method.name"))
    return "runs/" + re.sub(r"[^\w.-]", "_", f"{name}-seed{values['seed']}-{digest}")


def inspect_folder(folder: RunFolder, description: Mapping[str, Any], is_complete: bool = True) -> bool:
    """Refuses a folder that is not this run's, without writing to it. Returns whether the run is finished.

    Unless `is_complete`, keys that are yet to be derived are skipped.
    """
    if not folder.holds_run():
        folder.check_free()
        return False
    stored, wanted = identity(folder.read_config()), identity(description)
    stored |= {key: wanted[key] for key in CODE_KEYS} | code_in(folder)
    options = dict.fromkeys(filter(is_option, stored | wanted), _NOT_SET)
    stored, wanted = options | stored, options | wanted
    # These are final before any data is read, so None is their value.
    final = {key for key in wanted if key in options or key.startswith("method.")}
    differences = [
        f"  {TITLES.get(key, key)}: {stored.get(key)} there, {value} here"
        for key, value in wanted.items()
        if stored.get(key) != value and (is_complete or value is not None or key in final)
    ]
    if differences:
        remedy = "Give another --workdir, or repeat that run's own settings and data to resume it."
        raise UserError("\n".join([f"{folder} holds a different run:", *differences, remedy]))
    return folder.is_finished()
