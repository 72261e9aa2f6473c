"""The manual's examples, and comparing what they show with what the product prints."""

import math
import re

from tests.commands import ROOT

PAGES = {path: path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
_NUMBER = re.compile(r"(?<![\w:])-?\d[\d,.]*(?:e-\d+)?|\d+")
_METRIC = re.compile(r"(?<![\d.])[01]\.\d{4}\b")


def blocks(text):
    """Each fenced block's language and text."""
    return re.findall(r"```(\w+)\n(.*?)```", text, re.S)


def screen(text):
    """The lines that stay, once each carriage return has let the next text overwrite the last."""
    lines = []
    for line in re.sub(r"\x1b\[[\d;]*m", "", text).replace("\r\n", "\n").split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return "\n".join(lines).rstrip().splitlines()


def unprinted(example, printed, tolerance=math.inf):
    """The example's lines that were not printed. Its numbers may differ, and metrics by so much."""

    def are_alike(ours, theirs):
        metrics = zip(*(_METRIC.findall(each) for each in (ours, theirs)), strict=False)
        is_close = all(abs(float(a) - float(b)) <= tolerance for a, b in metrics)
        return is_close and _NUMBER.sub("0", ours).split() == _NUMBER.sub("0", theirs).split()

    lines = [line for line in example.splitlines() if line.strip() not in ("", "...")]
    return [line for line in lines if not any(are_alike(line, own) for own in screen(printed))]


def follow(page, run, tolerance=math.inf):
    """Run a page's `sh` blocks. A `text` block must be output of the block before it."""
    printed = ""
    for language, text in blocks(PAGES[page]):
        if language == "sh":
            results = [run(line) for line in text.replace("\\\n", "").splitlines()]
            printed = "".join(f"{own.out}\n{own.err}\n" for own in results if own)
        elif language == "text":
            assert not unprinted(text, printed, tolerance), "\n".join(screen(printed))
