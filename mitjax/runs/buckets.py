"""Sets up access to Cloud Storage."""

import importlib.util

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
