"""Finds the test images of a run on one's own data again, to show them."""

from pathlib import Path

import numpy as np

from mitjax.config.defaults import IMAGENET, OWN_DATA
from mitjax.runs.folder import CONFIG, RunFolder

_SIDE = 160


def pictures_of_test_rows(folder: RunFolder, rows: np.ndarray, ids: np.ndarray | None) -> list[np.ndarray]:
    """Empty for a built-in data set. Images that have no file of their own come at the run's size."""
    stored = folder.read_config() if folder.holds(CONFIG) else {}
    if stored.get("data", {}).get("name") not in (OWN_DATA, IMAGENET):
        return []
    from mitjax.images import pixels as images  # These are slow to import, and only such a run needs them.
    from mitjax.runs import decodings, trained

    if ids is not None and stored["data"]["path"]:
        root = Path(stored["data"]["path"])
        files = [root / name for name in ids[rows].tolist()]
        if all(file.is_relative_to(root) and ".." not in file.parts and file.is_file() for file in files):
            return images.read(files, slice(None), _SIDE, root)
    return list(decodings.data_of_finished(trained.as_config(stored), folder).test.images(rows))
