"""One model as a source of answers."""

from functools import cached_property

from kgtrain.config.spec import ENTITIES, RELATIONS
from kgtrain.inference.calibration import Chances
from kgtrain.inference.context import Grounds
from kgtrain.inference.indexes import Indexes
from kgtrain.kernels.scan import Scan


class Source(Grounds):
    @cached_property
    def chances(self) -> Chances:
        return Chances(self)

    @cached_property
    def indexes(self) -> Indexes:
        return Indexes(self.model)

    @cached_property
    def _scans(self) -> dict[tuple[bool, str], Scan]:
        return {}

    def likeness(self, of_relations: bool, measure: str) -> Scan:
        """Inverse relations are left out."""
        rows = self.model.vectors[RELATIONS if of_relations else ENTITIES]
        count = len(self.graph.relations if of_relations else self.graph.entities)
        return self._scans.setdefault((of_relations, measure), Scan(rows[:count], measure))
