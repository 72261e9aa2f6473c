"""A measurement's figures as rows of text, for a terminal or a page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_SHARES = {
    "from_triples": "variance from the triples",
    "from_negatives": "from the negatives",
    "from_rest": "from sampled gradients and dropout",
    "recurring": "rows that recur in a megabatch",
}
_COLUMNS = {
    "plain_error": "plain error",
    "corrected_error": "corrected error",
    "ratio": "ratio",
    "distance": "distance",
}


def _number(estimate: Sequence[float]) -> str:
    return "{:.3g} ± {:.2g}".format(*estimate)


def title(found: Mapping[str, Any]) -> str:
    full = "over all triples" if found["exact"] else "estimated"
    return (
        f"The {found['head']} head, at a rate of {found['lr']:.3g}: {found['repeats']} megabatches "
        f"of {found['megabatch_size']:,} batches of {found['batch_size']:,} triples. The full "
        f"gradient is {full}, and ± is a standard error."
    )


def by_position(found: Mapping[str, Any], part: str) -> Iterator[list[str]]:
    yield [f"{part}: position", *_COLUMNS.values()]
    for k, position in enumerate(found["positions"]):
        yield [str(position), *(_number(found["parts"][part][name][k]) for name in _COLUMNS)]


def by_part(found: Mapping[str, Any]) -> Iterator[list[str]]:
    def scale(part: Mapping[str, Any]) -> str:
        if part["noise_scale"]:
            return "{:,.0f} ± {:,.0f}".format(*part["noise_scale"])
        return f"over {part['least_noise_scale']:,.0f}"

    parts = found["parts"].values()
    yield ["", *found["parts"]]
    for name, words in _SHARES.items():
        yield [words, *("{:z.0%} ± {:.0%}".format(*part[name]) for part in parts)]
    yield ["corrected over plain error", *(_number(part["mean_ratio"]) for part in parts)]
    yield ["noise scale, in triples", *map(scale, parts)]


def by_change(found: Mapping[str, Any]) -> Iterator[list[str]]:
    yield ["change", "variance left", "a step's time", "progress a second"]
    for name, own in found["advice"]["options"].items():
        yield [name, f"{own['variance']:.0%}", f"{own['time']:.2f}x", f"{own['gain']:.2f}x"]
