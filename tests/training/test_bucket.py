"""A run's folder at a gs:// address, through the real gcsfs and a loopback stand-in."""

import io
import threading

import numpy as np
import pytest

from mitjax import calibration_report
from mitjax.errors import RunError, UserError
from mitjax.runs import locking
from mitjax.runs.folder import RunFolder
from mitjax.training.checkpoints import Checkpoints
from tests.training import runs
from tests.training.bucket import Bucket


@pytest.fixture(scope="module")
def bucket():
    with Bucket() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", server.url)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(locking, "_LEASE_SECONDS", 1.5)
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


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
    with locking.exclusive(folder), pytest.raises(UserError, match="in use"), locking.exclusive(folder):
        pass
    assert "busy/.lock" not in bucket.objects


@pytest.mark.usefixtures("bucket")
@pytest.mark.parametrize("address", ["gs://no-such-bucket/run", "s3://bucket/run", "gs://"])
def test_folders_that_cannot_be_used(address):
    with pytest.raises(UserError, match="Give"), locking.exclusive(RunFolder(address)):
        pass
