"""`kgtrain tune`, and the plot that it leaves."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kgtrain.config.space import Range, Space
from kgtrain.core import atomic
from kgtrain.core.errors import log
from kgtrain.core.files import SETTINGS
from kgtrain.training.tuning import TuneRequest, tuned

PLOT = "search.png"
_COLUMNS, _BLUE, _GREY, _ORANGE = 3, "#0072b2", "#999999", "#d55e00"


def search(request: TuneRequest, began: float) -> None:
    with tuned(request, began) as tuner:
        try:
            tuner.run()
        finally:
            if tuner.space and tuner.finished:
                _plot(tuner.study.trials, tuner.space, request.output / PLOT)
        best, count = tuner.study.best_trial, len(tuner.finished)
        recipe = next((each for each in tuner.finished if each.user_attrs["recipe"]), None)
    against = f", against {recipe.value:.4f} for the automatic recipe" if recipe else ""
    log.info(
        f"Trial {best.number} is the best of {count:,} that finished. Its validation MRR is "
        f"{best.value:.4f}{against} (embeddings alone, test facts not filtered).\n"
        f"Saved its model, {SETTINGS} and {PLOT} in {request.output}"
    )


def _plot(trials: Sequence[Any], space: Space, path: Path) -> None:
    """The validation MRR by trial, and by each setting."""
    import matplotlib
    import numpy as np
    from matplotlib.figure import Figure

    trials = [each for each in trials if each.value is not None]
    finished = [each for each in trials if each.state.name == "COMPLETE"]
    kinds = {
        "pruned, at its last validation": (_GREY, "x", [t for t in trials if t not in finished]),
        "finished": (_BLUE, "o", finished),
        "automatic recipe": (_ORANGE, "D", [t for t in finished if t.user_attrs["recipe"]]),
    }
    with matplotlib.rc_context(), atomic.new_file(path) as new:
        matplotlib.rcdefaults()
        rows = math.ceil((1 + len(space)) / _COLUMNS)
        figure = Figure((4 * _COLUMNS, 0.4 + 2.8 * rows), layout="constrained")
        for place, name in enumerate(["trial", *space]):
            axes, values = figure.add_subplot(rows, _COLUMNS, place + 1), space.get(name)
            for label, (colour, marker, own) in kinds.items():
                xs = [each.params.get(name, each.number) for each in own]
                xs = [*map(values.index, xs)] if isinstance(values, list) else xs
                look: Any = {"color": colour, "marker": marker, "label": None if place else label}
                axes.scatter(xs, [each.value for each in own], 18, **look)
            if isinstance(values, list):
                axes.set_xticks(range(len(values)), [*map(str, values)])
                axes.set_xlim(-0.5, len(values) - 0.5)
            elif isinstance(values, Range):
                axes.set_xscale("log" if values.log else "linear")
                ticks = (np.geomspace if values.log else np.linspace)(values.low, values.high, 4)
                axes.set_xticks(ticks, [f"{tick:.3g}" for tick in ticks])
                axes.minorticks_off()
            else:
                best = np.maximum.accumulate([each.value for each in finished])
                axes.step([each.number for each in finished], best, where="post", color=_BLUE)
                axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
            axes.set(xlabel=name, ylabel="" if place % _COLUMNS else "validation MRR")
            axes.grid(alpha=0.25)
        figure.legend(loc="outside upper center", ncols=len(kinds), frameon=False)
        figure.savefig(new, format="png", dpi=110)
