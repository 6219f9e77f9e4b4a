"""Folders in Cloud Storage."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from etils import epath

from mitjax.errors import UserError


def bucket_path(address: str) -> epath.Path:
    scheme, _, rest = address.partition("://")
    if scheme != "gs" or not rest.strip("/"):
        raise UserError(
            f"{address} is not a folder that mitjax can use. Give a local one or gs://BUCKET/FOLDER."
        )
    if importlib.util.find_spec("gcsfs") is None:
        raise UserError(
            f"{address} needs Cloud Storage support. Run this in the checkout: pip install '.[gcs]'"
        )
    import fsspec.config

    # gcsfs would remember listings for ever, and miss what other hosts and runs write.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    return epath.Path(address)


def is_remote(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def filesystem() -> Any:
    import fsspec

    return fsspec.filesystem("gcs")


def names_in(folder: str | os.PathLike[str]) -> list[str]:
    """What a folder on a disk or in a bucket holds; nothing if it does not exist. Any other failure raises.

    `exists` and `is_dir` cannot serve, since they also answer no when they were unable to look.
    """
    try:
        paths = filesystem().ls(os.fspath(folder)) if is_remote(folder) else Path(folder).iterdir()
        return [Path(path).name for path in paths]
    except FileNotFoundError:
        return []
