"""`data.path` at a gs:// address."""

# ruff: noqa: F811 (the fixtures)
import shutil

import numpy as np
import pytest

from mitjax.data.bucket_copy import local_copy
from mitjax.data.catalogue import SOURCES
from mitjax.errors import UserError
from tests.data import samples
from tests.training.test_bucket import bucket, fail  # noqa: F401


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "path"),
    [("cifar10", "set"), ("cifar10", "set/"), ("cifar10", "set.zip"), ("svhn", "set/test_32x32.mat")],
)
def test_a_folder_an_archive_or_a_loose_file_is_prepared(name, path, bucket, tmp_path):
    expected = samples.WRITERS[name](tmp_path / "site/set")
    shutil.make_archive(tmp_path / "site/set", "zip", tmp_path / "site/set")
    bucket.objects |= {f"{name}/{key}": value for key, value in contents(tmp_path / "site").items()}
    prepared = samples.prepare(SOURCES[name], f"gs://bucket/{name}/{path}", tmp_path / "cache")
    np.testing.assert_array_equal(prepared.images["train"], expected["train"][0])


def test_the_copy_follows_the_bucket_and_fetches_only_what_differs(bucket, fail, tmp_path):
    def copy(files):
        fetched = set()
        fail(
            lambda _, path: (
                fetched.add(path.split("photos[1]/")[1].split("?alt")[0]) if "alt=" in path else None
            )
        )
        bucket.objects = {f"photos[1]/{name}": content for name, content in files.items()}
        bucket.objects |= {"photos[1]/": b"", "photos[1]/marked/": b"", "photos[1]-old/x": b"not ours"}
        folder = local_copy("gs://bucket/photos[1]", tmp_path)
        assert contents(folder) == files
        assert {path.name for path in folder.iterdir()} == {name.split("/")[0] for name in files}
        return fetched

    files = {"cat/a*.png": b"1", "cat/é #1?.png": b"2", "cat/%20.png": b"", "dog/deep/b.png": b"3"}
    assert copy(files) >= set(files) - {"cat/%20.png"}
    assert not copy(files)
    del files["dog/deep/b.png"]
    assert copy(files | {"cat/a*.png": b"9", "dog": b"now a file"}) == {"cat/a*.png", "dog"}


def test_many_files_arrive_over_outages(bucket, fail, tmp_path):
    files = {f"{number}.png": b"%d" % number for number in range(70)}
    bucket.objects |= {f"many/{name}": content for name, content in files.items()}
    remaining = iter([503] * 7)
    fail(lambda _, path: "many/7.png?alt" in path and next(remaining, None))
    assert contents(local_copy("gs://bucket/many", tmp_path)) == files
    assert next(remaining, None) is None


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("gs://bucket/missing", "does not exist"),
        ("gs://no-such-bucket/photos", "does not exist"),
        ("gs://bucket/forbidden", "your access"),
        ("gs://bucket/climbing", "Rename it"),
        ("s3://bucket/photos", "Give a local one or gs://"),
    ],
)
def test_addresses_that_cannot_be_used(address, message, bucket, tmp_path):
    bucket.objects["climbing/../../../outside"] = b"1"
    with pytest.raises(UserError, match=message):
        local_copy(address, tmp_path / "root")
    assert not list(tmp_path.iterdir())
