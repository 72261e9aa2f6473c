"""The commands that ask or change a trained model. The API does their work."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from kgtrain.api import DIAGNOSE_FLAGS
from kgtrain.api.model import Model, add_to_memory
from kgtrain.api.predict import PredictRequest, QueryRequest, SimilarRequest, contexts_of
from kgtrain.cli.flags import given
from kgtrain.config.options import ComputeSettings, EvalSettings, ModelSettings
from kgtrain.config.sections import picked
from kgtrain.config.settings import SECTIONS
from kgtrain.core.errors import log, require
from kgtrain.core.terminal import aligned, print_rows
from kgtrain.data.holdout import left_out_in_words
from kgtrain.inference.loaders import open_model, retyped
from kgtrain.inference.model import StoredModel
from kgtrain.inference.model_folder import require_place
from kgtrain.inference.questions import labels_of
from kgtrain.inference.scope import in_words
from kgtrain.inference.shortlists import COLUMNS


def _opened(path: Path, arguments: Namespace) -> StoredModel:
    hints, folder = given(arguments, [ModelSettings]), None
    if (data := getattr(arguments, "data", None)) is not None and (source := Path(data)).exists():
        folder = source if source.is_dir() else source.parent
    model = retyped(open_model(path, hints, arguments.mappings, folder), hints)
    return model.only(getattr(arguments, "only", None))


def predict(arguments: Namespace) -> None:
    request = picked(PredictRequest, vars(arguments))
    contexts = contexts_of([_opened(path, arguments) for path in arguments.model], request)
    predictor, graph = request.predictor(contexts), contexts[0].graph
    answers = predictor.answers()
    if len(predictor) > 1 and sys.stderr.isatty():
        from tqdm import tqdm

        answers = iter(tqdm(answers, total=len(predictor), unit="query", leave=False, delay=1))

    rows = chain.from_iterable(answers)
    print_rows(rows, predictor.columns, arguments.json, partial(labels_of, graph))


def query(arguments: Namespace) -> None:
    request = picked(QueryRequest, vars(arguments))
    (context,) = contexts_of([_opened(arguments.model, arguments)], request)
    columns, none = request.pattern(context).columns, "No entity meets the conditions."
    print_rows(
        request.rows(context), columns, arguments.json, partial(labels_of, context.graph), none
    )


def update(arguments: Namespace) -> None:
    from kgtrain.api.update import UpdateRequest

    once = {}
    for flag in ("add", "remove"):
        once[flag], *more = getattr(arguments, flag) or [None]
        require(not more, f"give --{flag} once: for several files, a pattern such as 'new/*.csv'")
    picked(UpdateRequest, vars(arguments) | once).apply(open_model(arguments.model, {}))


def serve(arguments: Namespace) -> None:
    from kgtrain.api import server

    path, opened = arguments.model, partial(_opened, arguments=arguments)
    server.serve(
        opened(path), path, opened, arguments.host, arguments.port, arguments.allowed_hosts
    )


def audit(arguments: Namespace) -> None:
    from kgtrain.api.audit import COLUMNS, audit_rows

    asked = arguments.data, arguments.reading, given(arguments, SECTIONS)
    rows = audit_rows(*asked, arguments.top, arguments.folds)
    print_rows(rows, COLUMNS, arguments.json, none="No fact could be judged.")


def similar(arguments: Namespace) -> None:
    request = picked(SimilarRequest, vars(arguments))
    (context,) = contexts_of([_opened(arguments.model, arguments)], request)
    print_rows(request.rows(context), COLUMNS, arguments.json)


def add(arguments: Namespace) -> None:
    model = open_model(arguments.model, {})
    require_place(arguments.output, arguments.overwrite)
    grown = Model(model).with_entities(arguments.file, **arguments.reading.given())
    grown.save(arguments.output, overwrite=arguments.overwrite)
    count = len(grown.entities) - len(model.graph.entities)
    log.info(f"Saved the model, with {count:,} more entities, in {arguments.output}")


def rerank(arguments: Namespace) -> None:
    model = Model(_opened(arguments.model, arguments))
    require_place(arguments.output, arguments.overwrite)
    model = model.with_reranker(arguments.data, **arguments.reading.given())
    model.save(arguments.output, overwrite=arguments.overwrite)
    log.info(f"Saved the model in {arguments.output}")


def rules(arguments: Namespace) -> None:
    from kgtrain.api.rerank import RULE_COLUMNS, rule_rows

    rows = rule_rows(open_model(arguments.model, {}), arguments.relation, arguments.top)
    print_rows(rows, RULE_COLUMNS, arguments.json, none="There is no rule.")


def index(arguments: Namespace) -> None:
    for use, recall in Model(_opened(arguments.model, arguments)).build_index().items():
        print(f"{use}  recall@10 {recall:.3f}")


def export(arguments: Namespace) -> None:
    model, more = Model(_opened(arguments.model, arguments)), arguments.reading.given()
    paths = model.export(arguments.output, arguments.format, overwrite=arguments.overwrite, **more)
    print(*paths, sep="\n")


def memory_build(arguments: Namespace) -> None:
    from kgtrain.api.memory import MemoryRequest, build_memory

    build_memory(_opened(arguments.model, arguments), picked(MemoryRequest, vars(arguments)))


def memory_add(arguments: Namespace) -> None:
    add_to_memory(arguments.memory, arguments.data, **arguments.reading.given())


def diagnose(arguments: Namespace) -> None:
    from kgtrain.training.progress import lines

    model, typed = Model(_opened(arguments.model, arguments)), given(arguments, SECTIONS)
    typed = {name: value for name, value in typed.items() if name in DIAGNOSE_FLAGS}
    found = model.diagnose(arguments.data, **typed, **arguments.reading.given())
    tables = ("\n".join(lines(each)) for each in found)
    print(json.dumps(found) if arguments.json else "\n\n".join(tables))


def evaluate(arguments: Namespace) -> None:
    from kgtrain.api.evaluate import Evaluation

    models = [_opened(path, arguments) for path in (arguments.model, *arguments.together_with)]
    flags = given(arguments, [EvalSettings, ComputeSettings])
    found = picked(Evaluation, vars(arguments), models=models).report(flags)
    print(json.dumps(found) if arguments.json else "\n".join(_table(found, arguments.by_relation)))


def compare(arguments: Namespace) -> None:
    from kgtrain.api.compare import comparison, run_folders
    from kgtrain.inference.comparison import as_table

    models = {str(path): _opened(path, arguments) for path in run_folders(arguments.runs)}
    asked = arguments.data, arguments.reading, arguments.split, arguments.baselines
    flags = given(arguments, [EvalSettings, ComputeSettings])
    found = comparison(models, *asked, arguments.rerank, flags)
    if arguments.json:
        return print(json.dumps(found))
    print(f"{found['queries']:,} {found['split']} queries {in_words(found['protocol'])}".rstrip())
    table = as_table(found["rows"], [*found["rows"][0]["intervals"]])
    print(*aligned([*table], left={0, 1, 2}), sep="\n")


def _table(found: Mapping[str, Any], by_relation: bool) -> Iterator[str]:
    sides, baselines = found["sides"], found["baselines"]
    if "embeddings" in found:
        baselines = {"embeddings": found["embeddings"], **baselines}
    header = ["", "model", "95% interval", *(f"{side}s" for side in sides), *baselines]
    others = [*sides.values(), *baselines.values()]
    rows = [
        [name, _number(found[name]), _interval(found, name), *(_number(o[name]) for o in others)]
        for name in found["intervals"]
    ]
    counts = [f"{each['queries']:,}" for each in (found, *sides.values())]
    rows.append(["queries", counts[0], "", *counts[1:], *counts[:1] * len(baselines)])
    title, mrr, *rest = aligned([header, *rows], left={0})
    yield from (title, f"{mrr}  {in_words(found['protocol'])}".rstrip(), *rest)
    if uncounted := left_out_in_words(**found["left_out"]):
        yield f"\nTriples that are not ranked: {uncounted}."
    if memory := found.get("memory"):
        yield f"\nwith the {memory['kind']}, at a weight of {memory['weight']:g}"
        yield from aligned([*_gains(memory)], left={0})
    if by_relation:
        yield ""
        yield from aligned([*_by_relation(found)], left={0})
    if classes := found.get("classification"):
        yield "\n{true_triples:,} true triples against {false_triples:,} false".format(**classes)
        names = [name for name in ("accuracy", "F1", "ROC_AUC") if classes[name] is not None]
        yield from aligned([[name, _number(classes[name])] for name in names], left={0})


def _gains(memory: Mapping[str, Any]) -> Iterator[list[str]]:
    yield ["", "queries", "base MRR", "MRR", "gain", "95% interval"]
    for name in ("all", "sparse"):
        if own := memory[name]:
            yield [
                *(name, f"{own['queries']:,}", _number(own["base_MRR"]), _number(own["MRR"])),
                *(f"{own['gain']:+.4f}", "{:+.4f} to {:+.4f}".format(*own["interval"])),
            ]


def _by_relation(found: Mapping[str, Any]) -> Iterator[list[str]]:
    sides = [f"{name} MRR" for name in found["baselines"]]
    yield ["relation", "queries", "MRR", "95% interval", "HITS@1", "HITS@10", *sides]
    for name, own in found["relations"].items():
        yield [
            *(name, f"{own['queries']:,}", _number(own["MRR"]), _interval(own, "MRR")),
            *(_number(own[metric]) for metric in ("HITS@1", "HITS@10")),
            *(_number(theirs["MRR"]) for theirs in own["baselines"].values()),
        ]


def _number(value: float) -> str:
    return f"{value:.4f}"


def _interval(found: Mapping[str, Any], metric: str) -> str:
    digits = 1 if metric == "MR" else 3
    return "-".join(f"{end:.{digits}f}" for end in found["intervals"][metric])
