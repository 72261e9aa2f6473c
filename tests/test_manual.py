"""The manual, held to the product."""

import re
import shlex
from pathlib import Path

import pytest

from tests.commands import ROOT, parsers

PAGES = {path: path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
BRIEFLY = " --steps 60 --num_proc 1 --hidden_dim 16 -rc 0.001"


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


@pytest.mark.parametrize(
    "page",
    [p for p, text in PAGES.items() if blocks(text, "sh").startswith("kgtrain")],
    ids=lambda page: page.name,
)
def test_a_pages_commands_run(cli, page):
    Path("new_facts.tsv").write_text("person_8\tlives_with\tperson_90\n")
    for line in blocks(PAGES[page], "sh").splitlines():
        result = cli(line + BRIEFLY * line.startswith("kgtrain train"))
        assert result.out or "Saved" in result.err or "Added 1 fact" in result.err
