"""The paper's CIFAR-10 recipe in miniature, long enough for ERM to fit its 5,000 training images.

`data.path` must name what exchange_splits.py wrote.
"""

from ml_collections import ConfigDict

import mitjax


def get_config(preset: str = "mit_a") -> ConfigDict:
    config = mitjax.load_config(f"configs/cifar10.py:{preset}")
    config.data.path = "runs/cifar10-exchanged"
    config.data.val_size = 5000
    config.model.name = "quicknet"
    config.model.width = 64
    config.num_epochs = 72
    config.validate_every_epochs = 6
    return config
