import json
import runpy
import shutil
import subprocess
from pathlib import Path

import kgtrain
from tests.commands import ROOT
from tests.examples import PAGES, blocks, follow

RERANKS = True


def pathway(row):
    """A drug treats the diseases of its own."""
    return int(row["name"].partition("::")[2]) % 30


def test_the_tutorial_prints_what_it_shows_and_its_answers_are_right(terminal):
    def run(line):
        if line.startswith("python "):
            runpy.run_path(str(ROOT / line.removeprefix("python ")))
        elif line.startswith("printf "):
            subprocess.run(line, shell=True, check=True)
        else:
            result = terminal(line)
            assert "loses" not in result.err
            if " predict " in line:
                answers.append(json.loads(terminal(line, "--json").out)[0])
            return result

    answers = []
    follow(ROOT / "docs/tutorial.md", run, tolerance=0.1)
    drug, disease = answers
    assert pathway(drug) == pathway(disease) == 7 and 0 < drug["probability"] < 1
    assert f"{drug['name']},treats,Disease::7\n" not in Path("drugs.csv").read_text()


def test_the_notebook_runs_and_its_answers_are_right(cli, capsys):
    shutil.copy(ROOT / "docs/example_graph.py", ".")
    cells = json.loads((ROOT / "docs/tutorial.ipynb").read_text("utf-8"))["cells"]
    found = {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), found)
    assert pathway(found["answers"][0]) == pathway(found["uses"][0]) == 7
    assert "treats(X, " in capsys.readouterr().out
    assert "Drug::new" in kgtrain.load("models/drugs").entities


def test_the_python_examples_run_and_print_what_they_should(cli, capsys, monkeypatch):
    def briefly(*data, **settings):
        return train(*data, **{"rerank": False, "regularization_coef": 0.01} | settings)

    train = kgtrain.train
    monkeypatch.setattr(kgtrain, "train", briefly)
    printed = {}
    for page in ("python", "report"):
        own = blocks(PAGES[ROOT / f"docs/{page}.md"])
        exec("".join(text for language, text in own if language == "python"), {})
        printed[page] = capsys.readouterr().out.splitlines()
    mrr, scores, rows, *_, city, shape = printed["python"]
    true, false = map(float, scores.strip("[]").split())
    assert float(mrr) > 0.7 and true > false and rows.count("'rank'") == 3
    assert (city, shape) == ("city_7", "(32, 64)")
    assert all(
        any(name in line for line in printed["report"]) for name in ("train/loss", "valid/MRR")
    )
