"""The grid of a sweep. Each of its cells is one run: a valid config and a folder."""

import contextlib
import copy
import hashlib
import itertools
import re
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from mitjax import console
from mitjax.buckets import names_in
from mitjax.config.defaults import flatten, validate
from mitjax.config.loader import apply_override, load_config, split_spec
from mitjax.config.user_code import Function
from mitjax.errors import UserError
from mitjax.methods.presets import BUILT_IN_PRESETS, PAPER_PRESETS
from mitjax.runs.final_config import checked
from mitjax.runs.folder import RunFolder
from mitjax.runs.identity import CODE_KEYS, code_in

_FLAGS = {"model.name": "--backbones", "method.name": "--methods", "seed": "--seeds"}
_METHOD_GROUPS = {"paper": PAPER_PRESETS, "all": tuple(BUILT_IN_PRESETS)}
_LONGEST_NAME = 200

Axes = dict[str, list[str]]


class Cell(NamedTuple):
    name: str  # its path below the sweep's folder
    workdir: str
    config: ConfigDict

    @property
    def model(self) -> str:
        """The same for cells that differ only in their seed, and so can share a compilation."""
        return self.name.rpartition("/")[0]


class ConfigFile(NamedTuple):
    """A cell brings its own config. A worker runs the file only for what it registers, such as presets."""

    path: str
    presets: Sequence[str]

    def run(self) -> None:
        for preset in self.presets:
            load_config(f"{self.path}:{preset}")


class Grid(NamedTuple):
    """`spec` is FILE.py:PRESET, and `share` is I/N."""

    spec: str
    overrides: Mapping[str, str]
    axes: Axes
    workdir: str
    share: str = "0/1"

    @property
    def config_file(self) -> ConfigFile:
        file, preset = split_spec(self.spec)
        return ConfigFile(file, self.axes.get("method.name", [preset]))

    def cells(self) -> list[Cell]:
        """Those of this share. Every cell of the grid is checked."""
        return take_share(_expand(self), self.share)


def parse_axes(backbones: str | None, methods: str | None, varied: Sequence[str], seeds: str | None) -> Axes:
    """{config key: its values, as typed}."""
    given = [
        (key, text) for key, text in zip(_FLAGS, (backbones, methods, seeds), strict=True) if text is not None
    ]
    for entry in varied:
        key, equals, text = entry.partition("=")
        if not equals:
            raise UserError(f"--vary {entry} has no values. Write it as --vary method.alpha=0.5,1.")
        given.append((key.removeprefix("config."), text))
    axes: Axes = {}
    for key, text in given:
        values = [value.strip() for value in re.split(r",(?![^(\[]*[)\]])", text)]
        if key in axes:
            raise UserError(f"{key} is swept twice. Give all of its values in one list.")
        if not all(values):
            raise UserError(f"{_FLAGS.get(key, f'--vary {key}')}={text} has an empty value. Write it as A,B.")
        groups = _METHOD_GROUPS if key == "method.name" else {}
        axes[key] = [member for value in values for member in groups.get(value, [value])]
    return axes


@console.each_warning_once()
def _expand(grid: Grid) -> list[Cell]:
    """The seeds of a model come in a row."""
    (file, methods), overrides, axes = grid.config_file, grid.overrides, grid.axes
    for key in axes:
        if key in overrides:
            raise UserError(f"{key} is both swept and set by --config.{key}. Drop one of the two.")
    varied = {key: values for key, values in axes.items() if key not in _FLAGS}
    cells: dict[str, Cell] = {}
    root = grid.workdir.rstrip("/")
    for backbone, method in itertools.product(axes.get("model.name", [""]), methods):
        shared = {**overrides, "model.name": backbone} if backbone else dict(overrides)
        plain: dict[str, Any] = {}
        with contextlib.suppress(UserError):  # It may be valid only with a varied key.
            plain = flatten(checked(load_config(f"{file}:{method}", shared))) if varied else {}
        for texts in itertools.product(*varied.values()):
            model = checked(load_config(f"{file}:{method}", shared | dict(zip(varied, texts, strict=True))))
            # A value that changes nothing is not in the name, so ERM runs once in a sweep over α.
            values = {key: flatten(model).get(key, ...) for key in varied}
            changes = {key: value for key, value in values.items() if value != plain.get(key, ...)}
            folder = _name(PurePath(file).stem, model, changes)
            if _holds_other_code(f"{root}/{folder}", code := _code_of(model)):
                # A report marks the versions of code by the same digits.
                folder += f",code={'-'.join(fingerprint[:8] for fingerprint in code.values())}"
            for seed in axes.get("seed", [str(model.seed)]):
                config = copy.deepcopy(model)
                apply_override(config, "seed", seed)
                validate(config)
                name = f"{folder}/seed{config.seed}"
                cells.setdefault(name, Cell(name, f"{root}/{name}", config))
    return list(cells.values())


def _code_of(config: ConfigDict) -> dict[str, str]:
    values = flatten(config)
    code = {key: values[key] for key in CODE_KEYS if values[key]}
    if config.model.function:
        with contextlib.suppress(OSError):  # Training will name the missing file.
            code["model"] = Function.parse(config.model.function).fingerprint()
    return code


def _holds_other_code(path: str, code: Mapping[str, str]) -> bool:
    """Whether any seed in that folder was trained before an edit. New seeds must not join it."""
    with contextlib.suppress(OSError, UserError):  # The cell's own run will say what is wrong there.
        for name in names_in(RunFolder(path).path) if code else ():
            if name.startswith("seed") and (folder := RunFolder(f"{path}/{name}")).holds_run():
                found, stored = code_in(folder), flatten(folder.read_config())
                if stored.get("model.function"):  # The hash of any pretrained weights follows the code's.
                    found["model"] = stored["model.fingerprint"].partition("+")[0]
                if any(found.get(key, ours) != ours for key, ours in code.items()):
                    return True
    return False


def take_share(cells: Sequence[Cell], share: str) -> list[Cell]:
    """Deals the cells out like cards. Seeds stay together, unless that would leave a share empty."""
    match = re.fullmatch(r"(\d+)/(\d+)", share)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--share={share} is no share. Of four, they are 0/4, 1/4, 2/4 and 3/4.")
    index, count = int(match[1]), int(match[2])
    models = [list(seeds) for _, seeds in itertools.groupby(cells, lambda cell: cell.model)]
    if len(models) < count:
        return list(cells[index::count])
    return [cell for seeds in models[index::count] for cell in seeds]


def _name(recipe: str, config: ConfigDict, changes: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        if value is ...:  # A model's option that is at its default.
            return "default"
        return "_".join(map(str, value)) if isinstance(value, tuple) else str(value)

    def safe(part: str) -> str:
        part = re.sub(r"^\.", "%2E", urllib.parse.quote(part, safe="=,"))
        if len(part) <= _LONGEST_NAME:
            return part
        return f"{part[:_LONGEST_NAME]}-{hashlib.sha256(part.encode()).hexdigest()[:8]}"

    method = ",".join([config.method.name, *(f"{key}={text(changes[key])}" for key in sorted(changes))])
    return "/".join(map(safe, [recipe, config.model.name or "pretrained", method]))
