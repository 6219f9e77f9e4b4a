"""The serving script: `server.py` and the definitions that it uses, copied from mitjax's own source."""

import ast
import importlib
import inspect
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mitjax.version import __version__

_MARK = "# Written by mitjax export"
_START = '''{mark} {version}, from the code that read the training images.
"""Labels images with an exported model: python THIS_FILE IMAGE_OR_FOLDER ...

Imported, it offers `classify(paths)`. It needs Python 3.11, and: pip install onnxruntime numpy pillow
"""
'''
# The model's path is the only text of the user's in the script, and it is written as a literal.
_END = '''
_HERE, _MODEL = Path(__file__).resolve().parent, Path({model!a})
_PLACES = _HERE / _MODEL, _HERE / _MODEL.name


@functools.cache
def loaded_server() -> Server:
    server = Server(*_PLACES)
    for problem in server.warnings:
        warnings.warn(problem, stacklevel=3)
    return server


def classify(paths: Paths) -> list[Answer]:
    """For files and folders, the list that `mitjax predict --json` prints. Bad files raise a ValueError."""
    answers, problems = loaded_server().classify(paths)
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return answers


if __name__ == "__main__":
    sys.exit(print_answers(sys.argv[1:], *_PLACES))
'''
_OWN_IMPORTS = {f"import {name}" for name in ("functools", "sys", "types", "warnings")}


class _Definition(NamedTuple):
    """A statement at the top of a module. `text` has the comments above it."""

    node: ast.stmt
    text: str


def is_script(path: Path) -> bool:
    return path.read_bytes().startswith(_MARK.encode())


def text(script: Path, model: Path) -> str:
    """For a script at that path. It finds the model from there, so that the two can move together."""
    source = _Source()
    source.need("mitjax.export.server", "print_answers")
    imports = sorted(_OWN_IMPORTS | source.imports, key=lambda line: (line.startswith("from"), line))
    return "\n".join(
        [
            _START.format(mark=_MARK, version=__version__),
            *imports,
            *source.sections("mitjax.export.server", set()),
            _END.format(model=Path(os.path.relpath(model, script.parent)).as_posix()),
        ]
    )


class _Source:
    """Collects definitions, with all that they use. In the script they share one namespace."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self._modules: dict[str, dict[str, _Definition]] = {}
        self._homes: dict[str, str] = {}
        self._uses: dict[str, list[str]] = {}
        self._named_modules: set[str] = set()

    def need(self, module: str, name: str, attribute: str | None = None) -> None:
        """`name` as that module knows it. Of a module of ours, only the `attribute` is needed."""
        if module not in self._modules:
            self._modules[module] = dict(_definitions(module))
        if name not in self._modules[module]:
            return  # It is built in, or local to a function.
        node = self._modules[module][name].node
        if isinstance(node, ast.ImportFrom) and (home := node.module or "").startswith("mitjax"):
            if inspect.ismodule(getattr(importlib.import_module(module), name)):
                if attribute is None:
                    return
                self._named_modules.add(home := f"{home}.{name}")
                name = attribute
            self._uses.setdefault(module, []).append(home)
            self.need(home, name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self.imports.add(self._modules[module][name].text)
        elif name in self._homes:
            assert self._homes[name] == module, f"{self._homes[name]} and {module} both define {name}"
        else:
            self._homes[name] = module
            for each in ast.walk(node):
                if isinstance(each, ast.Attribute) and isinstance(each.value, ast.Name):
                    self.need(module, each.value.id, each.attr)
                elif isinstance(each, ast.Name):
                    self.need(module, each.id)

    def sections(self, module: str, done: set[str]) -> Iterator[str]:
        """Each module comes after those that it uses."""
        if module not in done:
            done.add(module)
            for used in self._uses.get(module, ()):
                yield from self.sections(used, done)
            needed = (each for name, each in self._modules[module].items() if self._homes.get(name) == module)
            yield f"\n\n# ---- {module.replace('.', '/')}.py\n"
            yield "".join(each.text for each in dict.fromkeys(needed)).strip()
            if module in self._named_modules:
                yield f"\n\n{module.rpartition('.')[2]} = types.SimpleNamespace(**globals())"


def _definitions(module: str) -> Iterator[tuple[str, _Definition]]:
    """By each name that a statement binds."""
    lines, start = inspect.getsource(importlib.import_module(module)).splitlines(keepends=True), 0
    for node in ast.parse("".join(lines)).body:
        definition, start = _Definition(node, "".join(lines[start : node.end_lineno])), node.end_lineno or 0
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                line = f"{origin}import {ast.unparse(alias)}"
                yield alias.asname or alias.name.partition(".")[0], _Definition(node, line)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, definition
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                yield from ((each.id, definition) for each in ast.walk(target) if isinstance(each, ast.Name))
