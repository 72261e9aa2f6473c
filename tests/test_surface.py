"""What users may rely on. A name that has been released never leaves `surface.txt`."""

import inspect

import kgtrain
from tests.commands import ROOT, parsers
from tests.reference import pages


def parameters(function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind == each.VAR_KEYWORD:
            yield "**"
        elif each.name != "self":
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{place}:" * (each.kind != each.KEYWORD_ONLY) + each.name + default


def offered():
    """(A command or a Python name, one of its flags, choices or parameters.)"""
    for name, parser in parsers().items():
        for action in parser._actions:
            yield from ((name, flag) for flag in action.option_strings)
            for choice in (action.option_strings and action.choices) or ():
                yield name, f"{action.option_strings[-1]}={choice}"
    members = {f"kgtrain.Model.{n}": m for n, m in vars(kgtrain.Model).items() if n[0] != "_"}
    for name, own in (
        {f"kgtrain.{n}": getattr(kgtrain, n) for n in dir(kgtrain)} | members
    ).items():
        words = [*parameters(own)] if inspect.isfunction(own) else []
        yield from ((name, word) for word in words or ["-"])


def test_the_public_names_and_flags_are_those_on_the_list():
    entries = (ROOT / "tests/surface.txt").read_text("utf-8").strip().split("\n\n")
    parts = (entry.partition("\n") for entry in entries)
    listed, now = {(name, word) for name, _, words in parts for word in words.split()}, {*offered()}
    assert not listed - now, "users' programs need these"
    assert not now - listed, "list these, if they are to be kept for ever"


def test_the_generated_pages_are_current():
    for path, text in pages().items():
        assert path.read_text("utf-8") == text, "run python -m tests.reference"
