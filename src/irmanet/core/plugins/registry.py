"""The registry of plugins: config keys that take a built-in option's name, or a user's ``_target_``."""

import inspect
import io
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Generic, TypeVar

import torch
from pydantic import AfterValidator

from irmanet.core.plugins import instantiate
from irmanet.core.plugins.instantiate import TARGET
from irmanet.errors import IrmanetError

T = TypeVar("T")


def _shortest(choice: str | dict[str, Any]) -> str | dict[str, Any]:
    """Normalise a choice to its shortest spelling, so that equal jobs have the same fingerprint."""
    name = name_of(choice)
    if "." in name and isinstance(choice, str):
        # Only a `_target_` names code, so that a stored config plainly shows what it would run.
        raise ValueError(f"a class is given as a mapping, such as {{{TARGET}: {name}}}")
    return name if choice == {TARGET: name} and "." not in name else choice


# An option's name, or a mapping whose `_target_` is an option's name or a class. Parsing imports nothing.
Choice = Annotated[str | dict[str, Any], AfterValidator(_shortest)]


def name_of(choice: Choice) -> str:
    return choice if isinstance(choice, str) else str(choice.get(TARGET, ""))


def arguments_of(choice: Choice) -> dict[str, Any]:
    return {} if isinstance(choice, str) else {key: value for key, value in choice.items() if key != TARGET}


@dataclass(frozen=True)
class Registry(Generic[T]):
    """A config key that takes a plugin, with the plugin's base class and the built-in options.

    Attributes:
        nested: Further base classes that a ``_target_`` among the arguments may have.
    """

    key: str
    base: type[T]
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    nested: Sequence[type] = ()

    def is_built_in(self, choice: Choice) -> bool:
        return name_of(choice) in self.options

    def class_of(self, choice: Choice) -> type[T]:
        return instantiate.class_of(self._spec(choice), self.base, self.key)

    def check(self, choice: Choice, **offered: object) -> None:
        """Validate a choice without building it, for classes whose constructors have side effects."""
        taken = self._taken(choice, offered)
        instantiate.check(self._spec(choice), self.base, self.key, supplied=taken, nested=self.nested)

    def build(self, choice: Choice, *arguments: object, **offered: object) -> T:
        """Build the plugin, passing the ``offered`` arguments that its class names and the config omits."""
        spec, taken = self._spec(choice), self._taken(choice, offered)
        return instantiate.build(spec, self.base, self.key, *arguments, defaults=taken, nested=self.nested)

    @contextmanager
    def trying(self, choice: Choice, task: str) -> Iterator[None]:
        """Turn any exception from a dry run of a user's code into an error that names the config key."""
        try:
            yield
        except IrmanetError:
            raise
        except Exception as error:
            raise self.error(choice, f"failed {task} ({instantiate.describe_error(error)}).") from error

    def require_tensors(self, choice: Choice, module: torch.nn.Module) -> None:
        """Raise unless the module's state is all tensors, since it is stored as safetensors."""
        if not all(isinstance(value, torch.Tensor) for value in module.state_dict().values()):
            raise self.error(choice, "has a state that is not all tensors. Keep it in buffers.")

    def error(self, choice: Choice, problem: str) -> IrmanetError:
        return IrmanetError(f"{self.key}: {name_of(choice)} {problem}")

    def _spec(self, choice: Choice) -> dict[str, Any]:
        name = name_of(choice)
        if self.options and name and "." not in name and name not in self.options:
            raise IrmanetError(
                f"{self.key}={name} is none of {', '.join(self.options)}, nor a {TARGET} like MODULE.CLASS."
            )
        return {**self.options.get(name, {TARGET: name} if name else {}), **arguments_of(choice)}

    def _taken(self, choice: Choice, offered: Mapping[str, object]) -> dict[str, object]:
        named = inspect.signature(self.class_of(choice)).parameters
        return {name: value for name, value in offered.items() if name in named}


def option(kind: type, **arguments: object) -> dict[str, Any]:
    """A built-in option, as a user would write it."""
    return {TARGET: f"{kind.__module__}.{kind.__name__}", **arguments}


def require_plain_state(owner: str, state: object) -> None:
    """Raise unless ``state`` loads with ``weights_only``, which keeps checkpoints from running code."""
    try:
        torch.save(state, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise IrmanetError(
            f"{owner} has a state that no checkpoint can hold. Let its state_dict return only tensors, "
            "plain numbers, text, lists and dicts."
        ) from error


def shape_of(output: object) -> str:
    """Describe a plugin's output for a message: its shape, or else its type."""
    return (
        f"shape {tuple(output.shape)}" if isinstance(output, torch.Tensor) else f"a {type(output).__name__}"
    )
