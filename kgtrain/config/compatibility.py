"""Which features go together, and which flags can have no effect beside the others."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kgtrain.config.options import BRIEF_SNAPSHOT
from kgtrain.core.errors import require
from kgtrain.core.launcher import is_rank, ranks_on_host
from kgtrain.core.registry import HEADS
from kgtrain.core.system import IS_WINDOWS

if TYPE_CHECKING:
    from kgtrain.config.settings import Settings

_FEATURES: dict[str, Callable[["Settings"], object]] = {
    "scsg": lambda s: s.variance.is_on,
    "long snapshots": lambda s: s.variance.is_on and not s.variance.is_brief,
    "diagnostics": lambda s: s.watching.diagnostics,
    "sharded": lambda s: s.shards.sharded,
    "gpu": lambda s: s.compute.gpus,
    "custom score": lambda s: s.model.score.is_custom,
    "module": lambda s: s.model.has_embeddings and s.model.score.module,
    "time limit": lambda s: s.train.time_limit,
    "refit": lambda s: s.validation.refit,
    "frozen rows": lambda s: s.train.freeze_known,
    "no embeddings": lambda s: not s.model.has_embeddings,
    "integers": lambda s: s.numerics.precision.startswith("int"),
    "int8": lambda s: s.numerics.precision == "int8",
    "distances": lambda s: s.model.has_embeddings and not s.model.score.is_product,
    "inductive": lambda s: s.model.is_inductive,
    "disk": lambda s: s.is_on_disk,
    "targets": lambda s: any(head.targets for head in s.heads),
}
_NOT_ON_DISK = {
    "scsg": ("--variance_reduction", "needs gradients at one snapshot of the whole model"),
    "diagnostics": ("--diagnostics", "takes steps on a copy of the whole model"),
    "sharded": ("--sharded", "lets any rank ask for any row"),
    "gpu": ("--gpu", "fetches the rows of later steps ahead"),
    "targets": ("--objective memory", "has targets that may be any entities"),
}
# Any two features that are not here work together.
REFUSED = {
    ("scsg", "no embeddings"): "--variance_reduction corrects the sparse steps of embeddings, and "
    "this head has none: drop it",
    ("scsg", "sharded"): "--variance_reduction needs gradients at one snapshot of the whole "
    "model, which no rank has: drop it, or --sharded",
    ("scsg", "gpu"): "--variance_reduction sums over all the rows of a megabatch, whose number "
    "varies, and a GPU's step has fixed shapes: drop it, or --gpu",
    ("module", "gpu"): "TuckER and ConvE run on the CPU: drop --gpu",
    ("integers", "gpu"): "--precision int8 and int16 are for the CPU: drop that, or --gpu",
    ("int8", "distances"): "--precision int8 is for models whose score is a product: take int16",
    ("diagnostics", "sharded"): "--diagnostics needs whole tables, to take steps on a copy of "
    "them: drop it, and run `kgtrain diagnose` on the model",
    ("long snapshots", "time limit"): "--time_limit cannot pace snapshots of over "
    f"{BRIEF_SNAPSHOT} batches or steps: drop it, or lower --megabatch_size and "
    "--recalibration_interval",
    ("targets", "refit"): "the memory has no targets for the validation triples: drop --refit",
    ("frozen rows", "inductive"): "--freeze_known cannot hold vectors that all follow from the "
    "same weights: drop it, or add entities with `kgtrain add`",
    **{
        ("disk", feature): f"{flag} {reason}, so the entity table cannot be on disk: drop that, or "
        "give --buffer_rows 0"
        for feature, (flag, reason) in _NOT_ON_DISK.items()
    },
    **dict.fromkeys(
        [("custom score", "gpu"), ("custom score", "sharded")],
        "a score function of your own runs on one host's CPUs: drop --gpu and --sharded",
    ),
}


def require_compatible(settings: "Settings") -> None:
    for pair, reason in REFUSED.items():
        require(not all(_FEATURES[name](settings) for name in pair), reason)


def against_disk(settings: "Settings") -> str:
    """What keeps the entity table in memory, if anything does."""
    if IS_WINDOWS or not settings.model.has_embeddings:
        return "Windows" if IS_WINDOWS else "--objective"
    return next((flag for name, (flag, _) in _NOT_ON_DISK.items() if _FEATURES[name](settings)), "")


def against_local(settings: "Settings") -> str:
    """What makes a rank draw all its negatives from the whole graph, if anything does."""
    causes = {
        "without sharded tables": not settings.shards.sharded or settings.compute.num_proc == 1,
        "without --objective link": not settings.model.has_embeddings,
        "with --rel_part, which places the edges by their relations": settings.train.rel_part,
        "with --typed_negatives, since a rank may lack a type": settings.batch.typed_negatives,
        "with --objective memory, whose targets lie on any rank": _FEATURES["targets"](settings),
    }
    return next((cause for cause, holds in causes.items() if holds), "")


def unused_flags(settings: "Settings", given: Mapping[str, Any]) -> list[str]:
    """A line for each setting in `given` that can have no effect."""
    unused: dict[str, str] = {}
    if settings.compute.num_proc == 1:
        unused |= dict.fromkeys(("force_sync_interval", "sharded"), "with one worker")
        if not (settings.compute.gpus and settings.compute.mix_cpu_gpu):
            unused["rel_part"] = "with one worker"
    elif settings.shards.sharded:
        unused["force_sync_interval"] = "on sharded tables, whose ranks move in step"
    if cause := against_local(settings):
        unused["local_negatives"] = cause
    if settings.compute.gpus:
        unused |= _on_gpus(settings)
    if is_rank():
        unused["ram_limit"] = "under a launcher, whose ranks go by their hosts' limits"
    else:
        unused["peer_timeout"] = "without a launcher such as torchrun"
    if settings.is_on_disk:
        unused["rel_part"] = "with the entity table on disk"
    validation = settings.validation
    if validation.valid and not validation.keep_best and validation.eval_interval > settings.rounds:
        unused["valid"] = f"in a run shorter than --eval_interval ({validation.eval_interval})"
    if given.get("epochs") == 0:
        unused["epochs"] = "at 0, which leaves the length to --steps"
    score = settings.model.score
    if settings.train.init_size and score.is_product:
        unused["gamma"] = f"on {score.name} with --init_size"
    if not settings.model.has_weights:
        unused["module_lr"] = f"on {score.name}, which has no weights but its rows"
    if not score.module:
        unused["dropout"] = "on your own score" if score.is_custom else f"on {score.name}"
    if score.comparator in ("l1", "scaled_l1") and not (
        score.is_projected or settings.shards.sharded or len(settings.heads) > 1
    ):
        unused["precision"] = f"on {score.name}, which has no products"
    if not settings.is_fused:
        plain = f"on {score.name}" if settings.compute.fused else "with --no_fused"
        unused["precision"] = f"{plain}, which is always float32"
        unused["gradient_samples"] = f"{plain}, which is always exact"
    if not (validation.valid or settings.train.test):
        unused |= dict.fromkeys(vars(settings.eval), "without --valid or --test")
    if not settings.variance.is_on:
        unused["vr_from_epoch"] = "without --variance_reduction scsg"
        if not settings.watching.diagnostics:
            names = "megabatch_size", "recalibration_interval"
            unused |= dict.fromkeys(names, "without --variance_reduction scsg or --diagnostics")
    elif settings.variance.sizes(0) == (1, 1):
        unused["variance_reduction"] = "with --megabatch_size 1"
    if settings.rounds < 2:
        unused["diagnostics"] = "in a run of under two steps a worker"
    unused |= _by_objective(settings)
    lines = [
        f"--{'no_' * (given[name] is False)}{name} has no effect {why}"
        for name, why in unused.items()
        if name in given
    ]
    rest = {name: value for name, value in given.items() if name not in unused}
    return lines + [line for part in settings.sections for line in part.unused_flags(rest)]


def _by_objective(settings: "Settings") -> dict[str, str]:
    unused: dict[str, str] = {}
    if len(settings.heads) == 1:
        unused |= dict.fromkeys(vars(settings.joint), "without --objective link retrieval")
    for head in HEADS.values():
        if head.name in settings.model.objective:
            unused |= head.unused(settings)
        elif head.section:
            unused |= dict.fromkeys(vars(head.section()), f"without --objective {head.name}")
    if not settings.model.has_embeddings:
        names = [*settings.model.stored(), *vars(settings.loss), "chunk_size", "neg_deg_sample"]
        names += ["optimizer", "init_size", "async_update", "force_sync_interval", "mix_cpu_gpu"]
        names += ["buffer_rows", "module_lr", "dropout"]
        names = [name for name in names if name not in ("objective", "has_edge_importance")]
        names += ["precision"] * settings.numerics.precision.startswith("int")
        unused |= dict.fromkeys(names, "without --objective link")
    return unused


def _on_gpus(settings: "Settings") -> dict[str, str]:
    unused = {"gradient_samples": "on a GPU, whose gradients are exact"}
    if settings.compute.num_proc == 1 and not settings.compute.mix_cpu_gpu:
        unused["async_update"] = "on one GPU's own tables"
    if (score := settings.model.score).is_projected:
        if settings.numerics.precision == "bfloat16":
            unused["precision"] = f"beyond auto's on {score.name} on a GPU"
    elif score.comparator not in ("dot", "l2"):
        unused["precision"] = f"on {score.name} on a GPU, which has no products"
    if 0 < (ranks := ranks_on_host()) < len(settings.compute.gpus):
        unused["gpu"] = f"past its first {ranks}: a host has only so many ranks"
    return unused
