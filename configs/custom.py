"""Your own images: class folders, an archive of them, an .npz, or a TFDS data set. See docs/data.md.

python -m mitjax.main --config=configs/custom.py --config.data.path=photos \
    --config.model.pretrained=timm/resnet18.a1_in1k

The recipes that it chooses are short, and MIT-A gained no accuracy in short runs. So its preset is `erm`.
With enough epochs to fit the training set, use `custom.py:mit_a`. See docs/study.md.
"""

from ml_collections import ConfigDict

import mitjax


def get_config(preset: str = "erm") -> ConfigDict:
    config = mitjax.default_config(preset)
    config.data.name = "custom"
    # Chosen from the data and the network, as are the image size and the normalisation.
    config.num_epochs = None
    config.batch_size = None
    config.optimizer = None
    config.learning_rate = None
    config.schedule = None
    config.warmup_epochs = None
    config.data.crop_padding = None
    config.model.stem = None
    config.decay_at = (0.6, 0.85)
    return config
