"""Small folders of images, weights files and commands."""

import json
import tarfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from mitjax import __main__ as commands
from mitjax.config.loader import load_config
from mitjax.data.datasets import load_dataset
from mitjax.data.image_list import ImageList
from mitjax.images.decoding import NEWEST
from mitjax.runs.final_config import checked

COLOURS = {"red": (200, 60, 60), "sky blue": (60, 60, 200), "vért": (60, 200, 60)}


def noise(seed, shape=(8, 8, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def save(path, picture, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(path, **options)
    return path


def png_chunk(kind, body):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def class_folders(root, count=10, classes=tuple(COLOURS), size=8):
    """Distinct noise, by its place below the test's own folder."""
    for name in classes:
        for number in range(count):
            seed = zlib.crc32(f"{root.name}/{name}/{number}".encode())
            save(root / name / f"{number}.png", noise(seed, (size, size, 3)))
    return root


def image_case(name, folder):
    """Unpacks the files of a reported fault."""
    with tarfile.open(Path(__file__).with_name("image_cases.tar.xz")) as archive:
        archive.extractall(folder, [each for each in archive if each.name.startswith(name)], filter="data")
    return folder / name


def read(file, size=8, decoding=NEWEST):
    return ImageList.of_files([file]).pixels([0], size, decoding)[0]


def config_of(path=None, spec="configs/custom.py", **changes):
    changes |= {} if path is None else {"data__path": path}
    return checked(load_config(spec, {key.replace("__", "."): value for key, value in changes.items()}))


def load(path=None, **data):
    return load_dataset(config_of(path, **{f"data__{key}": value for key, value in data.items()}).data)


def run_command(capsys, *arguments):
    """The exit status, standard output (parsed, with --json) and standard error."""
    capsys.readouterr()
    status = commands.main([str(argument) for argument in arguments])
    out, err = capsys.readouterr()
    return status, json.loads(out) if "--json" in arguments and not status else out, err


def torch_tensors(bottleneck=False, depths=(2, 2, 2, 2), width=4, classes=5):
    """Seeded weights under torchvision's names, written out without the product's help."""
    rng, tensors = np.random.RandomState(0), {}

    def layer(conv, norm, inputs, outputs, size):
        tensors[f"{conv}.weight"] = rng.randn(outputs, inputs, size, size) / np.sqrt(inputs * size * size)
        for name, low, high in (("weight", 0.5, 1.5), ("bias", -0.1, 0.5), ("running_mean", -0.3, 0.3)):
            tensors[f"{norm}.{name}"] = rng.uniform(low, high, outputs)
        tensors[f"{norm}.running_var"] = rng.uniform(0.5, 2, outputs)

    layer("conv1", "bn1", 3, width, 7)
    features = width
    for group, depth in enumerate(depths):
        inner = width * 2**group
        plan = [(inner, 1), (inner, 3), (4 * inner, 1)] if bottleneck else [(inner, 3), (inner, 3)]
        for position in range(depth):
            block, inputs = f"layer{group + 1}.{position}", features
            for number, (outputs, size) in enumerate(plan, 1):
                layer(f"{block}.conv{number}", f"{block}.bn{number}", features, outputs, size)
                features = outputs
            if inputs != features:
                layer(f"{block}.downsample.0", f"{block}.downsample.1", inputs, features, 1)
    tensors |= {"fc.weight": rng.randn(classes, features) / np.sqrt(features), "fc.bias": rng.randn(classes)}
    return {name: np.float32(each) for name, each in tensors.items()} | {
        "bn1.num_batches_tracked": np.array(7)
    }


def weights_file(path, tensors=None):
    save_file(tensors or torch_tensors(), path)
    return path
