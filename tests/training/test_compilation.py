import os
import subprocess
import sys

PROGRAM = """
import jax
from mitjax.training import process

process._LEAST_CACHED_SECONDS = 0
process.use_compilation_cache()
jax.monitoring.register_event_listener(lambda event, **_: print(event))
jax.jit(lambda x: x + 1)(1)
"""


def start(home, **settings):
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment = inherited | {"XDG_CACHE_HOME": str(home)} | settings
    return subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=True
    )


def test_a_second_start_finds_the_program_unless_others_could_have_changed_it(tmp_path):
    assert ["cache_hits" in start(tmp_path).stdout for _ in range(2)] == [False, True]
    folder = tmp_path / "mitjax" / "compiled"
    assert folder.stat().st_mode & 0o077 == 0
    folder.chmod(0o777)
    exposed = start(tmp_path)
    assert "cache_hits" not in exposed.stdout
    assert "Others can write" in exposed.stderr


def test_the_users_folder_comes_first(tmp_path):
    start(tmp_path, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "chosen"))
    assert [path.name for path in tmp_path.iterdir()] == ["chosen"]


def test_a_home_that_cannot_be_written_is_no_fault(tmp_path):
    (tmp_path / "file").touch()
    assert start(tmp_path / "file").stderr == ""
