"""From `configs/NAME.py:PRESET` and the flags `--config.KEY=VALUE` to a config that can still be edited.

The flags of ml-collections would read `--config.flag False` as true and ignore `config.x=2`.
"""

import os
import re
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from mitjax.config.defaults import Config, check_key, flatten, is_option, type_of, with_defaults
from mitjax.config.user_code import running
from mitjax.errors import UserError, unknown
from mitjax.files import user_path

_PREFIX = "--config."
BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    tuple: "numbers such as 0.5,0.75",
}


class Origin(NamedTuple):
    """The folder of a config's file, and the values that the file gave to keys that no flag has set."""

    folder: Path
    values: Mapping[str, Any]


class LoadedConfig(Config):
    """A config that knows its file, so that an edit in Python means the same as a flag."""

    origin: Origin

    @classmethod
    def of(cls, config: ConfigDict, origin: Origin) -> "LoadedConfig":
        loaded = cls(config).lock()
        object.__setattr__(loaded, "origin", origin)
        return loaded

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        object.__setattr__(self, "origin", state["origin"])  # ConfigDict would leave it out of a copy.


def load_config(spec: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Runs a config file, given as `FILE.py` or `FILE.py:PRESET`. The configs of mitjax are always found.

    `overrides` are read as the flags `--config.KEY=VALUE` are. Keys that follow from the preset, the weights
    or the data stay None until training starts, so no edit leaves a stale value behind.
    """
    name, preset = split_spec(os.fspath(spec))
    file, overrides = _find_file(name), overrides or {}
    config = _run_file(file, preset)
    from_file = {key: value for key, value in flatten(config).items() if key not in overrides}
    for key, value in overrides.items():
        apply_override(config, key, value)
    return LoadedConfig.of(config, Origin(file.parent.absolute(), from_file))


def split_spec(spec: str) -> tuple[str, str]:
    """The file and the preset, which may be empty."""
    name, colon, preset = spec.rpartition(":")
    return (spec, "") if not colon or preset.endswith(".py") else (name, preset)


def _find_file(name: str) -> Path:
    """Looks where `name` points, then among the configs that come with the package."""
    given = user_path(name)
    if given.is_file():
        return given
    package = Path(__file__).parents[1]
    # A wheel holds the configs inside the package; a checkout, beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    shipped = {f"configs/{file.name}": file for file in sorted(folder.glob("*.py"))}
    if given.as_posix() in shipped:
        return shipped[given.as_posix()]
    neighbours = [] if given.parent == Path() else sorted(map(str, given.parent.glob("*.py")))
    raise unknown("config file", name, dict.fromkeys([*neighbours, *shipped]))


def _run_file(file: Path, preset: str) -> ConfigDict:
    with running(file):
        get_config = runpy.run_path(str(file)).get("get_config")
        given = get_config and (get_config(preset) if preset else get_config())
    if not isinstance(given, ConfigDict):
        raise UserError(
            f"{file} must define get_config(preset), "
            "which returns mitjax.default_config(preset) with its changes."
        )
    return with_defaults(flatten(given))


class FlagText(str):
    """The value of an option as it was typed. It is read once the option's type is known."""


def split_overrides(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Separates the overrides, as {key: text}, from the other arguments."""
    overrides, others, pending = {}, [], list(arguments)
    while pending:
        argument = pending.pop(0)
        if not argument.startswith(_PREFIX):
            others.append(argument)
            continue
        key, equals, text = argument.removeprefix(_PREFIX).partition("=")
        if not equals:
            if not pending or pending[0].startswith("--"):
                raise UserError(f"{argument} has no value. Write {argument}=VALUE.")
            text = pending.pop(0)
        overrides[key] = text
    return overrides, others


def apply_override(config: ConfigDict, key: str, value: Any) -> None:
    check_key(key)
    if is_option(key):
        config.update_from_flattened_dict({key: FlagText(value) if isinstance(value, str) else value})
        return
    kind, text = type_of(key), str(value)
    try:
        config.update_from_flattened_dict({key: _parse(text, kind)})
    except (ValueError, KeyError) as error:
        raise UserError(f"{key} cannot be {text!r}. Give {_EXPECTED.get(kind, kind.__name__)}.") from error


def split_list(text: str) -> list[str]:
    return [part for part in re.split(r"[\s,()\[\]]+", text) if part]


def _parse(text: str, kind: type) -> Any:
    if text.lower() in ("none", "null"):
        return None
    if kind is bool:
        return BOOLEANS[text.lower()]
    if kind is tuple:
        return tuple(map(float, split_list(text)))
    return kind(text)
