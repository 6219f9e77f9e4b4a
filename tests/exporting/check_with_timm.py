"""Compares the two exports of a run: timm's ResNet with `model.safetensors`, against `model.onnx`.

It needs no mitjax, and the tests need no PyTorch. Export both into one folder, with a temperature, and then:

pip install timm onnxruntime; python tests/exporting/check_with_timm.py FOLDER IMAGE ...
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn


def rebuilt(folder, card):
    if not card["mitjax"]["changes_to_timm"]:
        return timm.create_model(f"local-dir:{folder}", pretrained=True)
    model = timm.create_model(card["architecture"], num_classes=card["num_classes"], **card["model_args"])
    width, stem = card["mitjax"]["model"]["width"], card["mitjax"]["model"]["stem"]
    model.conv1, model.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
    if stem == "cifar":
        model.conv1, model.maxpool = nn.Conv2d(3, width, 3, 1, 1, bias=False), nn.Identity()
    block = type(model.layer1[0])
    shortcut = timm.models.resnet.downsample_conv(width, 4 * width, 1) if block.expansion == 4 else None
    model.layer1[0] = block(width, width, downsample=shortcut)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model


def main(folder, files):
    card = json.loads((folder / "config.json").read_text())
    model, size = rebuilt(folder, card).eval(), card["mitjax"]["image_size"]
    pictures = [Image.open(file).convert("RGB") for file in files]
    transform = timm.data.create_transform(**timm.data.resolve_data_config(card["pretrained_cfg"]))
    with torch.no_grad():
        logits = model(torch.stack([transform(picture) for picture in pictures]))
    expected = (logits / card["mitjax"]["temperature"]).softmax(1).numpy()

    images = np.stack([picture.resize((size, size), Image.Resampling.BICUBIC) for picture in pictures])
    (found,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"images": images})
    print(f"The probabilities differ by up to {np.abs(found - expected).max():.1e}.")
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
