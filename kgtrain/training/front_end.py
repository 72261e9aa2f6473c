"""What a run owes to the command that began it, even if another command resumes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.config.reading import DESCRIBING, Reading, Weights
from kgtrain.core.registry import FRONT_ENDS
from kgtrain.data.graph import Graph
from kgtrain.data.loading import load_data

if TYPE_CHECKING:
    from kgtrain.training.checkpoints import RunState


class FrontEnd:
    """That of `kgtrain train`. Any other has one key in `FRONT_ENDS` and in a run's origin."""

    command = "kgtrain train"
    # Whether it takes DATA, ranks only held-out triples, calibrates, and compares with baselines.
    is_own = True

    def data_paths(self, origin: Mapping[str, Any]) -> list[Path]:
        return [Path(origin["data"] or "")]

    def read_data(self, origin: Mapping[str, Any], source: Any, is_weighted: bool) -> Graph:
        reading = Reading.pick(origin.get("reading", {}) | dict.fromkeys(DESCRIBING))
        return load_data(source, reading, Weights.READ if is_weighted else Weights.REFUSED)

    def saved(self, state: "RunState", graph: Graph, run: Path) -> None:
        """The run's model has been."""


def front_end_of(origin: Mapping[str, Any]) -> FrontEnd:
    return next((FRONT_ENDS[name] for name in FRONT_ENDS if name in origin), FrontEnd())
