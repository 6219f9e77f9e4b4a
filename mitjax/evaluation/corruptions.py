"""Common corruptions of images, of the kinds that Hendrycks and Dietterich (2019) list.

The strengths are ours. Lengths are shares of the image's side, so blur and weather look alike at any size.
The package imagecorruptions does not fit: it refuses images under 32 pixels, and blurs by pixels.
To add a corruption, write a function and add a row.
"""

import dataclasses
import io
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

from mitjax.data.source import Images

SEVERITIES = (1, 2, 3, 4, 5)


class Corruption(NamedTuple):
    """`apply` takes a square RGB image from 0 to 1, one of the five strengths, and random numbers."""

    apply: Callable[[np.ndarray, float, Generator], np.ndarray]
    strengths: tuple[float, float, float, float, float]


@dataclasses.dataclass(frozen=True)
class Corrupted:
    """An image's random numbers depend on its position alone: not on batches, devices or the severity."""

    clean: Images
    name: str
    severity: int

    def __len__(self) -> int:
        return len(self.clean)

    def images(self, positions: np.ndarray) -> np.ndarray:
        apply, strengths = CORRUPTIONS[self.name]
        strength, seed = strengths[self.severity - 1], zlib.crc32(self.name.encode())
        pixels = np.array(self.clean.images(positions))
        for index, position in np.ndenumerate(positions):
            rng = np.random.default_rng([seed, position])
            pixels[index] = _as_bytes(apply(pixels[index] / np.float32(255), strength, rng))
        return pixels


def gaussian_noise(image: np.ndarray, deviation: float, rng: Generator) -> np.ndarray:
    return image + deviation * rng.standard_normal(image.shape, np.float32)


def shot_noise(image: np.ndarray, photons: float, rng: Generator) -> np.ndarray:
    return rng.poisson(image * photons) / photons


def impulse_noise(image: np.ndarray, share: float, rng: Generator) -> np.ndarray:
    draws = rng.random(image.shape, np.float32)
    return np.where(draws < share, draws < share / 2, image)


def gaussian_blur(image: np.ndarray, width: float, _: Generator) -> np.ndarray:
    # A pixel counts as a square, so that a blur narrower than one still reaches its neighbours.
    reach = int(4 * width * len(image)) + 1
    offsets = np.arange(-reach, reach + 1)
    fine = np.linspace(-1, 1, 21)[:, None]
    kernel = ((1 - np.abs(fine)) * np.exp(-0.5 * ((offsets + fine) / (width * len(image))) ** 2)).sum(axis=0)
    for axis in (0, 1):
        image = ndimage.correlate1d(image, kernel / kernel.sum(), axis, mode="nearest")
    return image


def motion_blur(image: np.ndarray, length: float, rng: Generator) -> np.ndarray:
    return _streaked(image, length, rng.uniform(0, np.pi))


def fog(image: np.ndarray, density: float, rng: Generator) -> np.ndarray:
    clouds = sum(_resized(rng.random((cells, cells), np.float32), len(image)) / cells for cells in (2, 4, 8))
    opacity = 1 - np.exp(-density * 2.3 * np.asarray(clouds))
    return image + opacity[..., None] * (0.85 - image)


def snow(image: np.ndarray, share: float, rng: Generator) -> np.ndarray:
    flakes = _resized((rng.random((32, 32)) < share).astype(np.float32), len(image))
    falling = _streaked(flakes[..., None], 0.09, rng.uniform(0.3, 0.7) * np.pi)
    return image + (1 - image) * np.minimum(3 * falling + 2 * share, 1)


def brightness(image: np.ndarray, gain: float, _: Generator) -> np.ndarray:
    return image + gain


def contrast(image: np.ndarray, factor: float, _: Generator) -> np.ndarray:
    return factor * image + (1 - factor) * image.mean(axis=(0, 1))


def pixelate(image: np.ndarray, scale: float, _: Generator) -> np.ndarray:
    side, cells = len(image), max(1, int(scale * min(len(image), 64)))
    starts = np.arange(cells) * side // cells
    widths = np.diff(starts, append=side)
    for _turn in range(2):
        image = (np.add.reduceat(image, starts) / widths[:, None, None]).repeat(widths, axis=0).swapaxes(0, 1)
    return image


def jpeg(image: np.ndarray, quality: float, _: Generator) -> np.ndarray:
    Image.fromarray(_as_bytes(image)).save(file := io.BytesIO(), "jpeg", quality=int(quality))
    return np.asarray(Image.open(file)) / 255


CORRUPTIONS = {
    "gaussian_noise": Corruption(gaussian_noise, (0.03, 0.05, 0.08, 0.12, 0.18)),
    "shot_noise": Corruption(shot_noise, (400, 160, 70, 30, 14)),
    "impulse_noise": Corruption(impulse_noise, (0.01, 0.02, 0.04, 0.07, 0.12)),
    "gaussian_blur": Corruption(gaussian_blur, (0.008, 0.014, 0.021, 0.03, 0.042)),
    "motion_blur": Corruption(motion_blur, (0.05, 0.08, 0.12, 0.17, 0.24)),
    "fog": Corruption(fog, (0.25, 0.5, 0.8, 1.15, 1.6)),
    "snow": Corruption(snow, (0.015, 0.03, 0.05, 0.075, 0.11)),
    "brightness": Corruption(brightness, (0.08, 0.16, 0.25, 0.35, 0.47)),
    "contrast": Corruption(contrast, (0.75, 0.55, 0.4, 0.27, 0.15)),
    "pixelate": Corruption(pixelate, (0.8, 0.65, 0.5, 0.38, 0.26)),
    "jpeg": Corruption(jpeg, (70, 45, 25, 14, 7)),
}


def _streaked(image: np.ndarray, length: float, angle: float) -> np.ndarray:
    """The mean of the image, shifted along a line. Each point of the line is shared among four pixels."""
    side = len(image)
    reach = int(length * side / 2) + 1
    points = np.linspace(-0.5, 0.5, 8 * reach) * length * side
    down, across = (
        np.maximum(1 - np.abs(np.arange(-reach, reach + 1)[:, None] - points * part), 0)
        for part in (np.sin(angle), np.cos(angle))
    )
    kernel = (down @ across.T / len(points)).astype(np.float32)
    padded, total = np.pad(image, ((reach, reach), (reach, reach), (0, 0)), "edge"), np.zeros_like(image)
    for top, left in np.argwhere(kernel):
        total += kernel[top, left] * padded[top : top + side, left : left + side]
    return total


def _resized(plane: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(Image.fromarray(plane).resize((side, side), Image.Resampling.BILINEAR))


def _as_bytes(image: np.ndarray) -> np.ndarray:
    return (255 * image.clip(0, 1)).round().astype(np.uint8)
