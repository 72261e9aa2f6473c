"""`kgtrain audit`."""

import json
from pathlib import Path

import pytest

import kgtrain
from kgtrain.api import audit
from kgtrain.data.sample import sample_graph
from tests.support import distinct_triples, named, write_splits


@pytest.mark.slow
def test_planted_errors_come_first_with_the_answers_that_were_expected():
    graph = sample_graph()
    facts = [fact for split in graph.splits for fact in named(graph, split)]
    wrong = {f"person_{k}": f"city_{(k + 7) % 60}" for k in range(20)}
    facts = [(h, r, wrong.get(h, t) if r == "lives_in" else t) for h, r, t in facts]
    rows = kgtrain.audit(facts, top=60, num_proc=1)
    found = [row for row in rows[:60] if row["relation"] == "lives_in" and row["head"] in wrong]
    assert len(found) >= 18 and all(row["tail_rank"] > 1 for row in found)
    assert sum(row["expected_tail"] == row["head"].replace("person", "city") for row in found) >= 16
    assert (scores := [row["score"] for row in rows[:60]]) == sorted(scores)


def test_each_fact_is_judged_once_by_a_model_that_lacks_it(cli, monkeypatch):
    triples, judged, judge = distinct_triples(400, 20, 3), [], audit._judged
    write_splits(Path("data"), train=[*triples[:350], *triples[:9], (20, 0, 1)], test=triples[350:])

    def noted(context, triples, column):
        seen = {tuple(fact) for own in context.graph.splits.values() for fact in own.tolist()}
        assert seen.isdisjoint(map(tuple, triples.tolist()))
        judged.extend((column, *fact) for fact in triples.tolist())
        return judge(context, triples, column)

    monkeypatch.setattr(audit, "_judged", noted)
    before = {*Path().rglob("*")}
    result = cli("kgtrain audit data --folds 3 --top 999 --epochs 2 --hidden_dim 8 --json")
    assert len(judged) == len({*judged}) == 2 * 400
    assert "1 facts are not judged" in result.err and {*Path().rglob("*")} == before
    *rows, lone = json.loads(result.out)
    assert (lone["head"], lone["rank"], lone["score"]) == ("e20", None, None)
    assert sorted((row["head"], row["relation"], row["tail"]) for row in rows) == sorted(
        (f"e{h}", f"r{r}", f"e{t}") for h, r, t in triples
    )
    assert [*rows, lone] == kgtrain.audit("data", folds=3, top=999, epochs=2, hidden_dim=8)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"folds": 1}, "from 2"),
        ({"folds": 9}, "fewer than"),
        ({"top": 0}, "--top"),
        ({"lr": 1}, "lr"),
    ],
)
def test_a_mistake_is_named(flags, message):
    with pytest.raises(kgtrain.KgtrainError, match=message):
        kgtrain.audit([("a", "r", "b"), ("b", "r", "c"), ("c", "r", "a")], **flags)
