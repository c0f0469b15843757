"""Checking and instantiating the class that a ``_target_`` names. Only expected kinds of class are called."""

import difflib
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any, TypeVar

from irmanet.errors import IrmanetError

T = TypeVar("T")
TARGET = "_target_"
_HYDRAS_KEYS = (TARGET, "_args_", "_partial_", "_convert_", "_recursive_")
_import_folders: list[str] = []


def class_of(spec: object, base: type[T], key: str) -> type[T]:
    """The subclass of ``base`` that a mapping names. Unlike ``check``, this ignores the arguments."""
    if not isinstance(spec, Mapping) or TARGET not in spec:
        raise IrmanetError(f"{key} names no class. Add {key}.{TARGET}=MODULE.CLASS.")
    if "${" in str(spec):  # Hydra would resolve it after this check, perhaps to another target.
        raise IrmanetError(f"{key}: an argument cannot hold the text ${{, which Hydra would interpolate.")
    found = _class_of(spec, key)
    if not issubclass(found, base):
        raise IrmanetError(f"{key}: {spec[TARGET]} is no subclass of {_name(base)}.")
    return found


def check(
    spec: object,
    base: type[T],
    key: str,
    *,
    positional: int = 0,
    supplied: Iterable[str] = (),
    nested: Sequence[type] = (),
) -> type[T]:
    """The class that a mapping names, if it is a ``base`` and takes the mapping's arguments.

    This imports the module, so a mapping from someone else's folder must be trusted first.

    Args:
        key: Where the mapping stands in the config, for messages.
        positional: How many arguments the caller of ``build`` puts first.
        supplied: The names of the arguments that the caller of ``build`` adds.
        nested: Further base classes for a ``_target_`` among the arguments. By default it must be a
            ``base``, or a class from the same module as the outer class.
    """
    found = class_of(spec, base, key)
    assert isinstance(spec, Mapping)
    _check_arguments(found, {**dict.fromkeys(supplied), **spec, "_partial_": False}, key, positional)
    for place, inner in _specs_below(spec, key):
        part = _class_of(inner, place)
        if not issubclass(part, (base, *nested)) and part.__module__ != found.__module__:
            raise IrmanetError(
                f"{place}: {inner[TARGET]} is no subclass of {' or '.join(map(_name, (base, *nested)))}, "
                f"nor a class of {found.__module__}."
            )
        _check_arguments(part, inner, place, 0)
    return found


def build(
    spec: Mapping[str, Any],
    base: type[T],
    key: str,
    *arguments: object,
    defaults: Mapping[str, object] | None = None,
    nested: Sequence[type] = (),
) -> T:
    """Check a mapping and build its class, with ``arguments`` first and the ``defaults`` that it lacks."""
    from hydra.errors import InstantiationException  # Slow to load, and most saved models name no class.
    from hydra.utils import instantiate

    added = {name: value for name, value in (defaults or {}).items() if name not in spec}
    check(spec, base, key, positional=len(arguments), supplied=added, nested=nested)
    try:
        # As a partial, so that the caller's objects do not pass through OmegaConf.
        partial = instantiate({"_convert_": "all", **spec, "_partial_": True})
        return partial.func(*arguments, *partial.args, **added, **partial.keywords)
    except Exception as error:
        cause = error.__cause__ or error if isinstance(error, InstantiationException) else error
        raise IrmanetError(f"{key}: {spec[TARGET]} could not be built ({describe_error(cause)}).") from error


def specs_in(values: object) -> list[Mapping[str, Any]]:
    """Each mapping with a ``_target_``, at any depth."""
    return [spec for _, spec in _specs_below([values], "")]


def packages_named(values: object) -> set[str]:
    """The top-level package of each ``_target_`` that is not a built-in option. Nothing is imported."""
    return {module.partition(".")[0] for module in modules_named(values)}


def modules_named(values: object) -> set[str]:
    names = [str(spec[TARGET]) for spec in specs_in(values)]
    return {name.rpartition(".")[0] for name in names if "." in name}


def literal(values: Any) -> Any:
    """Escape resolved values, so that OmegaConf finds no interpolation in them."""
    if isinstance(values, Mapping):
        return {key: literal(value) for key, value in values.items()}
    if isinstance(values, list | tuple):
        return list(map(literal, values))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", values) if isinstance(values, str) else values


@contextmanager
def importing_from(folders: Iterable[str | Path]) -> Iterator[None]:
    """Make the modules in these folders importable. They come last, so none hides an installed package."""
    added = list(dict.fromkeys(map(str, folders)))
    new = [folder for folder in added if folder not in sys.path]
    before = list(_import_folders)
    sys.path += new
    _import_folders.extend(added)
    invalidate_caches()  # A notebook may have written the module a moment ago.
    try:
        yield
    finally:
        _import_folders[:] = before
        sys.path[:] = [folder for folder in sys.path if folder not in new]


def import_folders() -> list[str]:
    """The folders that ``importing_from`` has made importable, for a job in another process."""
    return list(dict.fromkeys(_import_folders))


def _class_of(spec: Mapping[str, Any], key: str) -> type:
    target = spec[TARGET]
    if not isinstance(target, str) or "." not in target or not all(map(str.isidentifier, target.split("."))):
        raise IrmanetError(f"{key}: {target} is not a name such as MODULE.CLASS.")
    try:
        # No walk along attributes, which could lead from a trusted package into any that it imports.
        module, _, name = target.rpartition(".")
        found = getattr(import_module(module), name)
    except Exception as error:
        raise IrmanetError(
            f"{key}: {target} cannot be imported ({describe_error(error)}). {_hint(target)}"
        ) from error
    if not inspect.isclass(found):
        raise IrmanetError(f"{key}: {target} is no class, and only classes are built. Wrap it in a class.")
    return found


def _hint(target: str) -> str:
    module, _, name = target.rpartition(".")
    if module.startswith("lightning.pytorch"):
        return f"Did you mean {target.replace('lightning.pytorch', 'pytorch_lightning')}?"
    if module == "__main__":
        return (
            "A class of a script or a notebook exists only in that process, once it is defined there. For "
            "the irmanet command, a launcher or another thread, put it with its imports in my_parts.py "
            f"(in a notebook, below %%writefile my_parts.py), and name my_parts.{name}."
        )
    if module in sys.modules and (close := difflib.get_close_matches(name, dir(sys.modules[module]), n=1)):
        return f"Did you mean {module}.{close[0]}?"
    return "Modules are looked for among those installed, in the working folder, and in train's --config-dir."


def _check_arguments(kind: type, spec: Mapping[str, Any], key: str, positional: int) -> None:
    named = {str(name): None for name in spec if name not in _HYDRAS_KEYS}
    try:
        with suppress(ValueError):  # A class in native code may have no signature.
            signature = inspect.signature(kind)
            unnamed = [None] * (positional + len(spec.get("_args_", ())))
            signature.bind_partial(*unnamed, **named)  # First, as a misspelt argument is also a missing one.
            if not spec.get("_partial_"):
                signature.bind(*unnamed, **named)
    except TypeError as error:
        taken = ", ".join(inspect.signature(kind).parameters) or "no arguments"
        raise IrmanetError(f"{key}: {spec[TARGET]}: {error}. It takes {taken}.") from None


def _specs_below(values: object, key: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    listed = enumerate(values) if isinstance(values, list | tuple) else ()
    for name, value in values.items() if isinstance(values, Mapping) else listed:
        if isinstance(value, Mapping) and TARGET in value:
            yield f"{key}.{name}", value
        yield from _specs_below(value, f"{key}.{name}")


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
