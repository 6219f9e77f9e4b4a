"""The fingerprint of a function that a user registered: of its code, and of all that the code refers to.

As with a user's model, what is installed counts only by its name. Comments, docstrings, layout and the rest
of the file do not count, since that file also holds the config.
"""

import ast
import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_INSTALLED = [Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]]
_MUTATORS = {"append", "extend", "update", "setdefault"}
_Definition = ast.FunctionDef | ast.Lambda


def fingerprint(value: Any) -> str:
    digest = hashlib.sha256()
    for part in _parts(value, {}):
        digest.update(part.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()[:32]


def of_member(module: str, name: str) -> str | None:
    """Of something in a module that has been imported. None if the module is installed."""
    found = sys.modules[module]
    return fingerprint(getattr(found, name)) if _is_own_module(found.__spec__) else None


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    if isinstance(value, str | bytes | int | float | complex | np.generic | None):
        yield repr(value.item() if isinstance(value, np.generic) else value)
    elif id(value) in seen:
        yield f"again {list(seen).index(id(value))}"
    else:
        # Python shares equal tuples as it likes. The others are kept, so that no id is used twice.
        if not isinstance(value, tuple | frozenset):
            seen[id(value)] = value
        title, contents = _opened(value)
        yield f"{title} of {len(contents)}"
        for each in contents:
            yield from _parts(each, seen)


def _opened(value: Any) -> tuple[str, list[Any]]:
    """A title, and the values on which it depends."""
    if isinstance(value, FunctionType) and _is_own(value.__code__.co_filename):
        return _text(value.__code__)[0], _used_by(value)
    if isinstance(value, ModuleType):
        return value.__name__, []
    if isinstance(value, type):
        if _is_own_class(value):
            members = {
                k: v for k, v in vars(value).items() if not k.startswith(("__", "_abc")) or callable(v)
            }
            return "class", [*value.__bases__, members]
        return _public_name(value), []
    if isinstance(value, MethodType | classmethod):
        return "method", [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, property | functools.cached_property):
        return "property", [getattr(value, "fget", None) or getattr(value, "func", None)]
    if isinstance(value, FunctionType) and "<locals>" in value.__code__.co_qualname:
        return _public_name(value), [*_cells(value).values()]  # A library made it, from the user's values.
    if callable(value) and hasattr(value, "__qualname__"):
        return _of_wrapper(value)
    if isinstance(value, Mapping):
        return "mapping", [*value.items()]
    if isinstance(value, list | tuple):
        return "sequence", [type(value), *value]
    if isinstance(value, set | frozenset):
        return "set", sorted(map(fingerprint, value))
    if hasattr(type(value), "__array__") and hasattr(value, "dtype"):
        with contextlib.suppress(TypeError):  # JAX's random keys are no arrays to NumPy.
            array = np.asarray(value)
            content = array.tolist() if array.dtype.hasobject else hashlib.sha256(array.tobytes()).digest()
            return f"{array.dtype} {array.shape}", [content]
        return repr(value), []
    try:  # What pickle would save of it. Nothing is pickled.
        state = value.__reduce_ex__(4)
    except Exception:  # Such as a file or a lock, which is no part of a method.
        state = ()
    return "object", [type(value), *([state] if isinstance(state, str) else state[1:3])]


def _of_wrapper(value: Any) -> tuple[str, list[Any]]:
    """A library's function, or what a decorator such as `jax.custom_vjp` made of the user's."""
    inner = inspect.unwrap(value)
    if not (isinstance(inner, FunctionType) and _is_own(inner.__code__.co_filename)):
        return _public_name(value), []
    rules = [each for each in getattr(value, "__dict__", {}).values() if isinstance(each, FunctionType)]
    return type(value).__name__, [inner, *rules]


def _used_by(function: FunctionType) -> list[Any]:
    codes = list(_nested(function.__code__))
    steps = [step for code in codes for step in dis.get_instructions(code)]
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    found = {name: value for name, value in function.__globals__.items() if name in loaded} | _cells(function)
    # Of the user's own modules, it uses those members that it names, also where it imports them itself.
    named = sorted({name for code in codes for name in code.co_names})
    modules = [*found.values(), *(_imported(step.argval) for step in steps if step.opname == "IMPORT_NAME")]
    for module in modules:
        if isinstance(module, ModuleType) and _is_own_module(module.__spec__):
            members = {f"{module.__name__}.{n}": vars(module)[n] for n in named if n in vars(module)}
            modules += [members[name] for name in members if name not in found]
            found |= members
    written = _text(function.__code__)[1]
    kept = [(name, found[name]) for name in sorted(found) if name not in written]
    return [function.__defaults__, function.__kwdefaults__, *kept]


def _imported(name: str) -> ModuleType | None:
    with contextlib.suppress(Exception):  # Training will fail at the same import, and say why.
        if _is_own_module(importlib.util.find_spec(name.partition(".")[0])):
            return importlib.import_module(name)
    return None


def _cells(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            found[name] = cell.cell_contents
    return found


@functools.cache
def _text(code: CodeType) -> tuple[str, set[str]]:
    """Its source in a standard form, and the names that it writes to, which are logs and caches.

    Bytecode differs between Pythons. It stands in only where the source is gone, or is not what runs.
    """
    if not (definitions := _definitions(code)):
        constants = [[c for c in each.co_consts if not isinstance(c, CodeType)] for each in _nested(code)]
        return fingerprint([constants, [(each.co_code, each.co_names) for each in _nested(code)]]), set()
    written: set[str] = set()
    for node in (node for each in definitions for node in ast.walk(each)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
        elif isinstance(node, ast.Global | ast.Nonlocal):
            written.update(node.names)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            written.add(ast.unparse(node.value))
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            owner, _, method = ast.unparse(node.value.func).rpartition(".")
            written.update([owner] if method in _MUTATORS else [])
    bodies = [each.body if isinstance(each.body, list) else [each.body] for each in definitions]
    parameters = inspect.getargs(code)
    return "\n".join([str(tuple(parameters)), *(ast.unparse(n) for body in bodies for n in body)]), written


def _definitions(code: CodeType) -> list[_Definition]:
    linecache.checkcache(code.co_filename)
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        if code not in _nested(compile(tree, code.co_filename, "exec", dont_inherit=True)):
            return []
    except (SyntaxError, ValueError):
        return []
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, _Definition)
        and getattr(node, "name", "<lambda>") == code.co_name
        and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _is_own(file: str | None) -> bool:
    if not file or file.startswith("<frozen"):
        return False
    path = Path(file)
    return {"site-packages", "dist-packages"}.isdisjoint(path.parts) and not any(
        map(path.is_relative_to, _INSTALLED)
    )


def _is_own_module(spec: ModuleSpec | None) -> bool:
    if spec is None:
        return False
    return any(map(_is_own, [spec.origin] if spec.has_location else spec.submodule_search_locations or ()))


def _is_own_class(kind: type) -> bool:
    """A config file's module is gone once it has run, and a notebook's has no file."""
    module = kind.__module__
    return module in ("__main__", "<run_path>") or _is_own(getattr(sys.modules.get(module), "__file__", None))


def _public_name(value: Any) -> str:
    """Without its module, which a library may rename."""
    return f"{str(getattr(value, '__module__', '')).partition('.')[0]}.{value.__qualname__}"
