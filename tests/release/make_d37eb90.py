"""Records what the release d37eb90 stores and prints, as `d37eb90.tar.xz`. It runs on that release only:

git archive d37eb90 | tar -x -C RELEASE
cd EMPTY_FOLDER && PYTHONPATH=RELEASE python make_d37eb90.py
"""

import contextlib
import inspect
import io
import itertools
import json
import re
import signal
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

import mitjax
from mitjax import __main__ as commands


def settings(*values):
    return [f"--config.{value}" for value in values]


# Three epochs of three steps. A stopped run has two steps left, too few for rounding to grow.
_SHARED = settings(
    *("data.path=photos", "data.cache_dir=prepared", "data.image_size=8", "data.val_size=12"),
    *("num_epochs=3", "batch_size=12", "optimizer=adamw", "learning_rate=0.01", "weight_decay=0.05"),
    *("schedule=linear", "warmup_epochs=1", "ema=0.5", "data.flip=true"),
)
RUNS = {
    "plain": ["--config=configs/custom.py:erm", *_SHARED, *settings("model.width=2")],
    "streamed": [
        "--config=configs/custom.py:mit_l",
        *_SHARED,
        *settings("model.name=quicknet", "model.width=4", "data.stream=true", "data.min_crop_area=0.5"),
    ],
}
STOPPED_AT = 7
METHODS = ("none", "temperature", "vector", "matrix", "isotonic", "auto")
# Each is a table of labelled scores in `scores/`. A "score" is the one column of two classes.
SCORES = ("logits", "probabilities", "binary_logits", "binary_score", "binary_logit_score")
PROMISES = {
    "bare": [],
    "sets": ["--coverage=0.8"],
    "per_class": ["--coverage=0.8", "--per-class", "--max-error=0.2"],
    "defers_all": ["--max-error=0.001"],
}
CALIBRATORS = [
    *itertools.product(SCORES, METHODS, ["per_class"]),
    *itertools.product(["logits"], ["temperature"], ["bare", "sets", "defers_all"]),
]
PRINTED = [
    "predict finished/plain night --json --top=2",
    "predict finished/streamed night --json --calibrator=run_calibrator.json",
    "calibrate finished/plain --json",
    "calibrate saved/night.npz --json",
    "compare finished/plain finished/streamed --json",
    "report finished --format=csv",
    "report kept --format=csv",
]
EVALUATE = "evaluate finished/streamed --data night=night --unknown odd=odd --calibrator=run_calibrator.json"
EXPORT_INPUT = np.linspace(-2, 2, 2 * 8 * 8 * 3, dtype=np.float32).reshape(2, 8, 8, 3)


def output(*arguments, status=0):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        assert commands.main(arguments) == status, arguments
    return text.getvalue()


def make_photos(root, count, seed):
    rng, colours = (
        np.random.default_rng(seed),
        {"red": (200, 60, 60), "green": (60, 200, 60), "blue": (60, 60, 200)},
    )
    for (label, name), number in itertools.product(enumerate(colours), range(count)):
        colour = list(colours.values())[(label + (number % 7 == 6)) % 3]
        height, width = (40, 32) if number == 0 else (8 + number % 3, 8 + number % 4)
        pixels = np.uint8(rng.normal(colour, 30, (height, width, 3)).clip(0, 255))
        picture, suffix = Image.fromarray(pixels), "jpg" if number < 2 else "png"
        if number == 2:
            picture.putalpha(200)
        elif number == 3:
            picture = Image.fromarray(pixels[..., 0] * np.uint16(257))
        Path(root, name).mkdir(parents=True, exist_ok=True)
        picture.save(f"{root}/{name}/{number:02}.{suffix}")


def make_scores():
    rng = np.random.default_rng(0)
    Path("scores").mkdir()
    for name in SCORES:
        classes = ["no", "yes"] if name.startswith("binary") else ["cat", "dog", "owl"]
        labels = rng.integers(len(classes), size=206)
        logits = 2 * (rng.normal(size=(206, len(classes))) + 2 * np.eye(len(classes))[labels])
        probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
        header, values = {
            "probabilities": ([f"prob_{each}" for each in classes], probabilities),
            "binary_score": (["prob_no"], probabilities[:, :1]),
            "binary_logit_score": (["logit"], logits[:, 1:] - logits[:, :1]),
        }.get(name, ([f"logit_{each}" for each in classes], logits))
        rows = [",".join(f"{value:.3f}" for value in row) for row in values]
        labelled = [f"{row},{classes[label]}" for row, label in zip(rows, labels, strict=True)]
        Path(f"scores/{name}.csv").write_text("\n".join([",".join([*header, "label"]), *labelled[6:], ""]))
        Path(f"scores/{name}_new.csv").write_text("\n".join([",".join(header), *rows[:6], ""]))


def make_calibrators():
    Path("calibrators").mkdir()
    for scores, method, promise in CALIBRATORS:
        stem = f"calibrators/{scores}-{method}-{promise}"
        output(
            "calibrate",
            f"scores/{scores}.csv",
            f"--calibrator={method}",
            *PROMISES[promise],
            f"--save={stem}.json",
        )
        output("apply", f"{stem}.json", f"scores/{scores}_new.csv", f"--out={stem}.csv")


def make_stopped_run(name):
    from mitjax.training.loop import Loop

    after_call = Loop._after_call

    def signalled(loop, step, stop):
        if step == STOPPED_AT:
            signal.raise_signal(signal.SIGTERM)
        after_call(loop, step, stop)

    Loop._after_call = signalled
    # Without --workdir, so that the folder's name records the hash of the run's identity.
    output("train", *RUNS[name], status=128 + signal.SIGTERM)
    Loop._after_call = after_call


def surface():
    names = {name: getattr(mitjax, name) for name in mitjax.__all__}
    return {
        "parameters": {
            name: list(inspect.signature(value).parameters) if callable(value) else []
            for name, value in names.items()
        },
        "flags": {
            command: sorted(set(re.findall(r"--[a-z][a-z-]+\b", output(command, "--help"))))
            for command in re.findall(r"^  (\w+)  ", output("--help"), re.MULTILINE)
        },
        "config": mitjax.default_config().to_dict(),
    }


def main():
    for root, count, seed in (("photos", 20, 0), ("night", 4, 1), ("odd", 1, 2)):
        make_photos(root, count, seed)
    make_scores()
    make_calibrators()
    for name, flags in RUNS.items():
        output("train", *flags, f"--workdir=finished/{name}")
        make_stopped_run(name)
    fitted = ["--calibrator=vector", "--coverage=0.7", "--max-error=0.6", "--save=run_calibrator.json"]
    output("calibrate", "finished/streamed", *fitted)
    evaluated = output(*EVALUATE.split(), "--save=saved", "--json")
    output("report", "finished", "--keep=kept")
    output("export", "finished/plain", "--out=exported/model.safetensors")
    recorded = {
        "printed": {command: output(*command.split()) for command in PRINTED},
        "evaluated": json.loads(evaluated),
        "kept_report": output("report", "kept"),
        "exported_logits": np.asarray(mitjax.load_pretrained("exported")(EXPORT_INPUT)).tolist(),
    }
    Path("recorded.json").write_text(json.dumps(recorded | surface(), indent=1))
    for picture in Path("finished").rglob("*.png"):
        picture.unlink()
    # Some files name the folder in which they were made, which is nobody's business.
    for file in Path().rglob("commit_success.txt"):
        file.write_text(re.sub(r"/.*/link/", "/project/", file.read_text()))
    for file in Path().rglob("*.json"):
        file.write_text(file.read_text().replace(str(Path.cwd()), "/project"))
    names = sorted(path.name for path in Path().iterdir())
    with tarfile.open(Path(__file__).with_name("d37eb90.tar.xz"), "w:xz") as archive:
        for name in names:
            archive.add(name, filter=lambda member: member.replace(uname="", gname="", deep=False))


if __name__ == "__main__":
    main()
