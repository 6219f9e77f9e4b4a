"""The serving script, run as a server runs it, against `mitjax predict`."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import onnx
import pytest
from PIL import ExifTags, Image

from mitjax.export import script
from tests.custom.samples import noise, run_command, save
from tests.exporting.samples import NAMES, make_run
from tests.exporting.test_command import OWN_MODEL, export, fitted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MODEL = 'it\'s {a} "model".onnx'
DECODINGS = {
    "first": None,
    "deep": {"version": 2, "white_level": 4095},
    "cropped": {"version": 3, "white_level": 65535, "centre_crop": 0.875},
}
WITHOUT_MITJAX = """
import runpy, sys
sys.modules.update(dict.fromkeys("mitjax jax scipy tqdm onnx imagecodecs".split()))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_with(decoding, folder):
    run = make_run(folder / "run", code=OWN_MODEL.format(last="3 * x"))
    stored = json.loads((run / "config.json").read_text())
    stored["data_summary"]["decoding"] = DECODINGS[decoding]
    (run / "config.json").write_text(json.dumps(stored))
    return run


def served(*arguments):
    command = [sys.executable, "-I", "-c", WITHOUT_MITJAX, "moved/classify.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 8
    save(Path("photos/turned.jpg"), Image.fromarray(noise(0)).resize((200, 120)), exif=exif)
    save(Path("photos/clear.png"), noise(1, (40, 30, 4)))
    save(Path("photos/é/deep.png"), noise(2, (20, 20)).astype(np.uint16) * 16)
    save(Path("photos/#recycle/old.png"), noise(3))
    for seed in range(70):
        save(Path(f"photos/small/{seed}.png"), noise(seed))
    Path("photos/clip.mp4").touch()
    Path("server").mkdir()


@pytest.mark.parametrize("decoding", DECODINGS)
def test_the_script_prints_what_predict_prints(decoding, tmp_path, capsys):
    run, flags = run_with(decoding, tmp_path), ["--calibrator", "c.json"]
    fitted("isotonic", coverage=0.9, max_error=0.1).save("c.json")
    export(capsys, run, *flags, "--out", f"server/{MODEL}", "--script", "server/classify.py")
    Path("server").rename("moved")
    _, expected, said = run_command(capsys, "predict", run, "photos", *flags, "--json")
    result = served("photos")
    assert json.loads(result.stdout) == [
        each | {"confidence": pytest.approx(each["confidence"], abs=1e-4)} for each in expected
    ]
    assert {each["decision"] for each in expected} == {"accept", "defer"}
    assert {each["label"] for each in expected} <= set(NAMES)
    assert "clip.mp4" in said and result.stderr == said
    graph = onnx.shape_inference.infer_shapes(onnx.load(f"moved/{MODEL}")).graph
    assert onnx.TensorProto.DOUBLE not in {each.type.tensor_type.elem_type for each in graph.value_info}


def test_bad_files_are_named_and_only_an_earlier_script_is_replaced(tmp_path, capsys):
    arguments = [run_with("deep", tmp_path), "--out", "model.onnx", "--script"]
    Path("server/classify.py").write_text("mine")
    assert "belongs to something else" in run_command(capsys, "export", *arguments, "server/classify.py")[2]
    Path("server/classify.py").write_text(script.text(Path("a.py"), Path("earlier.onnx")))
    export(capsys, *arguments, "server/classify.py")
    Path("server").rename("moved")

    Path("colour.png").write_bytes(imagecodecs.png_encode(noise(0).astype(np.uint16) * 16))
    result = served("colour.png")
    assert (result.returncode, result.stdout) == (2, "") and "pip install imagecodecs" in result.stderr
    classify = runpy.run_path("moved/classify.py")["classify"]
    assert [each["file"] for each in classify([Path("colour.png")])] == ["colour.png"]
    Path("photos/cut.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(ValueError, match=r"1 image cannot be read:\n  photos/cut\.jpg"):
        classify("photos")


def test_the_check_sees_a_script_that_reads_files_in_another_way(tmp_path, monkeypatch, capsys):
    text = script.text
    monkeypatch.setattr(script, "text", lambda *paths: text(*paths).replace('"white")', '"black")'))
    status, _, said = run_command(capsys, "export", run_with("deep", tmp_path), "--out", "model.onnx")
    assert (status, "differ from the run's" in said, Path("model.onnx").exists()) == (1, True, False)
