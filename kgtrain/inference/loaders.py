"""Any folder of vectors as a model: ours, another program's, or bare tables with mappings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kgtrain.config.custom import CUSTOM, model_named
from kgtrain.config.options import ModelSettings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS
from kgtrain.core.errors import KgtrainError, log, require
from kgtrain.core.files import ENTITY_NAMES, MODEL_FOLDER, reading, repeats_in
from kgtrain.core.registry import LOADERS
from kgtrain.core.score_models import MODEL_NAMES, PRODUCTS, are_one
from kgtrain.data.files import map_array, open_tables
from kgtrain.data.graph import Graph, Names, numbered
from kgtrain.data.mappings import FILES, read_mapping
from kgtrain.inference.model import StoredModel
from kgtrain.inference.model_folder import find_model, load_model

_TABLE_WORDS = {ENTITIES: "entit", RELATIONS: "relation", PROJECTIONS: "projection"}
_DELIMITERS = "\t,|; "


class ForeignTables(NamedTuple):
    """What a loader finds in another program's folder. For any other folder it returns None."""

    settings: ModelSettings
    files: Mapping[str, Path]  # by table
    flags: Mapping[str, Any] = {}  # that it was trained with, such as its data's `delimiter`
    data_folders: Sequence[Path] = ()  # where its mapping files may be
    mapping_names: Sequence[str] = FILES


def open_model(
    path: Path,
    given: Mapping[str, Any],
    mappings: Path | None = None,
    data: Path | None = None,
    is_named: bool = True,
) -> StoredModel:
    """`given` are the user's settings, of which bare tables may need `model_name` and `gamma`.

    Mapping files are in the folder `mappings`, or else are looked for, also in the folder `data`.
    Unless it `is_named`, a model that has no names of its own goes by its ids.
    """
    require(path.is_dir(), f"{path} is {'a file, not' if path.exists() else 'not'} a model folder")
    if find_model(path):
        if mappings:
            log.warning("--mappings has no effect on a model that has its names")
        return load_model(path)
    if runs := repeats_in(path):
        raise KgtrainError(
            f"{path} holds {len(runs)} runs: give one, such as {runs[0]}, or use `kgtrain compare`"
        )
    for folder in (path, path / MODEL_FOLDER):
        require(
            not (folder / ENTITY_NAMES).exists(),
            f"{folder} is a model of kgtrain's, but lacks a config.json with a format_version",
        )
    found = next(filter(None, (load(path) for load in LOADERS.values())), None)
    settings, files, flags, recorded, names = found or _bare_tables(path, given)
    if not is_named:
        entities, relations = (numbered(len(map_array(files[t]))) for t in (ENTITIES, RELATIONS))
        graph = Graph(entities, relations, {})
        return StoredModel(settings, graph, open_tables(files, settings, graph), flags)
    folders = (
        [mappings] if mappings else [path, *recorded, *filter(None, [data]), path.resolve().parent]
    )
    paths = _mapping_files(path, names, folders)
    entities, relations = (read_names(each, flags.get("delimiter")) for each in paths)
    graph = Graph(entities, relations, {})
    try:
        tables = open_tables(files, settings, graph)
    except KgtrainError as error:
        raise KgtrainError(f"{error}, going by the names in {paths[0].parent}") from error
    return StoredModel(settings, graph, tables, flags, paths[0].parent).found_in(path)


def retyped(model: StoredModel, given: Mapping[str, Any]) -> StoredModel:
    """A flag never changes how a model scores. But a user's function must be given again."""
    for name, actual in model.settings.stored().items():
        value = given.get(name, actual)
        if name == "model_name":
            require(
                are_one(value, actual),
                f"--model_name is {value}, but the folder holds a {actual} model",
            )
        elif value != actual:
            log.warning(
                f"--{name} is {value}, but the model was trained with {actual}, which is used"
            )
    if custom := given.get("custom"):
        model = replace(model, settings=replace(model.settings, custom=custom))
        model.settings.check_function(model.sample_scores, model.folder or "the model")
    return model


def _bare_tables(folder: Path, given: Mapping[str, Any]) -> ForeignTables:
    arrays = sorted(folder.glob("*.npy"))
    require(
        bool(arrays),
        f"{folder} is not a model folder: it has no config.json of a finished run, and no tables",
    )

    def only(table: str) -> Path:
        word = _TABLE_WORDS[table]
        found = [path for path in arrays if word in path.name.lower()]
        require(
            len(found) == 1,
            f"{folder} has no config.json of a finished run, so it needs one *{word}*.npy for its "
            f"{table}, and it has {', '.join(path.name for path in found) or 'none'}",
        )
        return found[0]

    files = {table: only(table) for table in (ENTITIES, RELATIONS)}
    named = re.search(f"(?:^|_)({'|'.join(MODEL_NAMES)})_entit", files[ENTITIES].name)
    name = named[1] if named else given.get("model_name")
    require(bool(name), f"{files[ENTITIES]} does not say what model it is: give --model_name")
    score = model_named(str(name))
    require(not score.is_one_way, f"{folder} has bare tables, and {name} needs more than those")
    files |= {PROJECTIONS: only(PROJECTIONS)} if score.is_projected else {}
    shapes = [map_array(files[table]).shape for table in (ENTITIES, RELATIONS)]
    require(all(len(shape) == 2 for shape in shapes), f"{folder}: its tables must have two axes")
    (_, entity), (_, relation) = shapes
    width = entity if score.has_matrices else min(entity, relation)
    require(
        not score.has_angles or "gamma" in given,
        f"{folder} has no config.json, and {name}'s angles hang on --gamma: give that of training",
    )
    values = {"model_name": name, "hidden_dim": width, "double_ent": entity > width}
    values |= {"double_rel": relation > width and not score.has_matrices}
    with reading(folder):
        settings = ModelSettings.pick({"gamma": given.get("gamma", ModelSettings.gamma), **values})
    if "gamma" not in given and name not in (*PRODUCTS, CUSTOM):
        log.info(f"{folder} does not give --gamma, so scores are shifted by {settings.gamma:g}.")
    return ForeignTables(settings, files)


def _mapping_files(run: Path, names: Sequence[str], folders: Sequence[Path]) -> list[Path]:
    for folder in folders:
        if all(map(Path.is_file, found := [folder / name for name in names])):
            if folder != run:
                log.info(f"The names of {run} are read from {found[0]} and {names[1]}.")
            return found
    raise KgtrainError(
        f"the rows of {run} have no names: copy {' and '.join(names)} from its data folder into "
        "it, or give that folder as --mappings"
    )


def read_names(path: Path, delimiter: Any) -> Names:
    for mark in [delimiter] if delimiter and isinstance(delimiter, str) else _DELIMITERS:
        if (names := read_mapping(path, mark)[1]) is not None:
            return names
    raise KgtrainError(f"{path} does not pair each id, from 0, with a name of its own")
