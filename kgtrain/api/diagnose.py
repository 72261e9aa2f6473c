"""Measuring a trained model's gradients. Its imports are late, since --help reads its flags."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kgtrain.config.compatibility import unused_flags
from kgtrain.config.options import BatchSettings, LossSettings
from kgtrain.config.reading import DESCRIBING, NAMES, Reading, Weights
from kgtrain.config.settings import Settings
from kgtrain.core.errors import KgtrainError, log, require, warn
from kgtrain.data.loading import load_data
from kgtrain.heads.base import Inputs

if TYPE_CHECKING:
    from kgtrain.data.graph import Graph
    from kgtrain.inference.model import StoredModel

_OF_A_STEP = *vars(LossSettings()), *vars(BatchSettings()), "lr"
FROM_THE_RUN = *_OF_A_STEP, "megabatch_size", "recalibration_interval"
FLAGS = *FROM_THE_RUN, "diagnostics_repeats", "exact_gradient", "seed", "num_thread"
# The rest is as the model was trained.
_OWN = {
    "diagnostics": True, "exact_gradient": False, "variance_reduction": "none", "time_limit": 0.0,
    "sharded": False, "num_thread": 1, "typed_eval": False,
}  # fmt: skip


def diagnosed(
    model: "StoredModel", source: Any, reading: Reading, typed: Mapping[str, Any]
) -> list[dict[str, Any]]:
    from kgtrain.api.examination import examine
    from kgtrain.data.graph import with_normalized_weights

    model.settings.require_function()
    model.verify()
    if reading.weight_column is not None:
        typed = {"has_edge_importance": True, **typed}
    settings = _settings(model, typed)
    graph, inputs = _graph(model, source, reading, settings)
    if settings.loss.normalize_weights:
        graph = with_normalized_weights(graph)
    first, decay = settings.train.lr, settings.train.lr_decay
    lr = typed.get("lr", first * (1 - decay / 2))  # the mean rate of the run
    return examine(model, graph, settings, inputs, lr)


def _settings(model: "StoredModel", typed: Mapping[str, Any]) -> Settings:
    from kgtrain.core.files import reading

    if not model.trained_with:
        log.warning("the folder does not say how it was trained: flags left out are DGL-KE's")
    then = dict(model.trained_with)
    if "max_step" in then:  # another program's flags, which count each worker's
        known = {name: then[name] for name in _OF_A_STEP if then.get(name) is not None}
        then = {"steps": then["max_step"]} | known
    then.pop("diagnostics_repeats", None)
    if len(then.get("objective", ())) > len(heads := model.settings.heads):
        then |= heads[0].apart(then)
    with reading(model.folder or "the model"):
        then = Settings.pick(then | model.settings.stored() | _OWN).flat()
    then["chunk_size"] = min(then["chunk_size"], typed.get("batch_size", then["chunk_size"]))
    # The rate of a joint run's retrieval head follows the link head's, as a share of its first.
    then["custom"] = model.settings.custom
    settings = Settings.pick(then | {name: typed[name] for name in typed.keys() - {"lr"}})
    settings.changed(**typed)  # refuses a bad --lr
    warn(unused_flags(settings, typed))
    return settings


def _graph(
    model: "StoredModel", source: Any, reading: Reading, settings: Settings
) -> tuple["Graph", Inputs]:
    from kgtrain.api.examination import checkpoints_of

    graph, is_weighted = model.graph, settings.loss.has_edge_importance
    has_targets, inputs = any(head.targets for head in settings.heads), {}
    if has_targets or (is_weighted and source is None):
        if not (checkpoints := checkpoints_of(model)):
            raise KgtrainError(
                "a decoder's targets are in its run's checkpoint, which is not beside the model"
                if has_targets
                else "the triples' weights are not kept with the model: give DATA"
            )
        graph, inputs = checkpoints.read_graph(), checkpoints.read_inputs()
        require(graph.weights is not None or not is_weighted, "the run has no weights: give DATA")
        graph = graph if is_weighted else replace(graph, weights=None)
    if source is None or has_targets:
        require("train" in graph.splits, "the model's folder holds no triples: give DATA")
        if source is not None:
            log.warning("DATA has no effect on a decoder, which has targets for its own triples")
        reading.note_unused(NAMES, "the triples that are kept with the model")
        return graph, inputs
    if not settings.batch.typed_negatives:
        reading.note_unused(DESCRIBING, "gradients without --typed_negatives")
    data = load_data(source, reading, Weights.READ if is_weighted else Weights.IGNORED)
    data.split("train", "a diagnosis")
    train = data.renumbered("train", graph, strict=True)
    return replace(graph.described_by(data), splits={"train": train}, weights=data.weights), inputs
