"""What a head is: all that training and inference know of one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kgtrain.config.cost import LEAST_VALID, RunFacts
from kgtrain.config.options import ComputeSettings, ModelSettings
from kgtrain.config.recipes import Plan
from kgtrain.config.sections import Section
from kgtrain.config.settings import Settings
from kgtrain.core.errors import KgtrainError, warn

if TYPE_CHECKING:  # --help reads the heads, and must not wait for these
    import pyarrow as pa

    from kgtrain.config.spec import TableSpec
    from kgtrain.core.arrays import Floats, SharedArray, Triples
    from kgtrain.core.scorer import Scorer
    from kgtrain.core.timers import Timers
    from kgtrain.data.domains import Domains
    from kgtrain.data.graph import Graph
    from kgtrain.distributed.group import Group
    from kgtrain.heads.steps import Probe, Steps
    from kgtrain.inference.model import StoredModel
    from kgtrain.storage.buckets import Buckets
    from kgtrain.storage.shards import Locality
    from kgtrain.storage.tables import Tables

Values = Mapping[str, Any]  # of settings, by the names of their flags
Shapes = dict[str, tuple[int, ...]]
Found = Callable[[str], Any]  # the shape that an array has in a model's folder
Arrays = Mapping[str, Any]  # by name: NumPy's, or what stands for them
Inputs = Mapping[str, "SharedArray"]  # what heads learn from beside triples. Checkpoints keep it.
Folders = Mapping[str, Arrays]  # the bytes of files, by folder and then by name


@dataclass(frozen=True)
class Sources:
    """What the user gave a new run to read."""

    data: Any
    encoding: str | None
    given: Mapping[str, Any]  # by flag, those that are some head's `sources`
    earlier: StoredModel | None = None  # that the run starts from


@dataclass(frozen=True)
class Worker:
    """What one worker has to train with."""

    settings: Settings
    tables: Tables  # the heads' `tables`, wherever they lie
    values: Mapping[str, SharedArray]  # the heads' `arrays`
    states: Mapping[str, SharedArray]
    inputs: Inputs
    entities: int
    edges: tuple[Triples, Floats | None]  # its own, with any weights
    train: Triples  # those of all workers, if a head `needs_all_edges`
    domains: Domains | None
    group: Group
    timers: Timers
    writes: bool = True  # whether it is the one to write the arrays, of the workers that share them
    buckets: Buckets | None = None  # which order the edges, if the entity table is on disk
    locality: Locality | None = None  # of a rank that draws negatives from its own rows


class Head(ABC):
    """One way to score triples, with all that it takes to train and to store. It holds no state.

    A head needs a `name`, its parameters (`tables` that a store updates, or dense `arrays` that it
    updates itself), the `stored` ones among those, its `steps` and its `scorer`. `HostSteps` makes
    the steps of a head with tables. One with arrays writes its own `Steps`: workers add up their
    gradients by `worker.group.sum`, and only those with `worker.writes` write to the arrays, which
    start as zeros. Workers must be able to import the head's module.
    """

    name: str  # in --objective
    section: type[Section] | None = None  # its own settings, which become flags
    sources: tuple[str, ...] = ()  # the flags that name what it alone reads
    shown: tuple[str, ...] = ("batch_size", "lr")  # settings that a plan tells, default or not
    stored: tuple[str, ...] = ()  # the tables and arrays that a model keeps, unless `shapes` says
    vectors: tuple[str, str] | None = None  # those that stand for entities, and for relations
    has_embeddings = False  # the tables of the model's settings, with their loss and batches
    is_inductive = False  # it scores entities that training lacked, and can `embed` new ones
    needs_all_edges = False  # on every worker
    is_whole_in_checkpoints = True  # not if it scores by arrays that only `Steps.refresh` makes
    passes = 2  # over the triples in an epoch: one for each side
    targets = 0  # entities that it scores for each triple, beside the batch's

    # Settings

    def check_model(self, model: ModelSettings) -> None:  # noqa: B027
        """Refuse one that it cannot be a head of."""

    def check(self, settings: Settings) -> None:  # noqa: B027
        """Refuse settings that it cannot train with."""

    def unused(self, settings: Settings) -> dict[str, str]:
        """The flags that can have no effect on it, each with why."""
        return {}

    def chosen(self) -> Collection[str]:
        """The settings whose default is left to its `plan`."""
        return ()

    def plan(self, recipe: str, given: Values, facts: RunFacts) -> Plan:
        """Complete the user's settings, for a run of this head alone."""
        values = {"test": facts.has_test, "valid": facts.valid >= LEAST_VALID}
        return Plan(Settings.pick({**values, **given}).in_steps(facts.train))

    def beside(self, settings: Settings, given: Values, facts: RunFacts) -> Settings:
        """Join a run that was planned for another head."""
        return settings.changed(objective=given["objective"])

    def apart(self, trained_with: Values) -> Values:
        """What changes in the settings of a run of two heads, to go on with this one alone."""
        return {}

    def inherited(self, earlier: StoredModel, given: Values) -> Values:
        """The settings that a model passes on to a run that starts from it."""
        return {}

    # Inputs

    def check_sources(self, is_used: bool, given: Collection[str]) -> None:
        """Before the data is read. `given` are those of its `sources` that are."""
        if not is_used:
            warn([f"--{name} has no effect without --objective {self.name}" for name in given])

    def in_own_ids(self, graph: Graph, sources: Sources) -> Graph:
        """Renumbered, if its sources go by ids."""
        return graph

    def prepare(self, graph: Graph, settings: Settings, sources: Sources) -> tuple[Graph, Inputs]:
        """Read its sources. It may hold training triples out, but leaves the ids as they are."""
        return graph, {}

    # Training

    def tables(self, settings: Settings, entities: int, relations: int) -> dict[str, TableSpec]:
        """Those of which a step updates a few rows, through a `Store`."""
        return {}

    def rows_pulled(self, settings: Settings, tables: Mapping[str, TableSpec]) -> int:
        """The most that a step needs of the entity table, which is the one that ranks shard."""
        return 0

    def arrays(self, settings: Settings, entities: int, relations: int, inputs: Inputs) -> Shapes:
        """Of float32 matrices that it updates itself. Every host has them whole."""
        return {}

    def states(self, settings: Settings, arrays: Shapes) -> Shapes:
        """Of what else a checkpoint must keep for those, such as an optimiser's moments."""
        return {}

    def initialise(self, settings: Settings, values: Arrays) -> None:  # noqa: B027
        """Set first values: its `arrays` are zeros, and its `tables` are noise."""

    def grow(self, values: Arrays, earlier: StoredModel, graph: Graph) -> None:
        """Start from a model whose names come first in the graph."""
        raise KgtrainError(f"the {self.name} head cannot start from a model: drop --init_from")

    def step_bytes(self, settings: Settings, entities: int, inputs: Inputs) -> tuple[int, str]:
        """The memory of a worker's step, beside that of embeddings, and how to need less."""
        return 0, ""

    @abstractmethod
    def steps(self, worker: Worker) -> Steps: ...

    def probe(self, worker: Worker) -> Probe | None:
        """To measure its gradients by. The worker has all the edges."""
        return None

    # The trained model

    def title(self, model: ModelSettings) -> str:
        return self.name

    def shapes(self, model: ModelSettings, entities: int, relations: int, found: Found) -> Shapes:
        """Of what a model keeps."""
        return {name: found(name) for name in self.stored}

    def folders(self, trained_with: Values) -> Sequence[str]:
        """The names of those that it keeps in a model's folder."""
        return ()

    def files(self, settings: Settings, values: Arrays, inputs: Inputs) -> Folders:
        """Those `folders`, at the end of a run."""
        return {}

    @abstractmethod
    def scorer(
        self, model: ModelSettings, arrays: Arrays, compute: ComputeSettings | None
    ) -> Scorer:
        """`compute` is for ranking a split. Without it, neither PyTorch nor numba should load."""

    def embed(self, model: StoredModel, texts: pa.Array) -> Iterator[Arrays]:
        """Blocks of rows for entities that have these texts, if it `is_inductive`."""
        raise NotImplementedError
