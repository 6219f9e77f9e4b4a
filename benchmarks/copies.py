"""How many copies are found, how many look-alikes are taken for copies, and what the search costs.

python benchmarks/copies.py [--photos PATH ...] [--times]
"""

import argparse
import functools
import io
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance
from sklearn.datasets import load_digits

import mitjax
from mitjax.data import copies, records  # noqa: F401 (TFDS's import is no part of the time)
from mitjax.data.datasets import load_dataset
from mitjax.data.evaluation_set import open_set
from mitjax.data.image_list import ImageList
from mitjax.images import pictures, thumbnails
from mitjax.images.decoding import NEWEST
from mitjax.images.pixels import to_pixels

COUNT, COPIED = 1000, 100
# The search's limits were chosen on the drawings of the seed 1.
rng = np.random.default_rng(2)


def encoded(picture: Image.Image, quality: int | None = None) -> bytes:
    picture.save(file := io.BytesIO(), "JPEG" if quality else "PNG", quality=quality, compress_level=1)
    return file.getvalue()


def resized(picture: Image.Image, factor: float) -> Image.Image:
    return picture.resize((round(picture.width * factor), round(picture.height * factor)))


EDITS: dict[str, Callable[[Image.Image], bytes]] = {
    "JPEG 40": lambda picture: encoded(picture, 40),
    "JPEG 75": lambda picture: encoded(picture, 75),
    "half": lambda picture: encoded(resized(picture, 0.5)),
    "1.5 × JPEG": lambda picture: encoded(resized(picture, 1.5), 75),
    "10% lighter": lambda picture: encoded(ImageEnhance.Brightness(picture).enhance(1.1)),
    "20% lighter": lambda picture: encoded(ImageEnhance.Brightness(picture).enhance(1.2)),
    "20% darker": lambda picture: encoded(ImageEnhance.Brightness(picture).enhance(0.8)),
}


def grey(levels: np.ndarray) -> Image.Image:
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8)).convert("RGB")


def chest() -> Image.Image:
    """Two lungs with ribs, in a body. Any two of these correlate at about 0.99."""
    y, x = (
        (each + rng.normal(0, 0.02)) * rng.normal(1, 0.03)
        for each in np.mgrid[-1:1:128j, -1:1:128j].astype(float)
    )

    def oval(centre: float, width: float, height: float) -> np.ndarray:
        return 0.5 - 0.5 * np.tanh(4 * (((x - centre) / width) ** 2 + (y / height) ** 2 - 1))

    levels = 20 + 190 * oval(0, 0.9, 1.3) + rng.normal(0, 4, x.shape)
    for centre in (-0.38, 0.38):
        ribs = 1 + 0.15 * np.sin(rng.normal(28, 1) * (y + 0.4 * x**2) + rng.normal(0, 0.7))
        levels -= rng.normal(105, 6) * oval(centre, rng.normal(0.27, 0.012), rng.normal(0.62, 0.03)) * ribs
    return grey(levels)


def form(kind: int) -> Image.Image:
    """One of three forms, filled in with random letters."""
    draw = ImageDraw.Draw(page := Image.new("RGB", (240, 320), "white"))
    draw.rectangle((20 + 40 * kind, 12, 110 + 40 * kind, 36), fill="navy")
    for top in range(60, 300, 40):
        draw.rectangle((20, top, 220, top + 26), outline="black")
        draw.text((30, top + 8), "".join(rng.choice(list("abefgikmow 0147"), rng.integers(6, 16))), "black")
    return page


def blank(has_speck: bool) -> Image.Image:
    levels = rng.normal(245, 2, (96, 96))
    top, left = rng.integers(4, 88, 2)
    levels[top : top + 4, left : left + 4] -= has_speck * rng.integers(50, 245)
    return grey(levels)


def collections(photos: Sequence[Path]) -> Iterator[tuple[str, list[Image.Image]]]:
    for path in photos:
        with tempfile.TemporaryDirectory() as scratch:
            images = open_set(path, [], NEWEST, Path(scratch, "set"), is_labelled=False).originals
            yield path.name, images.each(whole, range(min(COUNT, len(images))))
    digits = [grey(each * 16) for each in load_digits().images]
    yield "digits of 8 pixels", digits
    yield "digits of 32 pixels", [resized(each, 4) for each in digits]
    yield "drawn chests", [chest() for _ in range(COUNT)]
    yield "drawn forms", [form(number % 3) for number in range(COUNT)]
    yield "blank pages", [blank(has_speck=False) for _ in range(COUNT)]
    yield "pages with a speck", [blank(has_speck=True) for _ in range(COUNT)]


def whole(image: pictures.Original) -> Image.Image:
    with pictures.opened(image) as picture:
        return picture.convert("RGB")


def signatures(files: Sequence[pictures.Original]) -> np.ndarray:
    return copies.read_signatures(ImageList([""] * len(files), files.__getitem__), NEWEST)


def found(originals: np.ndarray, *made: np.ndarray) -> float:
    """The share of the copies, each of one of the first originals, that are grouped with it."""
    numbers = copies.find_originals(np.concatenate([originals, *made]))
    return float(np.mean(numbers[len(originals) :].reshape(len(made), -1) == numbers[: len(made[0])]))


def measure_groups(photos: Sequence[Path]) -> None:
    print("set", "images", "in a group", "largest", "of 60", *EDITS, "all at once", sep=" | ")
    for title, images in collections(photos):
        originals = signatures(list(map(np.asarray, images)))
        sizes, of_few = (np.bincount(copies.find_originals(each)) for each in (originals, originals[:60]))
        made = [signatures(list(map(edit, images[:COPIED]))) for edit in EDITS.values()]
        shares = [f"{found(originals, *each):.1%}" for each in (*zip(made, strict=True), made)]
        grouped = f"{sizes[sizes > 1].sum() / len(images):.1%}"
        print(title, len(images), grouped, sizes.max(), of_few.max(), *shares, sep=" | ")


def texture(side: int) -> Image.Image:
    coarse = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize((side, side))
    return Image.fromarray((coarse + rng.normal(0, 6, (side, side, 1))).clip(0, 255).astype(np.uint8))


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def measure_share(count: int, side: int, quality: int | None, size: int, is_streamed: bool) -> None:
    """Against preparing the same data with blank thumbnails, which need no decoding and no search."""
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(count):
            (folder := Path(scratch, "photos", str(number % 10))).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.{'jpg' if quality else 'png'}").write_bytes(encoded(texture(side), quality))
        keys = {"data.path": f"{scratch}/photos", "data.image_size": size, "data.stream": is_streamed}

        def prepare(cache: str) -> None:
            config = mitjax.load_config("configs/custom.py", keys | {"data.cache_dir": f"{scratch}/{cache}"})
            load_dataset(config.data).train.channel_statistics()

        nothing = bytes(thumbnails.THUMBNAIL.itemsize)
        plain = {
            "with_pixels": lambda image, size, decoding: (nothing, to_pixels(image, size, decoding)),
            "thumbnail": lambda image, decoding: (nothing, to_pixels(image, 1, decoding))[0],
        }
        with mock.patch.multiple(thumbnails, **plain):
            without = min(seconds(functools.partial(prepare, f"plain{turn}")) for turn in range(2))
        total = min(seconds(functools.partial(prepare, f"searched{turn}")) for turn in range(2))
    kind = f"{count:,} {'JPEG' if quality else 'PNG'}s of {side} pixels at {size}{', streamed' * is_streamed}"
    print(f"{kind}: {total:.1f} s of CPU, of which finding copies is {1 - without / total:.0%}")


def measure_growth() -> None:
    for count in (50_000, 200_000):
        small = np.zeros(count, thumbnails.THUMBNAIL)
        walks = rng.standard_normal((count, 16, 16), np.float32).cumsum(1).cumsum(2)
        walks -= walks.mean((1, 2), keepdims=True)
        # The last tenth are copies of the first, with about the noise of a small JPEG.
        tenth = count // 10
        walks[-tenth:] = walks[:tenth] + 0.3 * rng.standard_normal((tenth, 16, 16))
        small["grey"] = (128 + 6 * walks).clip(0, 255)
        began = time.process_time()
        numbers = copies.find_originals(copies.as_signatures(np.arange(count), small))
        share = np.mean(numbers[-tenth:] == numbers[:tenth])
        print(
            f"Searching {count:,} thumbnails: {time.process_time() - began:.1f} s of CPU, {share:.1%} found"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, nargs="+", default=[], help="folders, archives or .npz files")
    parser.add_argument("--times", action="store_true", help="measure the cost in place of the groups")
    args = parser.parse_args()
    if not args.times:
        return measure_groups(args.photos)
    measure_growth()
    pngs, jpegs = [(3000, 32, None, 32), (100, 400, None, 128)], [(300, 400, 90, 64), (300, 400, 90, 128)]
    for case in (*pngs, *jpegs, (100, 1000, 90, 224)):
        measure_share(*case, is_streamed=False)
    measure_share(300, 400, 90, 224, is_streamed=True)


if __name__ == "__main__":
    main()
