"""What a release has stored opens whole."""

import json
import tarfile
from pathlib import Path

import pytest

from tests import stored
from tests.support import contents, distinct_triples, events, write_splits


@pytest.fixture(params=[1])
def recorded(request, cli):
    with tarfile.open(stored.archive(request.param)) as file:
        file.extractall(filter="data")
    return json.loads(Path("recorded.json").read_text())


def test_models_memories_and_indexes_answer_as_they_did(recorded, capsys, monkeypatch):
    # The probabilities were recorded for questions that are sure to have an answer left.
    monkeypatch.setattr("kgtrain.inference.completeness.Completeness.factors", lambda *_: 1.0)
    before, found = contents("."), stored.answers()
    for line, rows in recorded["answers"].items():
        # An entity no longer answers its own question, so the others move up.
        others = [row for row in rows if row.get("head") is None or row["head"] != row["tail"]]
        if len(others) < len(rows):
            moved = "rank", "probability"
            rows = [{k: v for k, v in row.items() if k not in moved} for row in others]
            found[line] = found[line][: len(rows)]
        for row, then in zip(found[line], rows, strict=True):
            for name, value in then.items():
                is_exact = not isinstance(value, float)
                assert row[name] == (value if is_exact else pytest.approx(value, rel=0.01)), line
    said = capsys.readouterr().err
    assert "The search is by an index" in said and "Fitting" not in said
    assert contents(".") == before


def test_checkpoints_settings_and_partitions_go_on_as_they_did(recorded, monkeypatch):
    # The vectors were recorded from the model of the highest score, by however little.
    monkeypatch.setattr("kgtrain.training.validation.is_significantly_worse", lambda *_: True)
    found = stored.continuations()
    for run, vector in recorded["continuations"].items():
        assert found[run] == pytest.approx(vector, abs=1e-4), run
        assert (events(run, "started")[-1]["first"] > 0) == (run != "again")


def test_runs_are_drawn(recorded, cli):
    cli("kgtrain report link decoder text --output report.html")
    assert Path("report.html").read_text("utf-8").count("<svg") > 3


def test_an_earlier_best_score_is_measured_again_before_new_ones_meet_it(recorded, cli):
    index = json.loads((path := Path("link/checkpoints/checkpoint.json")).read_text())
    best, index["position"]["best"]["MRR"] = dict(index["position"]["best"]), 0.99
    path.write_text(json.dumps(index))
    cli("kgtrain train --resume link")
    assert events("link", "kept")[-1]["metrics"] == pytest.approx(best, rel=1e-3)
    cli("kgtrain train --resume link --steps 600")
    assert events("link", "kept")[-1]["steps"] == 600


def test_a_run_that_validates_on_its_training_triples_goes_on_and_says_so(cli, monkeypatch):
    triples = distinct_triples(500, 30, 3)
    write_splits(Path("g"), train=triples, valid=triples[:150], test=triples[:20])
    with monkeypatch.context() as earlier:  # as such a run was planned
        earlier.setattr("kgtrain.training.planning.with_held_out", lambda graph: graph)
        cli("kgtrain train g --output run --steps 12")
    assert "(with triples that were trained on)" in cli("kgtrain train --resume run --steps 24").out
