"""Moved to `mitjax.runs.final_config`."""

from mitjax.runs.final_config import derive_from_data as derive_from_data
from mitjax.runs.final_config import derive_from_model as derive_from_model
from mitjax.runs.final_config import derive_without_download as derive_without_download
from mitjax.runs.final_config import image_sizes as image_sizes
