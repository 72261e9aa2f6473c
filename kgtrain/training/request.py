"""A run as it is asked for, by `kgtrain train` or by `kgtrain.train`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.config.file import read_settings
from kgtrain.config.reading import Reading
from kgtrain.config.recipes import RECIPES, overlay
from kgtrain.core.errors import KgtrainError, require
from kgtrain.core.registry import HEADS

if TYPE_CHECKING:
    from kgtrain.training.preflight import Ranks


@dataclass(frozen=True)
class Request:
    data: Any  # a path, a built-in name, an object, or None to resume with
    reading: Reading
    flags: Mapping[str, Any]  # the settings that were given directly
    output: Path | None
    overwrite: bool = False
    resume: Path | None = None
    init_from: Path | None = None
    mappings: Path | None = None
    config: Path | None = None
    recipe: str | None = None
    dry_run: bool = False
    choose_gpus: bool = False
    entity_text: Any = None  # a path, or a mapping of names to texts
    relation_text: Any = None
    memory: Path | None = None
    callback: Any = None

    def __post_init__(self) -> None:
        require(self.recipe in (None, *RECIPES), f"--recipe must be one of {RECIPES}")
        require(bool(self.init_from or not self.mappings), "--mappings needs --init_from")
        if not (resume := self.resume):
            is_whole = self.data is not None and (self.output or self.dry_run)
            require(
                bool(is_whole), "give DATA, such as a file of triples or sample, or --resume DIR"
            )
            return
        require(not self.overwrite, "--overwrite would replace the run to --resume: drop one")
        require(
            not self.output or self.output.resolve() == resume.resolve(),
            "a resumed run stays in its folder: drop --output, or resume a copy of the folder",
        )

    @property
    def path(self) -> Path | None:
        """Of the run folder."""
        return self.resume or self.output

    @property
    def sources(self) -> dict[str, Any]:
        """What was given for some head alone to read."""
        names = (name for head in HEADS.values() for name in head.sources)
        return {name: own for name in names if (own := getattr(self, name, None)) is not None}

    def typed(self) -> dict[str, Any]:
        """The user's settings, from the file and the flags."""
        file = read_settings(self.config) if self.config else {}
        if file.get("has_edge_importance") is False:  # so it has made no choice about weights
            file.pop("normalize_weights", None)
        typed = overlay(file, self.flags)
        if self.reading.weight_column is not None:
            require(
                self.flags.get("has_edge_importance", True),
                "give --weight_column or --no_has_edge_importance, not both",
            )
            typed["has_edge_importance"] = True
        return typed

    def origin(self) -> dict[str, Any]:
        """How to read the data again, from any folder. An object cannot be."""
        from kgtrain.data.sources import is_path

        source = os.fspath(self.data) if isinstance(self.data, str | os.PathLike) else None
        source = os.path.abspath(source) if source and is_path(source) else source
        return {"data": source, "reading": self.reading.given(), "reader": 2}


@dataclass(frozen=True)
class LaunchedJob:
    """As its lead sees it."""

    ranks: "Ranks"
    launchers: list[str]  # that will start these ranks again after a fault
    resumes: bool  # it sees a checkpoint that the job is to go on with
    has_data: bool

    def settings(self, flags: Mapping[str, Any]) -> dict[str, Any]:
        """Those that the launcher has decided."""
        size = self.ranks.group.size
        if flags.get("num_proc", size) != size:
            raise KgtrainError(f"the launcher has started {size} ranks: drop --num_proc")
        if not flags.get("sharded", True):
            raise KgtrainError("a launcher's ranks always shard the tables: drop --no_sharded")
        return {"num_proc": size, "sharded": True}
