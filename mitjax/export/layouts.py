"""Replaced by `mitjax.models.catalogue.export_network`."""

from flax import nnx
from ml_collections import ConfigDict

from mitjax.models.cards import Classifier
from mitjax.models.catalogue import export_network
from mitjax.models.family import Export
from mitjax.runs.trained import Run


def lay_out(model: nnx.Module, run: Run, config: ConfigDict) -> Export:
    data = config.data
    classifier = Classifier(run.class_names, run.image_size, run.decoding.centre_crop, data.mean, data.std)
    return export_network(model, config, classifier)
