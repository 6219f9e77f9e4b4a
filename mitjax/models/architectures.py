"""Moved to `mitjax.models.resnet`."""

ARCHITECTURES = {"resnet18": (False, (2, 2, 2, 2)), "resnet34": (False, (3, 4, 6, 3))}
ARCHITECTURES |= {f"resnet{n}": (True, (3, 4, third, 3)) for n, third in ((50, 6), (101, 23), (110, 26))}
ARCHITECTURES["resnet152"] = (True, (3, 8, 36, 3))
