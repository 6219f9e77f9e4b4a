"""A command does its work, and gives its own status, whatever has become of its standard streams."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mitjax.exit_status import exit_status
from tests.calibration.helpers import simulate


def run(arguments, folder):
    command = f"{shlex.quote(sys.executable)} -m mitjax {arguments}"
    return subprocess.run(["bash", "-c", command], cwd=folder, capture_output=True, text=True, check=False)


@pytest.fixture
def folder(tmp_path):
    logits, labels = simulate()
    np.savez(tmp_path / "scores.npz", logits=logits, labels=labels)
    return tmp_path


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams(closing, folder):
    done = run(f"calibrate scores.npz --plot plot.png {closing}", folder)
    assert done.returncode == 0, done.stderr
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert run(f"calibrate missing.npz {closing}", folder).returncode == 2
    assert run(f"--help {closing}", folder).returncode == 0


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_streams_that_cannot_be_written(folder):
    assert run("calibrate missing.npz 2>/dev/full", folder).returncode == 2
    done = run("calibrate scores.npz >/dev/full", folder)
    assert (done.returncode, "Exception" in done.stderr) == (1, False)
    assert "The disk is full" in done.stderr


def test_running_out_of_memory_is_explained(capsys):
    assert exit_status(lambda: np.empty(2**50)) == 1
    assert "Out of memory" in capsys.readouterr().err
