"""`dglke_train` with a stopwatch on the sweeps over pairs, which no trainer can avoid."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from kgtrain.dglke.train import main
from kgtrain.kernels.cpu import distances, products

_SWEEPS = [
    (products, "multiply"),
    (products, "_multiply_turned"),
    (products, "distances"),
    (distances, "distances_backward"),
]
_seconds: list[float] = []


def _timed(kernel: Callable[..., None]) -> Callable[..., None]:
    def timed(*arguments: Any) -> None:
        start = perf_counter()
        kernel(*arguments)
        _seconds.append(perf_counter() - start)

    return timed


if __name__ == "__main__":
    for module, name in _SWEEPS:
        setattr(module, name, _timed(getattr(module, name)))
    main()
    print(f"products take {sum(_seconds):.6f} seconds")
