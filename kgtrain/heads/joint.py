"""The steps of a link and a retrieval head together."""

from collections.abc import Callable

from kgtrain.config.options import JointSettings
from kgtrain.heads.steps import Steps


class JointSteps(Steps):
    """The retrieval head, whose steps cost far more, joins only some rounds.

    Adagrad and Adam both cancel the scale of a loss, so a head's weight scales its rate.
    """

    def __init__(
        self, settings: JointSettings, link: Steps, retrieval: Steps, mix: Callable[[], None]
    ) -> None:
        self._settings, self._link, self._retrieval, self._mix = settings, link, retrieval, mix
        self.precision, self.is_queued = link.precision, link.is_queued
        self._rounds = self._unread = 0
        self._is_mixed = False

    def begin(self, rounds: int) -> None:
        self._rounds = rounds
        self._retrieval.begin(rounds)
        self.refresh_seconds = self._retrieval.refresh_seconds

    def take(self, step: int | None, upcoming: int | None, lr: float) -> None:
        self._link.take(step, upcoming, lr * self._settings.link_weight)
        number, turn = divmod(self._rounds, self._settings.retrieval_interval)
        if turn == 0:
            self._retrieval.take(None if step is None else number, None, lr)
        self._rounds, self._unread = self._rounds + 1, self._unread + (step is not None)
        self._is_mixed = False

    def losses(self) -> dict[str, float]:
        """The retrieval head's latest stands for each step."""
        losses, settings = self._link.losses(), self._settings
        retrieval, self._unread = self._retrieval.losses()["loss"] * self._unread, 0
        total = settings.link_weight * losses["loss"] + settings.retrieval_weight * retrieval
        return losses | {"link": losses["loss"], "retrieval": retrieval, "loss": total}

    def flush(self) -> None:
        self._link.flush()

    def publish(self) -> None:
        self._link.publish()
        self._retrieval.publish()

    def refresh(self, is_cancelled: Callable[[], bool] = bool) -> bool:
        self._link.publish()
        if self._retrieval.refresh(is_cancelled) and not self._is_mixed:
            self._mix()
            self._is_mixed = True
        return self._is_mixed
