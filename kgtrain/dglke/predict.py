"""`dglke_predict`."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kgtrain.cli.entry import command
from kgtrain.core.errors import require
from kgtrain.dglke.inference import Axis, make_parser, mapped_names, with_lists, write_best

_FORMATS = ("h_r_t", "h_r_*", "h_*_t", "*_r_t", "h_*_*", "*_r_*", "*_*_t")
_GROUPS = {"triplet_wise": None, "all": None, "batch_head": 0, "batch_rel": 1, "batch_tail": 2}


def main(argv: Sequence[str] | None = None) -> None:
    with command("dglke_predict"):
        text = "The highest-scoring triples, known ones too, with DGL-KE's flags."
        example = "--model_path ckpts/ComplEx_FB15k_0 --format '*_r_*' --data_files rel.list"
        parser = make_parser("dglke_predict", text, example, _FORMATS, [*_GROUPS])
        add = parser.add_argument
        add("--model_path", type=Path, default=Path("ckpts"), help="the run folder [ckpts]")
        add("--entity_mfile", type=Path, help="ids and names, for --raw_data [the model's own]")
        add("--rel_mfile", type=Path, help="likewise")
        add(
            "--score_func",
            choices=("none", "logsigmoid"),
            default="none",
            help="none is the score without gamma [none]",
        )
        _predict(parser.parse_args(argv))


def _predict(flags: argparse.Namespace) -> None:
    import numpy as np

    from kgtrain.config.spec import ENTITIES, ScoreSpec
    from kgtrain.heads.link.scorer import LinkScorer
    from kgtrain.inference.loaders import open_model

    needs_names = flags.raw_data and not (flags.entity_mfile and flags.rel_mfile)
    model = open_model(flags.model_path, {}, is_named=needs_names)
    for head in model.settings.heads:
        remedy = "ask it with `kgtrain predict`"
        require(head.has_embeddings, f"the model has a {head.name} head: {remedy}")
    model.settings.require_function()
    model.verify()

    def axis(flag: str, own: Sequence[str]) -> tuple[int, Sequence[str] | None]:
        names = mapped_names(flags, flag, len(own))
        return len(own), own if names is None and flags.raw_data else names

    ends = axis("entity_mfile", model.graph.entities)
    relations = axis("rel_mfile", model.graph.relations)
    axes = with_lists(flags, [Axis("head", *ends), Axis("rel", *relations), Axis("tail", *ends)])
    grouped, is_raw = _GROUPS[flags.exec_mode], flags.score_func == "none"
    column = 2 - grouped if grouped in (0, 2) else 0 if len(axes[0]) > len(axes[2]) else 2
    scanned = None if flags.exec_mode == "triplet_wise" else column
    # With inverse relations, the format alone says which of a relation's two rows is asked.
    is_turned = model.settings.inverse_relations and flags.format in ("*_r_t", "*_*_t")
    count = len(model.graph.relations)
    own, order = slice(count * is_turned, count * (1 + is_turned)), -1 if is_turned else 1
    tables = {name: rows if name == ENTITIES else rows[own] for name, rows in model.arrays.items()}
    spec = replace(ScoreSpec.of(model.settings), inverse=False)
    scorer = LinkScorer(replace(spec, offset=0.0) if is_raw else spec, tables)
    asked = 2 - column if is_turned else column
    write_best(
        flags,
        axes,
        grouped,
        scanned,
        lambda ids, candidates: scorer.scores(asked, ids[:, ::order].astype(np.int32), candidates),
        lambda ids: scorer.exact(ids[:, ::order].astype(np.int32)),
        lambda scores: scores if is_raw else -np.logaddexp(np.float32(0), -scores),
    )


if __name__ == "__main__":
    main()
