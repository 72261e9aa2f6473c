"""`kgtrain report`: the sections of a report, and the page that holds them."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from kgtrain import __version__
from kgtrain.api.compare import run_folders
from kgtrain.cli.report import plots, quality
from kgtrain.cli.report.entity_map import entity_map
from kgtrain.cli.report.plots import COLOURS, GREY, Line, Plot
from kgtrain.cli.report.quality import RankedQueries
from kgtrain.cli.report.runs import Record, RunRecord, Training, open_runs
from kgtrain.config.options import LossSettings
from kgtrain.core import atomic, files
from kgtrain.core.arrays import Ids
from kgtrain.core.errors import log, require
from kgtrain.data.holdout import left_out_in_words
from kgtrain.diagnostics import tables
from kgtrain.inference.baselines import BASELINES
from kgtrain.inference.comparison import as_table, compared
from kgtrain.inference.metrics import metrics_of
from kgtrain.inference.model import StoredModel
from kgtrain.inference.scope import in_words

_MARK = '<meta name="generator" content="kgtrain'
_RELATIONS_DRAWN, _RELATIONS_LISTED, _WORKERS, _EPOCHS, _LIST = 15, 300, 32, 6, 200
_STYLES = "solid", "dashed", "dotted"
_TRIPLES, _DEGREE = "millions of triples", "training triples of the query's entity"

Colours = Mapping[str, str]  # by run
Groups = Mapping[str, np.ndarray]  # masks of queries, by name


class _Diagnoses(NamedTuple):
    """Of one head in one training."""

    name: str
    colour: str
    found: list[Record]  # each with its epoch


def run(arguments: argparse.Namespace) -> None:
    paths = [*{path.resolve(): path for path in run_folders(arguments.runs)}.values()]
    output = arguments.output
    require(len(paths) <= len(COLOURS), f"a report takes at most {len(COLOURS)} runs")
    require(not output.is_dir(), f"{output} is a folder: --output names the file to write")
    require(
        arguments.overwrite or not output.is_file() or _is_report(output),
        f"{output} exists, and is no report: choose another --output, or add --overwrite",
    )
    content = page(open_runs(paths), arguments.split).encode(errors="backslashreplace")
    with files.writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    with atomic.new_file(output) as new:
        new.write_bytes(content)
    log.info(f"Saved the report in {output}")


def _is_report(path: Path) -> bool:
    with open(path, "rb") as file:
        return _MARK.encode() in file.read(200)


def page(runs: Sequence[RunRecord], split: str | None) -> str:
    colours = {run.name: colour for run, colour in zip(runs, COLOURS, strict=False)}
    models = {run.name: run.model for run in runs if run.model}
    (rankings, unranked), diagnoses = quality.rank_runs(runs, split), [*_diagnoses(runs, colours)]
    parts = dict.fromkeys(part for own in diagnoses for part in own.found[0]["parts"])
    loader = jinja2.PackageLoader("kgtrain.cli.report", ".")
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return templates.get_template("page.html").render(
        version=__version__,
        runs=runs,
        colours=colours,
        palette=[*COLOURS[:-1], GREY],
        overview=[*_overview(runs)],
        curves=_curves(runs, colours),
        times=[*_times(runs)],
        comparisons=[_comparison(each, models, colours) for each in rankings],
        unranked=unranked,
        maps={name: entity_map(model) for name, model in models.items()},
        predictions={
            name: (each.split, [*quality.predictions(models[name], each, ranks)])
            for each in rankings
            for name, ranks in each.ranks.items()
        },
        variance=[plot for part in parts for plot in _variance(part, diagnoses)],
        measurements=[_measurement(own.name, own.found[-1]) for own in diagnoses],
        **_settings(runs),
    )


def _trainings(runs: Sequence[RunRecord]) -> Iterator[tuple[RunRecord, str, str, Training]]:
    """Each with its name, and the style of its lines."""
    for run in runs:
        for k, training in enumerate(run.trainings):
            yield run, run.name + ", refit" * k, _STYLES[k], training


def _overview(runs: Sequence[RunRecord]) -> Iterator[list[str]]:
    yield ["run", "steps", "seconds", "valid MRR", "test MRR"]
    for _, name, _, own in _trainings(runs):
        figures = [f"{own.steps:,}", f"{own.seconds(own.steps):,.0f}"]
        for event in map(own.last_ranking, ("valid", "test")):
            marks = in_words(event.get("protocol", {})) if event else ""
            figures.append(f"{event['metrics']['MRR']:.4f} {marks}".strip() if event else "")
        yield [name, *figures]


def _curves(runs: Sequence[RunRecord], colours: Colours) -> list[Plot]:
    losses, by_triples, by_seconds = defaultdict(list), [], []
    for run, name, style, own in _trainings(runs):
        line = partial(Line, name, colours[run.name], style=style)
        millions, mrrs = own.triples / 1e6, own.mrrs("valid")
        losses[_loss_of(run.settings)].append(
            line([(at * millions, loss) for at, loss in own.losses])
        )
        by_triples.append(line([(at * millions, mrr) for at, mrr in mrrs]))
        timed = [(own.seconds(at), mrr) for at, mrr in mrrs]
        by_seconds.append(line([each for each in timed if np.isfinite(each[0])]))
    return [
        *(plot for kind, own in losses.items() for plot in plots.curves(kind, _TRIPLES, own)),
        *plots.curves("Validation MRR", _TRIPLES, by_triples),
        *plots.curves("Validation MRR against time", "seconds of training", by_seconds),
    ]


def _loss_of(values: Mapping[str, Any]) -> str:
    """A title, which only losses on one scale share."""
    if (heads := [*values.get("objective", ["link"])]) != ["link"]:
        return f"Loss of the {' and '.join(heads)} head{'s' * (len(heads) > 1)}"
    loss = LossSettings.pick(values)
    name = "softmax" if loss.softmax else "hinge" if loss.hinge else "logistic"
    kinds = "pairwise " * loss.pairwise + "self-adversarial " * loss.neg_adversarial_sampling
    return f"Loss: {kinds}{name}" + f", margin {loss.margin:g}" * loss.hinge


def _times(runs: Sequence[RunRecord]) -> Iterator[Plot]:
    for _, name, _, own in _trainings(runs):
        if times := own.times:
            rows = {f"worker {k}": dict(phases) for k, phases in islice(times.items(), _WORKERS)}
            cut = f", the first {_WORKERS} of {len(times):,} workers" * (len(times) > _WORKERS)
            yield plots.stacks(name + cut, "seconds", rows)


def _comparison(
    ranked: RankedQueries, stored: Mapping[str, StoredModel], colours: Colours
) -> dict[str, Any]:
    """Of the runs and the baselines that have ranked the same queries."""
    models = [(Line(name, colours[name], []), own) for name, own in ranked.ranks.items()]
    for (name, own), style in zip(ranked.baselines.items(), _STYLES[1:], strict=False):
        models.append((Line(BASELINES[name].removeprefix("the "), GREY, [], style=style), own))

    def mrrs(ranks: Ids, groups: Groups) -> list[float]:
        return [metrics_of(ranks[mask])["MRR"] for mask in groups.values()]

    def lines(groups: Groups) -> list[Line]:
        return [line._replace(points=[*enumerate(mrrs(ranks, groups))]) for line, ranks in models]

    def table(kind: str, groups: Groups) -> list[list[str]]:
        columns = [[kind, *groups], ["queries", *(f"{mask.sum():,}" for mask in groups.values())]]
        columns += [[line.name, *(f"{y:.3f}" for _, y in line.points)] for line in lines(groups)]
        return [*map(list, zip(*columns, strict=True))]

    degrees = dict(ranked.by_degree())
    relations = dict(islice(ranked.by_relation(), _RELATIONS_LISTED))
    drawn = dict(islice(relations.items(), _RELATIONS_DRAWN))
    rows, graph = compared(stored, ranked.ranks, ranked.baselines), ranked.graph
    counts = ", ".join(f"{count:,} {split}" for split, count in graph.counts.items())
    return {
        "split": ranked.split,
        "ranked": len(ranked.triples),
        "of": len(ranked.graph.splits[ranked.split]),
        "protocol": in_words(ranked.protocol),
        "left_out": left_out_in_words(**ranked.left_out),
        "data": f"{len(graph.entities):,} entities and {len(graph.relations):,} relations",
        "triples": counts,
        "headline": [*as_table(rows, ["MRR"])],
        "whole": [*as_table(rows, [name for name in rows[0]["intervals"] if name != "MRR"])],
        "plots": [
            *plots.curves("MRR by degree", _DEGREE, lines(degrees), ticks=[*degrees]),
            plots.dots("MRR of the commonest relations", "MRR", [*drawn], lines(drawn)),
        ],
        "tables": {
            "MRR by degree": table("degree", degrees),
            f"MRR of {len(relations):,} relations": table("relation", relations),
        },
    }


def _diagnoses(runs: Sequence[RunRecord], colours: Colours) -> Iterator[_Diagnoses]:
    for run, name, _, own in _trainings(runs):
        by_head = defaultdict(list)
        for event in own.events["diagnosed"]:
            by_head[event["found"]["head"]].append(event["found"] | {"epoch": event["epoch"]})
        for head, found in by_head.items():
            yield _Diagnoses(name + f", {head}" * (len(by_head) > 1), colours[run.name], found)


def _variance(part: str, diagnoses: Sequence[_Diagnoses]) -> Iterator[Plot]:
    def line(name: str, colour: str, xs: Sequence[int], estimates: Sequence[Any]) -> Line:
        values, errors = zip(*estimates, strict=True)
        return Line(name, colour, [*zip(xs, values, strict=True)], errors)

    def by_position(figure: str) -> list[Line]:
        return [line(n, c, own["positions"], own["parts"][part][figure]) for n, c, own in shown]

    shown, means = [], []
    for name, colour, found in (own for own in diagnoses if part in own.found[0]["parts"]):
        shown.append((f"{name}, epoch {found[-1]['epoch']:,}", colour, found[-1]))
        ratios = [own["parts"][part]["mean_ratio"] for own in found]
        means.append(line(name, colour, [own["epoch"] for own in found], ratios))
    if len(shown) == 1:  # its epochs take the place of other runs
        spread = np.linspace(0, len(found) - 1, min(len(found), _EPOCHS)).astype(int)
        pairs = zip(spread, COLOURS, strict=False)
        shown = [(f"epoch {found[k]['epoch']:,}", colour, found[k]) for k, colour in pairs]
    title, x = part.capitalize() + " weights" * (part == "dense"), "steps since the snapshot"
    in_logs = partial(plots.curves, is_log=True)
    yield from in_logs(f"{title}: corrected over plain error", x, by_position("ratio"))
    yield from in_logs(f"{title}: that ratio over all positions", "epoch", means)
    yield from plots.curves(f"{title}: distance from the snapshot", x, by_position("distance"))


def _measurement(name: str, found: Record) -> dict[str, Any]:
    return {
        "name": f"{name}, epoch {found['epoch']:,}",
        "title": tables.title(found),
        "advice": found["advice"]["text"],
        "tables": [[*tables.by_part(found)], [*tables.by_change(found)]],
    }


def _settings(runs: Sequence[RunRecord]) -> dict[str, list[list[str]]]:
    def cell(run: RunRecord, name: str) -> str:
        text = json.dumps(run.settings[name], ensure_ascii=False) if name in run.settings else ""
        return text if len(text) <= _LIST else text[:_LIST] + "…"

    differing, common = [["setting", *(run.name for run in runs)]], [["setting", "value"]]
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        if len({json.dumps(run.settings.get(name)) for run in runs}) > 1:
            differing.append([name, *(cell(run, name) for run in runs)])
        else:
            common.append([name, cell(runs[0], name)])
    return {"differing": differing, "common": common}
