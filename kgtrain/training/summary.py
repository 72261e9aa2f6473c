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
        self._test: events.Evaluated | None = None
        self._reranked: events.Reranked | None = None

    def __call__(self, event: Event) -> None:
        match event:
            case events.Evaluated(split="test"):
                self._test = event
            case events.Reranked():
                self._reranked = event
            case events.Compared():
                self._show_test(unless=event.split == "test")
                _show(event, event.baselines)
                self._show_reranker(event)
            case events.Ended():
                self._show_test()

    def _show_test(self, unless: bool = False) -> None:
        if self._test and not unless:
            _show(self._test, {})
        self._test = None

    def _show_reranker(self, compared: events.Compared) -> None:
        """Where the table does not. Its own figure is cross-validated, and has no row."""
        if not (found := self._reranked) or not found.queries:
            return
        if not found.is_kept:
            log.info("A reranker brought no clear gain, so the embeddings rank alone.")
        elif not compared.metrics:
            log.info(f"The model's reranker adds {found.after - found.before:.3f} to the MRR.")


def _show(
    event: events.Evaluated | events.Compared, baselines: Mapping[str, Mapping[str, float]]
) -> None:
    rows = {"model": event.metrics, "embeddings alone": event.embeddings}
    rows |= {f"{name.replace('_', ' ')} baseline": dict(own) for name, own in baselines.items()}
    log.info("\n".join(["", *_table(_TITLES[event.split], rows, event.protocol)]))


def _table(title: str, rows: Mapping[str, Mapping[str, float]], protocol: Protocol) -> list[str]:
    names = [*max(rows.values(), key=len)]
    cells = (
        [name, *(format(own[each], ",.1f" if each == "MR" else ".4f") for each in names)]
        for name, own in rows.items()
        if own
    )
    return [*aligned([[title, *names], *cells], left={0}), *filter(None, [in_words(protocol)])]
