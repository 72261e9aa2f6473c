"""The figures of `kgtrain eval`, for people."""

from collections.abc import Iterator, Mapping
from typing import Any

from kgtrain.core.terminal import aligned
from kgtrain.data.holdout import left_out_in_words
from kgtrain.inference.scope import in_words


def lines(found: Mapping[str, Any], by_relation: bool) -> Iterator[str]:
    sides, baselines = found["sides"], found["baselines"]
    header = ["", "model", "95% interval", *(f"{side}s" for side in sides), *baselines]
    others = [*sides.values(), *baselines.values()]
    rows = [
        [name, _number(found[name]), _interval(found, name), *(_number(o[name]) for o in others)]
        for name in found["intervals"]
    ]
    counts = [f"{each['queries']:,}" for each in (found, *sides.values())]
    rows.append(["queries", counts[0], "", *counts[1:], *counts[:1] * len(baselines)])
    title, mrr, *rest = aligned([header, *rows], left={0})
    yield from (title, f"{mrr}  {in_words(found['protocol'])}".rstrip(), *rest)
    if uncounted := left_out_in_words(**found["left_out"]):
        yield f"\nTriples that are not ranked: {uncounted}."
    if memory := found.get("memory"):
        yield f"\nwith the {memory['kind']}, at a weight of {memory['weight']:g}"
        yield from aligned([*_gains(memory)], left={0})
    if by_relation:
        yield ""
        yield from aligned([*_by_relation(found)], left={0})
    if classes := found.get("classification"):
        yield "\n{true_triples:,} true triples against {false_triples:,} false".format(**classes)
        names = [name for name in ("accuracy", "F1", "ROC_AUC") if classes[name] is not None]
        yield from aligned([[name, _number(classes[name])] for name in names], left={0})


def _gains(memory: Mapping[str, Any]) -> Iterator[list[str]]:
    yield ["", "queries", "base MRR", "MRR", "gain", "95% interval"]
    for name in ("all", "sparse"):
        if own := memory[name]:
            yield [
                *(name, f"{own['queries']:,}", _number(own["base_MRR"]), _number(own["MRR"])),
                *(f"{own['gain']:+.4f}", "{:+.4f} to {:+.4f}".format(*own["interval"])),
            ]


def _by_relation(found: Mapping[str, Any]) -> Iterator[list[str]]:
    sides = [f"{name} MRR" for name in found["baselines"]]
    yield ["relation", "queries", "MRR", "95% interval", "HITS@1", "HITS@10", *sides]
    for name, own in found["relations"].items():
        yield [
            *(name, f"{own['queries']:,}", _number(own["MRR"]), _interval(own, "MRR")),
            *(_number(own[metric]) for metric in ("HITS@1", "HITS@10")),
            *(_number(theirs["MRR"]) for theirs in own["baselines"].values()),
        ]


def _number(value: float) -> str:
    return f"{value:.4f}"


def _interval(found: Mapping[str, Any], metric: str) -> str:
    digits = 1 if metric == "MR" else 3
    return "-".join(f"{end:.{digits}f}" for end in found["intervals"][metric])
