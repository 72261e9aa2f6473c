"""OGB's folders and protocol, and negatives that a user lists."""

import gzip
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from kgtrain import KgtrainError
from kgtrain.data.negatives import read_negatives
from kgtrain.data.sources import load_graph
from tests import oracle
from tests.support import named, random_tables, random_triples, saved_model, settings_for

TYPES = {"drug": 7, "disease": 12, "protein": 21}


def ogb_folder(folder, is_typed, **options):
    """Returns each split's arrays."""
    random, splits = np.random.default_rng(0), {}
    (place := folder / "split" / ("random" if is_typed else "time")).mkdir(parents=True)
    (folder / "raw").mkdir()
    counts = "drug,disease,protein\n7,12,21\n" if is_typed else "40\n"
    name = f"raw/num-node-{'dict' if is_typed else 'list'}.csv.gz"
    (folder / name).write_bytes(gzip.compress(counts.encode()))
    for split, size in {"train": 300, "valid": 40, "test": 50}.items():
        splits[split] = arrays = {"relation": random.integers(3, size=size)}
        for side in ("head", "tail"):
            kinds = random.choice([*TYPES], size).tolist()
            limits = np.array([TYPES[kind] if is_typed else 40 for kind in kinds])
            arrays |= {side: random.integers(limits)} | (
                {f"{side}_type": kinds} if is_typed else {}
            )
            if split != "train":  # some repeat, and some are the answer itself
                arrays[f"{side}_neg"] = random.integers(limits[:, None], size=(size, 25))
        torch.save(arrays, place / f"{split}.pt", **options)
    return splits


@pytest.fixture
def evaluator(monkeypatch):
    monkeypatch.setitem(sys.modules, "outdated", None)  # which would ask the network for news
    from ogb.linkproppred import Evaluator

    return Evaluator("ogbl-wikikg2")


@pytest.mark.parametrize("is_typed", [False, True])
def test_metrics_equal_those_of_ogbs_evaluator_with_many_ties(cli, evaluator, is_typed):
    test = ogb_folder(Path("ogb"), is_typed)["test"]
    names = [f"{t}::{k}" for t, count in TYPES.items() for k in range(count)]
    names = (names if is_typed else [*map(str, range(40))])[::-1]  # the model's ids are others
    settings = settings_for("DistMult", hidden_dim=3)
    tables = {k: v.round() for k, v in random_tables(settings, 40, 3, scale=1.5).items()}
    saved_model("model", settings, tables, {}, names, relations=["0", "1", "2"])

    def rows(side, key):
        prefixes = [f"{kind}::" for kind in test[f"{side}_type"]] if is_typed else [""] * 50
        own = zip(prefixes, test[key].reshape(50, -1), strict=True)
        return tables["entities"][[[names.index(f"{p}{k}") for k in ids] for p, ids in own]]

    h, r, t = (
        rows("head", "head"),
        tables["relations"][test["relation"], None],
        rows("tail", "tail"),
    )
    false = [(h * r * rows("tail", "tail_neg")).sum(2), (rows("head", "head_neg") * r * t).sum(2)]
    true, false = torch.tensor((h * r * t).sum((1, 2))).repeat(2), torch.tensor(np.vstack(false))
    expected = evaluator.eval({"y_pred_pos": true, "y_pred_neg": false})
    found = json.loads(cli("kgtrain eval model ogb --json --ranks ranks.tsv --num_thread 2").out)
    for name in ("MRR", "HITS@1", "HITS@3", "HITS@10"):
        assert found[name] == pytest.approx(expected[f"{name.lower()}_list"].mean().item(), 1e-6)
    ranks = pd.read_csv("ranks.tsv", sep="\t")["rank"].to_numpy().reshape(50, 2).T.ravel()
    np.testing.assert_allclose(ranks, 1 / expected["mrr_list"], 1e-6)
    assert (ranks % 1).any() and found["protocol"]["given_negatives"]


@pytest.mark.parametrize("is_zip", [False, True])
def test_a_folder_of_ogbs_is_data(cli, is_zip):
    train = ogb_folder(Path("ogb"), True, _use_new_zipfile_serialization=is_zip)["train"]
    if not is_zip:  # as NumPy 1 wrote the published files
        path = Path("ogb/split/random/train.pt")
        path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    graph = load_graph("ogb")
    ends = [
        [f"{t}::{k}" for t, k in zip(train[f"{s}_type"], train[s], strict=True)]
        for s in ("head", "tail")
    ]
    assert named(graph) == [*zip(ends[0], map(str, train["relation"]), ends[1], strict=True)]
    assert graph.types.to_pylist() == [kind for kind, count in TYPES.items() for _ in range(count)]
    cli("kgtrain train ogb --output runs --steps 5 --hidden_dim 8 --repeats 2")
    assert "against the given negatives" in cli("kgtrain compare runs --data ogb").out
    assert "does not go with" in cli.refusal("kgtrain eval runs/run-1 ogb --eval_percent 0.5")


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"head": Planted()}, "other than plain arrays"),
        ({"note": np.array([{}], object)}, "other than plain arrays"),
        ({"note": {1, 2}}, "other than a dict of plain arrays"),
        ({"head": np.full(50, 7), "head_type": ["drug"] * 50}, "an id that the graph lacks"),
        ({"tail_neg": np.full((50, 3), -1)}, "an id that the graph lacks"),
        ({"tail": np.zeros(49, int)}, "for each of its 50 triples"),
        ({"head_type": ["gene"] * 50}, "a type of"),
    ],
)
def test_anything_but_plain_arrays_of_ids_is_refused(cli, changes, cause):
    torch.save(ogb_folder(Path("ogb"), True)["test"] | changes, "ogb/split/random/test.pt")
    with pytest.raises(KgtrainError, match=f"test.pt: .*{cause}"):
        load_graph("ogb", split="test")
    assert not Path("planted").exists()


@pytest.mark.parametrize("name", ["TransE_l2", "TransR", "PairRE"])
def test_listed_negatives_may_differ_in_number(cli, name):
    settings = settings_for(name)
    tables, triples = random_tables(settings), random_triples(12, 30, 4)
    model, rows, expected = saved_model("model", settings, tables, {"train": triples[:1]}), [], []
    for count, (h, r, t) in enumerate(triples):
        rows.append({"head": f"e{h}", "relation": f"r{r}", "tail": f"e{t}"})
        rows[-1]["head_neg"] = [f"e{k}" for k in range(count)]
        gaps = (scores := oracle.all_scores(settings.model, tables, (h, r, t), "head"))[
            :count
        ] - scores[h]
        expected += [1 + np.sum(gaps > 0) + np.sum(gaps == 0) / 2] * (count > 0)
    Path("own.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    pd.DataFrame(rows).to_parquet("own.parquet")
    for source in (rows, pd.DataFrame(rows), "own.jsonl", "own.parquet"):
        found = model.evaluate(negatives=source)
        assert (found["queries"], found["MR"]) == (11, pytest.approx(np.mean(expected)))
    with pytest.raises(KgtrainError, match="no entity 'stranger'"):
        model.evaluate(negatives=[rows[1] | {"head_neg": ["stranger"]}])
    with pytest.raises(KgtrainError, match="it has 'tail_negs'"):
        model.evaluate(negatives=[rows[1] | {"tail_negs": ["e1"]}])
    with pytest.raises(KgtrainError, match="must be lists of names"):
        model.evaluate(negatives=[rows[1] | {"head_neg": "e1,e2"}])


def test_a_name_that_looks_like_a_date_or_a_number_stays_a_name(tmp_path):
    row = {"head": "2024-01-01", "relation": 3, "tail": "007", "tail_neg": ["2024-01-02"]}
    (path := tmp_path / "own.jsonl").write_text(f"{json.dumps(row)}\r\n\r\n", "utf-8-sig")
    graph = read_negatives(path, "test")
    assert named(graph, "test") == [("2024-01-01", "3", "007")]
    assert graph.entities.take(graph.negatives["test"]["tail"].ids).to_pylist() == ["2024-01-02"]
