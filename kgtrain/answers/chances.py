"""The probabilities of a model's answers: fitted on its validation split once, and then kept."""

import threading
from collections.abc import Iterator

import numpy as np

from kgtrain.answers.grounds import Grounds, mask_loops
from kgtrain.arrays import RELATION_COLUMN, Floats, Ids, answered
from kgtrain.data.lookups import Facts
from kgtrain.data.tables import TRIPLE
from kgtrain.errors import KgtrainError, log
from kgtrain.evaluation import calibration
from kgtrain.evaluation.calibration import Curve
from kgtrain.model import notes
from kgtrain.model.files import reading
from kgtrain.recipes.facts import LEAST_VALID
from kgtrain.seeds import Stream, generator

_FEWEST, _MOST = 200, 1000  # queries that a curve is fitted on
_WORK = 1e11  # multiplications, which bound their number: about three seconds
_FITTING = threading.Lock()  # one for all, since a model's sources share its calibration


class Chances:
    def __init__(self, grounds: Grounds) -> None:
        self._grounds, model = grounds, grounds.model
        is_own = model.calibration.get("stamp") == notes.stamp(model.arrays)
        self._curves: dict[int, Curve | None] = {}
        for column, role in enumerate(TRIPLE):
            if is_own and role in model.calibration:
                with reading(f"the model's {model.calibration_file}"):
                    self._curves[column] = Curve.of_json(model.calibration[role])

    def curve(self, column: int) -> Curve | None:
        """None if there is too little to fit one on."""
        if column not in self._curves:
            with _FITTING:
                if column not in self._curves:  # or another thread has fitted it meanwhile
                    self._find(column)
        return self._curves[column]

    def _find(self, column: int) -> None:
        if not self._can_fit:
            self._curves[column] = None
            log.warning(
                f"there are no probabilities: they take {LEAST_VALID} validation triples that "
                "were not trained on"
            )
            return
        log.info(f"Calibrating the probability of a {TRIPLE[column]}.")
        self._fit(column)

    def prepare(self) -> None:
        """Fit those of heads and tails now, if that is quick."""
        for column in (2, 0):
            if self._can_fit and column not in self._curves and self._afforded(column) >= _FEWEST:
                self._fit(column)

    @property
    def _can_fit(self) -> bool:
        return bool(self._grounds.learned) and len(self._grounds.unseen) >= LEAST_VALID

    def _afforded(self, column: int) -> int:
        """Going by how much slower than a matrix product each way of scoring is."""
        links = self._grounds.links
        spec = links.spec
        if column == RELATION_COLUMN or spec.own:
            slowness = 1000
        else:
            slowness = 1 if spec.comparator in ("dot", "l2") else 8
        work = links.count(column) * spec.query_dim * (slowness + spec.entity_dim * spec.projected)
        return int(_WORK / work)

    def _fit(self, column: int) -> None:
        self._grounds.model.verify()
        self._curves[column] = calibration.fit(self._queries(column))
        if not (model := self._grounds.model).graph.splits:  # but DATA, which may change
            return
        curves = {TRIPLE[column]: vars(each) for column, each in self._curves.items() if each}
        model.calibration.update(notes.stamped(curves, model.arrays))
        if model.folder and model.is_in_folder:
            try:
                notes.write_note(model.folder / model.calibration_file, model.calibration)
            except (KgtrainError, OSError) as error:
                log.warning(f"the calibration is not kept for the next time: {error}")

    def _queries(self, column: int) -> Iterator[tuple[int, Floats, Ids]]:
        """The test split has no part in this, not even as a filter."""
        grounds, valid = self._grounds, Facts(self._grounds.unseen)
        queries = np.unique(answered(grounds.unseen, column, 0), axis=0)
        count = min(max(self._afforded(column), _FEWEST), _MOST)
        queries = generator(0, Stream.CALIBRATION).permutation(queries)[:count]
        has_loops = grounds.loops_among(
            [*(facts.triples for facts in grounds.learned), valid.triples]
        )
        for part, scores in grounds.scans(column, queries):
            for learned in grounds.learned:
                scores[learned.answers(column, queries[part])] = -np.inf
            grounds.hold_to_types(column, queries[part], scores)
            mask_loops(column, queries[part], scores, has_loops)
            rows, answers = valid.answers(column, queries[part])
            for row, relation in enumerate(queries[part, 1].tolist()):
                facts = np.unique(answers[rows == row])
                yield -1 if column == RELATION_COLUMN else relation, scores[row], facts
