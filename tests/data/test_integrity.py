"""Damage to prepared data never reaches training."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitjax.data import prepared
from tests.custom.samples import class_folders, load

FILES = [
    "prepared.json",
    *(f"train_{part}" for part in ("images.npy", "labels.npy", "digests.npy", "names.json")),
]
SEAL = "seal-2.json"
DAMAGE = {
    "missing": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "half zeroed": lambda file: file.write_bytes(
        file.read_bytes()[: (size := file.stat().st_size) // 2].ljust(size, b"\0")
    ),
    "other json": lambda file: file.write_text("[]"),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    dataset = load(class_folders(root / "photos", 20), cache_dir=root / "cache")
    return root, facts(dataset)


def facts(dataset):
    parts = (dataset.train, dataset.val, dataset.test)
    rows = [(part.images(slice(None)).tobytes(), part.labels.tolist(), part.file_names()) for part in parts]
    return rows, dataset.class_names, dataset.fingerprint, dataset.decoding, dataset.caveats


def copy_cache(root, cache, is_sealed):
    """Without its seal, a preparation is just as the first release wrote it."""
    (folder,) = shutil.copytree(root / "cache", cache, dirs_exist_ok=True).glob("mitjax/custom/v1-*")
    if not is_sealed:
        (folder / SEAL).unlink()
    return folder


@pytest.mark.parametrize("is_sealed", [True, False])
@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_made_again(damage, name, is_sealed, original, tmp_path, capsys):
    root, expected = original
    file = copy_cache(root, tmp_path, is_sealed) / name
    content = file.read_bytes()
    DAMAGE[damage](file)
    assert facts(load(root / "photos", cache_dir=tmp_path)) == expected
    assert file.read_bytes() == content
    assert "so it is made again" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["empty", "half zeroed", "other json"])
def test_a_damaged_seal_is_made_again(damage, original, tmp_path):
    root, expected = original
    file = copy_cache(root, tmp_path, is_sealed=True) / SEAL
    content = file.read_bytes()
    DAMAGE[damage](file)
    assert facts(load(root / "photos", cache_dir=tmp_path)) == expected
    assert file.read_bytes() == content


@given(st.sampled_from([*FILES, SEAL]), st.booleans(), st.integers(0, 20_000), st.integers(0, 7))
def test_no_flipped_bit_changes_the_data(original, name, is_sealed, place, bit):
    root, expected = original
    with tempfile.TemporaryDirectory() as cache:
        file = copy_cache(root, Path(cache), is_sealed or name == SEAL) / name
        content = bytearray(file.read_bytes())
        content[place % len(content)] ^= 1 << bit
        file.write_bytes(content)
        assert facts(load(root / "photos", cache_dir=cache)) == expected


@pytest.mark.parametrize("is_sealed", [True, False])
def test_labels_in_another_order_are_noticed(is_sealed, original, tmp_path):
    root, expected = original
    file = copy_cache(root, tmp_path, is_sealed) / "train_labels.npy"
    np.save(file, np.load(file)[::-1])
    assert facts(load(root / "photos", cache_dir=tmp_path)) == expected


def test_intact_data_without_a_seal_is_used_and_checked_slowly_only_once(original, tmp_path, monkeypatch):
    root, expected = original
    copy_cache(root, tmp_path, is_sealed=False)
    for name in ("write", "fingerprint"):
        monkeypatch.setattr(prepared, name, lambda *_: pytest.fail("Needless work was done."))
        assert facts(load(root / "photos", cache_dir=tmp_path)) == expected
