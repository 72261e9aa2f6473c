"""The sections of a report, and the page that holds them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from kgtrain import __version__
from kgtrain.cli.report import plots, quality
from kgtrain.cli.report.entity_map import entity_map
from kgtrain.cli.report.plots import COLOURS, GREY, Line, Plot
from kgtrain.cli.report.quality import RankedQueries
from kgtrain.cli.report.runs import Record, RunRecord, Training
from kgtrain.core.arrays import Ids
from kgtrain.data.holdout import left_out_in_words
from kgtrain.diagnostics import tables
from kgtrain.inference.baselines import BASELINES
from kgtrain.inference.metrics import metrics_of
from kgtrain.inference.scope import in_words

_MARK = '<meta name="generator" content="kgtrain'
_RELATIONS_DRAWN, _RELATIONS_LISTED, _WORKERS, _EPOCHS, _LIST = 15, 300, 32, 6, 200
_STYLES = "solid", "dashed", "dotted"
_TRIPLES = "millions of triples"

Colours = Mapping[str, str]  # by run


def is_report(path: Path) -> bool:
    with open(path, "rb") as file:
        return _MARK.encode() in file.read(200)


def page(runs: Sequence[RunRecord], split: str | None) -> str:
    colours = {run.name: colour for run, colour in zip(runs, COLOURS, strict=False)}
    models = {run.name: run.model for run in runs if run.model}
    contests = [*quality.contests(runs, split)]
    unranked = {run.name: quality.why_unranked(run.model, split) for run in runs}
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
        contests=[_contest(each, colours) for each in contests],
        unranked={name: why for name, why in unranked.items() if why},
        maps={name: entity_map(model) for name, model in models.items()},
        predictions={
            name: (each.split, [*quality.predictions(models[name], each, ranks)])
            for each in contests
            for name, ranks in each.ranks.items()
        },
        variance=[*_variance(runs, colours)],
        measurements=[*_measurements(runs)],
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
    losses, by_triples, by_seconds = [], [], []
    for run, name, style, own in _trainings(runs):
        line, millions, mrrs = (
            Line(name, colours[run.name], [], None, style),
            own.triples / 1e6,
            own.mrrs("valid"),
        )
        losses.append(line._replace(points=[(at * millions, loss) for at, loss in own.losses]))
        by_triples.append(line._replace(points=[(at * millions, mrr) for at, mrr in mrrs]))
        timed = [(own.seconds(at), mrr) for at, mrr in mrrs]
        by_seconds.append(line._replace(points=[each for each in timed if np.isfinite(each[0])]))
    return [
        *plots.curves("Loss", _TRIPLES, losses),
        *plots.curves("Validation MRR", _TRIPLES, by_triples),
        *plots.curves("Validation MRR against time", "seconds of training", by_seconds),
    ]


def _times(runs: Sequence[RunRecord]) -> Iterator[Plot]:
    for _, name, _, own in _trainings(runs):
        if times := own.times:
            rows = {f"worker {k}": dict(phases) for k, phases in islice(times.items(), _WORKERS)}
            cut = f", the first {_WORKERS} of {len(times):,} workers" * (len(times) > _WORKERS)
            yield plots.stacks(name + cut, "seconds", rows)


def _contest(contest: RankedQueries, colours: Colours) -> dict[str, Any]:
    entrants = [(Line(name, colours[name], []), own) for name, own in contest.ranks.items()]
    entrants += [
        (Line(BASELINES[name].removeprefix("the "), GREY, [], None, style), own)
        for (name, own), style in zip(contest.baselines.items(), _STYLES[1:], strict=False)
    ]

    def mrr(ranks: Ids, mask: np.ndarray) -> float:
        return metrics_of(ranks[mask])["MRR"]

    def lines(groups: Sequence[tuple[str, np.ndarray]]) -> list[Line]:
        return [
            line._replace(points=[(k, mrr(ranks, mask)) for k, (_, mask) in enumerate(groups)])
            for line, ranks in entrants
        ]

    def table(kind: str, groups: Sequence[tuple[str, np.ndarray]]) -> list[list[str]]:
        rows = (
            [name, f"{mask.sum():,}", *(f"{mrr(ranks, mask):.3f}" for _, ranks in entrants)]
            for name, mask in groups
        )
        return [[kind, "queries", *(line.name for line, _ in entrants)], *rows]

    degrees, relations = [*contest.by_degree()], [*islice(contest.by_relation(), _RELATIONS_LISTED)]
    drawn, x = relations[:_RELATIONS_DRAWN], "training triples of the query's entity"
    whole = [(line.name, metrics_of(ranks)) for line, ranks in entrants]
    return {
        "split": contest.split,
        "ranked": len(contest.triples),
        "of": len(contest.graph.splits[contest.split]),
        "protocol": in_words(contest.protocol),
        "left_out": left_out_in_words(**contest.left_out),
        "whole": [
            ["", *whole[0][1]],
            *(
                [name, *(f"{v:,.{1 if k == 'MR' else 4}f}" for k, v in own.items())]
                for name, own in whole
            ),
        ],
        "plots": [
            *plots.curves("MRR by degree", x, lines(degrees), ticks=[name for name, _ in degrees]),
            plots.dots(
                "MRR of the commonest relations", "MRR", [n for n, _ in drawn], lines(drawn)
            ),
        ],
        "tables": {
            "MRR by degree": table("degree", degrees),
            f"MRR of {len(relations):,} relations": table("relation", relations),
        },
    }


def _diagnoses(runs: Sequence[RunRecord]) -> Iterator[tuple[RunRecord, str, list[Record]]]:
    """Of each head of each training."""
    for run, name, _, own in _trainings(runs):
        events = own.events["diagnosed"]
        for head in (heads := dict.fromkeys(event["found"]["head"] for event in events)):
            found = [event for event in events if event["found"]["head"] == head]
            yield run, name + f", {head}" * (len(heads) > 1), found


def _variance(runs: Sequence[RunRecord], colours: Colours) -> Iterator[Plot]:
    def by_position(name: str, colour: str, event: Record, part: str, figure: str) -> Line:
        values, errors = zip(*event["found"]["parts"][part][figure], strict=True)
        return Line(name, colour, [*zip(event["found"]["positions"], values, strict=True)], errors)

    diagnoses, x = [*_diagnoses(runs)], "steps since the snapshot"
    for part in dict.fromkeys(p for *_, own in diagnoses for p in own[0]["found"]["parts"]):
        having = [
            (run, name, own) for run, name, own in diagnoses if part in own[0]["found"]["parts"]
        ]
        if len(having) == 1:  # its epochs take the place of other runs
            events = having[0][2]
            spread = np.linspace(0, len(events) - 1, min(len(events), _EPOCHS)).astype(int)
            shown = [
                (f"epoch {events[k]['epoch']:,}", c, events[k])
                for k, c in zip(spread, cycle(COLOURS))
            ]
        else:
            shown = [
                (f"{n}, epoch {own[-1]['epoch']:,}", colours[r.name], own[-1])
                for r, n, own in having
            ]
        title = part.capitalize() + " weights" * (part == "dense")
        ratios, distances = (
            [by_position(*each, part, f) for each in shown] for f in ("ratio", "distance")
        )
        yield from plots.curves(f"{title}: corrected over plain error", x, ratios, is_log=True)
        means = []
        for run, name, own in having:
            values, errors = zip(
                *(e["found"]["parts"][part]["mean_ratio"] for e in own), strict=True
            )
            points = [*zip((event["epoch"] for event in own), values, strict=True)]
            means.append(Line(name, colours[run.name], points, errors))
        yield from plots.curves(
            f"{title}: that ratio over all positions", "epoch", means, is_log=True
        )
        yield from plots.curves(f"{title}: distance from the snapshot", x, distances)


def _measurements(runs: Sequence[RunRecord]) -> Iterator[dict[str, Any]]:
    for _, name, (*_, last) in _diagnoses(runs):
        found = last["found"]
        yield {
            "name": f"{name}, epoch {last['epoch']:,}",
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
