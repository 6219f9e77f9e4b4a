"""What the files beside pretrained weights may say. The keys are those of timm 1.0 and Transformers 5."""

import json
import shutil

import pytest

import mitjax
from mitjax.errors import UserError
from mitjax.models.pretrained import read_pretrained
from mitjax.runs.final_config import derive_from_model
from mitjax.runs.first_weights import is_run
from tests.custom.record_transformers_outputs import CARDS, seeded_folder
from tests.custom.samples import config_of, weights_file

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def folder_with(folder, kind, card=(), preprocessor=None):
    if kind == "timm":
        weights_file(folder / "model.safetensors")
    else:
        seeded_folder(folder, kind)
    (folder / "config.json").write_text(
        json.dumps(CARDS.get(kind, {"architecture": "resnet18"}) | dict(card))
    )
    if preprocessor is not None:
        (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return str(folder)


@pytest.mark.parametrize(
    ("kind", "card", "message"),
    [
        ("timm", {"architecture": "resnetblur18"}, "timm's resnetblur18"),
        ("timm", {"architecture": "resnet50d"}, "timm's resnet50d"),
        ("timm", {"architecture": "resnet34"}, "layer1.2.bn1.bias is missing"),
        ("timm", {"architecture": "quicknet"}, "'mitjax' is missing"),
        ("timm", {"global_pool": "max"}, "global_pool is 'max'"),
        ("timm", {"model_args": {"act_layer": "silu"}}, "act_layer is 'silu'"),
        ("timm", {"model_args": {"output_stride": 8}}, "output_stride is 8"),
        ("timm", {"model_args": {"avg_down": True}}, "avg_down is True"),
        ("timm", {"model_args": {"aa_layer": "blur"}}, "aa_layer is 'blur'"),
        ("timm", {"model_args": {"block_args": {"attn_layer": "se"}}}, "block_args is"),
        ("timm", {"model_args": {"layers": [1, 1, 1, 1]}}, "layers is [1, 1, 1, 1]"),
        ("timm", {"model_args": ["silu"]}, "cannot build"),
        ("timm", {"pretrained_cfg": {"label_offset": 1}}, "label_offset is 1"),
        ("timm", {"pretrained_cfg": {"mean": [124, 116, 104]}}, "the mean is [124, 116, 104]"),
        ("timm", {"pretrained_cfg": {"std": "wide"}}, "cannot follow"),
        ("vit", {"model_type": "dinov2_with_registers"}, "architecture 'dinov2_with_registers'"),
        ("vit", {"hidden_act": "quick_gelu"}, "hidden_act is 'quick_gelu'"),
        ("vit", {"num_channels": 1}, "num_channels is 1"),
        ("vit", {"patch_size": [4, 8]}, "no square"),
        ("vit", {"hidden_size": 0}, "the width is 0"),
        ("vit", {"head_dim": 4}, "head_dim is 4"),
        ("vit", {"auto_map": {"AutoModel": "mine.Net"}}, "auto_map is"),
        ("vit", {"architectures": ["ViTWithMeanPooling"]}, "ViTWithMeanPooling"),
        ("dinov2", {"pruned_heads": {"0": [1]}}, "pruned_heads is"),
        ("resnet", {"depths": [1, 1, 1, 1]}, "depths is [1, 1, 1, 1]"),
        ("resnet", {"downsample_in_first_stage": True}, "downsample_in_first_stage"),
    ],
)
def test_settings_that_change_the_network_are_refused(kind, card, message, tmp_path):
    with pytest.raises(UserError) as refusal:
        mitjax.load_pretrained(folder_with(tmp_path, kind, card))
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("kind", "card"),
    [
        ("timm", {"architecture": "gluon_resnet18_v1b", "global_pool": "avg", "label_names": list("abcde")}),
        (
            "timm",
            {"model_args": {"act_layer": "relu", "drop_path_rate": 0.1, "aa_layer": None, "in_chans": 3}},
        ),
        ("timm", {"model_type": "timm_wrapper", "do_pooling": True, "model_args": None}),
        (
            "vit",
            {"_name_or_path": "a/b", "architectures": ["ViTModel"], "encoder_stride": 16, "dtype": "float32"},
        ),
        ("dinov2", {"out_features": ["stage2"], "apply_layernorm": True, "drop_path_rate": 0.1}),
        ("resnet", {"problem_type": "single_label_classification", "stage_names": ["stem"]}),
    ],
)
def test_harmless_settings_change_nothing(kind, card, tmp_path):
    plain, found = (read_pretrained(folder_with(tmp_path, kind, each)) for each in ({}, card))
    assert (found.contents.keys, found.mean) == (plain.contents.keys, plain.mean)


@pytest.mark.parametrize(
    ("kind", "card", "preprocessor", "expected"),
    [
        ("timm", {}, None, IMAGENET),
        ("timm", {"mean": [0.5] * 3, "std": [0.25] * 3}, None, ((0.5,) * 3, (0.25,) * 3)),
        ("dinov2", {}, None, IMAGENET),
        ("vit", {}, {"do_normalize": False, "image_mean": 0.5}, ((0,) * 3, (1,) * 3)),
        ("vit", {}, {"do_rescale": True, "rescale_factor": 1 / 255, "size": 224}, ((0.5,) * 3,) * 2),
        ("resnet", {}, {"feature_extractor_type": "ConvNextFeatureExtractor"}, ((0.5,) * 3,) * 2),
    ],
)
def test_the_normalisation_is_the_makers(kind, card, preprocessor, expected, tmp_path):
    found = read_pretrained(folder_with(tmp_path, kind, card, preprocessor))
    assert (found.mean, found.std) == expected


@pytest.mark.parametrize(
    "preprocessor",
    [
        {"do_rescale": False},
        {"rescale_factor": 1 / 127.5},
        {"do_flip_channel_order": True},
        {"image_processor_type": "MobileViTImageProcessor"},
        {"image_std": 0},
        {"image_mean": [0.5, 0.5]},
    ],
)
def test_other_preprocessing_is_refused(preprocessor, tmp_path):
    with pytest.raises(UserError, match="cannot follow the preprocessor_config"):
        read_pretrained(folder_with(tmp_path, "vit", {}, preprocessor))


@pytest.mark.parametrize(("kind", "file"), [("timm", "config.json"), ("vit", "preprocessor_config.json")])
def test_a_damaged_card_is_not_an_absent_one(kind, file, tmp_path):
    folder_with(tmp_path, kind)
    (tmp_path / file).write_text('{"architecture": "resnetbl')
    with pytest.raises(UserError, match=f"Cannot read .*{file}"):
        mitjax.load_pretrained(tmp_path)


def test_a_card_is_only_for_its_own_weights(tmp_path):
    folder_with(tmp_path, "vit")
    assert read_pretrained(str(weights_file(tmp_path / "other.safetensors"))).mean == IMAGENET[0]

    card = {"mitjax": {"weights": "other.safetensors"}, "pretrained_cfg": {"mean": 0.25}}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18"} | card))
    copy = shutil.copy(tmp_path / "other.safetensors", tmp_path / "copy.safetensors")
    assert read_pretrained(str(tmp_path)).mean == read_pretrained(str(copy)).mean == (0.25,) * 3
    with pytest.raises(UserError, match=r"describes other\.safetensors"):
        read_pretrained(str(tmp_path / "model.safetensors"))


def test_a_stopped_run_keeps_the_normalisation_that_it_began_with(tmp_path):
    source = folder_with(tmp_path, "timm", {"mean": [0.5] * 3})
    stored = {"model": {"pretrained": source}, "data": dict(zip(("mean", "std"), IMAGENET, strict=True))}
    derive_from_model(config := config_of("absent", model__pretrained=source), stored)
    assert (config.data.mean, config.data.std) == IMAGENET
    (tmp_path / "config.json").write_text("{")
    assert not is_run(source)
