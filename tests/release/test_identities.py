"""The hashes that end the names of the paper's runs, as the release 8826d4f gave them before reading data."""

import json
from pathlib import Path

import pytest

import mitjax
from mitjax.runs.final_config import checked
from mitjax.runs.identity import default_workdir

RECORDED = json.loads(Path(__file__).with_name("8826d4f_identities.json").read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_the_released_configs_keep_their_identities(name):
    for preset, digest in RECORDED[name].items():
        config = checked(mitjax.load_config(f"configs/{name}.py:{preset}"))
        assert default_workdir(config.to_dict()).endswith(f"-{preset}-seed0-{digest}")
