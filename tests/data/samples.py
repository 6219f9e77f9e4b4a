"""Small data sets in the official layouts. Each writer returns {split: (images, labels)}."""

import numpy as np
from PIL import Image
from scipy.io import savemat

from mitjax.data import cache
from mitjax.data.store import SizeRange, View


def prepare(source, path, cache_dir):
    return cache.prepare(source, path and str(path), str(cache_dir), View(SizeRange(1, 64)))


def random_images(count, seed, side=32):
    return np.random.default_rng(seed).integers(0, 256, (count, side, side, 3), np.uint8)


def _records(images, *label_columns):
    return np.column_stack([*label_columns, images.transpose(0, 3, 1, 2).reshape(len(images), -1)]).astype(
        "u1"
    )


def write_cifar10(root, seed=0):
    folder = root / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    images, labels = random_images(60, seed), np.arange(60) % 10
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for name, records in zip(names, np.split(_records(images, labels), 6), strict=True):
        records.tofile(folder / f"{name}.bin")
    (folder / "batches.meta.txt").write_text("\n".join("abcdefghij") + "\n\n")
    return {"train": (images[:50], labels[:50]), "test": (images[50:], labels[50:])}


def write_cifar100(root):
    folder = root / "cifar-100-binary"
    folder.mkdir(parents=True)
    splits = {
        "train": (random_images(20, 0), np.arange(80, 100)),
        "test": (random_images(3, 1), np.arange(3)),
    }
    for name, (images, labels) in splits.items():
        _records(images, labels // 5, labels).tofile(folder / f"{name}.bin")
    return splits


def write_svhn(root):
    root.mkdir(parents=True, exist_ok=True)
    splits = {"train": (random_images(4, 0), [0, 1, 9, 0]), "test": (random_images(2, 1), [0, 1])}
    for name, (images, labels) in splits.items():
        stored = np.uint8([[label or 10] for label in labels])
        savemat(root / f"{name}_32x32.mat", {"X": images.transpose(1, 2, 3, 0), "y": stored})
    return splits


def write_tinyimagenet(root):
    """Flat grey images, which JPEG keeps exactly. Every other one is stored as greyscale."""
    folder = root / "tiny-imagenet-200"
    classes = ["n03", "n01", "n02"]

    def save(path, level):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (64, 64), level).convert("RGB" if level % 16 else "L").save(path, "JPEG", quality=100)
        return np.full((64, 64, 3), level, np.uint8)

    train = [
        save(folder / f"train/n0{c + 1}/images/n0{c + 1}_{n}.JPEG", 64 * c + 8 * n)
        for c in range(3)
        for n in range(4)
    ]
    test = [save(folder / f"val/images/val_{n}.JPEG", 8 * n) for n in range(12)]
    save(folder / "test/images/test_0.JPEG", 0)
    (folder / "wnids.txt").write_text("\n".join(classes))
    lines = [f"val_{n}.JPEG\t{classes[n % 3]}\t0\t0\t63\t63\n" for n in reversed(range(12))]
    (folder / "val/val_annotations.txt").write_text("".join(lines))
    return {"train": (train, np.arange(12) // 4), "test": (test, [2, 0, 1] * 4)}


WRITERS = {
    "cifar10": write_cifar10,
    "cifar100": write_cifar100,
    "svhn": write_svhn,
    "tinyimagenet": write_tinyimagenet,
}


def photo(seed):
    """Smooth, as a photo is, and unlike any other."""
    return Image.fromarray(np.random.default_rng(seed).integers(30, 200, (6, 6, 3), np.uint8)).resize(
        (48, 48)
    )
