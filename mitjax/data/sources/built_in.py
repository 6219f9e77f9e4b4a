"""The built-in data sets: where each comes from, and how its files are read."""

import dataclasses
import hashlib
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mitjax.data.download import Download
from mitjax.data.source import Contents, Examples, Found, Source
from mitjax.images import pictures

_NUMERALS = [str(digit) for digit in range(10)]


def _find_folder(root: Path, marker: str, title: str) -> Path:
    """The one folder that holds a file named `marker`: `root`, or one of the nearest below it."""
    for depth in range(4):
        folders = sorted(path.parent for path in root.glob("*/" * depth + marker) if path.is_file())
        if len(folders) > 1:
            names = ", ".join(str(folder.relative_to(root)) for folder in folders)
            raise ValueError(f"it holds more than one copy of {title}: {names}")
        if folders:
            return folders[0]
    raise ValueError(f"it holds no {marker}, so it is not {title}")


# The handwritten digits that come with scikit-learn (Alpaydin and Kaynak, UCI, 1998).

_DIGITS_FILE, _DIGITS_LEVELS = "digits.csv.gz", 16


def _find_digits(root: Path) -> Found:
    file = _find_folder(root, _DIGITS_FILE, "scikit-learn's digits") / _DIGITS_FILE
    return Found([file], lambda: _read_digits(file))


def _read_digits(file: Path) -> Contents:
    table = np.loadtxt(file, delimiter=",", ndmin=2)
    grey = np.round(table[:, :-1] * 255 / _DIGITS_LEVELS).astype(np.uint8).reshape(len(table), 8, 8, 1)
    examples = Examples(table[:, -1].astype(int), grey.repeat(3, axis=-1).__getitem__)
    return Contents(_NUMERALS, {"train": examples})


DIGITS = Source(
    "digits",
    _find_digits,
    val_size=140,
    loose_files=[_DIGITS_FILE],
    bundled=("sklearn", f"datasets/data/{_DIGITS_FILE}"),
)

# Street View House Numbers (Netzer et al., 2011): the cropped digits, without the `extra` split.

_SVHN_SHA256 = {
    "train_32x32.mat": "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
    "test_32x32.mat": "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
}


def _find_svhn(root: Path) -> Found:
    train, test = (_find_folder(root, name, "SVHN") / name for name in _SVHN_SHA256)
    return Found(
        [train, test], lambda: Contents(_NUMERALS, {"train": _read_svhn(train), "test": _read_svhn(test)})
    )


def _read_svhn(file: Path) -> Examples:
    from scipy.io import loadmat

    try:
        arrays = loadmat(file, variable_names=["X", "y"])
        pixels, labels = arrays["X"], arrays["y"].ravel().astype(int)
    except Exception as error:  # SciPy has no one exception for a damaged file.
        raise ValueError(f"{file.name} is truncated, or lacks SVHN's X and y ({error})") from error
    if pixels.shape != (32, 32, 3, len(labels)) or pixels.dtype != np.uint8:
        raise ValueError(
            f"X in {file.name} is {pixels.dtype} {pixels.shape}, not uint8 32×32×3×{len(labels)}"
        )
    # SVHN stores the digit 0 as 10.
    return Examples(np.where(labels == 10, 0, labels), lambda index: pixels[..., index])


SVHN = Source(
    "svhn",
    _find_svhn,
    val_size=5000,
    loose_files=list(_SVHN_SHA256),
    downloads=[
        Download(f"http://ufldl.stanford.edu/housenumbers/{name}", "sha256", checksum)
        for name, checksum in _SVHN_SHA256.items()
    ],
)

# CIFAR-10 and CIFAR-100 (Krizhevsky, 2009).

_CIFAR_PIXELS = 3 * 32 * 32
_CIFAR_SITE = "https://www.cs.toronto.edu/~kriz"
# Unpickling can run code, so a file of the Python version is opened only if it is the official one.
OFFICIAL_PICKLE_MD5 = {
    "data_batch_1": "c99cafc152244af753f735de768cd75f",
    "data_batch_2": "d4bba439e000b95fd0a9bffe97cbabec",
    "data_batch_3": "54ebc095f3ab1f0389bbae665268c751",
    "data_batch_4": "634d18415352ddfa80567beed471001a",
    "data_batch_5": "482c414d41f54cd18b22e5b47cb7c3cb",
    "test_batch": "40351d587109b95175f43aff81a1287e",
    "batches.meta": "5ff9c542aee3614f3951f8cda6e48888",
    "train": "16019d7e3df5f24257cddd939b257f8d",
    "test": "f0ef6b0ae62326f3e7ffdfab6717acfc",
    "meta": "7973b15100ade9c7d40fb424638fde48",
}


@dataclasses.dataclass(frozen=True)
class _Cifar:
    """The file names of one CIFAR. Binary files add ".bin" to the stems in `splits`."""

    title: str
    num_classes: int
    label_bytes: int
    splits: Mapping[str, Sequence[str]]
    names_file: str
    pickled_names_file: str
    pickled_prefix: str

    def find(self, root: Path) -> Found:
        (test,) = self.splits["test"]
        try:
            folder, suffix, names = _find_folder(root, f"{test}.bin", self.title), ".bin", self.names_file
        except ValueError:
            if not any(any(root.glob("*/" * depth + self.pickled_names_file)) for depth in range(4)):
                raise
            names = self.pickled_names_file
            folder, suffix = _find_folder(root, names, self.title), ""
        wanted = [*(stem + suffix for stems in self.splits.values() for stem in stems), names]
        files = [folder / name for name in wanted if (folder / name).is_file()]
        return Found(files, lambda: self._read(files))

    def _read(self, files: Sequence[Path]) -> Contents:
        splits = {}
        for split, stems in self.splits.items():
            parts = [self._read_batch(file) for file in files if file.stem in stems]
            if not parts:
                raise ValueError(f"it holds no {stems[0]}.bin")
            labels, planes = (np.concatenate(columns) for columns in zip(*parts, strict=True))
            splits[split] = Examples(labels, planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).__getitem__)
        return Contents(self._read_names(files[-1]), splits)

    def _read_batch(self, file: Path) -> tuple[np.ndarray, np.ndarray]:
        if file.suffix != ".bin":
            batch = _unpickle_official(file)
            return np.array(batch[f"{self.pickled_prefix}labels"]), batch["data"]
        size, record = file.stat().st_size, self.label_bytes + _CIFAR_PIXELS
        if size == 0 or size % record:
            raise ValueError(f"{file.name} is truncated: {size:,} bytes are not whole records of {record:,}")
        records = np.fromfile(file, np.uint8).reshape(-1, record)
        # In CIFAR-100 the fine label follows the coarse one.
        return records[:, self.label_bytes - 1], records[:, self.label_bytes :]

    def _read_names(self, file: Path) -> list[str]:
        if file.name == self.pickled_names_file:
            return _unpickle_official(file)[f"{self.pickled_prefix}label_names"]
        names = file.read_text("utf-8-sig").split() if file.name == self.names_file else []
        return names if len(names) == self.num_classes else [str(n) for n in range(self.num_classes)]


def _unpickle_official(file: Path) -> dict[str, Any]:
    content = file.read_bytes()
    if hashlib.md5(content).hexdigest() != OFFICIAL_PICKLE_MD5[file.name]:
        raise ValueError(
            f"{file.name} is a pickle without the official checksum, and opening it could run code; "
            "use CIFAR's binary version"
        )
    return pickle.loads(content, encoding="latin1")


_CIFAR10 = _Cifar(
    title="CIFAR-10",
    num_classes=10,
    label_bytes=1,
    splits={"train": [f"data_batch_{n}" for n in range(1, 6)], "test": ["test_batch"]},
    names_file="batches.meta.txt",
    pickled_names_file="batches.meta",
    pickled_prefix="",
)
_CIFAR100 = _Cifar(
    title="CIFAR-100",
    num_classes=100,
    label_bytes=2,
    splits={"train": ["train"], "test": ["test"]},
    names_file="fine_label_names.txt",
    pickled_names_file="meta",
    pickled_prefix="fine_",
)

_CIFAR10_SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_CIFAR100_SHA256 = "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"

CIFAR10 = Source(
    "cifar10",
    _CIFAR10.find,
    val_size=5000,
    downloads=[Download(f"{_CIFAR_SITE}/cifar-10-binary.tar.gz", "sha256", _CIFAR10_SHA256)],
)
CIFAR100 = Source(
    "cifar100",
    _CIFAR100.find,
    val_size=5000,
    downloads=[Download(f"{_CIFAR_SITE}/cifar-100-binary.tar.gz", "sha256", _CIFAR100_SHA256)],
)

# Tiny-ImageNet (Stanford CS231n). Its `test` images have no labels, so its `val` is our test set.

_TINY_ANNOTATIONS, _TINY_SIZE = "val_annotations.txt", (64, 64)


def _find_tiny(root: Path) -> Found:
    annotations = _find_folder(root, _TINY_ANNOTATIONS, "Tiny-ImageNet") / _TINY_ANNOTATIONS
    train, val = annotations.parent.parent / "train", annotations.parent
    if not train.is_dir():
        raise ValueError(f"it holds no train folder beside {val.name}")
    # rglob does not follow links, and a subset is often a folder of links to classes.
    folders = [folder for parent in (train, val) for folder in parent.glob("[!.]*") if folder.is_dir()]
    images = [path for folder in folders for path in folder.rglob("*") if _is_image(path.relative_to(folder))]
    images += [path for path in val.iterdir() if _is_image(path.relative_to(val))]
    images.sort(key=_natural_order)
    return Found([annotations, *images], lambda: _read_tiny(annotations, images))


def _is_image(path: Path) -> bool:
    is_hidden = any(part.startswith(".") for part in path.parts)
    return path.suffix.lower() in (".jpeg", ".jpg", ".png") and not is_hidden


def _natural_order(path: Path) -> list[str]:
    """By name alone, with val_2 before val_10, so that moving `val` into class folders changes nothing."""
    return [
        *(part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)),
        str(path),
    ]


def _read_tiny(annotations: Path, images: Sequence[Path]) -> Contents:
    depth = len(annotations.parent.parts)
    train = {path: path.parts[depth] for path in images if path.parts[depth - 1] == "train"}
    class_names = sorted(set(train.values()))

    rows = (line.split() for line in annotations.read_text("utf-8-sig").splitlines())
    annotated = {row[0]: row[1] for row in rows if len(row) > 1}
    test = {}
    for path in images:
        if path in train:
            continue
        if path.name not in annotated:
            raise ValueError(f"{_TINY_ANNOTATIONS} has no line for {path.name}")
        test[path] = annotated[path.name]
    if strangers := set(test.values()) - set(class_names):
        raise ValueError(f"val holds images of the class {min(strangers)}, and train holds none")

    def examples(classes: Mapping[Path, str]) -> Examples:
        labels, files = np.searchsorted(class_names, list(classes.values())), list(classes)
        return Examples(labels, files.__getitem__, ["/".join(file.parts[depth - 1 :]) for file in files])

    return Contents(class_names, {"train": examples(train), "test": examples(test)})


def _decode_tiny(image: pictures.Original) -> np.ndarray:
    """In full, whatever the run's size, and with no regard to metadata."""
    with pictures.opened(image) as picture:
        if picture.size != _TINY_SIZE:
            raise ValueError(f"its size is {picture.size}, not {_TINY_SIZE}")
        return np.asarray(picture.convert("RGB"))


TINY_IMAGENET = Source(
    "tinyimagenet",
    _find_tiny,
    val_size=10000,
    own_decoder=_decode_tiny,
    downloads=[
        Download(
            "http://cs231n.stanford.edu/tiny-imagenet-200.zip", "md5", "90528d7ca1a48142e341f4ef8d21d0de"
        )
    ],
)
