"""Every config key: its default, which is the paper's recipe, and its range. See `docs/config.md`."""

import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ml_collections import ConfigDict, FrozenConfigDict
from ml_collections.config_dict import placeholder

from mitjax.errors import UserError, unknown

DEFAULT_PRESET = "mit_a"
OWN_DATA = "custom"
# It cannot be downloaded, so it is read as a user's own data is: from class folders, or from TFDS.
IMAGENET = "imagenet"
# They take a `pathlib.Path` too.
PATH_KEYS = ("data.path", "data.image_folder", "data.cache_dir", "model.pretrained")


class _WithOptions(ConfigDict):
    """A group that takes new keys though it is locked. `options.py` tells how they are checked."""

    def __setitem__(self, key: str, value: Any) -> None:
        if self.is_locked and key not in self:
            with self.unlocked():
                super().__setitem__(key, placeholder(object))
        super().__setitem__(key, value)


class Config(ConfigDict):
    """Lets any dict replace a whole group. ConfigDict would want one of the group's own class."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "optimizer" and hasattr(value, "init"):
            raise UserError(
                "The key optimizer holds a name, which the run's folder can store. Give yours one:\n"
                '  mitjax.register_optimizer("mine", lambda learning_rate: optax.lion(learning_rate))\n'
                '  config.optimizer = "mine"'
            )
        is_group = key in ("method", "model") and isinstance(value, dict | ConfigDict)
        super().__setitem__(
            key, _WithOptions(value) if is_group and not isinstance(value, _WithOptions) else value
        )


def default_config(preset: str = DEFAULT_PRESET) -> ConfigDict:
    """The config that a config file starts from.

    A key that is None is derived after all overrides, from the preset, the data or the hardware.
    """
    return Config(
        {
            "seed": 0,
            "num_epochs": 350,
            "batch_size": 128,
            "optimizer": "sgd",
            "optimizer_fingerprint": placeholder(str),
            "learning_rate": 0.1,
            "head_learning_rate": placeholder(float),
            "schedule": "step",
            "warmup_epochs": 0.0,
            # Fractions of the run, so that they scale with num_epochs.
            "decay_at": (150 / 350, 250 / 350),
            "decay_factor": 0.1,
            "momentum": 0.9,
            "weight_decay": 1e-4,
            "ema": 0.0,
            "dtype": placeholder(str),
            "checkpoint_every_steps": placeholder(int),
            "validate_every_epochs": 1,
            "steps_per_call": placeholder(int),
            "one_cuda_graph": False,
            "data": {
                "name": "digits",
                "path": placeholder(object),
                "file_column": placeholder(str),
                "label_column": placeholder(str),
                "group_column": placeholder(str),
                "image_folder": placeholder(object),
                "tfds_name": placeholder(str),
                "cache_dir": placeholder(object),
                "image_size": placeholder(int),
                "val_size": placeholder(int),
                "folds": 0,
                "train_limit": placeholder(int),
                "test_limit": placeholder(int),
                "split_seed": 0,
                "assume_unseen": False,
                "mean": placeholder(tuple),
                "std": placeholder(tuple),
                "flip": False,
                "crop_padding": 0,
                "min_crop_area": 1.0,
                "balanced": False,
                "stream": False,
            },
            "model": _WithOptions(
                {
                    "name": "resnet18",
                    "width": 64,
                    "stem": "cifar",
                    "transformer": placeholder(str),
                    "pretrained": placeholder(object),
                    "keep_head": placeholder(bool),
                    "freeze": False,
                    "function": placeholder(str),
                    "imports_fingerprint": placeholder(str),
                    "fingerprint": placeholder(str),
                }
            ),
            "method": _WithOptions(
                {
                    "name": preset,
                    "alpha": placeholder(float),
                    "margin": placeholder(float),
                    "smoothing": placeholder(float),
                    "origin": placeholder(str),
                    "fingerprint": placeholder(str),
                }
            ),
        }
    ).lock()


def with_defaults(values: Mapping[str, Any]) -> ConfigDict:
    """A new config from {"data.path": ..., ...}. Refuses unknown keys, and values of the wrong type.

    Options are taken as they are.
    """
    config = default_config()
    for key, value in values.items():
        check_key(key)
        try:
            is_path = key in PATH_KEYS and value is not None
            config.update_from_flattened_dict({key: os.fspath(value) if is_path else value})
        except TypeError as error:
            wanted = "path" if key in PATH_KEYS else type_of(key).__name__
            raise UserError(f"{key} cannot be {value!r}. Give a value of the type {wanted}.") from error
    return config


def is_option(key: str) -> bool:
    """Whether a preset or a user's model could declare this key."""
    group, _, name = key.partition(".")
    is_free = key not in FIXED_KEYS and not hasattr(FrozenConfigDict, name)
    return group in ("method", "model") and is_free and name.isidentifier() and not name.startswith("_")


def check_key(key: str) -> None:
    if key not in FIXED_KEYS and not is_option(key):
        raise unknown("config key", key, [*FIXED_KEYS, "method.OPTION", "model.OPTION"])


def type_of(key: str) -> type:
    group, _, name = key.rpartition(".")
    return (
        str if key in PATH_KEYS else (default_config()[group] if group else default_config()).get_type(name)
    )


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """{"data.path": ..., ...}, with lists as tuples, so that stored and live configs compare equal."""

    def leaves(node: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            if isinstance(value, ConfigDict | Mapping):
                yield from leaves(value, f"{prefix}{key}.")
            else:
                yield prefix + key, tuple(value) if isinstance(value, list) else value

    return dict(leaves(config, ""))


FIXED_KEYS = tuple(flatten(default_config()))


class Rule(NamedTuple):
    accepts: Callable[[Any], bool]
    wanted: str


def _each(rule: Rule, wanted: str, lengths: Collection[int] | None = None) -> Rule:
    def accepts(values: tuple[Any, ...]) -> bool:
        are_numbers = all(isinstance(value, int | float) for value in values)
        return (lengths is None or len(values) in lengths) and are_numbers and all(map(rule.accepts, values))

    return Rule(accepts, wanted)


# NaN fails every comparison, and so every rule.
_POSITIVE = Rule(lambda value: 0 < value < math.inf, "a finite number above 0")
NON_NEGATIVE = Rule(lambda value: 0 <= value < math.inf, "a finite number, 0 or more")
_BELOW_ONE = Rule(lambda value: 0 <= value < 1, "a number in [0, 1)")
FRACTION = Rule(lambda value: 0 <= value <= 1, "a number in [0, 1]")
_EPOCHS = Rule(lambda value: 0 <= value <= 10**6, "a number, 0 or more and at most 1,000,000")
_SEED = Rule(lambda value: 0 <= value < 2**32, "a whole number from 0 to 4294967295")

_RULES = {
    "seed": _SEED,
    "num_epochs": _EPOCHS,
    "batch_size": _POSITIVE,
    "learning_rate": _POSITIVE,
    "head_learning_rate": _POSITIVE,
    "decay_at": _each(FRACTION, "fractions of the run, each in [0, 1]"),
    "decay_factor": FRACTION,
    "momentum": _BELOW_ONE,
    "weight_decay": NON_NEGATIVE,
    "warmup_epochs": _EPOCHS,
    "ema": _BELOW_ONE,
    "checkpoint_every_steps": NON_NEGATIVE,
    "validate_every_epochs": Rule(_POSITIVE.accepts, "a number of epochs, 1 or more"),
    "steps_per_call": Rule(lambda value: 1 <= value <= 1024, "a number of steps from 1 to 1,024"),
    "data.val_size": NON_NEGATIVE,
    "data.folds": Rule(
        lambda value: value == 0 or 2 <= value <= 20, "2 to 20 folds, such as 5, or 0 for none"
    ),
    "data.train_limit": Rule(_POSITIVE.accepts, "a number above 0, or None for all images"),
    "data.test_limit": Rule(_POSITIVE.accepts, "a number above 0, or None for all images"),
    "data.split_seed": _SEED,
    "data.mean": _each(FRACTION, "one number, or one for each of R, G and B, in [0, 1]", (1, 3)),
    "data.std": _each(_POSITIVE, "one number, or one for each of R, G and B, above 0", (1, 3)),
    "data.crop_padding": Rule(
        lambda value: 0 <= value < 4096, "0 or more pixels, and fewer than the image's side"
    ),
    "data.min_crop_area": Rule(lambda value: 0 < value <= 1, "a number in (0, 1]"),
    "data.image_size": Rule(lambda value: 0 < value <= 4096, "a side in pixels, from 1 to 4096"),
    "model.width": _POSITIVE,
    "method.alpha": _POSITIVE,
    "method.margin": _BELOW_ONE,
    "method.smoothing": _BELOW_ONE,
}

_CHOICES = {"dtype": ("float32", "bfloat16"), "model.stem": ("cifar", "imagenet")}

# These keys have a default, but may be None when the data or the weights will supply a value.
_FROM_OWN_DATA = {"num_epochs", "batch_size", "learning_rate", "data.crop_padding", "model.stem"}
_FROM_OWN_DATA |= {"optimizer", "schedule", "warmup_epochs"}
_FROM_WEIGHTS = {"model.name", "model.width", "model.stem"}


def validate(config: ConfigDict) -> None:
    values, defaults = flatten(config), flatten(default_config())
    derivable = _FROM_OWN_DATA if config.data.name == OWN_DATA else set()
    derivable = derivable | _FROM_WEIGHTS if config.model.pretrained else derivable
    for key, value in values.items():
        if value is None:
            if defaults.get(key) is not None and key not in derivable:
                raise UserError(f"{key} cannot be None. Give it a value, such as {defaults[key]!r}.")
        elif key in _RULES and not _RULES[key].accepts(value):
            raise UserError(f"{key} is {value}. Give {_RULES[key].wanted}.")
        elif key in _CHOICES and value not in _CHOICES[key]:
            raise unknown(key, value, _CHOICES[key])
    _check_origins(config.data, config.model)


def _check_origins(data: ConfigDict, model: ConfigDict) -> None:
    origins = (data.path is not None) + (data.tfds_name is not None)
    if data.name not in (OWN_DATA, IMAGENET) and data.tfds_name is not None:
        raise UserError(f"data.tfds_name does not apply to {data.name}. Use --config=configs/custom.py.")
    if origins > 1 or (data.name == OWN_DATA and not origins):
        raise UserError(
            "Name your images in one way: --config.data.path=FOLDER_ARCHIVE_OR_NPZ, "
            "or --config.data.tfds_name=NAME."
        )
    for key in ("file_column", "label_column", "group_column", "image_folder"):
        if data[key] is not None and (data.path is None or data.name not in (OWN_DATA, IMAGENET)):
            raise UserError(
                f"data.{key} is for a table of your own images. "
                "Use --config=configs/custom.py --config.data.path=TABLE, or leave it out."
            )
    for key in ("pretrained", "function"):
        if model[key] == "":
            raise UserError(f"model.{key} is empty. Give it a value, or None.")
