"""`--config.KEY=VALUE` flags.

The flags of ml-collections would read `--config.flag False` as true and ignore `config.x=2`.
"""

import re
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from mitjax.config.defaults import default_config, flatten, type_of
from mitjax.errors import UserError, unknown

_PREFIX = "--config."
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    tuple: "numbers such as 0.5,0.75",
}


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


def apply_override(config: ConfigDict, key: str, text: str) -> None:
    if key not in (keys := flatten(default_config())):
        raise unknown("config key", key, keys)
    kind = type_of(key)
    try:
        config.update_from_flattened_dict({key: _parse(text, kind)})
    except (ValueError, KeyError) as error:
        raise UserError(f"{key} cannot be {text!r}. Give {_EXPECTED.get(kind, kind.__name__)}.") from error


def _parse(text: str, kind: type) -> Any:
    if text.lower() in ("none", "null"):
        return None
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind is tuple:
        return tuple(float(number) for number in re.split(r"[\s,()\[\]]+", text) if number)
    return kind(text)
