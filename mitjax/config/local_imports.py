"""The files beside a user's model that it imports. They are part of the model, so a run keeps them too."""

import ast
import contextlib
import hashlib
import io
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from types import ModuleType


def imported_by(file: Path) -> dict[str, bytes]:
    """The content of each, by its path from the model's folder. Imports within functions count too."""
    found: dict[str, bytes] = {}
    waiting = [PurePath(file.name)]
    for importer in waiting:
        # Running the model will name a file that is missing or broken.
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            for name in _candidates(ast.parse((file.parent / importer).read_bytes()), importer):
                if name not in waiting and (file.parent / name).is_file():
                    found[name.as_posix()] = (file.parent / name).read_bytes()
                    waiting.append(name)
    return found


def _candidates(tree: ast.AST, importer: PurePath) -> Iterator[PurePath]:
    modules: list[tuple[str, ...]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = (*importer.parts[: -node.level], *(node.module.split(".") if node.module else ()))
            modules += ((*package, alias.name) for alias in node.names)
    for parts in modules:
        for depth in range(1, len(parts) + 1):
            yield PurePath(*parts[:depth], "__init__.py")
            yield PurePath(*parts[: depth - 1], f"{parts[depth - 1]}.py")


def fingerprint(files: Mapping[str, bytes]) -> str | None:
    return hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:32] if files else None


def packed(files: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name])
    return content.getvalue()


@contextlib.contextmanager
def as_they_were(content: bytes, folder: Path) -> Iterator[None]:
    """Has `import` find what was `packed`. Unedited files are left in `folder`, beside any data of theirs."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    names = archive.namelist()
    if all(
        (folder / name).is_file() and (folder / name).read_bytes() == archive.read(name) for name in names
    ):
        yield
        return
    roots = {PurePath(name).parts[0].removesuffix(".py") for name in names}

    def take_loaded() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in roots}

    with tempfile.TemporaryDirectory() as scratch:
        archive.extractall(scratch)
        edited = take_loaded()
        sys.path.insert(0, scratch)
        try:
            yield
        finally:
            sys.path.remove(scratch)
            take_loaded()
            sys.modules.update(edited)
