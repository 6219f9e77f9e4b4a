"""Options: keys below `method` and `model` that a preset or a user's model declares for itself.

Which options exist, and their types, depend on other keys. So they are checked only once every edit is made.
"""

import ast
import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mitjax.config.defaults import FIXED_KEYS, Rule, flatten, is_option
from mitjax.config.loader import BOOLEANS, FlagText, split_list
from mitjax.errors import UserError, unknown

_SINGLE_TYPES: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
}
_SEQUENCES = {"tuple", "Tuple", "list", "List", "Sequence"}


class Option(NamedTuple):
    """One value of the type `kind`, or a tuple of them. The kind `object` allows each of `_SINGLE_TYPES`."""

    default: Any
    kind: type
    is_tuple: bool = False
    rule: Rule | None = None
    takes_none: bool = False

    @classmethod
    def like(cls, default: Any, annotation: str = "") -> "Option | None":
        """The option of this default's type, or None if config.json could not hold such a value."""
        try:
            default = default if default is None else cls(None, object).converted(default)
        except (TypeError, ValueError):
            return None
        words = set(re.findall(r"\w+", annotation))
        is_tuple = isinstance(default, tuple) or (default is None and bool(words & _SEQUENCES))
        found = {type(each) for each in (default if isinstance(default, tuple) else [default])}
        kinds = {kind for kind in _SINGLE_TYPES if kind in found or kind.__name__ in words}
        kind = float if kinds == {int, float} else kinds.pop() if len(kinds) == 1 else object
        return cls(default, kind, is_tuple, takes_none=bool(words & {"None", "Optional"}))

    def checked(self, key: str, given: Any) -> Any:
        """The value in its one stored form. None stands for the default, unless the option `takes_none`."""
        try:
            value = self._parsed(given) if isinstance(given, FlagText) else given
            if value is None:
                return None if self.takes_none else self.default
            value = self.converted(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise UserError(f"{key} cannot be {given!r}. Give {self._wanted()}.") from error
        if self.rule and not self.rule.accepts(value):
            raise UserError(f"{key} is {value}. Give {self.rule.wanted}.")
        return value

    def converted(self, value: Any) -> Any:
        is_sequence = isinstance(value, tuple | list)
        if is_sequence and (self.is_tuple or self.kind is object):
            return tuple(_single(each, self.kind) for each in value)
        return (_single(value, self.kind),) if self.is_tuple else _single(value, self.kind)

    def _parsed(self, text: str) -> Any:
        # To an option that takes text, "none" is a likely choice.
        if text == "None" or (self.kind is not str and text.lower() in ("none", "null")):
            return None
        if self.is_tuple:
            return [_read(each.strip("'\""), self.kind) for each in split_list(text)]
        return _read(str(text), self.kind)

    def _wanted(self) -> str:
        single = _SINGLE_TYPES.get(self.kind, "a number, text, true or false")
        wanted = f"a list, in which each value is {single}" if self.is_tuple else single
        return wanted if self.default is None else f"{wanted}, as its default is: {self.default!r}"


def options_of(config: Mapping[str, Any], group: str) -> dict[str, Any]:
    """{name: value} for the options that a config sets below `group`."""
    values = flatten({group: config[group]})
    return {key.partition(".")[2]: value for key, value in values.items() if is_option(key)}


def unknown_option(group: str, name: str, declared: Mapping[str, Option]) -> UserError:
    fixed = [key for key in FIXED_KEYS if key.startswith(f"{group}.")]
    return unknown("config key", f"{group}.{name}", [*(f"{group}.{each}" for each in declared), *fixed])


def _read(text: str, kind: type) -> Any:
    if kind is str:
        return text
    if kind is bool or text.lower() in ("true", "false"):
        return BOOLEANS.get(text.lower(), text)
    if kind is not object:
        return kind(text)
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def _single(value: Any, kind: type) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is int and kind is float:
        value = float(value)
    if type(value) not in (_SINGLE_TYPES if kind is object else [kind]):
        raise TypeError(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(value)
    return value
