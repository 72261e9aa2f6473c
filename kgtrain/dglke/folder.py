"""DGL-KE's run folder: its name, its arrays and its config.json."""

import json
import re
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from kgtrain.config.options import ModelSettings
from kgtrain.config.spec import ENTITIES, PROJECTIONS, RELATIONS
from kgtrain.core.files import CONFIG, MODEL_FOLDER, link, reading
from kgtrain.core.score_models import BY_NAME
from kgtrain.data import mappings
from kgtrain.data.files import table_file
from kgtrain.inference.loaders import ForeignTables
from kgtrain.inference.model_folder import read_config

# The keys under which config.json names its mapping files, and their usual names.
MAPPINGS = dict(zip(("emp_file", "rmap_file"), mappings.FILES, strict=True))
# What DGL-KE's releases call the keys of its later config.json.
_RELEASED_KEYS = {
    "model": "model_name",
    "emb_size": "hidden_dim",
    "max_train_step": "max_step",
    "emap_file": "emp_file",
}


def new_run_folder(parent: Path, model_name: str, dataset: str) -> Path:
    """Make `<model>_<dataset>_<k>`, with k past that of every such folder there."""
    parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{model_name}_{dataset}_"
    found = (re.fullmatch(re.escape(prefix) + "([0-9]+)", path.name) for path in parent.iterdir())
    for number in count(max((int(match[1]) + 1 for match in found if match), default=0)):
        try:
            (parent / f"{prefix}{number}").mkdir()
            break
        except FileExistsError:  # another run took it just now
            continue
    return parent / f"{prefix}{number}"


def table_files(run: Path, model_name: str, dataset: str) -> dict[str, Path]:
    files = {
        ENTITIES: run / f"{dataset}_{model_name}_entity.npy",
        RELATIONS: run / f"{dataset}_{model_name}_relation.npy",
    }
    if model_name in BY_NAME and BY_NAME[model_name].is_projected:
        files[PROJECTIONS] = run / f"{dataset}_{model_name}projection.npy"
    return files


def write_files(run: Path, config: Mapping[str, Any], output: Path) -> None:
    """DGL-KE's files for the run's saved model. The config has the keys of both dialects."""
    for table, path in table_files(output, config["model_name"], config["dataset"]).items():
        link(table_file(run / MODEL_FOLDER, table), path)
    released = {old: config[new] for old, new in _RELEASED_KEYS.items()}
    (output / CONFIG).write_text(json.dumps({**config, **released}, indent=4) + "\n")


def read_flags(run: Path) -> dict[str, Any]:
    """The flags that a run recorded, under their long names. Empty if it has no config.json."""
    if not (run / CONFIG).exists():
        return {}
    return {_RELEASED_KEYS.get(key, key): value for key, value in read_config(run).items()}


def find_tables(run: Path) -> ForeignTables | None:
    """DGL-KE leaves its mappings with the data, and only its master branch records where."""
    if not (flags := read_flags(run)):
        return None
    with reading(run / CONFIG):
        settings = ModelSettings.pick({**flags, "model_name": flags["model_name"]})
        files = table_files(run, settings.model_name, flags["dataset"])
        inner = ("", flags["dataset"]) if "data_path" in flags else ()
        folders = [Path(flags["data_path"], each) for each in inner]
    names = [str(flags.get(key) or usual) for key, usual in MAPPINGS.items()]
    return ForeignTables(settings, files, flags, folders, names)
