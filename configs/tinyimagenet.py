"""Tiny-ImageNet from scratch. The authors' code lacks it, so the stem and augmentation are inferred.

docs/method.md has the flags that follow the first author's later code.

python -m mitjax.main --config=configs/tinyimagenet.py:mit_a
"""

from ml_collections import ConfigDict

import mitjax


def get_config(preset: str = "mit_a") -> ConfigDict:
    config = mitjax.default_config(preset)
    config.data.name = "tinyimagenet"
    config.data.mean = (0.480, 0.448, 0.398)
    config.data.std = (0.276, 0.269, 0.282)
    config.data.flip = True
    config.data.crop_padding = 4
    config.model.stem = "imagenet"
    return config
