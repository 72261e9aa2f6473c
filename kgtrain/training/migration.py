"""What a checkpoint of an earlier version lacks for its run to go on today."""

from dataclasses import replace

from kgtrain.data.graph import Graph
from kgtrain.distributed.group import Group
from kgtrain.evaluation.evaluator import Evaluator
from kgtrain.evaluation.report import batch_means, metrics_of
from kgtrain.evaluation.scope import Scope
from kgtrain.model.graph_files import map_array
from kgtrain.sampling.domains import Domains
from kgtrain.scoring.spec import ScoreSpec, require_function
from kgtrain.training.checkpoints import BEST, Checkpoints, RunState
from kgtrain.training.holdings import Ranking


def migrated_graph(graph: Graph, state: RunState) -> Graph:
    """It may rank a split that is all trained on, and may have grown a model without a record."""
    settings, found = state.plan.settings, graph.held_out
    scope = Scope.of(graph, settings.eval, None)
    is_ranked = {"valid": settings.validation.valid, "test": settings.train.test}
    kept = {s: own for s, own in found.items() if len(scope.within(own)) or not is_ranked[s]}
    is_unknown = bool(state.growth and not state.origin.get("knows_ancestors"))
    return replace(
        graph, held_out=kept, has_unknown_ancestor=graph.has_unknown_ancestor or is_unknown
    )


def migrated_state(state: RunState, graph: Graph, checkpoints: Checkpoints) -> RunState:
    """Its best score has no batches, and may be of other triples than today's."""
    position, settings = state.position, state.plan.settings
    if not (position and position.best) or position.best_batches:
        return state
    if not settings.validation.keep_best:  # so only patience goes by it, which starts afresh
        return replace(state, position=replace(position, best={}, stalls=0))
    require_function(settings.model)
    checkpoints.verify(BEST)
    tables = {path.stem: map_array(path) for path in checkpoints.checksums(BEST)}
    ranking = Ranking.of(settings, "valid")
    evaluator = Evaluator(
        ScoreSpec.of(settings.model),
        tables,
        graph.to_rank("valid"),
        [graph.splits[name] for name in ranking.known if name in graph.splits],
        ranking.settings,
        replace(ranking.compute, gpu=()),
        Group(),
        ranking.most,
        scope=Scope.of(graph, settings.eval, Domains.for_run(graph, settings)),
    )
    ranks = evaluator.ranks()
    best, batches = metrics_of(ranks), batch_means(ranks, evaluator.triples)
    return replace(state, position=replace(position, best=best, best_batches=batches))
