"""The flags of every command. This loads nothing slow, so that --help comes at once."""

from argparse import SUPPRESS, ArgumentParser, _ActionsContainer
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kgtrain.api import (
    AUDIT_FLAGS,
    AUDITED,
    DIAGNOSE_FLAGS,
    FOLDS,
    FROM_THE_RUN,
    HOST,
    MEASURES,
    PARTS,
    PATHS,
    PORT,
    TOKEN_VARIABLE,
    TOP,
    TUNE_SECONDS,
)
from kgtrain.cli.flags import add_data_flags, add_examples, add_flags
from kgtrain.config.options import ComputeSettings, EvalSettings
from kgtrain.config.reading import METHODS, OF_ENTITIES, TEXTS
from kgtrain.config.recipes import RECIPES
from kgtrain.config.settings import SECTIONS, all_sections
from kgtrain.config.space import TUNE_FLAGS
from kgtrain.core.registry import HEADS
from kgtrain.core.score_models import MODEL_NAMES

_MOST_USED = "model_name", "hidden_dim", "epochs", "time_limit", "seed", "gpu"
_OWN_DATA = "as for train [the triples kept with the model]"
# By `nargs`.
_FORMS: dict[Any, str] = {None: "{}", "?": "[{}]", "+": "{0} [{0} ...]", "*": "[{} ...]"}
AddFlags = Callable[[ArgumentParser], None]
GROUPS = {"memory": "improve a trained model from the answers of similar queries"}
TASKS = {
    "Prepare a graph": ("stats", "split", "audit", "partition"),
    "Train a model": ("train", "tune", "update", "add"),
    "Ask it": ("predict", "query", "similar", "rules", "serve", "export"),
    "Judge it": ("eval", "compare", "report", "diagnose"),
    "Improve it": ("rerank", "memory", "index"),
}
COMMANDS: dict[str, "Command"] = {}


class Command(NamedTuple):
    run: str  # "module:function" in this package, which takes the parsed flags
    summary: str
    add_flags: AddFlags

    def fill(self, parser: ArgumentParser) -> ArgumentParser:
        """The usage shows only the positional arguments and the required flags."""
        parser.description, parser.allow_abbrev = f"{self.summary.capitalize()}.", False
        parser.set_defaults(run=self.run)
        self.add_flags(parser)
        needed = (each for each in parser._actions if each.required or not each.option_strings)
        words = (w for a in needed for w in (*a.option_strings, _FORMS[a.nargs].format(a.metavar)))
        parser.usage = parser.usage or _usage(" ".join(words))
        return parser


def _command(run: str, summary: str) -> Callable[[AddFlags], None]:
    """For the function that adds a command's flags, and has its name."""

    def register(function: AddFlags) -> None:
        COMMANDS[function.__name__[1:].replace("_", " ")] = Command(run, summary, function)

    return register


@_command("train:run", "train a model")
def _train(parser: ArgumentParser) -> None:
    add_examples(
        parser,
        "sample",
        "edges.csv --output runs/mine --time_limit 600",
        "--resume runs/mine",
    )
    parser.usage = _usage("DATA", "--resume DIR")
    add = parser.add_argument
    text = "a folder of train, valid and test files, one file of triples, a built-in name such as "
    add("data", metavar="DATA", nargs="?", help=text + "FB15k, or sample")
    _add_output(parser, "the run folder [a new one in runs/]", "an existing run", required=False)
    text = "on a terminal too, show every setting, trial, validation and timing"
    add("--verbose", action="store_true", help=text)
    text = "continue this run from its checkpoint; with DATA, start it if it does not exist"
    add("--resume", metavar="DIR", type=Path, help=text)
    text = "print the settings and the estimated memory and traffic, without training"
    add("--dry_run", action="store_true", help=text)
    text = "train N runs, which differ only in their seeds, in DIR/run-1 and so on"
    add("--repeats", metavar="N", type=int, help=text)
    text = "use only as many of --gpu as the tables need, or as make the run faster"
    add("--choose_gpus", action="store_true", help=text)
    add = (group := parser.add_argument_group("What else a run may start from")).add_argument
    text = "start from this model, ours or DGL-KE's, and add rows for new names"
    add("--init_from", metavar="MODEL", type=Path, help=text)
    _add_mappings(group)
    text = (
        "settings in TOML, such as a run's settings.toml; flags override it, and --no_NAME turns "
        "off a switch that it sets"
    )
    add("--config", metavar="FILE", type=Path, help=text)
    text = "the source of the settings that you do not give [auto]"
    add("--recipe", choices=RECIPES, help=text)
    for name in TEXTS:
        text = f"names and their texts, for the retrieval head [DATA's {name} file]"
        add(f"--{name}", metavar="FILE", type=Path, help=text)
    add(
        "--memory",
        metavar="DIR",
        type=Path,
        help="for --objective memory: the memory to learn from",
    )
    add_data_flags(parser)
    chosen = {name for head in HEADS.values() for name in head.chosen()}
    add_flags(parser, all_sections(), overridden=chosen, leading=_MOST_USED)


@_command("train:tune", "search for the settings that do best on the validation split")
def _tune(parser: ArgumentParser) -> None:
    add_examples(parser, "sample --output runs/tuned --model_name TransE --time_limit 60")
    add = parser.add_argument
    add("data", metavar="DATA", help="a file or folder of triples, as for train")
    _add_output(parser, "the folder of the search, which continues if it exists", "that search")
    text = f"seconds for the whole search [{TUNE_SECONDS}]"
    add("--time_limit", metavar="X", type=float, default=TUNE_SECONDS, help=text)
    add("--trials", metavar="N", type=int, help="end after N trials")
    text = (
        "the settings to search, in TOML; any flag below holds one fixed [the model's usual ones]"
    )
    add("--space", metavar="FILE", type=Path, help=text)
    add_flags(parser, all_sections(), TUNE_FLAGS, {*HEADS["link"].chosen()}, leading=_MOST_USED)
    add_data_flags(parser)


@_command("models:evaluate", "rank held-out triples with a trained model")
def _eval(parser: ArgumentParser) -> None:
    add_examples(parser, "runs/sample --by_relation", "runs/sample new_triples.tsv --json")
    _add_model(parser)
    add = parser.add_argument
    text = "triples to rank; a single file is ranked whole [the splits kept with the model]"
    add("data", metavar="DATA", nargs="?", help=text)
    _add_split_flags(parser)
    add("--by_relation", action="store_true", help="show each relation's figures too")
    add("--ranks", metavar="FILE", type=Path, help="write each query's rank there, as TSV")
    text = "instead of DATA: triples, each with the false heads and tails to rank it against"
    add("--negatives", metavar="FILE", help=text)
    text = "false triples, for triple classification [DATA's test_negatives file]"
    add("--false_triples", metavar="FILE", help=text)
    text = "false triples on which to fit its thresholds [DATA's valid_negatives file]"
    add("--valid_false_triples", metavar="FILE", help=text)
    text = "other models of the graph: rank by all of them, as predict does"
    add("--together_with", metavar="MODEL", nargs="+", type=Path, default=[], help=text)
    _add_reranker_flags(parser)
    _add_memory_flags(parser)
    add_flags(parser, [EvalSettings, ComputeSettings])
    add_data_flags(parser)
    _add_model_flags(parser)


@_command("models:compare", "compare models on the same queries, with significance tests")
def _compare(parser: ArgumentParser) -> None:
    add_examples(parser, "runs/sample runs/tuned --split valid")
    add = parser.add_argument
    text = "run or model folders, or those of train --repeats; differences are from the first"
    add("runs", metavar="RUN", type=Path, nargs="+", help=text)
    add("--data", metavar="DATA", help=_OWN_DATA)
    _add_split_flags(parser)
    add("--no_rerank", dest="rerank", action="store_false", help="rank by the embeddings alone")
    add_flags(parser, [EvalSettings, ComputeSettings])
    add_data_flags(parser)
    _add_model_flags(parser)


@_command("models:predict", "find missing links, with the evidence for each")
def _predict(parser: ArgumentParser) -> None:
    add_examples(
        parser,
        "runs/sample --head person_7 --relation lives_with --explain",
        "runs/sample --relation lives_with --top 20",
        "runs/sample --queries questions.tsv --top 3",
    )
    parser.usage = _usage(
        "MODEL [MODEL ...] --head H --relation R",
        "MODEL --relation R",
        "MODEL [MODEL ...] --queries FILE",
    )
    _add_model(parser, several=True)
    title = "Question: leave out the part that you ask for, or none to judge triples"
    add = parser.add_argument_group(title).add_argument
    for part in PARTS:
        add(
            f"--{part}",
            metavar="NAME",
            nargs="+",
            action="extend",
            help=f"the {part}; several give one combined list",
        )
    for part in PARTS[::2]:
        add(f"--{part}_text", metavar="TEXT", help=f"describes a {part}, for a retrieval head")
    add("--queries", metavar="FILE", help="instead: rows of head, relation and tail, with one ?")
    add("--skip_unknown", action="store_true", help="skip queries with an unknown name")
    add = (group := parser.add_argument_group("Answers")).add_argument
    _add_list_flags(group)
    add("--include_known", action="store_true", help="keep known facts among the answers")
    add(
        "--symmetric",
        action="store_true",
        help="treat a reversed fact as known, and exclude self-loops",
    )
    text = "show the rules or paths that support each, and a memory's facts for it"
    add("--explain", action="store_true", help=text)
    add("--paths", metavar="N", type=int, help=f"explanations for each answer [{PATHS}]")
    add("--data", metavar="DATA", help="more known facts, or the graph of a model that keeps none")
    _add_reranker_flags(parser)
    _add_memory_flags(parser)
    add_data_flags(parser)
    _add_model_flags(parser)


@_command("models:query", "answer a question of several conditions")
def _query(parser: ArgumentParser) -> None:
    add_examples(parser, "runs/sample --where '?p' lives_with '?q' --where '?q' lives_in city_7")
    _add_model(parser)
    add = parser.add_argument
    condition = partial(add, nargs=3, action="append", metavar=("HEAD", "RELATION", "TAIL"))
    condition("--where", required=True, help="a link that must hold; a variable begins with ?")
    condition("--without", help="a link that must not hold")
    add("--select", metavar="VARIABLE", help="the variable that is the answer [the first]")
    add("--skip_known", action="store_true", help="leave out answers whose links are all known")
    _add_list_flags(parser, has_index=False)
    add_data_flags(parser, only=OF_ENTITIES)
    _add_model_flags(parser)
    parser.usage = _usage("MODEL --where HEAD RELATION TAIL [--where ...]")


@_command("models:similar", "find similar entities")
def _similar(parser: ArgumentParser) -> None:
    add_examples(parser, "runs/sample city_7 --top 5")
    _add_model(parser)
    add = parser.add_argument
    add("name", metavar="NAME", nargs="*", help="an entity, or several, whose mean is taken")
    add("--vector", metavar="NUMBERS", help="instead: its numbers, as in --vector=0.1,-2")
    add("--text", help="instead: describes one, for a retrieval head")
    add("--relations", action="store_true", help="NAME is a relation: find like relations")
    add("--measure", choices=MEASURES, default="cosine", help="distances are negated [cosine]")
    _add_list_flags(parser)
    add_data_flags(parser, only=OF_ENTITIES)
    _add_model_flags(parser)


@_command("models:update", "add or remove facts, or forget entities, with little training")
def _update(parser: ArgumentParser) -> None:
    add_examples(
        parser,
        "runs/sample --add new_facts.tsv --output runs/sample",
        "runs/sample --forget person_7 --output models/sample",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a run or model folder")
    changes = partial(add, metavar="DATA", action="append", default=[])  # to refuse a second
    changes("--add", help="new facts, which may have new entities and relations")
    changes("--remove", help="facts that no longer hold")
    text = "entities to delete, with their labels, vectors and facts"
    add("--forget", metavar="NAME", nargs="+", action="extend", help=text)
    _add_output(parser, "the new model folder, or MODEL itself", "another existing model")
    add(
        "--entity_text",
        metavar="FILE",
        type=Path,
        help="descriptions of new entities, for a retrieval head",
    )
    text = "memories of this model to build again, beside any within --output"
    add("--memory", metavar="DIR", type=Path, nargs="+", default=[], help=text)
    add("--seed", metavar="N", type=int, default=0, help="the training's seed [0]")
    add_data_flags(parser)


@_command("models:serve", "answer questions over HTTP, with a page to explore the model")
def _serve(parser: ArgumentParser) -> None:
    add_examples(parser, "runs/sample --port 8000")
    _add_model(parser)
    add = parser.add_argument
    add("--port", metavar="N", type=int, default=PORT, help=f"0 for any that is free [{PORT}]")
    text = f"where to listen; any but loopback needs a token in {TOKEN_VARIABLE} [{HOST}]"
    add("--host", metavar="ADDRESS", default=HOST, help=text)
    text = "further names by which clients reach it, such as a proxy's; these need the token too"
    add("--allowed_hosts", metavar="NAME", nargs="+", default=[], help=text)
    _add_model_flags(parser, has_heads=False)


@_command("models:audit", "list the facts that are likeliest to be wrong")
def _audit(parser: ArgumentParser) -> None:
    add_examples(parser, "edges.csv --top 50 --time_limit 600")
    add = parser.add_argument
    add("data", metavar="DATA", help="as for train; its splits are pooled")
    add("--top", metavar="N", type=int, help=f"the number of rows [{AUDITED}]")
    text = f"models to train, each without a part of the facts [{FOLDS}]"
    add("--folds", metavar="K", type=int, help=text)
    add("--json", action="store_true", help="print a JSON list, and not a table or TSV")
    add_flags(parser, SECTIONS, AUDIT_FLAGS, {*AUDIT_FLAGS} - {"seed", "time_limit"})
    add_data_flags(parser)


@_command("models:rules", "list the rules that hold in a model's graph")
def _rules(parser: ArgumentParser) -> None:
    add_examples(parser, "runs/sample --relation lives_in --top 3")
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a run or model folder")
    add("--relation", metavar="NAME", nargs="+", action="extend", help="only rules for these [all]")
    add("--top", metavar="N", type=int, help=f"rules of each kind, for each relation [{TOP}]")
    add("--json", action="store_true", help="print a JSON list, and not a table or TSV")


@_command("models:rerank", "add rules and a reranker to a trained model")
def _rerank(parser: ArgumentParser) -> None:
    add_examples(parser, "runs/sample --output models/reranked")
    _add_model(parser)
    text = "the splits that the model does not keep, or a file of validation triples"
    parser.add_argument("data", metavar="DATA", nargs="?", help=text)
    _add_output(parser, "the new model folder", "an existing model")
    add_data_flags(parser)
    _add_model_flags(parser)


@_command("models:add", "add entities to a model by their texts, with no training")
def _add(parser: ArgumentParser) -> None:
    add_examples(parser, "runs/drugs new_drugs.tsv --output models/drugs")
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a run or model folder with a retrieval head")
    add("file", metavar="FILE", type=Path, help="names and their texts")
    _add_output(parser, "the new model folder", "an existing model")
    add_data_flags(parser, only=OF_ENTITIES)


@_command("models:diagnose", "measure gradient noise, and advise on batches and negatives")
def _diagnose(parser: ArgumentParser) -> None:
    add_examples(parser, "runs/sample")
    _add_model(parser)
    add = parser.add_argument
    add("data", metavar="DATA", nargs="?", help=_OWN_DATA)
    add("--json", action="store_true", help="print it all as JSON")
    add("--lr", metavar="X", type=float, default=SUPPRESS, help="the rate [the run's mean]")
    add_flags(parser, SECTIONS, {*DIAGNOSE_FLAGS} - {"lr"}, FROM_THE_RUN, chooser="the run's")
    add_data_flags(parser)
    _add_model_flags(parser)


@_command("report.page:run", "plot one or several runs in an HTML page")
def _report(parser: ArgumentParser) -> None:
    add_examples(parser, "runs/sample --output report.html")
    add = parser.add_argument
    add("runs", metavar="RUN", type=Path, nargs="+", help="a run folder, finished or not")
    _add_output(parser, "the HTML file", "a file that is no report", "FILE")
    add("--split", choices=("valid", "test"), help="what to rank [valid, if the run has one]")


@_command("models:index", "speed up predict and similar by approximate search")
def _index(parser: ArgumentParser) -> None:
    add_examples(parser, "runs/sample")
    _add_model(parser)
    _add_model_flags(parser, has_heads=False)


@_command("models:export", "write a model's vectors, with their names, for other programs")
def _export(parser: ArgumentParser) -> None:
    add_examples(parser, "runs/sample --output vectors --format word2vec")
    _add_model(parser)
    _add_output(parser, "the folder for the files", "files of those names")
    formats = "parquet", "tsv", "numpy", "word2vec", "projector"
    parser.add_argument("--format", choices=formats, default="parquet", help="[parquet]")
    add_data_flags(parser, only=OF_ENTITIES)
    _add_model_flags(parser)


@_command("data:stats", "describe a graph, and find what leaks between its splits")
def _stats(parser: ArgumentParser) -> None:
    add_examples(parser, "sample")
    parser.add_argument("data", metavar="DATA", help="a file or folder of triples, as for train")
    parser.add_argument("--json", action="store_true", help="print it all as a JSON object")
    add_data_flags(parser, has_weights=True)


@_command("data:split", "cut a file of triples into training, validation and test splits")
def _split(parser: ArgumentParser) -> None:
    add_examples(parser, "edges.csv --output data/mine --eval_relations treats")
    add = parser.add_argument
    add("data", metavar="FILE", help="the triples; the splits of other DATA are pooled")
    _add_output(parser, "the data folder", "existing splits")
    for split in ("valid", "test"):
        text = f"the {split} split's share of the triples, or from 1 on its size [0.1]"
        add(f"--{split}_size", metavar="X", type=float, default=0.1, help=text)
    text = "hold out only these, and count shares of them"
    add("--eval_relations", metavar="NAME", nargs="+", help=text)
    add("--seed", metavar="N", type=int, default=0, help="the split's seed [0]")
    add_data_flags(parser, has_weights=True)


@_command("data:partition", "split a graph for sharded training, and report balance and cut")
def _partition(parser: ArgumentParser) -> None:
    add_examples(parser, "sample --num_parts 4 --output parts/sample")
    add = parser.add_argument
    add("data", metavar="DATA", help="as for train, or a partition folder")
    add("--num_parts", metavar="K", type=int, required=True, help="how many parts")
    _add_output(parser, "the partition folder", "an existing partition folder")
    text = "assign edges at random, keep relations whole, or keep neighbours together [random]"
    add("--method", choices=METHODS, default="random", help=text)
    add("--seed", metavar="N", type=int, help="seed of the partition [0]")
    add_data_flags(parser, has_weights=True)


@_command(
    "models:memory_build",
    "store the answers of a model's training queries, for similar queries to borrow",
)
def _memory_build(parser: ArgumentParser) -> None:
    add_examples(parser, "runs/sample sample --output memories/sample")
    _add_model(parser)
    parser.add_argument("data", metavar="DATA", nargs="?", help=_OWN_DATA)
    _add_output(parser, "the memory's folder", "an existing memory")
    add = parser.add_argument_group("The targets, which only a decoder reads").add_argument
    add("--neighbours", metavar="N", type=int, help="similar queries that vote [64]")
    add("--temperature", metavar="X", type=float, help="as a share of their median distance [0.1]")
    add("--exact", action="store_true", help="do not use faiss, however many queries there are")
    add_data_flags(parser)
    _add_model_flags(parser)


@_command("models:memory_add", "add facts among known entities to a memory, with no training")
def _memory_add(parser: ArgumentParser) -> None:
    add_examples(parser, "memories/sample new_facts.tsv")
    add = parser.add_argument
    add("memory", metavar="MEMORY", type=Path, help="a folder of `kgtrain memory build`")
    add("data", metavar="DATA", help="a file of triples, or a folder with a train file")
    add_data_flags(parser)


def _add_output(
    parser: ArgumentParser, what: str, replaced: str, kind: str = "DIR", required: bool = True
) -> None:
    parser.add_argument("--output", metavar=kind, type=Path, required=required, help=what)
    parser.add_argument("--overwrite", action="store_true", help=f"replace {replaced}")


def _add_model(parser: ArgumentParser, several: bool = False) -> None:
    text = "a run or model folder, ours or DGL-KE's" + "; or several of one graph" * several
    count = "+" if several else None
    parser.add_argument("model", metavar="MODEL", type=Path, nargs=count, help=text)


def _add_model_flags(parser: ArgumentParser, has_heads: bool = True) -> None:
    if has_heads:
        mixable = [name for name, head in HEADS.items() if not head.targets]
        group = parser.add_argument_group("A model of two heads")
        group.add_argument("--objective", dest="only", choices=mixable, help="use only this head")
    _add_mappings(
        group := parser.add_argument_group("A folder of DGL-KE's, or of bare .npy tables")
    )
    add = partial(group.add_argument, default=SUPPRESS)
    add("--model_name", metavar="NAME", choices=MODEL_NAMES, help="the model, if no file names it")
    add(
        "-g", "--gamma", metavar="X", type=float, help="gamma, if no file gives it; RotatE needs it"
    )


def _add_mappings(group: _ActionsContainer) -> None:
    text = "where entities.tsv and relations.tsv are, for a model that has no names"
    group.add_argument("--mappings", metavar="DIR", type=Path, help=text)


def _add_split_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--split", choices=("train", "valid", "test"), default="test", help="what to rank [test]")
    add("--json", action="store_true", help="print it all as a JSON object")
    text = "leave the untrained baselines out"
    add("--no_baselines", dest="baselines", action="store_false", help=text)


def _add_reranker_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("The reranker").add_argument
    add("--no_rerank", dest="rerank", action="store_false", help="rank by the embeddings alone")
    text = "another graph of the model's relations, with any entities, to rank by rules alone"
    add("--graph", metavar="DATA", help=text)


def _add_memory_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("A memory").add_argument
    add("--memory", metavar="DIR", type=Path, help="mix the scores with a memory's or a decoder's")
    text = "its share, from 0 to 1 [as fitted on the validation split]"
    add("--memory_weight", metavar="X", type=float, help=text)


def _add_list_flags(parser: _ActionsContainer, has_index: bool = True) -> None:
    add = parser.add_argument
    add("--top", metavar="N", type=int, help=f"the number of rows [{TOP}]")
    add("--candidates", metavar="FILE", type=Path, help="only the names that this lists")
    add("--type", metavar="TYPE", nargs="+", action="extend", help="only entities of these types")
    if has_index:
        add("--exact", action="store_true", help="do not use the model's index")
    add("--json", action="store_true", help="print a JSON list, and not a table or TSV")


def _usage(*forms: str) -> str:
    return "\n       ".join(f"%(prog)s {form} [flags]" for form in forms)
