"""Digests of the source code of a user's plugins, so that an edit is noticed."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.util import cache_from_source, decode_source, find_spec, resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import NamedTuple

import cloudpickle

from irmanet.core.fingerprints import digest
from irmanet.core.plugins.instantiate import TARGET, class_of, describe_error, modules_named, specs_in
from irmanet.errors import IrmanetError

# The libraries behind the built-in options. They are not hashed, so an upgrade invalidates no run.
_LIBRARIES = {"irmanet", "kornia", "pytorch_lightning", "timm", "torch", "torchvision"}
_INSTALLED = [Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib", "purelib", "platlib")]


class _Source(NamedTuple):
    file: Path
    digest: str
    imports: list[str]
    loaded_as: object


_read: dict[str, _Source] = {}


def source_digests(values: object) -> dict[str, str]:
    """By module, the digest of each ``_target_``'s source and of the user's modules that it imports.

    The user's modules are those in the target's package, and any that are not installed. Nothing is
    imported. A class defined in a notebook's cell has no source file, so its key is the class's name.
    """
    pending = [name for name in modules_named(values) if _package(name) not in _LIBRARIES]
    packages, digests = set(map(_package, pending)), {}
    for spec in specs_in(values):
        if (target := str(spec[TARGET])).rpartition(".")[0] == "__main__":
            kind: type = class_of({TARGET: target}, object, TARGET)
            if not _file_of("__main__"):
                digests[target] = _cell_digest(kind)
                pending += _imported_by_cells()
    seen = {""}
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        pending.append(name.rpartition(".")[0])
        file = _file_of(name) if _package(name) not in _LIBRARIES else None
        if file and (_package(name) in packages or not _is_installed(file)):
            source = _source(name, file)
            digests[name] = source.digest
            pending += source.imports
    return dict(sorted(digests.items()))


def forget_edited() -> None:
    """Unload the user's modules if any was edited since it was read, as between a notebook's launches."""
    _cell_digest.cache_clear()
    edited = [old for name, old in _read.items() if name != "__main__" and old.digest != _digest(old.file)]
    for source in edited:  # Python misses an edit that keeps the size, within the same second.
        Path(cache_from_source(str(source.file))).unlink(missing_ok=True)
    for name in [name for name in _read if edited and name != "__main__"]:
        sys.modules.pop(name, None)
        del _read[name]


@cache  # Cached for one launch, during which a plugin may change the notebook's variables.
def _cell_digest(kind: type) -> str:
    """Hash a notebook's class, with the notebook's functions and variables that the class refers to."""
    try:
        return digest(cloudpickle.dumps(kind))
    except Exception as error:  # Unpicklable objects raise many kinds of error.
        raise IrmanetError(
            f"{kind.__name__} refers to something in which a change would go unnoticed "
            f"({describe_error(error)}). Put the class and its imports below %%writefile my_parts.py, "
            f"and name my_parts.{kind.__name__}."
        ) from error


def _imported_by_cells() -> list[str]:
    found = vars(sys.modules["__main__"]).values()
    modules = [value.__name__ for value in found if isinstance(value, ModuleType)]
    return modules + [str(value.__module__) for value in found if isinstance(value, type | FunctionType)]


def _source(name: str, file: Path) -> _Source:
    """A module's digest and imports. A loaded module keeps its first digest, since that code runs."""
    loaded_as = getattr(sys.modules.get(name), "__spec__", None)
    known = _read.get(name)
    if not (known and name in sys.modules and known.loaded_as is loaded_as):
        imports = list(_imports(name, file)) if file.suffix == ".py" else []
        _read[name] = _Source(file, _digest(file), imports, loaded_as)
    return _read[name]


def _digest(file: Path) -> str:
    content = file.read_bytes() if file.is_file() else b""
    return digest(content.replace(b"\r\n", b"\n"))


def _imports(name: str, file: Path) -> Iterator[str]:
    """The modules that a file imports, also inside functions. In ``from x import y``, y may be a module."""
    package = name if file.stem == "__init__" else name.rpartition(".")[0]
    try:
        tree = ast.parse(decode_source(file.read_bytes()))
    except (SyntaxError, ValueError):  # Python reports it, if the module is ever imported.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (
            not node.level or package.count(".") + bool(package) >= node.level
        ):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def _file_of(name: str) -> Path | None:
    if file := getattr(sys.modules.get(name), "__file__", None):
        return Path(file) if Path(file).is_file() else None
    top, *below = name.split(".")
    try:
        spec = find_spec(top)  # For a submodule, it would import the package.
    except ValueError:
        return None
    if spec and not below:
        return Path(spec.origin) if spec.origin and spec.has_location else None
    places = [Path(folder, *below) for folder in (spec and spec.submodule_search_locations) or ()]
    files = (file for place in places for file in (place / "__init__.py", place.with_suffix(".py")))
    return next(filter(Path.is_file, files), None)


def _is_installed(file: Path) -> bool:
    return "site-packages" in file.parts or any(map(file.is_relative_to, _INSTALLED))


def _package(module: str) -> str:
    return module.partition(".")[0]
