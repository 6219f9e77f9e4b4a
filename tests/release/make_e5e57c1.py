"""Records what the release e5e57c1 stores and prints, as `e5e57c1.tar.xz`. It runs on that release only:

git archive e5e57c1 | tar -x -C RELEASE
cd EMPTY_FOLDER && PYTHONPATH=RELEASE python make_e5e57c1.py
"""

import contextlib
import inspect
import io
import itertools
import json
import os
import re
import shutil
import signal
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

import mitjax
from mitjax import __main__ as commands

# Three epochs of three steps. The stopped run has two steps left, too few for rounding to grow.
DIGITS = [
    f"--config.{setting}"
    for setting in (
        *("model.width=2", "num_epochs=3", "batch_size=32", "decay_at=0.5", "decay_factor=0.5"),
        *("data.train_limit=100", "data.val_size=60", "data.test_limit=60"),
    )
]
PHOTOS = [
    "--config=configs/custom.py:mit_l",
    "--config.data.path=photos",
    "--config.data.cache_dir=prepared",
    "--config.model.function=net.py:Net",
    "--config.num_epochs=4",
]
STOPPED_AT = 7
NET = """from flax import nnx


class Net(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.conv = nnx.Conv(3, 4, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(4, num_classes, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.conv(x)))).mean((1, 2)))
"""
PRINTED = [
    "predict own_model photos/red --json",
    "predict finished photos/red --json",
    "calibrate finished --json",
    "compare grid/digits/resnet18/erm finished --json",
    "report kept --format=csv",
]


def output(*arguments, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        assert commands.main(arguments) == status
    return text.getvalue()


def make_photos():
    rng, colours = np.random.default_rng(0), {"red": (200, 60, 60), "blue": (60, 60, 200)}
    for (label, name), number in itertools.product(enumerate(colours), range(20)):
        colour = list(colours.values())[(label + (number % 4 == 0)) % 2]
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        pixels = np.uint8(rng.normal(colour, 30, (8, 8, 3)).clip(0, 255))
        Image.fromarray(pixels).save(f"photos/{name}/{number:02}.png")


def make_stopped_run():
    from mitjax.training.loop import Loop

    after_step, steps = Loop._after_step, itertools.count(1)

    def signalled(*arguments):
        if next(steps) == STOPPED_AT:
            signal.raise_signal(signal.SIGTERM)
        after_step(*arguments)

    Loop._after_step = signalled
    # Without --workdir, so that the folder's name records the hash of the run's identity.
    output("train", "--config=configs/digits.py:mit_a", *DIGITS, status=128 + signal.SIGTERM)
    Loop._after_step = after_step


def surface():
    names = {name: getattr(mitjax, name) for name in mitjax.__all__}
    return {
        "parameters": {
            name: list(inspect.signature(value).parameters) if callable(value) else []
            for name, value in names.items()
        },
        "flags": {
            command: sorted(set(re.findall(r"--[a-z][a-z-]+\b", output(command, "--help"))))
            for command in ("train", "calibrate", "compare", "predict", "plan", "sweep", "report")
        },
        "config": mitjax.default_config().to_dict(),
    }


def main():
    os.environ["TFDS_DATA_DIR"] = "unpacked"
    make_photos()
    Path("net.py").write_text(NET)
    output("train", *PHOTOS, "--workdir=own_model")
    output("train", "--config=configs/digits.py:mit_a", *DIGITS, "--workdir=finished")
    make_stopped_run()
    grid = ["--methods=erm,mit_a", "--seeds=0,1", "--workdir=grid"]
    output("sweep", "--config=configs/digits.py", *DIGITS, *grid)
    output("report", "grid", "--keep=kept")
    printed = {command: output(*command.split()) for command in PRINTED}
    Path("recorded.json").write_text(json.dumps({"printed": printed, **surface()}, indent=1))
    for folder in [*Path("grid").rglob("checkpoints"), *Path("grid").rglob("mit_a"), "unpacked"]:
        shutil.rmtree(folder)
    for picture in Path("grid").rglob("*.png"):
        picture.unlink()
    shutil.copytree(Path(mitjax.__file__).parents[1] / "examples", "examples")
    # Two kinds of file name the folder in which they were made, which is nobody's business.
    for file in [*Path().rglob("commit_success.txt"), Path("own_model/config.json")]:
        file.write_text(file.read_text().replace(str(Path.cwd()), "/project"))
    names = sorted(path.name for path in Path().iterdir())
    with tarfile.open(Path(__file__).with_name("e5e57c1.tar.xz"), "w:xz") as archive:
        for name in names:
            archive.add(name, filter=lambda member: member.replace(uname="", gname="", deep=False))


if __name__ == "__main__":
    main()
