"""The settings that choose a method's backbone network and its initial weights."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from pydantic import field_validator

from irmanet.core.files import file_digest
from irmanet.core.fingerprints import fingerprint
from irmanet.core.plugins.registry import name_of
from irmanet.core.plugins.sources import source_digests
from irmanet.core.settings import Location, Settings
from irmanet.errors import IrmanetError, first_line, out_of_memory
from irmanet.models.annotator.storage import weights_file
from irmanet.models.backbone import BACKBONE, Architecture, Backbone, timm_architecture
from irmanet.models.pretrained import LOCAL_DIR, local_folder, look_up
from irmanet.models.timm_arguments import check_argument

BACKBONE_SEED = "trunk"  # Changing this value would change the initial weights of stored seeds.
_USUAL_SIZE = 224


class Network(Settings):
    """A network by its name in timm, or the user's own; conf/model/timm.yaml explains each setting."""

    name: str
    pretrained: bool
    args: dict[str, Any]
    backbone: str | dict[str, Any] | None
    init: Location | None
    allow_overlap: bool

    @field_validator("name", "backbone")
    @classmethod
    def _from_any_working_folder(cls, name: Any) -> Any:
        folder = local_folder(name) if isinstance(name, str) else None
        return f"{LOCAL_DIR}{folder.expanduser().resolve()}" if folder else name

    @field_validator("args")
    @classmethod
    def _for_the_network_only(cls, args: dict[str, Any]) -> dict[str, Any]:
        for name, value in args.items():
            check_argument(name, value)
        return args

    @property
    def custom(self) -> dict[str, Any] | None:
        """The config mapping of the user's own backbone class, if any."""
        return self.backbone if isinstance(self.backbone, dict) else None

    @property
    def timm_name(self) -> str:
        return self.backbone if isinstance(self.backbone, str) else self.name

    @property
    def label(self) -> str:
        """A short name for runs and tables, never a path."""
        if self.custom is not None:
            return name_of(self.custom).rpartition(".")[2]
        if local_folder(self.timm_name):
            return LOCAL_DIR.rstrip(":")
        return self.timm_name.rpartition("/")[2].partition(".")[0]

    @property
    def is_trained(self) -> bool:
        """Whether it starts from trained weights, as far as the settings say."""
        return self.pretrained or self.init is not None

    def unused_keys(self) -> list[str]:
        unused = [] if self.init else ["model.allow_overlap"]
        unused += [] if self.custom is None else ["model.args"]
        return unused if self.backbone is None else [*unused, "model.name"]

    def native_size(self) -> int:
        """The side of the images that the network was pretrained on."""
        return _USUAL_SIZE if self.custom is not None else look_up(self.timm_name).size

    def weight_digests(self) -> dict[str, str]:
        """Return the digests of the user's files that hold the initial weights, by config key."""
        digests = {"model.init": file_digest(self._init_file)} if self._init_file else {}
        if self.custom is None and (folder := local_folder(self.timm_name)):
            files = sorted(filter(Path.is_file, folder.glob("*")))
            digests["model.name"] = fingerprint([file_digest(file) for file in files])
        return digests

    def build(
        self,
        size: int,
        grid: int = 1,
        centre: float = 1.0,
        taps: Sequence[int] | None = None,
        overviews: bool = False,
    ) -> Backbone:
        return Backbone(
            self.architecture(),
            size,
            grid,
            centre,
            list(taps) if taps and self.custom is None else None,
            overviews,
            weights=self.timm_name if self.pretrained else None,
            init=self._init_file,
        )

    def check(self, size: int, taps: tuple[int, ...] | None = None, field_size: int | None = None) -> None:
        """Fetch the weights, and try the network on images of ``size`` and fields of ``field_size``."""
        if self.custom is not None or self.weight_digests():
            self._try(size, taps, field_size)
        else:  # A sweep's jobs mostly share the network.
            _try_once(self.model_dump_json(include=set(Network.model_fields)), size, taps, field_size)

    @property
    def _init_file(self) -> Path | None:
        if self.init and not self.init.exists():
            raise IrmanetError(f"model.init: {self.init} does not exist. Name a run, or a file of weights.")
        return self.init and (weights_file(self.init) if self.init.is_dir() else self.init)

    def architecture(self) -> Architecture:
        if self.custom is not None:
            BACKBONE.class_of(self.custom)
            return {"module": self.custom, "sources": source_digests(self.custom)}
        return timm_architecture(look_up(self.timm_name).with_options(self.args))

    def _try(self, size: int, taps: tuple[int, ...] | None, field_size: int | None) -> None:
        try:
            self._try_as_given(size, taps, field_size)
        except IrmanetError as error:
            if not self.args or self.custom is not None or error.__cause__ is None:
                raise
            # If the network works without the arguments, they are the cause.
            self.model_copy(update={"args": {}})._try_as_given(size, taps, field_size)
            given = " ".join(f"model.args.{name}={value}" for name, value in self.args.items())
            raise IrmanetError(
                f"{self.timm_name} does not work with {given}: {first_line(error.__cause__).rstrip('.')}. "
                "timm's docs list each network's arguments. null takes back one that a recipe sets."
            ) from error

    def _try_as_given(self, size: int, taps: tuple[int, ...] | None, field_size: int | None) -> None:
        try:
            backbone = self.build(size, taps=taps, overviews=bool(field_size)).eval()
            blank = torch.zeros(1, 1, size, size)
            with torch.no_grad():
                width, expected = backbone(blank).shape[1], backbone.width
                if field_size and width == expected:
                    width, expected = (
                        backbone.field_features(blank, field_size).shape[1],
                        backbone.field_width,
                    )
        except IrmanetError:
            raise
        except Exception as error:  # Networks have no common exception for a bad input.
            if out_of_memory(error):
                raise IrmanetError(
                    f"Memory ran out while {self._shown} was tried on input.size={size}. "
                    "Free some, lower input.size, or choose a smaller network."
                ) from None
            raise IrmanetError(f"{self._shown} does not work on input.size={size}: {error}") from error
        if width != expected:
            raise IrmanetError(f"{self._shown} gives {width} features, not {expected}. Choose another model.")

    @property
    def _shown(self) -> str:
        return self.timm_name if self.custom is None else name_of(self.custom)


@lru_cache
def _try_once(settings: str, size: int, taps: tuple[int, ...] | None, field_size: int | None) -> None:
    Network.model_validate_json(settings)._try(size, taps, field_size)
