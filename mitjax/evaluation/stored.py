"""The evaluations that a run keeps in its folder. Each is a new file, and none is ever changed."""

import datetime
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from mitjax import console
from mitjax.buckets import names_in
from mitjax.errors import UserError
from mitjax.runs.folder import EVALUATIONS, RunFolder, results_fingerprint

FORMAT_VERSION = 1


def add(folder: RunFolder, result: Mapping[str, Any]) -> None:
    # A run's folder gets shared, and where it once lay is no part of it.
    content = {key: value for key, value in result.items() if key != "runs"}
    content |= {"format_version": FORMAT_VERSION, "run": results_fingerprint(folder.read_results())}
    name = f"{hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]}.json"
    content["created"] = datetime.datetime.now(datetime.UTC).isoformat()
    try:
        (folder.path / EVALUATIONS).mkdir(exist_ok=True)
        if name not in names_in(folder.path / EVALUATIONS):
            folder.write(f"{EVALUATIONS}/{name}", json.dumps(content, allow_nan=False).encode())
    except Exception as error:  # A bucket's refusals are not all OSErrors.
        console.warn(f"The figures are not kept in {folder}, so `report` will not show them ({error}).")


def names(folder: RunFolder) -> list[str]:
    """From the run's folder."""
    try:
        found = names_in(folder.path / EVALUATIONS) if folder.holds(EVALUATIONS) else []
    except NotADirectoryError:
        return []
    except OSError as error:
        raise UserError(f"Cannot list {EVALUATIONS} in {folder} ({error}). Check its permissions.") from error
    return sorted(f"{EVALUATIONS}/{name}" for name in found if name.endswith(".json") and name[0] != ".")


def read(folder: RunFolder, name: str, results: Mapping[str, Any]) -> dict[str, Any]:
    try:
        content = json.loads((folder.path / name).read_bytes())
        is_newer, run = content["format_version"] > FORMAT_VERSION, content.get("run")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{name} is damaged ({error!r}). Delete it, and evaluate again.") from error
    if is_newer:
        raise UserError(f"{name} has format version {content['format_version']}. Upgrade mitjax.")
    if run != results_fingerprint(results):
        raise UserError(f"{name} is of another model than the folder's. Delete it, and evaluate again.")
    return content
