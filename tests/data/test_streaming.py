"""`data.stream`: records, crops, batches, and runs that use them."""

import io
import json
import os
import shutil
import sys
import threading
import warnings

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, PngImagePlugin

import mitjax
from mitjax.data import records, store
from mitjax.data.augmentation import Preprocessing
from mitjax.data.batches import Batches
from mitjax.data.datasets import load_dataset
from mitjax.errors import RunError, UserError
from mitjax.images import cropping, pictures
from mitjax.images.decoding import Decoding
from mitjax.images.pixels import to_pixels
from mitjax.methods import pairing
from tests.custom.samples import class_folders, config_of, load, noise, run_command, save

CROPPED = Decoding(centre_crop=0.875)


def ramps(number, width=64, height=48):
    """Red tells each pixel's column, green its row, and blue the picture."""
    x, y = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return np.stack([x, y, np.full_like(x, 4 * number)], axis=-1).round().astype(np.uint8)


def everything(rows):
    return rows


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("streamed") / "photos"
    for number in range(48):
        split = "train" if number < 36 else "val"
        save(root / split / "abc"[number % 3] / f"{number}.png", ramps(number))
    return root


@pytest.fixture(scope="module")
def train(photos):
    return load(photos, stream=True, image_size=8, min_crop_area=0.1).train


def assert_same_pixels(streamed, plain):
    assert (streamed.class_names, streamed.image_shape) == (plain.class_names, plain.image_shape)
    for ours, theirs in zip(*((each.train, each.val, each.test) for each in (streamed, plain)), strict=True):
        np.testing.assert_array_equal(ours.images(slice(None)), theirs.images(slice(None)))
        np.testing.assert_array_equal(ours.labels, theirs.labels)
        assert ours.file_names() == theirs.file_names()
    np.testing.assert_array_equal(streamed.train.mean_image(), plain.train.mean_image())
    np.testing.assert_array_equal(streamed.train.channel_statistics(), plain.train.channel_statistics())


def test_without_random_crops_any_kind_of_file_gives_the_pixels_of_prepared_data(tmp_path):
    root = class_folders(tmp_path / "mixed", count=5)
    (turned := Image.Exif())[ExifTags.Base.Orientation] = 6
    (long_text := PngImagePlugin.PngInfo()).add_text("note", "a" * 2**21, zip=True)
    save(root / "red/turned.jpg", ramps(1, 200, 100), exif=turned)
    save(root / "red/cmyk.jpg", Image.fromarray(ramps(2)).convert("CMYK"))
    save(root / "red/clear.png", noise(3, (9, 7, 4)), pnginfo=long_text)
    save(root / "red/deep.tif", noise(4, (9, 9)).astype(np.uint16) * 16)
    streamed = load(root, stream=True)
    assert_same_pixels(streamed, load(root))
    archive = shutil.make_archive(tmp_path / "mixed", "zip", root)
    assert load(archive, stream=True).fingerprint == streamed.fingerprint
    assert streamed.decoding == Decoding(white_level=4095)


def test_arrays_and_built_in_data_stream_too(tmp_path):
    np.savez(file := tmp_path / "data.npz", images=noise(0, (30, 9, 12, 1)), labels=np.arange(30) % 2)
    assert_same_pixels(load(file, stream=True, image_size=8), load(file, image_size=8))
    sizes = {"data__train_limit": 20, "data__test_limit": 10, "data__val_size": 0}
    streamed, plain = (
        load_dataset(config_of(spec="configs/digits.py", data__stream=stream, **sizes).data)
        for stream in (True, False)
    )
    assert_same_pixels(streamed, plain)


@given(
    st.integers(1, 3000),
    st.integers(1, 3000),
    st.floats(1e-3, 1),
    st.lists(st.floats(0, 1, exclude_max=True), min_size=22, max_size=22),
)
def test_boxes_lie_within_the_picture(width, height, min_area, draws):
    for left, top, right, bottom in (
        cropping.random_box(width, height, min_area, draws),
        cropping.centre_box(width, height, 0.875, 224),
    ):
        assert 0 <= left < right <= width and 0 <= top < bottom <= height


def test_random_boxes_have_the_asked_areas_and_shapes_and_reach_every_edge():
    draws = np.random.default_rng(0).random((2000, cropping.DRAWS_PER_BOX))
    left, top, right, bottom = np.array([cropping.random_box(500, 375, 0.08, each) for each in draws]).T
    areas, shapes = (right - left) * (bottom - top) / (500 * 375), (right - left) / (bottom - top)
    np.testing.assert_allclose([areas.min(), shapes.min(), shapes.max()], [0.08, 3 / 4, 4 / 3], atol=0.01)
    assert (left.min(), top.min(), right.max(), bottom.max()) == (0, 0, 500, 375) and areas.max() > 0.95


def test_the_middle_is_cut_once():
    picture = noise(0, (256, 340, 3))
    middle = to_pixels(picture, 224, CROPPED)
    np.testing.assert_array_equal(middle, picture[16:240, 58:282])
    np.testing.assert_array_equal(to_pixels(middle, 224, CROPPED), middle)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_cut_where_its_full_decoding_would_be(orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    Image.fromarray(ramps(0, 701, 403)).save(file := io.BytesIO(), "JPEG", exif=exif, quality=95)
    upright = np.rot90(np.asarray(Image.open(file)), -1 if orientation == 6 else 0)
    found, expected = (to_pixels(each, 16, CROPPED) for each in (Image.open(file), upright))
    np.testing.assert_allclose(found, expected.astype(int), atol=3)


@pytest.mark.parametrize("kind", ["no_partners", "random_partners", "disjoint_pairs", "classmates"])
def test_a_batch_depends_on_the_seed_and_the_step_alone(kind, train, monkeypatch):
    pair = pairing.classmates(train.labels) if kind == "classmates" else getattr(pairing, kind)
    whole = list(Batches(train, pair, 8, seed=0).read_from(0, 8, everything))
    monkeypatch.setattr("mitjax.data.stream.THREADS", 5)
    batches = Batches(train, pair, 8, seed=0)
    np.testing.assert_equal(list(batches.read_from(5, 8, everything)), whole[5:])
    assert not list(batches.read_from(8, 8, everything))

    numbers = np.array([int(name.split("/")[-1][:-4]) for name in train.file_names()])
    rows, *positions = batches.pairing(6)
    halves = [batches.read(6, lambda each, host=host: each.reshape(2, 1, -1)[host]) for host in (0, 1)]
    for side, first, second, wanted in zip(whole[6], *halves, positions, strict=True):
        np.testing.assert_array_equal(np.concatenate([first.images[0], second.images[0]]), side.images)
        np.testing.assert_array_equal(side.images[:, 0, 0, 2], 4 * numbers[rows[wanted]])
        np.testing.assert_array_equal(side.labels, numbers[rows[wanted]] % 3)


def test_a_host_decodes_each_image_of_its_pairs_once_and_no_other(train, monkeypatch):
    opened, open_picture = [], pictures.opened
    monkeypatch.setattr(pictures, "opened", lambda each: opened.append(each) or open_picture(each))
    batches = Batches(train, pairing.random_partners, 24, seed=0)
    a, b = batches.read(0, lambda positions: positions[:3])
    assert len(opened) == len({*a.positions, *b.positions})
    a, b = batches.read(0, everything)
    np.testing.assert_array_equal(b.images, a.images[b.positions])


def test_crops_come_from_the_whole_picture_and_the_device_cuts_no_more(photos, train):
    batches = Batches(train, pairing.no_partners, 24, seed=0).read_from(0, 8, everything)
    crops = np.concatenate([a.images for a, _ in batches])
    assert len({crop.tobytes() for crop in crops}) == len(crops)
    assert crops[..., 0].min() < 20 and crops[..., 0].max() > 235
    assert 45 < train.images(slice(None))[..., 0].min() < 60  # The middle 42 of 64 columns.

    settings = {"stream": True, "min_crop_area": 0.1, "crop_padding": 0, "mean": (0.0,), "std": (1.0,)}
    data = config_of(photos, **{f"data__{key}": value for key, value in settings.items()}).data
    on_device = jax.jit(Preprocessing.from_config(data).augment)(jax.random.key(0), crops[:4], np.arange(4))
    np.testing.assert_allclose(255 * on_device, crops[:4], atol=1e-3)


def test_closing_a_stream_leaves_no_thread_or_setting_behind(train):
    before = PngImagePlugin.MAX_TEXT_CHUNK, list(warnings.filters)
    batches = Batches(train, pairing.no_partners, 8, seed=0).read_from(0, 10**9, everything)
    next(batches)
    batches.close()
    for thread in threading.enumerate():
        if thread.name.startswith("grain"):
            thread.join(60)
            assert not thread.is_alive()
    assert (PngImagePlugin.MAX_TEXT_CHUNK, warnings.filters) == before


@pytest.mark.parametrize("stream", [False, True])
def test_a_second_start_opens_no_image_and_yet_notices_an_edit(stream, tmp_path, monkeypatch):
    root, cache, opened = class_folders(tmp_path / "photos", count=6), tmp_path / "cache", []
    file = save(root / "red/plain.bmp", noise(0))
    first = load(root, stream=stream, cache_dir=cache)
    statistics = first.train.channel_statistics()
    sys.addaudithook(lambda event, given: event == "open" and str(root) in str(given[0]) and opened.append(1))
    again = load(root, stream=stream, cache_dir=cache)
    with monkeypatch.context() as patch:
        patch.setattr(pictures, "opened", None)
        np.testing.assert_array_equal(again.train.channel_statistics(), statistics)
    assert not opened

    copy = shutil.copytree(root, tmp_path / "copy")
    assert load(copy, stream=stream, cache_dir=cache).fingerprint == first.fingerprint
    assert len(list(cache.glob("*/*/v2-*"))) == 1
    status = file.stat()
    os.utime(save(file, noise(1)), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load(root, stream=stream, cache_dir=cache).fingerprint != first.fingerprint and opened


@pytest.mark.parametrize("stream", [False, True])
def test_damaged_images_are_named_and_nothing_is_kept(stream, tmp_path):
    root = class_folders(tmp_path / "photos", count=3)
    for name in ("red/cut.jpg", "vért/short.png"):
        file = save(root / name, noise(0, (64, 64, 3)))
        file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(UserError, match=r"2 images cannot be read:\n  red/cut.jpg: .*\n  vért/short.png"):
        load(root, stream=stream, cache_dir=tmp_path / "cache")
    assert not list(tmp_path.rglob("*array_record*"))


def test_damage_to_the_cache_is_mended_or_named(tmp_path, capsys):
    root, cache = class_folders(tmp_path / "photos", count=4, size=32), tmp_path / "cache"
    expected = load(root, stream=True, cache_dir=cache).train.images(slice(None))
    for pattern in ("index.zip", "*array_record*"):
        (file := next(cache.rglob(pattern))).write_bytes(file.read_bytes()[:-9])
        found = load(root, stream=True, cache_dir=cache).train
        np.testing.assert_array_equal(found.images(slice(None)), expected)
        assert "is made again" in capsys.readouterr().err

    name, content = found.file_names()[0], bytearray(file.read_bytes())
    content[content.index((root / name).read_bytes()[1000:1020])] ^= 1
    file.write_bytes(content)
    with pytest.raises(RunError, match=f"The record of {name} can no longer be read.*\nDelete {cache}"):
        found.images(slice(None))


def test_one_store_serves_every_size_streamed_or_not(tmp_path):
    root, cache = class_folders(tmp_path / "photos", count=3), tmp_path / "cache"
    for settings in ({"image_size": 4}, {"stream": True}, {}):
        load(root, cache_dir=cache, **settings)
    (folder,) = cache.glob("mitjax/custom/v2-*")
    assert sorted(path.name for path in folder.glob("pixels-*")) == ["pixels-4", "pixels-8"]
    files = sorted(root.rglob("*.png"))
    with records.without_gcs():
        stored = tfds.builder_from_directory(folder / "tfds/custom/1.0.0").as_data_source("train")
    np.testing.assert_array_equal([each["image"] for each in stored], [Image.open(file) for file in files])


def test_many_pixels_get_a_hint(tmp_path, monkeypatch, capsys):
    root = class_folders(tmp_path / "photos", count=3)
    load(root)
    assert "data.stream" not in capsys.readouterr().err
    monkeypatch.setattr(store, "_MANY_PIXEL_BYTES", 1000)
    load(root, image_size=9)
    assert "--config.data.stream=true" in capsys.readouterr().err


def test_training_predicting_evaluating_and_exporting_see_the_same_pixels(photos, tmp_path, capsys):
    sizes = {"data__image_size": 16, "data__val_size": 6, "model__name": "resnet18", "model__width": 2}
    config = config_of(photos, "configs/imagenet.py:mixup_dt", num_epochs=1, batch_size=8, **sizes)
    run = mitjax.train(config, tmp_path / "run")
    with np.load(tmp_path / "run/logits.npz") as stored:
        logits, files = stored["test_logits"], [photos / name for name in stored["test_ids"]]
    assert sorted(files) == sorted((photos / "val").rglob("*.png")) and run.results["n_train"] == 30

    middles = [
        Image.open(file).resize((16, 16), Image.Resampling.BILINEAR, (11, 3, 53, 45)) for file in files
    ]
    for inputs in (files, np.stack(middles)):
        np.testing.assert_allclose(run.logits(inputs), logits, atol=1e-5)
    _, rows, _ = run_command(capsys, "predict", run.path, *files, "--json")
    np.testing.assert_allclose([row["confidence"] for row in rows], run(files).max(1), atol=1e-6)
    np.savez(tmp_path / "whole.npz", images=[Image.open(file) for file in files], labels=["a"] * len(files))
    sets = {"files": photos / "val", "arrays": tmp_path / "whole.npz"}
    evaluation = mitjax.evaluate(run.path, data=sets, save=tmp_path / "saved")
    assert not any("trained or calibrated" in text for text in evaluation["warnings"])
    for name in sets:
        np.testing.assert_allclose(np.load(tmp_path / f"saved/{name}.npz")["test_logits"], logits, atol=1e-5)

    assert run_command(capsys, "export", run.path, "--out", tmp_path / "out/model.safetensors")[0] == 0
    card = json.loads((tmp_path / "out/config.json").read_text())
    assert (card["pretrained_cfg"]["crop_mode"], card["pretrained_cfg"]["crop_pct"]) == ("center", 0.875)
    assert "middle square" in card["mitjax"]["resize"]
