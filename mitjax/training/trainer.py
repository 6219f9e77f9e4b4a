"""Puts a config's model, method and optimiser together, and maps their step over the devices."""

import copy
import dataclasses
import functools
import gc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from mitjax.config.defaults import flatten
from mitjax.config.options import options_of
from mitjax.data.augmentation import Preprocessing
from mitjax.data.batches import Batches
from mitjax.data.splits import Dataset
from mitjax.errors import UserError
from mitjax.methods.interface import Pair, Setting, stages_of
from mitjax.methods.presets import find_preset
from mitjax.models.catalogue import LoadPretrained, build_model
from mitjax.models.frozen import parameters_of_head
from mitjax.training import calls, step
from mitjax.training.bundles import Bundles, Bundling
from mitjax.training.devices import Devices
from mitjax.training.evaluation import Predictor, map_classify
from mitjax.training.features import Features, has_fixed_features, on_head, run_body
from mitjax.training.feeding import Feeder
from mitjax.training.optimizers import make_optimizer, make_schedule, with_head_rate

_MAX_STEPS = 2**31 - 1  # They are counted in 32 bits.
# For each device. A CPU is quickest when a batch stays near its caches.
_EVALUATED_PIXELS, _EVALUATED_PIXELS_ON_A_CPU = 2**20, 2**16
_SAMPLED_PIXELS = 2**21


class Programs(NamedTuple):
    """The functions that are mapped over the devices. Each compiles at its first call."""

    train: Callable[..., tuple[Bundles, calls.Report]]
    draw: Callable[..., Any]
    classify: Callable[[Bundles, jax.Array], jax.Array]
    body: Callable[[Bundles, jax.Array], jax.Array]


class Trainer:
    """Everything that a run computes with. It holds no progress, and touches no file of the run.

    Attributes:
        examples: What the steps and `predictor` take: `dataset`, or a frozen body's features of it.
    """

    def __init__(
        self,
        config: ConfigDict,
        dataset: Dataset,
        devices: Devices,
        *,
        load_pretrained: LoadPretrained | None = None,
    ) -> None:
        self.config, self.dataset, self.devices = config, dataset, devices
        num_classes = len(dataset.class_names)
        if config.num_epochs:
            _check_suits_data(config, dataset)
        preprocessing = Preprocessing.from_config(config.data)
        model = build_model(config, num_classes, load_pretrained=load_pretrained)
        self._setting = Setting(
            alpha=config.method.alpha or 0.0,
            margin=config.method.margin or 0.0,
            smoothing=config.method.smoothing or 0.0,
            labels=dataset.train.labels,
            num_classes=num_classes,
            num_stages=len(stages_of(model)),
            mean_image=lambda: np.asarray(preprocessing.normalize(255 * dataset.train.mean_image())),
            options=options_of(config, "method"),
        )
        method = find_preset(config.method.name).build(self._setting)

        if hasattr(model, "start_from") and not config.model.pretrained:
            model.start_from(preprocessing.normalize(_sample(dataset)))

        self.skeleton, weights = step.split_model(model)
        augment, classify = preprocessing.augment, step.make_classify(self.skeleton, preprocessing)
        self.features, self.examples = None, dataset
        if config.num_epochs and has_fixed_features(config):
            self.features = Features.find(dataset, self.skeleton, preprocessing, weights)
        if self.features:
            self.examples, method = self.features.dataset, on_head(method)
            augment, classify = self.features.as_given, self.features.classify

        self.batches = self._batches(method.pair)
        self.steps_per_epoch = self.batches.steps_per_epoch
        self.total_steps = config.num_epochs * self.steps_per_epoch
        if self.total_steps:
            self.pairs_per_step = len(self.batches.pairing(0).a)
            check_batch_fills_devices(config.batch_size, len(devices), self.pairs_per_step)
        self.feeder = Feeder(config, self.examples, self.batches, devices)

        self.schedule = make_schedule(config, self.total_steps)
        optimizer = make_optimizer(config, self.schedule)
        if config.head_learning_rate:
            head = parameters_of_head(model, dataset.image_shape[0], "head_learning_rate")
            optimizer = with_head_rate(optimizer, head, config.head_learning_rate / config.learning_rate)
        state = step.initial_state(weights, optimizer, config.seed, config.ema)
        bundling = Bundling(state, for_gpu=devices.tuning.for_gpu)
        self._initial_state: step.TrainState | None = state
        self.bundles_of, self.state_of = bundling.pack, bundling.unpack

        update = step.make_update(self.skeleton, optimizer, method, devices.tuning, ema=config.ema)
        train_step, length = step.make_step(update, augment, num_classes), self.feeder.steps_per_call
        call = calls.make_call(train_step, bundling, length, self.examples.image_shape)
        body = functools.partial(run_body, self.skeleton, preprocessing)
        self._mapped_call = devices.map(call, donate_state=True)
        self._draw_table = calls.make_draw_table(method, length)
        self.compiler_options = devices.step_options(config.one_cuda_graph)
        self.programs = Programs(
            devices.with_options(self._mapped_call, self.compiler_options),
            devices.map(self._draw_table),
            map_classify(lambda held, images: classify(bundling.unpack(held).weights, images), devices),
            map_classify(lambda held, images: body(bundling.unpack(held).weights, images), devices),
        )
        self._table: tuple[int, Any] | None = None

    def without(self, positions: np.ndarray) -> "Trainer":
        """For a fold, which never draws the training images at `positions`.

        It takes as many steps as the whole, from the same weights. So it runs the same compiled step, and its
        logits have the scale of the served model's.
        """
        fold, among = copy.copy(self), np.delete(np.arange(len(self.dataset.train)), positions)
        setting = dataclasses.replace(self._setting, labels=self._setting.labels[among])
        fold.batches = self._batches(find_preset(self.config.method.name).build(setting).pair, among)
        return fold

    def compute_features(self, held: Bundles) -> None:
        """Call before the first step. `held` gives the body, which a resumed run has from its checkpoint."""
        if self.features:
            body, size = functools.partial(self.programs.body, held), self._largest_batch()
            self.features.fill(Predictor(body, self.devices, min(size, len(self.dataset.train)), 0))

    def take_initial_state(self) -> step.TrainState:
        """The state before the first step. It is handed over, so that no copy of it stays behind."""
        state, self._initial_state = self._initial_state, None
        assert state is not None
        return state

    def advance(
        self, held: Bundles, steps: range, inputs: calls.Inputs, votes: calls.Votes
    ) -> tuple[Bundles, calls.Report]:
        """Starts those steps on the devices, and does not wait for them. It consumes the state."""
        start = calls.table_of(steps.start, self.feeder.steps_per_call)
        if self._table is None or self._table[0] != start:
            where = self.devices.replicate((np.uint32(self.config.seed), np.int32(start)))
            self._table = start, self.programs.draw(*where)
        table, ballot = self._table[1], self.devices.constant(votes)
        return self.programs.train(held, self.feeder.pixels, inputs, table, ballot)

    def predictor(self, held: Bundles) -> Predictor:
        classify = functools.partial(self.programs.classify, held)
        return Predictor(classify, self.devices, self._evaluation_batch(), len(self.dataset.class_names))

    def lower_step(self) -> jax.stages.Lowered:
        """A run of one step to a call, ready to compile, from shapes alone. The devices need not exist."""
        held = jax.eval_shape(self.bundles_of, self._initial_state)
        table = jax.eval_shape(self._draw_table, np.uint32(0), np.int32(0))
        inputs, votes = self.feeder.inputs_of_one_device(), np.array(calls.Votes(), np.int32)
        return self.devices.lower(self._mapped_call, held, None, inputs, table, votes)

    def _batches(self, pair: Pair, among: np.ndarray | None = None) -> Batches:
        config = self.config
        return Batches(self.examples.train, pair, config.batch_size, config.seed, config.data.balanced, among)

    def _largest_batch(self) -> int:
        """Evaluation keeps no activations, so it has room for more images than a step."""
        pixels = _EVALUATED_PIXELS_ON_A_CPU if self.devices.is_cpu else _EVALUATED_PIXELS
        # An image's features can be far larger than its three channels.
        values = max(math.prod(each.image_shape) for each in (self.dataset, self.examples))
        return len(self.devices) * max(1, 3 * pixels // values)

    def _evaluation_batch(self) -> int:
        largest, count = self._largest_batch(), max(len(self.dataset.val) // (self.config.data.folds or 1), 1)
        even = math.ceil(count / math.ceil(count / largest))
        return max(even, min(self.config.batch_size, len(self.dataset.train)))


class TrainerCache:
    """Builds a sweep's trainers. Consecutive seeds of one model share their compiled steps."""

    def __init__(self) -> None:
        self._recipe: dict[str, Any] | None = None
        self._last: Trainer | None = None

    def build(
        self,
        config: ConfigDict,
        dataset: Dataset,
        devices: Devices,
        *,
        load_pretrained: LoadPretrained | None,
    ) -> Trainer:
        recipe = flatten(config) | {"seed": None, "data": dataset.fingerprint, "devices": devices.describe()}
        if self._last and recipe != self._recipe:
            self._last = None
            jax.clear_caches()
        gc.collect()
        trainer, last = Trainer(config, dataset, devices, load_pretrained=load_pretrained), self._last
        # A user's model may keep values drawn from its seed outside its weights. Those are compiled in.
        if last and last.skeleton.graph == trainer.skeleton.graph and not trainer.skeleton.streams:
            trainer.programs = last.programs
        elif last:
            jax.clear_caches()
        self._recipe, self._last = recipe, trainer
        return trainer


def check_batch_fills_devices(batch_size: int, num_devices: int, num_pairs: int | None = None) -> None:
    """`num_pairs` is the batch size, unless the method is known to make another number of pairs of it."""
    num_pairs = batch_size if num_pairs is None else num_pairs
    if num_pairs == 0 or num_pairs % num_devices:
        multiple = num_devices * max(1, batch_size // max(1, num_pairs))
        pairs = "" if num_pairs == batch_size else f", which makes {num_pairs} pairs,"
        raise UserError(
            f"batch_size={batch_size}{pairs} cannot be shared evenly among {num_devices} devices. "
            f"Use a multiple of {multiple}, such as {multiple * max(1, round(batch_size / multiple))}."
        )


def fewest_training_images(dataset: Dataset) -> int:
    """Of any model that the run trains."""
    return len(dataset.train) - (0 if dataset.folds is None else int(np.bincount(dataset.folds).max()))


def _check_suits_data(config: ConfigDict, dataset: Dataset) -> None:
    count, side = len(dataset.train), dataset.image_shape[0]
    if config.batch_size > count:
        raise UserError(
            f"batch_size={config.batch_size} is more than the {count:,} training images. "
            "Lower it, or train on more images: raise data.train_limit or lower data.val_size."
        )
    if config.batch_size > (fewest := fewest_training_images(dataset)):
        raise UserError(
            f"batch_size={config.batch_size} is more than the {fewest:,} images that are left for training "
            "when the largest fold is held out. Lower it, or raise data.folds."
        )
    if config.num_epochs * (count // config.batch_size) > _MAX_STEPS:
        raise UserError(f"A run can take at most {_MAX_STEPS:,} steps. Lower num_epochs or raise batch_size.")
    if config.data.crop_padding > side:
        raise UserError(
            f"data.crop_padding={config.data.crop_padding} is more than the images' side, {side}, so most "
            f"crops would be empty. An eighth of the side is usual: {side // 8}."
        )


def _sample(dataset: Dataset) -> np.ndarray:
    """Training images from all over the set, and the same ones for every seed."""
    count = np.clip(_SAMPLED_PIXELS // math.prod(dataset.image_shape[:2]), 1, len(dataset.train))
    return dataset.train.images(np.linspace(0, len(dataset.train) - 1, count, dtype=int))
