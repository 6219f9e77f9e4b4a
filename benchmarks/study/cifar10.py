"""The CIFAR-10 study of docs/study.md: the paper's optimiser and augmentation, at a size for a CPU."""

from ml_collections import ConfigDict

import mitjax


def get_config(preset: str = "mit_a") -> ConfigDict:
    config = mitjax.default_config(preset)
    config.data.name = "cifar10"
    config.data.mean = (0.485, 0.456, 0.406)
    config.data.std = (0.229, 0.224, 0.225)
    config.data.flip = True
    config.data.crop_padding = 4
    config.data.train_limit = 5000
    config.data.val_size = 5000
    config.model.width = 16
    # It leaves the blocks a sixteenth of the pixels, which pays for the epochs.
    config.model.stem = "imagenet"
    config.batch_size = 64
    config.learning_rate = 0.05
    config.num_epochs = 100
    return config
