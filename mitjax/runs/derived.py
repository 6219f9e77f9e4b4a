"""Fills in the keys that follow from the model and the data, once every edit is made."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from mitjax import console
from mitjax.config.defaults import OWN_DATA, flatten
from mitjax.config.recipe import choose_batch_size, choose_recipe
from mitjax.config.user_code import Function
from mitjax.data.splits import Dataset
from mitjax.errors import UserError
from mitjax.models import hub, user_models
from mitjax.models.pretrained import read_weights
from mitjax.runs.checking import IMPLIED_BY_WEIGHTS

# One grey level, for a channel that never varies.
_LEAST_STD = 1 / 255


def derive_from_model(config: ConfigDict, resumed: Mapping[str, Any] | None = None) -> None:
    """Checks `model.pretrained` or `model.function`, and fills in what it implies. It needs no data.

    `resumed` is the stored config of a run with a checkpoint, which no longer needs its first weights.
    """
    model = config.model
    if model.function:
        function = Function.parse(model.function)
        user_models.load(function)
        _set_fingerprint(model, function.fingerprint())
    elif model.pretrained:
        stored = flatten(resumed or {})
        if stored.get("model.pretrained") == model.pretrained and not hub.is_local(model.pretrained):
            _fill(config, {key: stored[key] for key in (*IMPLIED_BY_WEIGHTS, "model.fingerprint")})
            return
        weights = read_weights(model.pretrained)
        implied = (*weights.network().values(), weights.mean, weights.std)
        chosen = _fill(config, dict(zip(IMPLIED_BY_WEIGHTS, implied, strict=True)))
        weights.check(model.name, model.width, model.stem)
        _set_fingerprint(model, weights.fingerprint())
        _announce("the weights", chosen)


def derive_from_data(config: ConfigDict, dataset: Dataset) -> None:
    data, size, count = config.data, dataset.image_shape[0], len(dataset.train)
    data.val_size = len(dataset.val)
    choices: dict[str, Any] = {"data.image_size": size}
    if data.mean is None or data.std is None:
        mean, std = dataset.train.channel_statistics()
        choices["data.mean"] = tuple(mean.round(4).tolist())
        choices["data.std"] = tuple(std.clip(_LEAST_STD).round(4).tolist())
    batch_size = config.batch_size or choose_batch_size(count)
    chosen = _fill(config, choices | choose_recipe(count, batch_size, size, bool(config.model.pretrained)))
    if config.model.function:
        chosen.pop("model.stem", None)
    if data.name == OWN_DATA:
        _announce("the data", chosen)


def _fill(config: ConfigDict, choices: Mapping[str, Any]) -> dict[str, Any]:
    """Sets those keys that are None, and returns them."""
    values = flatten(config)
    chosen = {key: value for key, value in choices.items() if values[key] is None}
    config.update_from_flattened_dict(chosen)
    return chosen


def _set_fingerprint(model: ConfigDict, found: str) -> None:
    if model.fingerprint not in (None, found):
        raise UserError(
            f"{model.pretrained or model.function} has the fingerprint {found}, not {model.fingerprint}. "
            "Give the file that you pinned, or leave model.fingerprint out."
        )
    model.fingerprint = found


def _announce(origin: str, chosen: Mapping[str, Any]) -> None:
    def text(value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)

    if chosen:
        flags = "".join(f"\n  --config.{key}={text(value)}" for key, value in chosen.items())
        console.status(f"Chosen from {origin}; each can be overridden:{flags}")
