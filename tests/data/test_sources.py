import hashlib
import io
import pickle
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from mitjax.data import pixel_memo, records
from mitjax.data.catalogue import SOURCES
from mitjax.data.sources import built_in
from mitjax.errors import UserError
from tests.data import samples


@pytest.fixture
def prepare(tmp_path):
    return lambda name, path: samples.prepare(SOURCES[name], path, tmp_path / "cache")


@pytest.fixture
def cifar10(tmp_path):
    samples.write_cifar10(tmp_path / "source")
    return tmp_path / "source" / "cifar-10-batches-bin"


def pack(folder, kind):
    return Path(shutil.make_archive(folder.parent / "packed", kind, folder))


@pytest.mark.parametrize("name", samples.WRITERS)
def test_pixels_and_labels_survive_every_packing(name, prepare, tmp_path, capsys):
    source = tmp_path / "source [ü]"
    expected = samples.WRITERS[name](source)
    nameless = pack(source, "xztar").rename(tmp_path / "no extension")
    found = [prepare(name, path) for path in (source, pack(source, "zip"), nameless)]
    assert len({data.fingerprint for data in found}) == 1
    for data in found:
        assert data.images.keys() == expected.keys()
        for split, (images, labels) in expected.items():
            np.testing.assert_array_equal(data.images[split], images)
            np.testing.assert_array_equal(data.labels[split], labels)
    assert "tensorflow" not in sys.modules
    assert capsys.readouterr().out == ""


def test_class_names(prepare, cifar10, tmp_path):
    samples.write_tinyimagenet(tmp_path / "tiny")
    assert prepare("tinyimagenet", tmp_path / "tiny").class_names == ["n01", "n02", "n03"]
    assert prepare("cifar10", cifar10).class_names == list("abcdefghij")


def test_strays_are_no_classes_and_linked_classes_are(prepare, tmp_path):
    samples.write_tinyimagenet(tmp_path / "tiny")
    clean = prepare("tinyimagenet", tmp_path / "tiny")
    train = tmp_path / "tiny" / "tiny-imagenet-200" / "train"
    shutil.copytree(train / "n01" / "images", train / ".ipynb_checkpoints")
    shutil.copytree(train / "n01" / "images", train / "n02" / ".thumbnails")
    shutil.copy(train / "n01" / "images" / "n01_0.JPEG", train / "preview.jpg")
    (train / "n03").symlink_to((train / "n03").rename(tmp_path / "elsewhere"))
    assert prepare("tinyimagenet", tmp_path / "tiny").fingerprint == clean.fingerprint


def test_digits_are_scikit_learns(prepare):
    from sklearn.datasets import load_digits

    data, expected = prepare("digits", None), load_digits()
    np.testing.assert_array_equal(data.labels["train"], expected.target)
    np.testing.assert_allclose(data.images["train"][..., 1] / 255, expected.images / 16, atol=0.002)


def test_one_svhn_file_stands_for_its_folder(prepare, tmp_path):
    samples.write_svhn(tmp_path / "svhn")
    assert prepare("svhn", tmp_path / "svhn" / "train_32x32.mat").labels["test"].tolist() == [0, 1]


def test_a_subset_never_stands_in_for_the_whole(prepare, cifar10):
    whole = prepare("cifar10", cifar10)
    (cifar10 / "data_batch_5.bin").unlink()
    subset = prepare("cifar10", cifar10)
    assert (len(whole.images["train"]), len(subset.images["train"])) == (50, 40)
    assert whole.fingerprint != subset.fingerprint


@pytest.mark.parametrize("stage", [records, pixel_memo])
def test_preparation_happens_once_and_again_after_an_interruption(stage, prepare, cifar10, monkeypatch):
    write, calls = stage.write, []

    def interrupted_at_first(*arguments):
        calls.append(write(*arguments))
        if len(calls) == 1:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(stage, "write", interrupted_at_first)
    with pytest.raises(KeyboardInterrupt):
        prepare("cifar10", cifar10)
    for path in (cifar10, cifar10, pack(cifar10, "zip")):
        assert len(prepare("cifar10", path).images["train"]) == 50
    assert len(calls) == 2


def test_a_fresh_copy_of_a_known_archive_is_not_unpacked(prepare, cifar10, tmp_path, capsys):
    first = prepare("cifar10", archive := pack(cifar10, "zip"))
    assert "Unpacking" in capsys.readouterr().err
    assert prepare("cifar10", shutil.copy(archive, tmp_path / "copy.zip")).fingerprint == first.fingerprint
    assert "Unpacking" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.93])
def test_truncated_archives(kind, kept, prepare, cifar10):
    archive = pack(cifar10, kind)
    archive.write_bytes(archive.read_bytes()[: int(kept * archive.stat().st_size)])
    with pytest.raises(UserError, match=r"(?s)truncated.*data\.path"):
        prepare("cifar10", archive)


def test_a_tar_cut_between_members_is_not_a_subset(prepare, cifar10, tmp_path):
    with tarfile.open(tmp_path / "cut.tar", "w") as tar:
        for name in ("test_batch.bin", "data_batch_1.bin"):
            tar.add(cifar10 / name, name)
        cut = tar.offset
    (tmp_path / "cut.tar").write_bytes((tmp_path / "cut.tar").read_bytes()[:cut])
    with pytest.raises(UserError, match="truncated"):
        prepare("cifar10", tmp_path / "cut.tar")


@pytest.mark.parametrize("name", ["cifar100", "svhn", "tinyimagenet"])
def test_the_wrong_data_set(name, prepare, cifar10):
    with pytest.raises(UserError, match=r"holds no .* so it is not"):
        prepare(name, pack(cifar10, "zip"))


def test_missing_and_damaged_files(prepare, cifar10, tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        prepare("cifar10", tmp_path / "nothing.zip")
    (cifar10 / "test_batch.bin").write_bytes(bytes([10]) + bytes(3072))
    with pytest.raises(UserError, match="label 10"):
        prepare("cifar10", cifar10)
    (cifar10 / "test_batch.bin").write_bytes(bytes(4000))
    with pytest.raises(UserError, match=r"test_batch\.bin is truncated"):
        prepare("cifar10", cifar10)
    samples.write_tinyimagenet(tmp_path / "tiny")
    next(tmp_path.rglob("val_3.JPEG")).write_bytes(b"\xff\xd8")
    with pytest.raises(UserError, match=r"val/images/val_3\.JPEG: empty, damaged"):
        prepare("tinyimagenet", tmp_path / "tiny")


@pytest.mark.parametrize("member", ["../../../../escaped", "a/../../escaped", "..\\escaped", "{tmp}/escaped"])
def test_members_may_not_leave_the_folder(member, prepare, tmp_path):
    name = member.format(tmp=tmp_path)
    with zipfile.ZipFile(tmp_path / "zipped", "w") as archive:
        archive.writestr(name, "x")
    link = tarfile.TarInfo("link")
    link.type, link.linkname = tarfile.SYMTYPE, name.replace("\\", "/")
    for file, info in [("tarred", tarfile.TarInfo(name)), ("linked", link)]:
        with tarfile.open(tmp_path / file, "w") as archive:
            archive.addfile(info, io.BytesIO())
    for file in ("zipped", "tarred", "linked"):
        with pytest.raises(UserError, match="outside"):
            prepare("cifar10", tmp_path / file)
    assert not list(tmp_path.rglob("*escaped"))


def test_pickles_are_opened_only_with_the_official_checksum(prepare, tmp_path, monkeypatch):
    images = samples.random_images(2, seed=0)
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(2, -1), "labels": [7, 3]}
    files = {"data_batch_1": batch, "test_batch": batch, "batches.meta": {"label_names": list("abcdefghij")}}
    for name, content in files.items():
        (tmp_path / name).write_bytes(pickle.dumps(content))
    with monkeypatch.context() as patch:
        patch.setattr(pickle, "loads", lambda *_, **__: pytest.fail("unpickled"))
        with pytest.raises(UserError, match="binary version"):
            prepare("cifar10", tmp_path)
    for name in files:
        monkeypatch.setitem(
            built_in.OFFICIAL_PICKLE_MD5, name, hashlib.md5((tmp_path / name).read_bytes()).hexdigest()
        )
    np.testing.assert_array_equal(prepare("cifar10", tmp_path).images["test"], images)
