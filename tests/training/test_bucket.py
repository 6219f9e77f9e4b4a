"""A run's folder at a gs:// address, through the real gcsfs and a loopback stand-in."""

import asyncio
import io
import itertools
import threading
import time
import types

import gcsfs.retry
import numpy as np
import pytest
from etils.epath import gpath

from mitjax import buckets, calibration_report, retrying
from mitjax.errors import PassingFault, RunError, UserError
from mitjax.exit_status import exit_status
from mitjax.runs import folder_lock
from mitjax.runs.folder import RunFolder
from mitjax.training.checkpoints import Bucket as CheckpointBucket
from mitjax.training.checkpoints import Checkpoints
from tests.training import runs
from tests.training.bucket import Bucket


@pytest.fixture(scope="module")
def bucket():
    with Bucket() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", server.url)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(folder_lock, "_LEASE_SECONDS", 1.5)
        # Nothing may go through etils, which would use TensorFlow's client where that is installed.
        patch.delitem(gpath._PREFIX_TO_BACKEND, "gs")
        # gcsfs makes its six attempts as usual, but without the half minute of pauses.
        patch.setattr(gcsfs.retry, "asyncio", types.SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
        patch.setattr(retrying, "_LONGEST_PAUSE_SECONDS", 0)
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def fail(bucket, monkeypatch):
    return lambda fault: monkeypatch.setattr(bucket, "fault", fault)


def outages(*faults):
    """Of every 23 requests, 13 in a row fail, which is more than gcsfs sits out. Each kind has its turn."""
    pattern = itertools.cycle([each for fault in faults for each in [fault] * 13 + [None] * 10])
    return lambda *_: next(pattern)


def test_a_run_trains_and_resumes_in_a_bucket(bucket, undisturbed, capsys):
    runs.train("gs://bucket/a run[1]")
    names = {name.split("/")[1] for name in bucket.objects if name.startswith("a run[1]/")}
    assert names == {path.name for path in undisturbed.iterdir()} - {".lock"}

    assert Checkpoints("gs://bucket/a run[1]/checkpoints").steps() == [20, 24]

    # As after a preemption during the last upload.
    for name in ("results.json", "logits.npz", "checkpoints/24/progress.json"):
        del bucket.objects[f"a run[1]/{name}"]
    bucket.objects["a run[1]/.lock"] = b"a run that died"
    results = runs.train("gs://bucket/a run[1]")
    assert "Resuming from step 20" in capsys.readouterr().err
    with np.load(io.BytesIO(bucket.objects["a run[1]/logits.npz"])) as saved:
        np.testing.assert_array_equal(saved["test_logits"], runs.logits(undisturbed)[21:])
    assert calibration_report("gs://bucket/a run[1]")["ece"] == results["ece"]


def test_half_an_upload_is_no_checkpoint(bucket):
    bucket.objects["cut/checkpoints/5/state/_METADATA"] = b"{}"
    assert Checkpoints(RunFolder("gs://bucket/cut").path / "checkpoints").restore_newest(None) is None


def test_a_refusal_is_not_taken_for_damage_or_an_empty_folder(bucket):
    bucket.objects["forbidden/5/progress.json"] = b"{}"
    folder = RunFolder("gs://bucket/forbidden")
    with pytest.raises(UserError, match="your access"):
        folder.holds_run()
    with pytest.raises(RunError, match="Try again"):
        Checkpoints(folder.path).restore(5, None)
    with pytest.raises(RunError, match="Could not list"):
        Checkpoints(folder.path).restore_newest(None)


def test_a_live_run_keeps_a_second_out(bucket):
    folder = RunFolder("gs://bucket/busy")
    with (
        folder_lock.exclusive(folder),
        pytest.raises(UserError, match="in use"),
        folder_lock.exclusive(folder),
    ):
        pass
    assert "busy/.lock" not in bucket.objects


def cut_off(bucket, lock, then):
    """An outage that outlasts a lease. At its end the lock holds `then`, unless that is "its own"."""
    end, ended = time.monotonic() + 1.5 * folder_lock._LEASE_SECONDS, threading.Lock()

    def fault(*_):
        if time.monotonic() < end:
            time.sleep(0.01)
            return 503
        if then != "its own" and ended.acquire(blocking=False):
            bucket.objects.update({lock: then}) if then else bucket.objects.pop(lock)

    return fault


@pytest.mark.parametrize("lock", [b"a live successor", None], ids=["live", "finished"])
def test_a_run_that_was_cut_off_leaves_its_successor_alone(lock, bucket, fail, monkeypatch):
    monkeypatch.setattr(bucket, "objects", {"lost/checkpoints/5/progress.json": b"theirs"})
    folder = RunFolder("gs://bucket/lost")
    with folder_lock.exclusive(folder):
        fail(cut_off(bucket, "lost/.lock", lock))
        with pytest.raises(RunError, match="Another run took over"):
            folder.write("metrics.jsonl", b"late")
        with pytest.raises(RunError, match="Another run took over"):
            CheckpointBucket("gs://bucket/lost/checkpoints").remove("5")
    assert bucket.objects.pop("lost/.lock", None) == lock
    assert bucket.objects == {"lost/checkpoints/5/progress.json": b"theirs"}


def test_a_run_that_was_cut_off_goes_on_if_nobody_came(bucket, fail):
    folder = RunFolder("gs://bucket/kept")
    with folder_lock.exclusive(folder):
        fail(cut_off(bucket, "kept/.lock", "its own"))
        folder.write("metrics.jsonl", b"late")
    assert [name for name in bucket.objects if name.startswith("kept/")] == ["kept/metrics.jsonl"]


@pytest.mark.usefixtures("bucket")
@pytest.mark.parametrize("address", ["gs://no-such-bucket/run", "s3://bucket/run", "gs://"])
def test_folders_that_cannot_be_used(address):
    with pytest.raises(UserError, match="Give"), folder_lock.exclusive(RunFolder(address)):
        pass


@pytest.mark.slow
def test_outages_at_any_point_change_nothing(bucket, fail, undisturbed, capsys):
    fail(outages(503, 429, "hang up", 502, 500))
    results = runs.train("gs://bucket/shaky")
    assert "Trying again" in capsys.readouterr().err
    with np.load(io.BytesIO(bucket.objects["shaky/logits.npz"])) as saved:
        np.testing.assert_array_equal(saved["test_logits"], runs.logits(undisturbed)[21:])
    assert Checkpoints("gs://bucket/shaky/checkpoints").steps() == [20, 24]
    assert calibration_report("gs://bucket/shaky")["ece"] == results["ece"]


@pytest.mark.slow
def test_a_lasting_outage_has_its_own_status_and_the_run_resumes(bucket, fail, monkeypatch, capsys):
    def train(fault):
        fail(fault)
        return exit_status(lambda: runs.train("gs://bucket/outage")), capsys.readouterr().err

    def has(prefix):
        return any(name.startswith(f"outage/{prefix}") for name in list(bucket.objects))

    monkeypatch.setenv("MITJAX_RETRY_SECONDS", "0")
    # Both the first epoch's log and the checkpoints are written in the background.
    status, errors = train(lambda method, _: method == "POST" and has("checkpoints/5/progress") and 503)
    assert status == 75 and "outage/metrics.jsonl" in errors and "Run the same command again" in errors
    status, errors = train(lambda *_: has("checkpoints/15/") and 503)
    assert status == 75 and "Resuming from step 5" in errors and "outage/checkpoints/15/" in errors
    status, errors = train(lambda *_: None)
    assert status == 0 and "Resuming from step 10" in errors


@pytest.mark.parametrize(
    "look",
    [
        lambda folder: folder.path.exists(),
        lambda folder: folder.path.is_dir(),
        lambda folder: list(folder.path.glob("*/config.json")),
        lambda folder: folder.holds_run(),
        lambda folder: folder.read_config(),
        lambda folder: folder_lock.exclusive(folder).__enter__(),
        lambda folder: Checkpoints(folder.path).restore_newest(None),
        lambda folder: Checkpoints(folder.path).restore(5, None),
        lambda folder: calibration_report(f"{folder}/logits.npz"),
    ],
)
def test_an_outage_is_no_answer_and_no_mistake(look, fail, monkeypatch):
    monkeypatch.setenv("MITJAX_RETRY_SECONDS", "0")
    fail(lambda *_: 503)
    with pytest.raises(PassingFault, match="gs://bucket/down"):
        look(RunFolder("gs://bucket/down"))


def test_a_bucket_that_falls_silent_is_an_outage(fail, monkeypatch):
    monkeypatch.setenv("MITJAX_RETRY_SECONDS", "0")
    monkeypatch.setattr(buckets, "_SILENCE_SECONDS", 0.05)
    given_up = threading.Event()
    fail(lambda *_: given_up.wait(60) and "hang up")
    with pytest.raises(PassingFault, match="gs://bucket/silent"):
        RunFolder("gs://bucket/silent").holds_run()
    given_up.set()


@pytest.mark.parametrize("status", [400, 401, 403])
def test_a_refusal_is_not_waited_out(status, fail, capsys):
    fail(lambda *_: status)
    with pytest.raises(UserError, match="your access"):
        RunFolder("gs://bucket/private").holds_run()
    assert "Trying again" not in capsys.readouterr().err


def test_a_removal_that_is_cut_short_leaves_no_checkpoint(bucket, fail, monkeypatch):
    monkeypatch.setenv("MITJAX_RETRY_SECONDS", "0")
    bucket.objects |= {f"old/5/{name}": b"{}" for name in ("_METADATA", "progress.json", "state/a")}
    fail(lambda method, _: method == "DELETE" and "old/5/progress.json" not in bucket.objects and 503)
    with pytest.raises(PassingFault):
        CheckpointBucket("gs://bucket/old").remove("5")
    assert "old/5/_METADATA" in bucket.objects
    assert Checkpoints("gs://bucket/old").steps() == []


@pytest.mark.slow
def test_all_hosts_exit_with_the_status_of_an_outage(bucket, fail, monkeypatch):
    monkeypatch.setenv("MITJAX_RETRY_SECONDS", "0")
    fail(lambda *_: "pod/checkpoints/5/progress.json" in bucket.objects and 503)
    for host in runs.complete(*[runs.flags("gs://bucket/pod")] * 2):
        assert host.returncode == 75, host.stderr
        assert "Traceback" not in host.stderr


def test_folds_keep_only_their_logits_in_a_bucket(bucket):
    changes = {
        "data.folds": 2,
        "num_epochs": 1,
        "model.freeze": True,
        "data.flip": False,
        "data.crop_padding": 0,
    }
    assert runs.train("gs://bucket/folded", "erm", changes)["n_val"] == 260
    kept = {name for name in bucket.objects if name.startswith("folded/checkpoints/folds/")}
    assert kept == {f"folded/checkpoints/folds/{fold}.npz" for fold in range(2)}
