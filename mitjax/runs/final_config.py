"""A run's final config: checked, and with the keys that follow from its preset, its weights and its data."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mitjax import console
from mitjax.config import live_code
from mitjax.config.defaults import OWN_DATA, default_config, flatten, validate, with_defaults
from mitjax.config.loader import LoadedConfig, Origin
from mitjax.config.options import options_of, unknown_option
from mitjax.config.recipe import OPTIMIZERS_WITH_RATES
from mitjax.config.user_code import Function
from mitjax.data.catalogue import NAMES
from mitjax.data.splits import Dataset
from mitjax.data.store import SizeRange
from mitjax.errors import UserError, unknown
from mitjax.methods.lambdas import check_lambda_settings
from mitjax.methods.presets import BUILT_IN_PRESETS, METHOD_KEYS, PRESETS, find_preset, own_method
from mitjax.models import hub, user_models
from mitjax.models.catalogue import NETWORKS, check_fits_in_memory, family_of
from mitjax.models.family import Keys
from mitjax.models.pretrained import keys_without_download, read_pretrained
from mitjax.runs.first_weights import SourceRun, is_run
from mitjax.runs.identity import CODE_KEYS, TITLES
from mitjax.training.features import has_fixed_features
from mitjax.training.optimizers import OPTIMIZERS, SCHEDULES, check_optimizer, own_optimizer
from mitjax.training.trainer import fewest_training_images

_NORMALISATION = ("data.mean", "data.std")
_IMPLIED_BY_WEIGHTS = ("model.name", "model.width", "model.stem", "model.transformer", *_NORMALISATION)
_NAME_FIELD = "{name}"
# One grey level, for a channel that never varies.
_LEAST_STD = 1 / 255
_LEAVE_OUT = "Leave out model.name, model.width, model.stem and model.transformer, which the weights imply."


def checked(given: ConfigDict) -> ConfigDict:
    """A valid copy, with the values of its preset. It reads no data or weights, and may be repeated."""
    if not isinstance(given, ConfigDict):
        raise UserError(f"The config is a {type(given).__name__}. Get one from mitjax.load_config.")
    config = with_defaults(values := flatten(given))
    # A config that was built in Python counts as its own file.
    origin = given.origin if isinstance(given, LoadedConfig) else Origin(Path(), values)
    edited = {key for key, value in values.items() if (key, value) not in origin.values.items()}
    if config.model.pretrained:
        _make_way_for_weights(config, edited)
    if config.model.function:
        _locate_function(config.model, origin.folder)
    if config.data.folds:
        if "data.val_size" in edited and origin.values and config.data.val_size is not None:
            console.warn("A run with data.folds does not use data.val_size; ignoring it.")
        config.data.val_size = None
    validate(config)
    _check_names(config)
    check_fits_in_memory(config.model)
    _apply_preset(config.method)
    _settle_method_options(config)
    _settle_model_options(config)
    own_code = own_method(config.method.name), own_optimizer(config.optimizer)
    fingerprints = [live_code.fingerprint(code) if code else None for code in own_code]
    function = config.model.function and Function.parse(config.model.function)
    fingerprints.append(function.imports_fingerprint() if function else None)
    for key, fingerprint in zip(CODE_KEYS, fingerprints, strict=True):
        _set_fingerprint(config, key, fingerprint)
    if config.optimizer:
        check_optimizer(config)
    if origin.values:  # A checked config has been warned about.
        _warn_of_unused_recipe_keys(config, edited)
        if config.model.function:
            _warn_of_unused_model_keys(config, edited)
    return LoadedConfig.of(config, origin._replace(values={}))


def _make_way_for_weights(config: ConfigDict, edited: Collection[str]) -> None:
    """Clears the keys that the weights will fill. Keys that were `edited` after the file ran always stay.

    If the file itself names the weights, the keys that it changed stay too. If it does not, it chose them for
    training from scratch, so they go.
    """
    model, values, defaults = config.model, flatten(config), flatten(default_config())
    cleared = set(_IMPLIED_BY_WEIGHTS).difference(edited)
    if "model.pretrained" not in edited:
        cleared = {key for key in cleared if values[key] == defaults[key]}
    if _NAME_FIELD in model.pretrained:
        model.pretrained = model.pretrained.replace(_NAME_FIELD, str(model.name))
        cleared -= {"model.name"} if "model.pretrained" in edited else {"model.name", "model.width"}
    config.update_from_flattened_dict(dict.fromkeys(cleared))


def _locate_function(model: ConfigDict, config_folder: Path) -> None:
    function = Function.parse(model.function).located([Path(), config_folder])
    model.function = str(function)
    if model.name in (None, *NETWORKS):
        model.name = function.name


def _check_names(config: ConfigDict) -> None:
    tables: dict[str, Collection[str]] = {"data.name": NAMES, "optimizer": OPTIMIZERS}
    tables["schedule"] = SCHEDULES
    if not config.model.function:  # With one, the name only labels the run.
        tables["model.name"] = NETWORKS
    for key, names in tables.items():
        if config[key] not in (None, *names):
            raise unknown(key, config[key], names)


def _apply_preset(method: ConfigDict) -> None:
    """Gives each key of `method` that is unset the preset's value, and clears those that it does not read."""
    preset = find_preset(method.name)
    for key in METHOD_KEYS:
        default = getattr(preset, key)
        if default is None and method[key] is not None:
            console.warn(f"The preset {method.name} does not use method.{key}; ignoring it.")
        if default is None or method[key] is None:
            method[key] = default
    if method.alpha is not None and method.margin is not None:
        check_lambda_settings(method.alpha, method.margin)
    if method.origin not in (None, preset.origin):
        raise UserError(
            f"method.origin is derived from the preset, and is not {method.origin!r}. Leave it out."
        )
    method.origin = preset.origin


def _settle_method_options(config: ConfigDict) -> None:
    """Every option of the preset gets its value. Those of other presets go, so that a sweep can set them."""
    method, given = config.method, options_of(config, "method")
    declared = find_preset(method.name).options
    for name in given.keys() - declared.keys():
        if not any(name in each.options for each in (*PRESETS.values(), *BUILT_IN_PRESETS.values())):
            raise unknown_option("method", name, declared)
        if given[name] is not None:
            console.warn(f"The preset {method.name} does not use method.{name}; ignoring it.")
        with method.unlocked():
            del method[name]
    for name, option in declared.items():
        method[name] = option.checked(f"method.{name}", given.get(name))


def _settle_model_options(config: ConfigDict) -> None:
    """Options at their defaults go: the model's fingerprint stands for those, as it does in older runs."""
    model, given = config.model, options_of(config, "model")
    declared = (
        user_models.declared_options(Function.parse(model.function)) if given and model.function else {}
    )
    for name, value in given.items():
        if name not in declared:
            raise unknown_option("model", name, declared)
        model[name] = declared[name].checked(f"model.{name}", value)
        if model[name] == declared[name].default:
            with model.unlocked():
                del model[name]


def _warn_of_unused_recipe_keys(config: ConfigDict, edited: Collection[str]) -> None:
    unused: dict[str, str] = {}
    if config.optimizer:
        taken = OPTIMIZERS[config.optimizer].options
        unused |= {key: "optimizer" for key in ("momentum", "weight_decay") if key not in taken}
    if config.schedule not in (None, "step"):
        unused |= dict.fromkeys(("decay_at", "decay_factor"), "schedule")
    for key, choice in unused.items():
        if key in edited:
            console.warn(f"{choice}={config[choice]} does not use {key}; ignoring it.")


def _warn_of_unused_model_keys(config: ConfigDict, edited: Collection[str]) -> None:
    """A user's model never gets the keys of mitjax's networks, not even by a parameter of the same name."""
    values, defaults = flatten(config), flatten(default_config())
    chosen = set(edited)
    if "model.function" not in edited:  # Otherwise the file chose its values for another network.
        chosen |= {key for key, default in defaults.items() if values[key] not in (None, default)}
    for name in (name for name in ("width", "stem") if f"model.{name}" in chosen):
        if name in user_models.parameters_of(Function.parse(config.model.function).load()):
            console.warn(
                f"model.{name} is for mitjax's own networks, so your model keeps its default {name}. "
                "Rename that parameter to make it an option."
            )


def derive_from_model(config: ConfigDict, resumed: Mapping[str, Any] | None = None) -> None:
    """Checks `model.pretrained` and `model.function`, and fills in what they imply. It needs no data.

    `resumed` is the stored config of a run with a checkpoint, which no longer needs its first weights.
    """
    model, fingerprints = config.model, []
    if model.function:
        function = Function.parse(model.function)
        user_models.load(function)
        fingerprints.append(function.fingerprint())
    if model.pretrained:
        fingerprints.append(_from_weights(config, flatten(resumed or {})))
    elif model.keep_head is not None:
        raise UserError(
            "model.keep_head needs a finished run as model.pretrained. Give one, or leave it out."
        )
    elif model.freeze and not model.function:
        console.warn("model.freeze without model.pretrained trains a head on a random network.")
    if fingerprints:
        _set_fingerprint(config, "model.fingerprint", "+".join(fingerprints))
    _settle_network(config)


def derive_without_download(config: ConfigDict) -> None:
    """For those who need only the network's shape. Of a name on the Hub, at most the card is fetched."""
    model = config.model
    if not model.pretrained or hub.is_local(model.pretrained) or is_run(model.pretrained):
        return derive_from_model(config)
    _fill(config, _below_model(keys_without_download(model.pretrained, model.name)))
    _settle_network(config)


def image_sizes(config: ConfigDict) -> SizeRange | None:
    """The sides among which a user's own images get theirs, if the network limits them."""
    sides = family_of(config.model).sides(config.model)
    return SizeRange(sides[0], sides[-1], sides.step) if sides else None


def derive_from_data(config: ConfigDict, dataset: Dataset, as_released: bool = False) -> None:
    """`as_released` chooses as the releases did, whose runs must still be found by their commands."""
    model, data, size = config.model, config.data, dataset.image_shape[0]
    family_of(model).check_side(model, size)
    # Whole groups may not add up to the size that was asked for, and the same command must find its run.
    if data.val_size is None or dataset.fingerprint == dataset.source_fingerprint:
        data.val_size = len(dataset.val)
    choices: dict[str, Any] = {"data.image_size": size}
    if data.mean is None or data.std is None:
        mean, std = dataset.train.channel_statistics()
        choices["data.mean"] = tuple(mean.round(4).tolist())
        choices["data.std"] = tuple(std.clip(_LEAST_STD).round(4).tolist())
    if model.pretrained and model.keep_head is None and is_run(model.pretrained):
        choices["model.keep_head"] = SourceRun(model.pretrained).has_classes(dataset.class_names)
    recipe = family_of(model).recipes.choose(model)
    choices |= recipe.choices(config, len(dataset.train), size, fewest_training_images(dataset))
    if has_fixed_features(config) and not as_released:
        choices["data.crop_padding"] = 0  # Without crops, the body runs only once for each image.
    chosen = _fill(config, choices)
    if "learning_rate" in chosen and config.optimizer not in OPTIMIZERS_WITH_RATES:
        console.warn(f"The recipe has no rate for {config.optimizer}, and takes AdamW's. Set learning_rate.")
    if data.name == OWN_DATA:
        _announce(config, f"the data, with the recipe for {recipe.title}; each can be overridden", chosen)


def _from_weights(config: ConfigDict, stored: Mapping[str, Any]) -> str:
    """Returns their fingerprint."""
    source = config.model.pretrained
    is_resumed = stored.get("model.pretrained") == source
    if is_resumed:  # A later version may read the same card better, but the run has learnt with these.
        _fill(config, {key: stored.get(key) for key in _NORMALISATION})
    if not is_resumed or hub.is_local(source):
        try:
            return _from_run(config, SourceRun(source)) if is_run(source) else _from_file(config)
        except UserError:
            if not is_resumed:  # A folder that is half deleted is as good as gone.
                raise
    keys = [*_IMPLIED_BY_WEIGHTS]
    if stored.get("model.keep_head") is not None:
        keys += ["model.keep_head", *["data.image_size"] * (config.data.name == OWN_DATA)]
    _fill(config, {key: stored.get(key) for key in keys})
    return stored["model.fingerprint"].rpartition("+")[2]


def _from_file(config: ConfigDict) -> str:
    model = config.model
    if model.function:
        raise UserError(
            f"With model.function, model.pretrained must be a finished run of that model, and "
            f"{model.pretrained} is no run. Leave it out, and call mitjax.load_pretrained in your function."
        )
    if model.keep_head is not None:
        raise UserError(
            f"model.keep_head is for a finished run, and {model.pretrained} is none. Leave it out."
        )
    weights = read_pretrained(model.pretrained)
    theirs = weights.contents.keys
    chosen = _fill(config, _below_model(theirs) | {"data.mean": weights.mean, "data.std": weights.std})
    difference = _difference(config, theirs)
    if (family := family_of(model)) is NETWORKS[theirs["name"]]:  # Then a tensor can show the fault too.
        check_fits_in_memory(model)
        weights.load_into(family.build(model, 1, dtype="float32", seed=0), remedy=difference)
    if difference:
        raise UserError(difference)
    _announce(config, "the weights", chosen)
    return weights.fingerprint()


def _from_run(config: ConfigDict, run: SourceRun) -> str:
    model, theirs = config.model, run.config.model
    if theirs.function and not model.function:
        raise UserError(
            f"The run in {run.folder} has its own model. "
            f"Name that too: --config.model.function={theirs.function}."
        )
    if model.function and not theirs.function:
        raise UserError(f"The run in {run.folder} is a {theirs.name}. Leave out model.function.")
    implied = {key: flatten(run.config)[key] for key in _IMPLIED_BY_WEIGHTS}
    if config.data.name == OWN_DATA:  # The built-in sets have a size of their own.
        implied["data.image_size"] = run.image_size
    chosen = _fill(config, implied)
    if not model.function and (difference := _difference(config, theirs)):
        raise UserError(difference)
    _announce(config, f"the run in {run.folder}", chosen)
    return run.fingerprint()


def _difference(config: ConfigDict, theirs: Keys) -> str | None:
    """How the config's network differs from that of its weights. Tensors alone would not show the heads."""
    model = config.model
    if model.name != theirs["name"]:
        return f"{model.pretrained} is a {theirs['name']}, not a {model.name}. {_LEAVE_OUT}"
    _settle_network(config)
    for key in family_of(model).options:
        if model[key] != theirs[key]:
            return f"model.{key} is {theirs[key]} in {model.pretrained}, not {model[key]}. {_LEAVE_OUT}"
    return None


def _settle_network(config: ConfigDict) -> None:
    model, family = config.model, family_of(config.model)
    if model.transformer is not None and "transformer" not in family.options:
        raise UserError(f"model.transformer does not apply to {model.name}. Leave it out.")
    model.update(family.canonical(model))
    if config.data.image_size:
        family.check_side(model, config.data.image_size)


def _below_model(keys: Keys) -> dict[str, Any]:
    return {f"model.{key}": value for key, value in keys.items()}


def _fill(config: ConfigDict, choices: Mapping[str, Any]) -> dict[str, Any]:
    """Sets those keys that are None, and returns them."""
    values = flatten(config)
    chosen = {key: value for key, value in choices.items() if values[key] is None and value is not None}
    config.update_from_flattened_dict(chosen)
    return chosen


def _set_fingerprint(config: ConfigDict, key: str, found: str | None) -> None:
    if (pinned := flatten(config)[key]) not in (None, found):
        raise UserError(
            f"{key} pins {TITLES[key]} to {pinned}, and it is now {found}. Give what you pinned, or leave "
            f"{key} out. In a sweep, the code was edited after the start: run the sweep again."
        )
    config.update_from_flattened_dict({key: found})


def _announce(config: ConfigDict, origin: str, chosen: Mapping[str, Any]) -> None:
    def text(value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)

    model = config.model
    read = () if model.function else ("name", *family_of(model).options)
    unread = {f"model.{key}" for key in ("name", "width", "stem") if key not in read}
    if chosen := {key: value for key, value in chosen.items() if key not in unread}:
        flags = "".join(f"\n  --config.{key}={text(value)}" for key, value in chosen.items())
        console.status(f"Chosen from {origin}:{flags}")
