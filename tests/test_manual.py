"""The manual, held to the product."""

import json
import re
import runpy
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import pytest

import kgtrain
from kgtrain.cli.main import main
from tests.commands import ROOT, parsers
from tests.heads.text.support import make_encoder

PAGES = {path: path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
BRIEF = {"steps": 60, "hidden_dim": 16, "regularization_coef": 0.001}
RERANKS = True
FILES = {
    "new_facts.tsv": "person_8\tlives_with\tperson_90\n",
    "edges.csv": "id,drug,effect,disease,score\n1,aspirin,eases,pain,0.9\n2,tea,eases,cold,0.2\n",
    "drugs.txt": "".join(f"Drug::{k}\n" for k in range(200)),
    "test_false.tsv": "Drug::1\ttreats\tDisease::2\n",
    "valid_false.tsv": "Drug::2\ttreats\tDisease::3\n",
    "new_drugs.tsv": "Drug::new\ta beta blocker\n",
    "head.list": "Drug::7\n",
    "rel.list": "treats\n",
}


def blocks(text, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", text, re.S))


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
        settings = BRIEF | {"encoder": str(make_encoder(folder / "encoder"))}
        brief = "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
        for name, text in (FILES | {"more_drugs.csv": more, "brief.toml": brief}).items():
            Path(name).write_text(text)
        main(["split", "drugs.csv", "--output", "folder"])
        kgtrain.train("folder", output="runs/mine", **BRIEF)
    return folder


@pytest.mark.parametrize(
    "page",
    [p for p, text in PAGES.items() if blocks(text, "sh").startswith(("kgtrain", "dglke_"))],
    ids=lambda page: page.name,
)
def test_a_pages_commands_run(cli, home, monkeypatch, page):
    shutil.copytree(home, ".", dirs_exist_ok=True)
    monkeypatch.setenv("KGTRAIN_CPU_AS_GPU", "1")
    for line in blocks(PAGES[page], "sh").replace("\\\n", "").splitlines():
        line = re.sub(r"--(max_step|epochs) \d+", r"--\1 2", line.partition("#")[0])
        result = cli(line.replace("kgtrain train", "kgtrain train --config brief.toml"))
        assert result.out or re.search("Saved|Wrote|Added 1 fact", result.err), line
