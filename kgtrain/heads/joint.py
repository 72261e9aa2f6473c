"""The steps of two heads together."""

from collections.abc import Callable, Mapping

from kgtrain.config.settings import Settings
from kgtrain.heads.steps import Steps


class JointSteps(Steps):
    """The second head, whose steps may cost far more, joins only some rounds.

    Adagrad and Adam both cancel the scale of a loss, so a head's weight scales its rate.
    """

    def __init__(self, settings: Settings, heads: Mapping[str, Steps], mix: Callable[[], None]):
        self._settings, self._is_sharded, self._mix = settings.joint, settings.shards.sharded, mix
        self._names, (self._first, self._second) = [*heads], heads.values()
        self.precision, self.is_queued = self._first.precision, self._first.is_queued
        self.store, self._rounds, self._unread = self._first.store, 0, 0
        self._is_mixed = False

    def begin(self, rounds: int) -> None:
        self._rounds = rounds
        self._first.begin(rounds)
        self._second.begin(rounds)
        self.refresh_seconds = self._first.refresh_seconds + self._second.refresh_seconds

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        self._first.take(step, upcoming, lr * self._settings.link_weight)
        number, turn = divmod(self._rounds, self._settings.retrieval_interval)
        if turn == 0:
            if self._is_sharded:  # whose exchanges must not run beside the other head's
                self._first.flush()
            self._second.take(None if step is None else number, None, lr)
            self._second.flush()
        self._rounds, self._unread = self._rounds + 1, self._unread + (step is not None)
        self._is_mixed = False

    def losses(self) -> dict[str, float]:
        """The second head's latest stands for each step."""
        losses, settings = self._first.losses(), self._settings
        both, self._unread = (losses["loss"], self._second.losses()["loss"] * self._unread), 0
        total = settings.link_weight * both[0] + settings.retrieval_weight * both[1]
        return losses | dict(zip(self._names, both, strict=True)) | {"loss": total}

    def flush(self) -> None:
        self._first.flush()

    def publish(self) -> None:
        self._first.publish()
        self._second.publish()

    def refresh(self, is_cancelled: Callable[[], bool] = bool) -> bool:
        is_fresh = self._first.refresh(is_cancelled) and self._second.refresh(is_cancelled)
        if is_fresh and not self._is_mixed:
            self._mix()
            self._is_mixed = True
        return self._is_mixed
