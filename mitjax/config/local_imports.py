"""The files beside a user's model that it imports. They are part of the model, so a run keeps them too."""

import ast
import contextlib
import hashlib
import importlib
import io
import sys
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePath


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
    # A model may lie in the checkout, and must outlast an upgrade.
    for parts in (each for each in modules if each[0] != "mitjax"):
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


def forget(files: Collection[str]) -> None:
    """Python would go on using a module that has been edited since, or another folder's of the same name."""
    for file in files:
        sys.modules.pop(file.removesuffix(".py").removesuffix("/__init__").replace("/", "."), None)
    for root in {file.partition("/")[0] for file in files}:
        sys.modules.pop(root, None)
    importlib.invalidate_caches()


@contextlib.contextmanager
def as_they_were(content: bytes, folder: Path) -> Iterator[None]:
    """Has `import` find what was `packed`. Unedited files are left in `folder`, beside any data of theirs."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    files = {name: archive.read(name) for name in archive.namelist()}
    with tempfile.TemporaryDirectory() as scratch:
        archive.extractall(scratch)
        sys.path.insert(0, place := str(folder) if are_in(folder, files) else scratch)
        forget(files)
        try:
            yield
        finally:
            sys.path.remove(place)


def are_in(folder: Path, files: Mapping[str, bytes]) -> bool:
    return all((folder / name).is_file() and (folder / name).read_bytes() == files[name] for name in files)
