"""Several models' ranks of the same queries, side by side, with paired differences."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kgtrain.config.options import CheckpointSettings, DiagnosticSettings
from kgtrain.core.arrays import Ids
from kgtrain.core.files import is_repeat
from kgtrain.inference.metrics import difference, summary_of_runs
from kgtrain.inference.model import StoredModel

# Settings that leave the model as it is.
_IDLE = {"log_interval", "test", *vars(CheckpointSettings()), *vars(DiagnosticSettings())}
Row = dict[str, Any]  # in types that JSON has


def by_seed(models: Mapping[str, StoredModel]) -> list[list[str]]:
    """The names of the runs, in groups whose settings differ only in the seed."""
    groups: list[tuple[str, dict[Any, str]]] = []
    for name, model in models.items():
        values = {key: own for key, own in model.trained_with.items() if key not in _IDLE}
        seed = values.pop("seed", None)
        # No file shows whether two modules of a user's are alike, unless one command made both.
        run = model.folder.parent if model.folder else None
        origin = run.parent if run and is_repeat(run) else name
        parts = values, model.settings.stored(), origin if model.settings.score.is_custom else None
        key = json.dumps(parts, sort_keys=True, default=str) if seed is not None else name
        # A second model of one seed is a copy, or was changed later, and so is no repeat.
        if not (group := next((own for k, own in groups if k == key and seed not in own), None)):
            groups.append((key, group := {}))
        group[seed] = name
    return [[*group.values()] for _, group in groups]


def compared(
    models: Mapping[str, StoredModel], ranks: Mapping[str, Ids], baselines: Mapping[str, Ids]
) -> list[Row]:
    """A row for each group of runs, and then for each baseline. Differences are from the first."""
    groups = [
        (_common(names), models[names[0]].settings.title, names, [ranks[name] for name in names])
        for names in by_seed({name: models[name] for name in ranks})
    ]
    groups += [(name, "baseline", [], [own]) for name, own in baselines.items()]
    first = groups[0][-1]
    return [
        {"name": name, "model": title, "runs": runs, **summary_of_runs(own)}
        | {"difference": None if own is first else difference(own, first)}
        for name, title, runs, own in groups
    ]


def _common(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if names[1:] else names[0]


def as_table(rows: Sequence[Row], metrics: Sequence[str]) -> Iterator[list[str]]:
    """A block of lines for each metric."""
    has_seeds = any(row["deviations"] for row in rows)
    header = ["metric", "run", "model", "value", *["std. dev."] * has_seeds, "95% interval"]
    yield header + ["difference", "95% interval", ""] * (len(rows) > 1)
    for metric in metrics:
        form = ",.1f" if metric == "MR" else ".4f"
        for row in rows:
            cells = [
                metric * (row is rows[0]),
                row["name"],
                row["model"],
                format(row[metric], form),
            ]
            cells += [
                format(row["deviations"][metric], form) if row["deviations"] else ""
            ] * has_seeds
            cells.append(" to ".join(format(end, form) for end in row["intervals"][metric]))
            if own := row["difference"]:
                low, high = own["intervals"][metric]
                verdict = "better" if (low > 0) != (metric == "MR") else "worse"
                cells += [f"{own[metric]:+{form}}", f"{low:+{form}} to {high:+{form}}"]
                cells.append(verdict * (low > 0 or high < 0))
            yield cells + [""] * (3 * (len(rows) > 1) * (not own))
