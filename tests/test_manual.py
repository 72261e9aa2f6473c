"""The manual, held to the product."""

import json
import re
import runpy
import shlex
import shutil
from contextlib import chdir, suppress
from itertools import chain
from pathlib import Path

import pytest

import kgtrain
from kgtrain.cli.main import main
from kgtrain.config.recipes import resolve
from kgtrain.core.score_models import MODEL_NAMES
from tests.commands import ROOT, parsers
from tests.examples import PAGES, follow, unprinted
from tests.heads.text.support import make_encoder
from tests.reference import MARK

GUIDES = [
    page
    for page, text in PAGES.items()
    if re.search("```sh\n(kgtrain|dglke_)", text) and page.stem not in ("README", "tutorial")
]
BRIEF = {"steps": 60, "hidden_dim": 16, "regularization_coef": 0.001}
RERANKS = True
FILES = {
    "new_facts.tsv": "person_8\tlives_with\tperson_90\n",
    "more_facts.tsv": "Drug::1\tbinds\tGene::2\n",
    "edges.csv": "id,drug,effect,disease,score\n1,aspirin,eases,pain,0.9\n2,tea,eases,cold,0.2\n",
    "drugs.txt": "".join(f"Drug::{k}\n" for k in range(200)),
    "test_false.tsv": "Drug::1\ttreats\tDisease::2\n",
    "valid_false.tsv": "Drug::2\ttreats\tDisease::3\n",
    "new_drugs.tsv": "Drug::new\ta beta blocker\n",
    "head.list": "Drug::7\n",
    "rel.list": "treats\n",
}


def anchors(text):
    titles = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    broken = []
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / name).resolve() if name else page
            if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
                broken.append((page.name, name, anchor))
    assert not broken


def test_every_example_in_the_manual_and_the_help_parses():
    texts = [*PAGES.values(), *(parser.description or "" for parser in parsers().values())]
    lines = re.findall(
        r"^ *((?:kgtrain |dglke_\w+ -).*)", "\n".join(texts).replace("\\\n", ""), re.M
    )
    examples = [line for line in lines if "--" in line and not re.search(r"[\[`]|\.$", line)]
    assert len(examples) > 50
    for line in examples:
        name = max((name for name in parsers() if line.startswith(name)), key=len)
        parsers()[name].parse_args(shlex.split(line.removeprefix(name), comments=True))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The files that the pages speak of, and settings that keep their runs brief."""
    with chdir(folder := tmp_path_factory.mktemp("home")):
        runpy.run_path(str(ROOT / "docs/example_graph.py"))
        more = Path("drugs.csv").read_text() + "Drug::new,binds,Gene::1\n"
        settings = BRIEF | {"rerank": False, "encoder": str(make_encoder(folder / "encoder"))}
        brief = "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
        for name, text in (FILES | {"more_drugs.csv": more, "brief.toml": brief}).items():
            Path(name).write_text(text)
        main(["split", "drugs.csv", "--output", "folder"])
        kgtrain.train("folder", output="runs/mine", **BRIEF | {"steps": 600, "seed": 0})
    return folder


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.name)
def test_a_pages_commands_run_and_print_what_it_shows(terminal, home, monkeypatch, page):
    shutil.copytree(home, ".", dirs_exist_ok=True)
    monkeypatch.setenv("KGTRAIN_CPU_AS_GPU", "1")

    def briefly(line):
        line = re.sub(r"--(max_step|epochs) \d+", r"--\1 2", line)
        line = re.sub("^kgtrain audit", "kgtrain audit --hidden_dim 16 --epochs 1", line)
        result = terminal(line.replace("kgtrain train", "kgtrain train --config brief.toml"))
        assert result.out or re.search("Saved|Wrote|Added 1 fact|model is in", result.err), line
        return result

    follow(page, briefly)


def test_a_wrong_example_would_be_noticed():
    printed = "rank  name     score\n   1  Drug::7  -0.25\nMRR  0.5120\n"
    assert not unprinted("rank name score\n2 Drug::19 3.5\n...\nMRR 0.9000\n", printed)
    assert unprinted("rank  label  score\n", printed) and unprinted("1  Gene::7  2\n", printed)
    assert unprinted("MRR 0.9000", printed, 0.1) and not unprinted("MRR 0.5500", printed, 0.1)


def test_every_flag_that_the_manual_names_exists():
    flags = {flag for parser in parsers().values() for flag in parser._option_string_actions}
    scripts = [
        *ROOT.glob("launch/*.sh"),
        *ROOT.glob("benchmarks/*.py"),
        ROOT / "kgtrain/cli/ssh.py",
    ]
    flags |= {flag for path in scripts for flag in re.findall(r"--\w+", path.read_text("utf-8"))}
    flags |= {"--nnodes", "--node_rank", "--nproc_per_node", "--master_addr", "--master_port"}
    flags |= {"--shutdown_timeout", "--rdzv_backend", "--mem", "--NAME", "--no_NAME"}
    named = {
        flag for text in PAGES.values() for flag in re.findall(r"(?<![\w-])--[a-zA-Z]\w+", text)
    }
    assert sorted(named - flags) == []


def test_the_manual_is_right_about_what_each_model_takes():
    def accepted(**values):
        with suppress(kgtrain.KgtrainError):
            return resolve("auto", values).settings

    page = PAGES[ROOT / "docs/models.md"]
    scores = page[page.index("| `ComplEx`") : page.index("The first seven")].strip().splitlines()
    rows = [re.findall(r"`(\w+)`", row.split("|")[1]) for row in scores]
    assert sorted(chain(*rows)) == sorted(MODEL_NAMES)
    products, modules = {*chain(*rows[:7])}, {"TuckER", "ConvE"}

    def takers(**values):
        return {name for name in MODEL_NAMES if accepted(model_name=name, **values)}

    assert takers(regularizer="Lp") == {*MODEL_NAMES}
    assert takers(regularizer="N3") == products
    assert takers(regularizer="DURA") == products - modules
    assert takers(relation_prediction=1.0) == {"ComplEx", "DistMult", "SimplE"}
    assert takers(gpu=[0]) == {*MODEL_NAMES} - modules
    assert "**TuckER, ConvE, your own" in PAGES[ROOT / "docs/gpus.md"]

    recipes = re.findall(r"^\| ([\w, ]+) \| (S.*) \| (\w+)", PAGES[ROOT / "docs/recipes.md"], re.M)
    assert len(recipes) == 5
    for names, loss, penalty in recipes:
        for name in names.split(", "):
            own = accepted(model_name=name).loss
            assert (own.loss_genre == "Softmax") == (loss == "Softmax"), name
            assert own.regularizer == penalty or (penalty, own.regularization_coef) == (
                "Dropout",
                0,
            )


def test_the_manual_stays_short():
    written = [
        text for page, text in PAGES.items() if MARK not in text and page.stem != "CHANGELOG"
    ]
    assert sum(len(text.split()) for text in written) <= 24_000
