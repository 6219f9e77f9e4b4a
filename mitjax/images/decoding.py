"""The ways in which a user's image files have become pixels. A run keeps to the way that it began with."""

import dataclasses
from collections.abc import Mapping
from typing import Any

FULL_WHITE = 65535
# Sensors of 8, 10, 12 and 14 bits often save their levels unscaled, in files of 16.
_WHITE_LEVELS = (255, 1023, 4095, 16383, FULL_WHITE)


@dataclasses.dataclass(frozen=True)
class Decoding:
    """All that decides how a user's images are read, besides the size.

    Attributes:
        white_level: The level of a 16-bit image that becomes 255.
        has_deep_images: Whether the training data had 16-bit or floating-point images. It changes no pixel.
        centre_crop: The share of the shorter side that a square from the middle takes. With None, the whole
            image is stretched to a square.
        drafts_jpegs: Whether a large JPEG is shrunk while it is decoded, which is quicker.
        always_rotates: Whether an EXIF rotation is applied whatever the other tags hold.
        inverts_deep_tiffs: Whether a WhiteIsZero TIFF of over 8 bits is inverted, as it asks.
        refuses_doubts: Whether it refuses TIFFs that Pillow scrambles, and folders that may be either
            classes or splits.
        sifts_files: Whether it knows all the camera formats and system folders that `data/listing.py` does,
            and refuses raw photos in place of reading their previews, and names in an unknown encoding.
    """

    version: int = 3
    white_level: int = FULL_WHITE
    centre_crop: float | None = None
    drafts_jpegs: bool = True
    always_rotates: bool = True
    inverts_deep_tiffs: bool = True
    refuses_doubts: bool = True
    sifts_files: bool = True
    has_deep_images: bool = dataclasses.field(default=False, compare=False)

    def to_json(self) -> dict[str, float]:
        cropping = {"centre_crop": self.centre_crop} if self.centre_crop else {}
        depth = {"has_deep_images": True} if self.has_deep_images else {}
        return {"version": self.version, "white_level": self.white_level, **cropping, **depth}

    @staticmethod
    def from_json(stored: Mapping[str, Any] | None) -> "Decoding":
        """The first release stored none."""
        if stored is None or stored["version"] == FIRST.version:
            return FIRST
        if stored["version"] not in _VERSIONS:
            raise ValueError(f"its images have the decoding {stored['version']!r}, of a newer mitjax")
        if stored["white_level"] not in range(1, FULL_WHITE + 1):
            raise ValueError(f"its images have the white level {stored['white_level']!r}")
        if (share := stored.get("centre_crop")) is not None and not 0 < share <= 1:
            raise ValueError(f"its images have the centre crop {share!r}")
        return dataclasses.replace(
            _VERSIONS[stored["version"]],
            white_level=stored["white_level"],
            centre_crop=share,
            has_deep_images=bool(stored.get("has_deep_images")),
        )

    def for_training(self, brightest: int | None, has_floating_images: bool) -> "Decoding":
        """This version, for data whose 16-bit images reach that level, if it has any.

        All images share one white level, so that a dark one stays darker than a bright one.
        """
        if self.version == FIRST.version or brightest is None:
            return dataclasses.replace(_VERSIONS[self.version], has_deep_images=has_floating_images)
        white = next(level for level in _WHITE_LEVELS if brightest <= level)
        return dataclasses.replace(_VERSIONS[self.version], white_level=white, has_deep_images=True)

    def for_predicting(self, has_own_images: bool) -> "Decoding":
        """Mends the earlier versions' faults where a model cannot have come to depend on them.

        A model that was trained on a user's own TIFFs may have learnt their negatives.
        """
        inverts = self.inverts_deep_tiffs or not has_own_images
        return dataclasses.replace(self, always_rotates=True, inverts_deep_tiffs=inverts, sifts_files=True)


NEWEST = Decoding()
# Those of the releases, with their faults, so that their runs still find their data.
SECOND = Decoding(2, sifts_files=False)
FIRST = dataclasses.replace(
    SECOND,
    version=1,
    drafts_jpegs=False,
    always_rotates=False,
    inverts_deep_tiffs=False,
    refuses_doubts=False,
)
_VERSIONS = {each.version: each for each in (FIRST, SECOND, NEWEST)}
