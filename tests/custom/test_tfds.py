"""`data.tfds_name`, with builders that download nothing."""

import importlib.util
import io
import json
import struct

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from mitjax.data.records import without_gcs
from mitjax.errors import UserError
from tests.custom.samples import load

LEVELS = {"dark": 20, "light": 220}


class LocalShades(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _features(self):
        return {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=list(LEVELS))}

    def _info(self):
        features = tfds.features.FeaturesDict(self._features() | {"note": tfds.features.Text()})
        return tfds.core.DatasetInfo(builder=self, features=features)

    def _split_generators(self, dl_manager):
        counts = {"train": 20, "validation": 4, "test": 6}
        return {name: self._generate_examples(count, name != "test") for name, count in counts.items()}

    def _generate_examples(self, count, has_labels):
        for number in range(count):
            name = list(LEVELS)[number % 2]
            # Copies would be left out. The first pixel tells the class.
            pixels = np.random.default_rng([count, number]).integers(256, size=(12, 12), dtype=np.uint8)
            pixels[0, 0] = LEVELS[name]
            yield number, {"image": self._image(pixels), "label": name if has_labels else -1, "note": ""}

    def _image(self, pixels):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG")
        return io.BytesIO(file.getvalue())


class LocalTensors(LocalShades):
    def _features(self):
        return super()._features() | {"image": tfds.features.Tensor(shape=(12, 12, 3), dtype=np.uint8)}

    def _image(self, pixels):
        return np.dstack([pixels] * 3)


class LocalDamaged(LocalShades):
    def _image(self, pixels):
        return super()._image(pixels) if pixels[0, 0] == LEVELS["dark"] else io.BytesIO(b"no image")


class LocalConfigured(LocalShades):
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in ("small", "other-2.0"))


class LocalUnlabelled(LocalShades):
    def _features(self):
        return {"image": tfds.features.Image()}


class LocalNeedsTensorflow(LocalShades):
    def _image(self, pixels):
        from tensorflow_datasets.core.utils.lazy_imports_utils import tensorflow

        return tensorflow.zeros((12, 12, 3), "uint8").numpy()


def assert_shades(dataset):
    assert (dataset.class_names, dataset.image_shape) == (list(LEVELS), (12, 12, 3))
    assert (len(dataset.train), len(dataset.val), len(dataset.test)) == (16, 4, 4)
    for part in (dataset.train, dataset.val, dataset.test):
        assert part.images(slice(None))[:, 0, 0, 0].tolist() == [[20, 220][label] for label in part.labels]


@pytest.mark.parametrize(
    "name", ["local_shades", "local_tensors", "local_shades:1.0.0", "local_configured/other-2.0:1.*.*"]
)
def test_a_local_builder(name, tmp_path, capsys):
    assert_shades(load(tfds_name=name, cache_dir=tmp_path))
    printed = capsys.readouterr()
    assert printed.out == "" and "has no labels" in printed.err


def test_data_prepared_as_tfrecord_is_read_without_its_builder(tmp_path):
    with without_gcs() as download_config:
        builder = LocalShades(data_dir=tmp_path / "first", file_format="array_record")
        builder.download_and_prepare(download_config=download_config)
    folder = tmp_path / "second/orphan/1.0.0"
    folder.mkdir(parents=True)
    for file in builder.data_path.iterdir():
        if "array_record" not in file.name:
            (folder / file.name).write_bytes(file.read_bytes())
    info = json.loads((folder / "dataset_info.json").read_text())
    (folder / "dataset_info.json").write_text(json.dumps(info | {"name": "orphan", "fileFormat": "tfrecord"}))
    for split, source in builder.as_data_source(deserialize_method="raw_bytes").items():
        records = [source.data_source[row] for row in range(len(source))]
        framed = b"".join(struct.pack("<Q4x", len(record)) + record + bytes(4) for record in records)
        (folder / f"orphan-{split}.tfrecord-00000-of-00001").write_bytes(framed)
    assert_shades(load(tfds_name="orphan", cache_dir=tmp_path / "second"))
    for _ in range(2):  # The second time, the records' places are known.
        assert_shades(load(tfds_name="orphan", cache_dir=tmp_path / "second", stream=True))


@pytest.mark.parametrize("name", ["local_shades", "local_tensors"])
def test_records_are_streamed_where_they_lie(name, tmp_path):
    assert_shades(load(tfds_name=name, cache_dir=tmp_path, stream=True))
    assert not list((tmp_path / "mitjax").rglob("*array_record*"))


@pytest.mark.parametrize("stream", [False, True])
def test_damaged_images_are_named(stream, tmp_path):
    with pytest.raises(UserError, match=r"cannot be read:\n  train image \d+: empty, damaged"):
        load(tfds_name="local_damaged", cache_dir=tmp_path, stream=stream)


def test_a_version_is_found_in_the_usual_folder(tmp_path):
    load(tfds_name="local_shades")
    assert_shades(load(tfds_name="local_shades:1.0.0", cache_dir=tmp_path))
    assert not (tmp_path / "local_shades").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("local_shade", "Did you mean 'local_shades'"),
        ("local_unlabelled", "ClassLabel"),
        ("someone:theirs", "community"),
        ("someone:theirs/config:1.0.0", "community"),
        ("local_shades:7.0.0", "7.0.0"),
        ("local_shades:1.0", "local_shades:1.0"),
        ("not a name", "not a name"),
    ],
)
def test_data_sets_that_cannot_be_used(name, message):
    with pytest.raises(UserError, match=message):
        load(tfds_name=name)


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is not None, reason="TensorFlow is installed")
def test_the_extra_is_named():
    with pytest.raises(UserError, match=r"\[tensorflow\]"):
        load(tfds_name="local_needs_tensorflow")
