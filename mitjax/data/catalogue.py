"""The sources that a config can name."""

from pathlib import Path
from typing import Any

from mitjax.config.defaults import IMAGENET, OWN_DATA
from mitjax.data.source import Found, Source
from mitjax.data.sources import arrays, built_in, folders, table
from mitjax.errors import UserError
from mitjax.images.decoding import Decoding

SOURCES = {
    source.name: source
    for source in (
        built_in.DIGITS,
        built_in.SVHN,
        built_in.CIFAR10,
        built_in.CIFAR100,
        built_in.TINY_IMAGENET,
    )
}
NAMES = (*SOURCES, IMAGENET, OWN_DATA)
_OWN_VAL_SIZE = 5000


def at_path(data: Any, decoding: Decoding) -> Source:
    """The source behind a user's `data.path`, given the `data` section of a config."""
    keys = table.TableKeys.of(data)
    if table.is_table(Path(data.path)):
        remedy = "Give a CSV or Parquet table, with a column of files and one of labels."
        return Source(
            OWN_DATA, lambda path: table.find(path, keys), _OWN_VAL_SIZE, is_table=True, remedy=remedy
        )
    for key, value in keys._asdict().items():
        if value is not None:
            raise UserError(
                f"data.{key} applies only to a table of images, and {data.path} is none. "
                "Point data.path at a .csv or .parquet file, or leave that key out."
            )
    return own_files(decoding)


def own_files(decoding: Decoding) -> Source:
    """Class folders or arrays, told by what is there."""

    def find(root: Path) -> Found:
        files = arrays.files_in(root)
        return arrays.find(files) if files else folders.find(root, decoding)

    remedy = (
        "data.path takes a folder or archive with a folder of images for each class, a CSV or Parquet table "
        "that lists images, or an .npz."
    )
    return Source(OWN_DATA, find, _OWN_VAL_SIZE, remedy=remedy)


def from_tfds(name: str, cache_dir: str | None) -> tuple[Source, Path]:
    """The source behind `data.tfds_name`, and the folder that it reads."""
    from mitjax.data.sources import tfds_named  # TFDS takes seconds to import.

    found, folder = tfds_named.fetch(name, cache_dir)
    remedy = "Delete that folder to have TFDS prepare it again, or choose another data.tfds_name."
    return Source(OWN_DATA, lambda _: found, _OWN_VAL_SIZE, has_records=True, remedy=remedy), folder
