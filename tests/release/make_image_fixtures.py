"""Records runs of the release e5e57c1 on images that are now decoded otherwise, as `e5e57c1_images.tar.xz`.

Run it as `make_e5e57c1.py` is run.
"""

import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from mitjax import __main__ as commands

FLAGS = [
    "--config=mine.py:erm",
    *(f"--config.data.{each}" for each in ("path=photos", "cache_dir=prepared", "image_size=8")),
    *("--config.model.width=2", "--config.num_epochs=1"),
]
# Orientation 6, and a ResolutionUnit that is a text.
ODD_EXIF = b"Exif\0\0II*\0" + struct.pack("<IHHHI4sHHI4sI", 8, 2, 0x112, 3, 1, b"\6", 0x128, 2, 2, b"2", 0)


def make_photos():
    rng = np.random.default_rng(0)
    for folder in (Path("photos/a"), Path("photos/b")):
        folder.mkdir(parents=True)
        for number in range(2):
            large, odd = (Image.fromarray(rng.integers(0, 256, (n, 32, 3), np.uint8)) for n in (48, 12))
            dim, negative = map(Image.fromarray, rng.integers(0, 4096, (2, 8, 8), np.uint16))
            large.save(folder / f"large{number}.jpg")
            odd.save(folder / f"odd{number}.jpg", exif=ODD_EXIF)
            dim.save(folder / f"dim{number}.png")
            negative.save(folder / f"negative{number}.tif", tiffinfo={262: 0})


def main():
    make_photos()
    shutil.copy(Path(commands.__file__).parents[1] / "configs/custom.py", "mine.py")
    assert commands.main(["train", *FLAGS]) == 0
    for file in Path().rglob("commit_success.txt"):
        file.write_text(file.read_text().replace(str(Path.cwd()), "/project"))
    next(Path("runs").glob("*/reliability.png")).unlink()
    with tarfile.open(Path(__file__).with_name("e5e57c1_images.tar.xz"), "w:xz") as archive:
        for name in ("mine.py", "photos", "prepared", "runs"):
            archive.add(name, filter=lambda member: member.replace(uname="", gname="", deep=False))


if __name__ == "__main__":
    main()
