"""Every config key, with the paper's recipe as its default. `docs/config.md` explains each."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict, FrozenConfigDict
from ml_collections.config_dict import placeholder

from mitjax.errors import UserError, unknown

DEFAULT_PRESET = "mit_a"
OWN_DATA = "custom"
# It cannot be downloaded, so it is read as a user's own data is: from class folders, or from TFDS.
IMAGENET = "imagenet"
# They take a `pathlib.Path` too.
PATH_KEYS = ("data.path", "data.cache_dir", "model.pretrained")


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
                "tfds_name": placeholder(str),
                "cache_dir": placeholder(object),
                "image_size": placeholder(int),
                "val_size": placeholder(int),
                "train_limit": placeholder(int),
                "test_limit": placeholder(int),
                "split_seed": 0,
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
