"""The table with which a run ends: its metrics, beside those of the baselines."""

from collections.abc import Mapping

from kgtrain.core.errors import log
from kgtrain.core.terminal import aligned
from kgtrain.distributed import events
from kgtrain.distributed.events import Event
from kgtrain.inference.scope import Protocol, in_words

_TITLES = {"valid": "Validation split", "test": "Test split"}


class Summary:
    def __init__(self) -> None:
        self._waiting: events.Evaluated | None = None  # the test, or else the last validation
        self._fitted: events.Reranked | None = None  # the first, since a refit only takes it over
        self._trainings = 0

    def __call__(self, event: Event) -> None:
        match event:
            case events.Started():
                self._trainings += 1
            case events.Evaluated():
                self._waiting = event
            case events.Reranked():
                self._fitted = self._fitted or event
            case events.Compared():
                waiting, self._waiting = self._waiting, None
                if waiting and waiting.split == "test" != event.split:
                    _show(_TITLES["test"], waiting, {})
                is_refit = self._trainings > 1
                _show(
                    "Validation before refit" if is_refit else _TITLES[event.split],
                    event,
                    event.baselines,
                )
                self._tell_of_reranker(is_in_table=bool(event.metrics))
            case events.Ended():
                if last := self._waiting:
                    _show(_TITLES["test"] if last.split == "test" else "Last validation", last, {})
                self._tell_of_reranker(is_in_table=True)

    def _tell_of_reranker(self, is_in_table: bool) -> None:
        found, self._fitted = self._fitted, None
        if found and not found.is_kept:
            cause = "brought no clear gain" if found.queries else "needs validation triples"
            log.info(f"A reranker {cause}, so the embeddings rank alone.")
        elif found and found.queries and not is_in_table:
            change = f"from {found.before:.3f} to {found.after:.3f}"
            log.info(f"In cross-validation, the model's reranker raises the MRR {change}.")


def _show(
    title: str,
    event: events.Evaluated | events.Compared,
    baselines: Mapping[str, Mapping[str, float]],
) -> None:
    rows = {"model": event.metrics, "embeddings alone": event.embeddings}
    rows |= {f"{name.replace('_', ' ')} baseline": dict(own) for name, own in baselines.items()}
    log.info("\n".join(["", *_table(title, rows, event.protocol)]))


def _table(title: str, rows: Mapping[str, Mapping[str, float]], protocol: Protocol) -> list[str]:
    names = [*max(rows.values(), key=len)]
    cells = (
        [name, *(format(own[each], ",.1f" if each == "MR" else ".4f") for each in names)]
        for name, own in rows.items()
        if own
    )
    return [*aligned([[title, *names], *cells], left={0}), *filter(None, [in_words(protocol)])]
