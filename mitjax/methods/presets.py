"""The named methods. The first eleven are the columns of the paper's tables."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mitjax.config.defaults import FRACTION, NON_NEGATIVE, Rule, is_option
from mitjax.config.options import Option
from mitjax.errors import UserError, unknown
from mitjax.methods import baselines, mit, mixup, rivals
from mitjax.methods.interface import Method, Setting


class Preset(NamedTuple):
    """A method and the defaults of its config keys. None marks a key that the method does not read.

    Users could name their own presets as the rivals are named before mitjax had those. So our rivals have
    an `origin`, which is part of a run's identity, and a user's preset of the same name has none.
    """

    build: Callable[[Setting], Method]
    alpha: float | None = None
    margin: float | None = None
    smoothing: float | None = None
    options: Mapping[str, Option] = {}
    origin: str | None = None

    def defaults(self) -> dict[str, Any]:
        shared = {key: getattr(self, key) for key in METHOD_KEYS}
        return shared | {name: option.default for name, option in self.options.items()}


def _rival(build: Callable[[Setting], Method], alpha: float | None = None, **options: Option) -> Preset:
    return Preset(build, alpha, options=options, origin="mitjax")


METHOD_KEYS = ("alpha", "margin", "smoothing")
_STAGES = Rule(
    lambda stages: 0 < len(stages) == len(set(stages)) and min(stages) >= 0,
    "the numbers of one or more different stages, counted from 0",
)

BUILT_IN_PRESETS = {
    "erm": Preset(baselines.erm),
    "mixup_0.1": Preset(mixup.mixup, alpha=0.1),
    "mixup_0.5": Preset(mixup.mixup, alpha=0.5),
    "mixup_1.0": Preset(mixup.mixup, alpha=1.0),
    "mixup_dt": Preset(mixup.data_transformation, alpha=1.0),
    "mixup_to": Preset(mixup.targets_only, alpha=1.0),
    "mixup_sc": Preset(mixup.same_class, alpha=1.0),
    "mixup_io": Preset(mixup.inputs_only, alpha=1.0),
    "mit_a_no_margin": Preset(mit.mit_a, alpha=1.0, margin=0.0),
    "mit_l": Preset(mit.mit_l, alpha=1.0, margin=0.5),
    "mit_a": Preset(mit.mit_a, alpha=1.0, margin=0.5),
    "label_smoothing": Preset(baselines.erm, smoothing=0.1),
    "mit_a_paired": Preset(mit.mit_a_paired, alpha=1.0, margin=0.5),
    "cutmix": _rival(rivals.cutmix, alpha=1.0, probability=Option(0.5, float, rule=FRACTION)),
    "manifold_mixup": _rival(
        rivals.manifold_mixup, alpha=2.0, mix_before=Option(None, int, is_tuple=True, rule=_STAGES)
    ),
    "regmixup": _rival(rivals.regmixup, alpha=20.0, eta=Option(1.0, float, rule=NON_NEGATIVE)),
    "focal": _rival(rivals.focal, gamma=Option(3.0, float, rule=NON_NEGATIVE)),
}
PAPER_PRESETS = tuple(BUILT_IN_PRESETS)[:11]
PRESETS = dict(BUILT_IN_PRESETS)


def register_preset(
    name: str,
    build: Callable[[Setting], Method],
    *,
    alpha: float | None = None,
    margin: float | None = None,
    smoothing: float | None = None,
    **options: Any,
) -> None:
    """Adds a method under a name of your own, for `--config=FILE.py:NAME`. Call it in that file.

    The keywords are the defaults of the `method` keys that `build` reads from its `Setting`. Any further
    keyword declares an option of its default's type: with `gamma=2.0`, there are `--config.method.gamma` and
    `setting.gamma`. A preset named cutmix, manifold_mixup, regmixup or focal takes the place of mitjax's.
    """
    is_taken = name in BUILT_IN_PRESETS and not BUILT_IN_PRESETS[name].origin
    if is_taken or not re.fullmatch(r"\w[\w.-]*", name):
        raise UserError(
            f"A preset cannot be named {name!r}. Use letters, digits, _ . and -, and no name of mitjax's own."
        )
    alpha, margin, smoothing = (None if x is None else float(x) for x in (alpha, margin, smoothing))
    declared = {key: _declared(key, default) for key, default in options.items()}
    PRESETS[name] = Preset(build, alpha, margin, smoothing, declared)


def find_preset(name: str) -> Preset:
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return PRESETS[name]


def own_method(name: str) -> Callable[[Setting], Method] | None:
    """The function that a user registered under this name, if any."""
    return None if PRESETS[name] is BUILT_IN_PRESETS.get(name) else PRESETS[name].build


def _declared(name: str, default: Any) -> Option:
    if not is_option(f"method.{name}") or name in (field.name for field in dataclasses.fields(Setting)):
        raise UserError(f"An option cannot be named {name!r}, which mitjax uses. Give it another name.")
    if (option := Option.like(default)) is None:
        raise UserError(
            f"The option {name} cannot have the default {default!r}. "
            "Give a finite number, text, True or False, a tuple of those, or None."
        )
    return option
