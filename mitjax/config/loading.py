"""From `configs/NAME.py:PRESET` and its overrides to a valid config."""

import runpy
from collections.abc import Collection, Mapping
from pathlib import Path

from ml_collections import ConfigDict

from mitjax.config.defaults import default_config, flatten
from mitjax.config.overrides import apply_override
from mitjax.config.user_code import Function, running
from mitjax.config.validation import apply_preset, validate
from mitjax.errors import UserError, unknown
from mitjax.files import user_path
from mitjax.models.architectures import ARCHITECTURES

_NAME_FIELD = "{name}"


def split_spec(spec: str) -> tuple[str, str]:
    """The file and the preset, which may be empty."""
    name, colon, preset = spec.rpartition(":")
    return (spec, "") if not colon or preset.endswith(".py") else (name, preset)


def load_config(spec: str, overrides: Mapping[str, str] | None = None) -> ConfigDict:
    name, preset = split_spec(spec)
    file = _find_file(name)
    config = _run_file(file, preset)
    for key, text in (overrides or {}).items():
        apply_override(config, key, text)
    if config.model.pretrained:
        _defer_to_weights(config, overrides or {})
    if config.model.function:
        _locate_function(config.model, file.parent)
    validate(config)
    apply_preset(config.method)
    return config


def _defer_to_weights(config: ConfigDict, overridden: Collection[str]) -> None:
    """Clears the keys that the weights imply, unless they were chosen with those weights in mind."""
    model, values, defaults = config.model, flatten(config), flatten(default_config())
    implied = {"model.name", "model.width", "model.stem", "data.mean", "data.std"}
    if "model.pretrained" not in overridden:
        implied = {key for key in implied if values[key] == defaults[key]}
    if _NAME_FIELD in model.pretrained:
        model.pretrained = model.pretrained.replace(_NAME_FIELD, str(model.name))
        implied -= {"model.name"} if "model.pretrained" in overridden else {"model.name", "model.width"}
    for key in implied.difference(overridden):
        apply_override(config, key, "None")


def _locate_function(model: ConfigDict, config_folder: Path) -> None:
    function = Function.parse(model.function).located([Path(), config_folder])
    model.function = str(function)
    if model.name in (None, *ARCHITECTURES):
        model.name = function.name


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
    if not isinstance(given, ConfigDict) or not flatten(given).keys() >= flatten(default_config()).keys():
        raise UserError(
            f"{file} must define get_config(preset), "
            "which returns mitjax.default_config(preset) with its changes."
        )
    return given
