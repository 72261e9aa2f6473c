"""The commands that do not train. Each loads its slow modules once its flags have parsed."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

from kgtrain.api import MEASURES
from kgtrain.cli.entry import command
from kgtrain.cli.flags import add_examples
from kgtrain.config.options import ComputeSettings, EvalSettings, ModelSettings
from kgtrain.config.reading import METHODS
from kgtrain.dglke.flags import EVAL_HIDDEN_DIM, Parser


def evaluate(argv: Sequence[str] | None = None) -> None:
    parser = Parser(
        "dglke_eval",
        "Rank the test split, with DGL-KE's flags. The model's own settings come from its "
        f"folder; without a config.json there, --hidden_dim defaults to {EVAL_HIDDEN_DIM}.",
        "--dataset FB15k --model_path ckpts/ComplEx_FB15k_0",
        [ModelSettings, EvalSettings, ComputeSettings],
    )
    parser.add_argument("--model_path", default="ckpts", help="the run folder [ckpts]")
    _run(parser, argv, "eval:evaluate")


def predict(argv: Sequence[str] | None = None) -> None:
    parser = _inference_parser(
        "dglke_predict",
        "The highest-scoring triples, known ones too, with DGL-KE's flags.",
        "--model_path ckpts/ComplEx_FB15k_0 --format '*_r_*' --data_files rel.list",
        ("h_r_t", "h_r_*", "h_*_t", "*_r_t", "h_*_*", "*_r_*", "*_*_t"),
        ("triplet_wise", "all", "batch_head", "batch_rel", "batch_tail"),
    )
    add = parser.add_argument
    add("--model_path", type=Path, default=Path("ckpts"), help="the run folder [ckpts]")
    add("--entity_mfile", type=Path, help="ids and names, for --raw_data [the model's own]")
    add("--rel_mfile", type=Path, help="likewise")
    text = "none is the score without gamma [none]"
    add("--score_func", choices=("none", "logsigmoid"), default="none", help=text)
    _run(parser, argv, "inference:predict")


def emb_sim(argv: Sequence[str] | None = None) -> None:
    parser = _inference_parser(
        "dglke_emb_sim",
        "The most alike pairs of a table's rows, with DGL-KE's flags.",
        "--emb_file entity.npy --format 'l_*' --data_files ids.list",
        ("l_r", "l_*", "*_r", "*"),
        ("pairwise", "all", "batch_left"),
    )
    add = parser.add_argument
    add("--emb_file", type=Path, required=True, help="a .npy table")
    add("--mfile", type=Path, help="its ids and names, for --raw_data")
    add("--sim_func", choices=MEASURES, default="cosine", help="distances are negated [cosine]")
    _run(parser, argv, "inference:compare")


def convert(argv: Sequence[str] | None = None) -> None:
    about = (
        "Turn triples of names into triples of ids, with DGL-KE's flags. The mappings go to "
        "--data_path, as entities.tsv and relations.tsv."
    )
    add = (parser := argparse.ArgumentParser("dglke_convert", description=about)).add_argument
    add_examples(parser, "--data_path folder --data_files train.tsv valid.tsv test.tsv")
    add("--data_path", default="data", help="the data folder [data]")
    add("--data_files", nargs="+", required=True, help="train [valid test]")
    add("--delimiter", default="\t", help="between the columns [a tab]")
    text = "raw_udd_XYZ, where XYZ orders h, r and t [raw_udd_hrt]"
    add("--input_format", dest="format", default="raw_udd_hrt", help=text)
    add("--output_format", metavar="FORMAT", default="udd_hrt", help="udd_XYZ [udd_hrt]")
    add("--output_path", default="data", help="for SPLIT_output.txt [data]")
    parser.set_defaults(dataset="")
    _run(parser, argv, "data:convert")


def partition(argv: Sequence[str] | None = None) -> None:
    text = "Split the training graph, with DGL-KE's flags, into DATA_PATH/DATASET/partition_<i>/."
    add = (parser := Parser("dglke_partition", text, "--dataset FB15k -k 4")).add_argument
    parser.added = ("method", "seed")
    add("-k", "--num-parts", metavar="K", type=int, required=True, help="how many parts")
    text = "how entities are split: metis or random. To split by relation, train with --rel_part"
    add("--method", choices=METHODS, default="metis", metavar="NAME", help=f"{text} [metis]")
    add("--seed", metavar="N", type=int, default=0, help="of the split [0]")
    _run(parser, argv, "partition_files:partition")


def _inference_parser(
    name: str, description: str, example: str, formats: Sequence[str], modes: Sequence[str]
) -> argparse.ArgumentParser:
    add_examples(parser := argparse.ArgumentParser(name, "%(prog)s [flags]", description), example)
    add = parser.add_argument
    add("--format", choices=formats, required=True, help="which parts have a list; * is all")
    add("--data_files", nargs="+", default=[], type=Path, help="the lists, with an item a line")
    add("--raw_data", action="store_true", help="the lists and the output have names, not ids")
    add("--exec_mode", choices=modes, default="all", help="how they are combined and grouped [all]")
    add("--topK", type=int, default=10, help="rows for each group [10]")
    add("--output", type=Path, default=Path("result.tsv"), help="is overwritten [result.tsv]")
    add("--gpu", type=int, default=-1, help="has no effect: the CPU does this")
    return parser


def _run(parser: argparse.ArgumentParser, argv: Sequence[str] | None, function: str) -> None:
    with command(parser.prog):
        flags = parser.parse_args(argv)
        resolve_name(f"kgtrain.dglke.{function}")(flags)
