"""Importing this module loads torchmetrics without transformers, which would slow every training's start.

Lightning imports torchmetrics, whose BERTScore imports two classes of transformers if that is installed,
as it is for peft. BERTScore gets stand-ins instead, which import the classes when they are first used.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_NAME = "transformers"


class _LazyClass:
    def __init__(self, name: str) -> None:
        self._name = name

    def from_pretrained(self, *arguments: Any, **keywords: Any) -> Any:
        return getattr(import_module(_NAME), self._name).from_pretrained(*arguments, **keywords)


if not sys.modules.keys() & {_NAME, "torchmetrics"} and find_spec(_NAME):
    import_module("torchvision")  # Its import of torch's compiler must not meet the stand-in.
    sys.modules[_NAME] = ModuleType(_NAME)
    vars(sys.modules[_NAME]).update({name: _LazyClass(name) for name in ("AutoModel", "AutoTokenizer")})
    try:
        import_module("torchmetrics")
    except ImportError:  # Another version wants more of transformers, and gets it at the next import.
        for loaded in [name for name in sys.modules if name.partition(".")[0] == "torchmetrics"]:
            del sys.modules[loaded]
    finally:
        del sys.modules[_NAME]
