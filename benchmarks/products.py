"""`dglke_train` with a stopwatch on the sweeps over pairs, which no trainer can avoid."""

from collections.abc import Callable
from typing import Any

from kgtrain.dglke.train import main
from kgtrain.kernels.cpu.comparators import Distance
from kgtrain.kernels.cpu.int8_scores import Int8Scores
from kgtrain.kernels.cpu.jit import working_time
from kgtrain.kernels.cpu.low_precision import AmxProducts, Bfloat16Products, Int16Products
from kgtrain.kernels.cpu.precision import has_amx
from kgtrain.kernels.cpu.products import Products

_KINDS = Products, Int16Products, AmxProducts if has_amx() else Bfloat16Products
_SWEEPS: list[tuple[type, str]] = [(k, name) for k in _KINDS for name in ("a_b", "at_b", "a_bt")]
_seconds: list[float] = []


def _timed(method: Callable[..., None]) -> Callable[..., None]:
    def timed(*arguments: Any) -> None:
        start = working_time()
        method(*arguments)
        _seconds.append(working_time() - start)

    return timed


if __name__ == "__main__":
    for kind, name in [
        *_SWEEPS,
        (Int8Scores, "a_bt"),
        (Distance, "forward"),
        (Distance, "backward"),
    ]:
        setattr(kind, name, _timed(getattr(kind, name)))
    main()
    print(f"products take {sum(_seconds):.6f} seconds")
