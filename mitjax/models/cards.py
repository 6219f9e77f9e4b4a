"""Cards: the `config.json` with which timm, Transformers and our exports describe the weights beside it.

What one says about a single kind of network is in that family's file.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mitjax.errors import UserError
from mitjax.models import hub

Settings = Mapping[str, Any]
Normalisation = tuple[tuple[float, ...], tuple[float, ...]]

IMAGENET: Normalisation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALVES: Normalisation = (0.5,) * 3, (0.5,) * 3
_CLIP: Normalisation = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)

# Transformers' processors that only resize, crop and normalise, each with its defaults.
_PROCESSORS = dict.fromkeys(("ViT", "DeiT", "Beit", "ConvNext"), HALVES) | {"Bit": _CLIP, "CLIP": _CLIP}
# Those that are read below, and those about sizes: a run resizes images in its own way.
_HARMLESS_IN_PREPROCESSORS = """
    image_processor_type feature_extractor_type processor_class do_normalize image_mean image_std
    rescale_factor do_resize size resample default_to_square use_square_size do_center_crop crop_size crop_pct
    do_convert_rgb data_format input_data_format return_tensors device disable_grouping do_reduce_labels
    reduce_labels
"""
# Labels, bookkeeping, what only training reads, and what older versions wrote for text into every card.
_HARMLESS_IN_TRANSFORMERS = """
    model_type architectures transformers_version name_or_path dtype torch_dtype id2label label2id num_labels
    problem_type finetuning_task task_specific_params mitjax initializer_range gradient_checkpointing
    hidden_dropout_prob attention_probs_dropout_prob drop_path_rate attn_implementation
    chunk_size_feed_forward output_attentions output_hidden_states return_dict out_features out_indices
    stage_names torchscript use_bfloat16 tf_legacy_loss use_cache tie_word_embeddings tie_encoder_decoder
    bos_token_id eos_token_id pad_token_id max_length min_length do_sample early_stopping num_beams
    num_beam_groups diversity_penalty temperature top_k top_p typical_p repetition_penalty length_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size num_return_sequences output_scores
    return_dict_in_generate remove_invalid_values
"""
_FOLLOWED_IN_TRANSFORMERS: dict[str, Sequence[Any]] = {
    "num_channels": [3],
    "pruned_heads": [{}],
    **{key: [False] for key in ("is_decoder", "is_encoder_decoder", "add_cross_attention")},
}


class Unfollowed(ValueError):
    """A setting that would make the weights compute something else in our network."""


class Card(NamedTuple):
    """`settings` is empty if the weights have no card."""

    files: hub.Files
    settings: Settings

    @classmethod
    def read(cls, source: str) -> "Card":
        files = hub.files_of(source)
        return cls(files, files.read_json(hub.CARD))

    @property
    def architecture(self) -> str | None:
        """The network's name, in a card of timm's kind."""
        return str(self.settings["architecture"]) if "architecture" in self.settings else None

    @property
    def model_type(self) -> str | None:
        """The network's name, in a card from Transformers."""
        is_theirs = "model_type" in self.settings and not self.architecture
        return str(self.settings["model_type"]) if is_theirs else None

    @property
    def exported_file(self) -> str | None:
        """The name under which `mitjax export` wrote the weights."""
        ours = self.settings.get("mitjax")
        return ours["weights"] if isinstance(ours, dict) and hub.is_file_name(ours.get("weights")) else None

    def check_transformers(self, followed: Mapping[str, Sequence[Any]], harmless: str) -> None:
        """`check`, for a card from Transformers. The arguments add one family's settings to those of all."""
        check(self.settings, {**_FOLLOWED_IN_TRANSFORMERS, **followed}, _HARMLESS_IN_TRANSFORMERS + harmless)
        for name in self.settings.get("architectures") or ():
            # Another class may read the same tensors in another way.
            if not re.fullmatch(rf"{self.model_type}(model|forimageclassification|backbone)", name.lower()):
                raise Unfollowed(f"architectures is {name!r}")

    def normalisation(self, usual: Normalisation = IMAGENET) -> Normalisation:
        """The mean and deviation that the weights' makers give, or else the `usual` ones."""
        try:
            given, usual = self._of_transformers(usual) if self.model_type else (self._of_timm(), usual)
            mean, std = (
                np.broadcast_to(np.asarray(default if value is None else value, float), 3)
                for value, default in zip(given, usual, strict=True)
            )
            if not np.all((mean >= 0) & (mean <= 1) & (std > 0) & np.isfinite(std)):
                raise ValueError(f"the mean is {given[0]} and the deviation is {given[1]}")
        except UserError:
            raise
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(
                f"mitjax cannot follow the {hub.PREPROCESSOR if self.model_type else hub.CARD} of "
                f"{self.files.source}: {error}.\nIt takes RGB pixels from 0 to 1, subtracts a mean and "
                "divides by a deviation. Give weights that expect that, or correct the file in a local copy."
            ) from error
        return tuple(mean.tolist()), tuple(std.tolist())

    def _of_timm(self) -> tuple[Any, Any]:
        # Its early cards are flat. Of the fixed set of keys here, only these three bear on the weights.
        given = self.settings.get("pretrained_cfg", self.settings if self.architecture else {})
        for key in ("label_offset", "custom_load", "hf_hub_filename"):
            if given.get(key):
                raise Unfollowed(f"{key} is {given[key]!r}")
        return given.get("mean"), given.get("std")

    def _of_transformers(self, usual: Normalisation) -> tuple[tuple[Any, Any], Normalisation]:
        given = self.files.read_json(hub.PREPROCESSOR)
        if not given and self.exported_file:  # Not every export has a processor.
            return (self.settings["mitjax"].get("mean"), self.settings["mitjax"].get("std")), usual
        check(given, {"do_rescale": [True]}, _HARMLESS_IN_PREPROCESSORS)
        if (factor := given.get("rescale_factor")) is not None and not abs(255 * factor - 1) < 1e-4:
            raise Unfollowed(f"rescale_factor is {factor}, and not 1/255")
        if kind := given.get("image_processor_type") or given.get("feature_extractor_type"):
            maker = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", kind)
            if maker not in _PROCESSORS:
                raise Unfollowed(f"its processor is {kind}")
            usual = _PROCESSORS[maker]
        is_normalised = given.get("do_normalize") in (None, True)
        return (given.get("image_mean"), given.get("image_std")) if is_normalised else (0, 1), usual


def check(settings: Settings, followed: Mapping[str, Sequence[Any]], harmless: str) -> None:
    """Refuses every setting that is not known to be safe.

    `followed` has the values that our network follows. `harmless` names, between spaces, the settings that
    may have any value: they do not bear on the logits, or the caller reads them.
    """
    for key, value in settings.items():
        if value is None or key.startswith("_") or key in harmless.split():
            continue
        if key not in followed:
            raise Unfollowed(f"{key} is {value!r}, and mitjax does not know that setting")
        if value not in followed[key]:
            raise Unfollowed(f"{key} is {value!r}, and not {followed[key][0]!r}")


class Classifier(NamedTuple):
    """What an exported card says about a run's images and classes. `centre_crop` is a share of the side."""

    class_names: Sequence[str]
    image_size: int
    centre_crop: float | None
    mean: Sequence[float]
    std: Sequence[float]

    def timm_card(self, architecture: str, **pretrained_cfg: str) -> dict[str, Any]:
        return {
            "architecture": architecture,
            "num_classes": len(self.class_names),
            "label_names": list(self.class_names),
            "pretrained_cfg": {
                "input_size": [3, self.image_size, self.image_size],
                "interpolation": "bilinear" if self.centre_crop else "bicubic",
                "crop_pct": self.centre_crop or 1.0,
                "crop_mode": "center" if self.centre_crop else "squash",
                "mean": list(self.mean),
                "std": list(self.std),
                "num_classes": len(self.class_names),
                **pretrained_cfg,
            },
        }

    def transformers_card(self, python_class: str) -> dict[str, Any]:
        return {
            "architectures": [python_class],
            "id2label": dict(enumerate(self.class_names)),
            "label2id": {name: number for number, name in enumerate(self.class_names)},
        }

    def transformers_preprocessor(self) -> dict[str, Any]:
        """For a run that stretches whole images. No processor can crop as a run does."""
        square = {"height": self.image_size, "width": self.image_size}
        return {
            "image_processor_type": "BitImageProcessor",
            "size": square,
            "resample": int(Image.Resampling.BICUBIC),
            "do_center_crop": False,
            "crop_size": square,
            "image_mean": list(self.mean),
            "image_std": list(self.std),
        }
