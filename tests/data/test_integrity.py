"""Damage to prepared data never reaches training."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.custom.samples import class_folders, load

FILES = ["index.zip", "dataset_info.json", "seal.zip", "train.uint8"]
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


def copy_cache(root, cache, name):
    (file,) = shutil.copytree(root / "cache", cache, dirs_exist_ok=True).rglob(name)
    return file


@pytest.mark.parametrize("name", [*FILES, "*array_record*"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_made_again(damage, name, original, tmp_path, capsys):
    root, expected = original
    DAMAGE[damage](copy_cache(root, tmp_path, name))
    if name not in FILES:  # Records are read again only for another memo.
        shutil.rmtree(next(tmp_path.rglob("pixels-8")))
    for is_mending in (True, False):
        assert facts(load(root / "photos", cache_dir=tmp_path)) == expected
        assert ("so it is made again" in capsys.readouterr().err) == is_mending


@given(st.sampled_from(FILES), st.integers(0, 20_000), st.integers(0, 7))
def test_no_flipped_bit_changes_the_data(original, name, place, bit):
    root, expected = original
    with tempfile.TemporaryDirectory() as cache:
        file = copy_cache(root, Path(cache), name)
        content = bytearray(file.read_bytes())
        content[place % len(content)] ^= 1 << bit
        file.write_bytes(content)
        assert facts(load(root / "photos", cache_dir=cache)) == expected
