"""`--memory` beside a trained model."""

import argparse
import numbers
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kgtrain.sections import require

if TYPE_CHECKING:
    from kgtrain.answers.source import Source


def add_memory_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("A memory").add_argument
    add("--memory", metavar="DIR", type=Path, help="mix the scores with a memory's or a decoder's")
    add(
        "--memory_weight",
        metavar="X",
        type=float,
        help="its share, from 0 to 1 [as fitted on the validation split]",
    )


def with_memory(source: "Source", memory: Path | None, weight: Any) -> "Source":
    if memory is None:
        require(weight is None, "--memory_weight needs --memory")
        return source
    from kgtrain.answers.remembering import Remembering
    from kgtrain.scoring.spec import require_function

    require_function(source.model.settings)
    is_valid = weight is None or (isinstance(weight, numbers.Real) and 0 <= float(weight) <= 1)
    require(is_valid, f"--memory_weight must be from 0 to 1, not {weight!r}")
    return Remembering(source, memory, None if weight is None else float(weight))
