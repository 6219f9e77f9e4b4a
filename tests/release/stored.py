"""Unpacks what a release stored, and compares today's output with what that release recorded."""

import csv
import inspect
import io
import json
import re
import tarfile
from pathlib import Path

import pytest
from ml_collections import ConfigDict

import mitjax
from mitjax import __main__ as commands


def unpack(release, folder):
    with tarfile.open(Path(__file__).with_name(f"{release}.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return json.loads((folder / "recorded.json").read_text())


def printed(capsys, *arguments):
    status = commands.main(arguments)
    out, err = capsys.readouterr()
    assert status == 0, err
    return out, err


def parse(text):
    def cell(text):
        return float(text) if re.fullmatch(r"-?[\d.]+(e-\d+)?", text) else text

    if text.startswith(("{", "[")):
        return json.loads(text)
    return [{key: cell(value) for key, value in row.items()} for row in csv.DictReader(io.StringIO(text))]


def assert_still_holds(new, old, where=""):
    """New keys may appear, and sentences may be reworded."""
    if isinstance(old, dict):
        for key in old.keys() - {"warnings", "figure_warnings", "assumed", "note", "advice"}:
            assert_still_holds(new[key], old[key], f"{where}.{key}")
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_still_holds(*pair, where)
    else:
        assert new == (pytest.approx(old, rel=1e-4, abs=1e-5) if isinstance(old, float) else old), where


def assert_the_surface_remains(recorded, capsys):
    """Public names and their parameters, config keys and their defaults, and each command's flags."""
    for name, parameters in recorded["parameters"].items():
        value = getattr(mitjax, name)
        found = list(inspect.signature(value).parameters) if callable(value) else []
        assert [each for each in found if each in parameters] == parameters, name
    assert _flat(mitjax.default_config()).items() >= _flat(ConfigDict(recorded["config"])).items()
    for command, flags in recorded["flags"].items():
        with pytest.raises(SystemExit, match="0"):
            commands.main([command, "--help"])
        assert set(re.findall(r"--[a-z][a-z-]+\b", capsys.readouterr().out)) >= set(flags), command


def _flat(config, prefix=""):
    found = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict):
            found |= _flat(value, f"{prefix}{key}.")
        else:
            found[prefix + key] = json.dumps(value)
    return found
