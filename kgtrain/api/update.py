"""`kgtrain update`: the changes are read, and the model that follows from them is saved."""

import numbers
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kgtrain.api.memory import is_memory_of, rebuild_memories
from kgtrain.config.reading import DESCRIBING, NAMES, OF_ENTITIES, Reading, Weights
from kgtrain.config.settings import Settings
from kgtrain.core.errors import log, require
from kgtrain.core.files import CHECKPOINTS, METRICS, MODEL_FOLDER, SETTINGS
from kgtrain.core.system import LOCK, folder_locked
from kgtrain.data.changes import Changes, changed, require_no_header
from kgtrain.data.descriptions import described, read_texts
from kgtrain.data.graph import Graph
from kgtrain.data.loading import load_data, triples_of
from kgtrain.data.name_lists import as_names, by_names
from kgtrain.data.sources import with_other_files
from kgtrain.data.strings import shown
from kgtrain.heads.memory.folder import INDEX, is_memory
from kgtrain.inference.indexes import FEWEST_ENTITIES, Indexes
from kgtrain.inference.model import StoredModel, require_types
from kgtrain.inference.model_folder import MODEL, copy_model, find_model, load_model, require_place
from kgtrain.inference.questions import ids_named
from kgtrain.training.run_folder import RunFolder
from kgtrain.training.updating import updated


@dataclass(frozen=True)
class UpdateRequest:
    """The fields are named as the flags are."""

    add: Any
    remove: Any
    forget: Any
    entity_text: Any
    memory: Sequence[Path]
    output: Path | None
    overwrite: bool
    seed: int
    reading: Reading

    def apply(self, model: StoredModel) -> StoredModel:
        names = [] if self.forget is None else as_names(self.forget)
        is_given = self.add is not None or self.remove is not None or bool(names)
        is_given = is_given or not self.reading.given().keys().isdisjoint(DESCRIBING)
        require(is_given, "give --add, --remove or --forget, or labels or types")
        is_seed = isinstance(self.seed, numbers.Integral) and self.seed >= 0
        require(is_seed, f"--seed must be a whole number from 0 on, not {self.seed!r}")
        require(
            "train" in model.graph.splits,
            "the model keeps no triples: train on the whole graph, with --init_from",
        )
        model.settings.require_function()
        for path in self.memory:
            require(is_memory_of(model, path), f"{path} is a memory of another graph")
        with ExitStack() as stack:
            folder, run = self._place(model, stack)
            forget = np.unique(ids_named(model.graph, names, are_relations=False))
            remove = self.remove
            if remove is not None:
                remove = by_names(triples_of(remove, self.reading, "train"), model.graph)
            changes = self._changes(model, remove, forget)
            new = updated(model, changes, forget, self.seed)
            if folder:
                self._save(new, model, folder, run, remove)
        _tell(model.graph, changes, len(forget))
        if not folder:
            return new
        log.info(f"Saved the model in {self.output}")
        return replace(load_model(folder), settings=model.settings)

    def _place(self, model: StoredModel, stack: ExitStack) -> tuple[Path | None, RunFolder | None]:
        """Of the new model, and the run folder around it, which is locked from here on."""
        if not (output := self.output):
            require(not (self.overwrite or self.memory), "overwrite and memory need an output")
            return None, None
        found = find_model(output) if output.is_dir() else None
        if found and found.resolve() == model.folder:
            require(model.is_in_folder, _REPLACED.format(output))
        else:
            require_place(found := output, self.overwrite)
        around = found.resolve().parent
        if found.resolve().name != MODEL_FOLDER or not (around / SETTINGS).exists():
            return found, None
        require(model.is_finished, f"{around} is unfinished: resume it, or choose another --output")
        (run := stack.enter_context(closing(RunFolder(around)))).claim()
        return found, run

    def _changes(self, model: StoredModel, remove: Graph | None, forget: np.ndarray) -> Changes:
        reading, add = self.reading, None
        if self.add is None and self.remove is None:
            reading.note_unused({*NAMES} - {*OF_ENTITIES}, "a command without --add or --remove")
        if self.add is not None:
            form = replace(reading, **dict.fromkeys(DESCRIBING))
            add = by_names(load_data(self.add, form, Weights.REFUSED), model.graph)
            if (is_file := isinstance(self.add, str | os.PathLike)) and reading.header is None:
                require_no_header(add, model.graph)
            if is_file and model.settings.is_inductive:
                add = with_other_files(add, Path(self.add), reading, is_for_model=False)
        changes = changed(model.graph, add, remove, forget)
        graph = described(changes.graph, reading, keeps_others=True)
        if self.entity_text is not None and model.settings.is_inductive:
            graph = replace(
                graph, texts={"entity_text": read_texts(self.entity_text, reading.encoding)}
            )
        elif self.entity_text is not None:
            log.warning("--entity_text has no effect on a model without a retrieval head")
        if graph.types is not None:
            require_types(model, "" not in graph.types[len(model.graph.entities) :].to_pylist())
        return changes._replace(graph=graph)

    def _save(
        self,
        new: StoredModel,
        old: StoredModel,
        folder: Path,
        run: RunFolder | None,
        removed: Graph | None,
    ) -> None:
        """The model comes last, so that a command which is killed can be given again."""
        whole, is_in_place = run.path if run else folder, folder.resolve() == old.folder
        inner = [path.parent for path in whole.rglob(INDEX)]
        inner = [path for path in inner if is_memory(path) and is_memory_of(old, path)]
        forgets = self.forget is not None

        def finish(staged: Path) -> None:
            if Indexes(old).are_there and len(new.graph.entities) >= FEWEST_ENTITIES:
                Indexes(new).write(staged)
            require(not is_in_place or old.is_in_folder, _REPLACED.format(self.output))
            rebuild_memories(new, [*inner, *self.memory], removed)
            if run:
                if run.has_checkpoint:
                    log.info("Deleted the old checkpoint, so the run can no longer be resumed.")
                lists_names = forgets and old.trained_with.get("eval_candidates")
                run.disown(Settings.pick(new.trained_with) if lists_names else None)

        with ExitStack() as stack:
            if is_in_place and not run:  # so that no other update comes between check and swap
                with suppress(OSError):  # a file system without locks
                    stack.enter_context(folder_locked(folder.resolve().parent, to_write=True))
            copy_model(new, folder, self.overwrite or is_in_place, finish)
        if forgets and (others := [*_other_files(whole, folder, inner)]):
            log.warning(
                f"{others[0]}{f' and {len(others) - 1:,} more' * (len(others) > 1)} may still hold "
                "what was forgotten, being no part of the model"
            )


_NAMED = 5
_REPLACED = "the model in {} has been replaced meanwhile, and stays: update that one"


def _other_files(whole: Path, model: Path, memories: Sequence[Path]) -> Iterator[Path]:
    own = {model.resolve() / name for name in MODEL.own_files(model)}
    own |= {whole.resolve() / name for name in (SETTINGS, METRICS, LOCK, CHECKPOINTS)}
    for path in sorted(whole.resolve().rglob("*")):
        is_memorys = any(path.is_relative_to(each.resolve()) for each in memories)
        if path.is_file() and path not in own and not is_memorys:
            yield path


def _tell(old: Graph, changes: Changes, forgotten: int) -> None:
    graph = changes.graph
    log.info(f"Training facts: {len(changes.added):,} added, {len(changes.removed):,} removed.")
    for split, count in graph.counts.items():
        if split != "train" and count != (before := old.counts.get(split, 0)):
            log.info(f"The {split} split had {before:,} facts, and has {count:,}.")
    for kind in ("entities", "relations"):  # by name, so that a misspelled one shows
        if len(names := getattr(graph, kind)[len(getattr(old, kind)) :]):
            first = ", ".join(map(shown, names[:_NAMED].to_pylist()))
            log.info(f"New {kind}: {len(names):,} ({first}{', ...' * (len(names) > _NAMED)}).")
    if forgotten:
        log.info(
            f"Entities forgotten: {forgotten:,}. Other vectors were once shaped by them, and only "
            "a new training undoes that."
        )
