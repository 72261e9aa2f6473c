"""`kgtrain predict` and `similar`, against rankings by brute force."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

import kgtrain
from kgtrain.core.arrays import SIDE_OF
from kgtrain.inference import mixtures
from kgtrain.kernels import scan
from tests import oracle
from tests.support import (
    MODELS,
    change_table,
    random_tables,
    random_triples,
    saved_model,
    settings_for,
)

ENTITIES, RELATIONS = 60, 4
PARTS = "head", "relation", "tail"


class Made:
    """A model of random rows. Its last entity has no facts."""

    def __init__(self, name="ComplEx", folder="model", seed=0, **values):
        self.settings = settings_for(name, **values)
        self.tables = random_tables(self.settings, ENTITIES, RELATIONS, seed)
        triples = random_triples(1500, ENTITIES - 1, RELATIONS)
        splits = {"train": triples[:1200], "valid": triples[1200:1400], "test": triples[1400:]}
        self.splits = {name: {*map(tuple, part.tolist())} for name, part in splits.items()}
        self.facts = {*map(tuple, triples.tolist())}
        types = ["even", "odd"] * (ENTITIES // 2)
        self.model = saved_model(folder, self.settings, self.tables, splits, types=types)

    def score(self, triple, column):
        model, (h, r, t) = self.settings.model, triple
        rows = {name: torch.tensor(table).double() for name, table in self.tables.items()}

        def one(h, r, t):
            matrix = rows["projections"][r] if "projections" in rows else None
            ends = rows["entities"]
            return float(oracle.score(model, ends[h], rows["relations"][r], ends[t], matrix))

        as_tail = one(h, r, t)
        as_head = one(t, r + RELATIONS, h) if model.inverse_relations else as_tail
        return [as_head, (as_head + as_tail) / 2, as_tail][column]

    def ranking(self, parts, keeps=lambda answer: True, include_known=False):
        """(score, triple) of each candidate's best query."""
        column, best = parts.index(None), []
        for answer in filter(keeps, range(RELATIONS if column == 1 else ENTITIES)):
            triples = [*product(*([answer] if ids is None else ids for ids in parts))]
            if include_known or self.facts.isdisjoint(triples):
                best.append(max((self.score(triple, column), triple) for triple in triples))
        return sorted(best, key=lambda each: (-round(each[0], 9), each[1][column]))


def names(parts):
    return {
        part: ids and [f"{letter}{id}" for id in ids]
        for part, letter, ids in zip(PARTS, "ere", parts, strict=True)
    }


def ids(row):
    return tuple(int(row[part][1:]) for part in PARTS)


def assert_ranking(rows, expected):
    assert [*map(ids, rows)] == [triple for _, triple in expected]
    assert [row["score"] for row in rows] == pytest.approx([s for s, _ in expected], abs=1e-5)
    assert [row["rank"] for row in rows] == [*range(1, len(rows) + 1)]


def table(out):
    header, *rows = (line.split("\t") for line in out.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_predictions_are_those_of_brute_force(cli, monkeypatch, name, inverse):
    made = Made(name, inverse_relations=inverse)
    monkeypatch.setattr(mixtures, "_QUERIES_AT_ONCE", 3)
    for parts in [
        *([[3], [1], None], [None, [2], [5]], [[3], None, [5]]),
        *([[3, 4], [0, 1, 2], None], [None, [1, 3], [7, 8]], [[1, 2], None, [9]]),
    ]:
        assert_ranking(made.model.predict(**names(parts)), made.ranking(parts)[:10])
        rows = made.model.predict(**names(parts), top=100, include_known=True)
        assert_ranking(rows, made.ranking(parts, include_known=True))
    triples = [(1, 2, 3), min(made.splits["train"])]
    rows = made.model.predict(queries=[(f"e{h}", f"r{r}", f"e{t}") for h, r, t in triples])
    assert [r["score"] for r in rows] == pytest.approx(
        [made.score(t, 1) for t in triples], abs=1e-5
    )
    higher = [s for s, _ in made.ranking([[1], [2], None]) if s > made.score((1, 2, 3), 2)]
    assert rows[0]["rank"] == 1 + len(higher)
    assert (rows[1]["known"], rows[1]["probability"]) == ("train", None)


@pytest.mark.parametrize("name", ["TransE_l1", "RotatE", "TransR"])
def test_the_kernels_of_large_scans_give_the_same(cli, monkeypatch, name):
    monkeypatch.setattr(scan, "_WORTH_A_KERNEL", 0)
    made, parts = Made(name), [[3, 4], [1, 2], None]
    assert_ranking(made.model.predict(**names(parts)), made.ranking(parts)[:10])


def test_a_score_function_of_ones_own_predicts(cli):
    def product_score(h, r, t):
        return (h * r * t.square()).sum(-1)

    facts = [(f"e{h}", f"r{r}", f"e{t}") for h, r, t in random_triples(200, 20, 2).tolist()]
    model = kgtrain.train(facts, score=product_score, steps=3, output="own", progress=False)
    rows = model.predict(relation="r1", tail="e3", top=20, include_known=True)
    vectors = model.entity_vectors(), model.relation_vectors("r1"), model.entity_vectors("e3")
    expected = product_score(*map(torch.tensor, vectors)).numpy()
    assert [row["name"] for row in rows] == [model.entities[k] for k in np.argsort(-expected)]
    assert "score=" in cli.refusal("kgtrain predict own --head e1 --relation r1")


def test_a_row_has_its_evidence(cli):
    made = Made()
    rows = made.model.predict("e3", "r1", top=100, include_known=True)
    train = np.load("model/train_triples.npy")
    for row in rows:
        answer = ids(row)[2]
        assert row["degree"] == np.sum(train[:, ::2] == answer)
        assert row["untrained"] == (answer == ENTITIES - 1)
        assert row["known"] == next((s for s, own in made.splits.items() if ids(row) in own), "")
        assert (row["probability"] is None) == bool(row["known"])
    assert "can only guess" in cli("kgtrain predict model --head e59 --relation r1").err


def test_a_triple_has_one_probability_however_it_is_asked_for(cli):
    model = Made().model
    plain = {row["name"]: row["probability"] for row in model.predict("e3", "r1", top=100)}
    for rows in [
        model.predict("e3", "r1", type="odd"),
        model.predict("e3", "r1", [*plain][:5]),
        [row for row in model.predict(["e3", "e4"], "r1", top=30) if row["head"] == "e3"],
    ]:
        assert rows and all(row["probability"] == plain[row["name"]] for row in rows)


def test_candidates_are_held_to_a_list_and_a_type(cli):
    made, parts = Made(), [[3], [1], None]
    Path("list.csv").write_text('\ufeffname,note\r\n"e1",x\r\n e2 \r\n\r\ne3\r\ne5\r\ne7\r\ne1\r\n')
    result = cli("kgtrain predict model --head e3 --relation r1 --candidates list.csv --type odd")
    expected = made.ranking(parts, lambda answer: answer in (1, 3, 5, 7))
    assert [*map(ids, table(result.out))] == [triple for _, triple in expected]
    assert "lacks 1 of the names of --candidates, such as 'name'" in result.err
    rows = made.model.predict("e3", tail="e5", candidates=["r0", "r2"], include_known=True)
    assert {row["name"] for row in rows} == {"r0", "r2"}
    known = [f"e{t}" for h, r, t in made.facts if (h, r) == (3, 1)]
    assert made.model.predict("e3", "r1", candidates=known, explain=True) == []


def test_a_model_that_was_ranked_by_type_answers_by_type(cli):
    facts = [(f"a::{k}", "r", f"b::{k % 7}") for k in range(40)]
    model = kgtrain.train(facts, type_separator="::", typed_negatives=True, steps=2, progress=False)
    assert [row["type"] for row in model.predict("a::1", "r", top=50)] == ["b"] * 6
    assert len(model.predict("a::1", "r", top=50, type="a")) == 39


def ensemble_ranks(models):
    """Of the test split, by the product of each model's ranks among what it was not trained on."""
    ranks, (train, _, test) = [], models[0].splits.values()
    for triple, column in product(test - train, (0, 2)):
        triples = [(*triple[:column], c, *triple[column + 1 :]) for c in range(ENTITIES)]
        is_new = np.array([each not in train for each in triples])
        scores = [
            oracle.all_scores(m.settings.model, m.tables, triple, SIDE_OF[column]) for m in models
        ]
        products = np.prod([1 + (own[is_new] > own[:, None]).sum(1) for own in scores], axis=0)
        competes = np.array([each not in models[0].facts for each in triples])
        ranks.append(1 + np.sum(products[competes] <= products[triple[column]]))
    return np.array(ranks)


def test_several_models_are_ranked_together_by_name(cli):
    first, second, parts = Made(), Made("TransE_l2", "other", seed=1), [None, [1, 2], [5]]
    order = np.random.default_rng(0).permutation(ENTITIES)
    splits = {split: np.load(f"other/{split}_triples.npy") for split in second.splits}
    for triples in splits.values():
        triples[:, ::2] = np.argsort(order)[triples[:, ::2]]
    tables = second.tables | {"entities": second.tables["entities"][order]}
    saved_model("shuffled", second.settings, tables, splits, [f"e{id}" for id in order])
    line = "kgtrain predict model shuffled --relation r1 r2 --tail e5 --json"
    rows = json.loads(cli(line).out)
    orders = [[triple[0] for _, triple in made.ranking(parts)] for made in (first, second)]
    ranks = {head: [1 + order.index(head) for order in orders] for head in orders[0]}
    expected = sorted(ranks, key=lambda head: (np.prod(ranks[head]), head))[:10]
    found = [(row["name"], [row["best_rank"], row["worst_rank"]]) for row in rows]
    assert found == [(f"e{head}", sorted(ranks[head])) for head in expected]
    assert rows == first.model.predict(**names(parts), together_with=[second.model])
    found = json.loads(cli("kgtrain eval model --together_with shuffled --json").out)
    assert found["MRR"] == pytest.approx(np.mean(1 / ensemble_ranks([first, second])))
    assert found == first.model.evaluate(together_with=second.model)
    saved_model("unrelated", second.settings, tables, splits, [f"x{id}" for id in order])
    assert "not of one graph" in cli.refusal(line.replace("shuffled", "unrelated"))


@pytest.mark.parametrize(
    "content",
    [
        "e3\tr1\t?\n\tr2\te5\ne3\t?\te5\ne1\tr2\te3\n",
        "\ufeffMy queries\r\ntail;note;Relation;head\r\n;x;r1;e3\r\n\r\ne5;;r2;?\r\n"
        "e5;;;e3\r\ne3;;r2;e1",
        '"e3","r1",\n?,r2,e5\n e3 ,?,e5,,\ne1,r2,e3\n',
    ],
)
def test_a_file_of_queries_gives_what_each_does_alone(cli, content):
    model = Made().model
    Path("queries.txt").write_bytes(content.encode())
    alone = [["e3", "r1", None], [None, "r2", "e5"], ["e3", None, "e5"], ["e1", "r2", "e3"]]
    expected = [r | {"query": k + 1} for k, q in enumerate(alone) for r in model.predict(*q)]
    assert json.loads(cli("kgtrain predict model --queries queries.txt --json").out) == expected
    assert model.predict(queries=alone) == expected


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        ("--head e3", "", "two or three of"),
        ("--head E33 --relation r1", "", "no entity 'E33'; the nearest are 'e33'"),
        ("--head e3 --relation r1 --top 0", "", "--top must be"),
        ("--head e3 --relation r1 --type od", "", "no type 'od'; the nearest is 'odd'"),
        ("--head e3 --tail e1 --type odd", "", "--type is for entities"),
        ("--head e3 --relation r1 --candidates f", "x\ny\n", "none of the names"),
        ("--head e3 --relation r1 --candidates f", "\n", "has no names"),
        ("--head e3 --queries f", "e3\tr1\t?\n", "not both"),
        ("--queries f", "e3\tr1\n", "give --columns"),
        ("--queries f", "drug,relation,tail\ne3,r1,e4\n", "give --columns"),
        ("--queries f --columns a b ?", "a,c\ne3,r1\n", "no column is called 'b'"),
        ("--queries f --columns 1 2 4", "e3,r1,e4\n", "give --columns"),
        ("--head e3 --relation r1 --data f", "E3,r1,E4\nE4,r1,E3\n", "lacks a name of every"),
        ("--queries f", "e3\tr1\t?\ne3\t?\t?\n", "line 2: only one part"),
        ("--queries f", "e3\tr1\t?\nnone\tr1\t?\n", "line 2: the model has no entity 'none'"),
        ("--queries f", "Item,Link,Other item\ne3,r1,?\n", "If this row is a header, add --header"),
        ("--queries f", "none\tr1\t?\n", "line 1: the model has no entity 'none'"),
        ("--queries f", "head,relation\n", "holds no queries"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(cli, flags, content, message):
    Made()
    Path("f").write_text(content)
    assert message in cli.refusal(f"kgtrain predict model {flags}")


def test_columns_of_queries_are_named_and_answers_can_be_asked_again(cli):
    model = Made().model
    expected = model.predict(None, "r1", "e3")
    Path("f.csv").write_text("disease;why;effect\ne3;x;r1\n")
    for flags in ("--columns ? effect disease", "--columns ? 3 1 --header"):
        result = cli(f"kgtrain predict model --queries f.csv --json {flags}")
        assert json.loads(result.out) == expected
        assert "line 2 is read as head '?', relation 'r1', tail 'e3'" in result.err
    Path("again.tsv").write_text(cli("kgtrain predict model --relation r1 --tail e3").out)
    assert [*map(ids, model.predict(queries="again.tsv"))] == [*map(ids, expected)]
    Path("list.csv").write_text("name;why\ne1;a, b\ne2;c\n")
    assert {row["name"] for row in model.similar("e3", candidates="list.csv")} == {"e1", "e2"}


def test_a_reversed_fact_is_marked_and_may_count_as_known(cli):
    made = Made()
    rows = made.model.predict("e3", "r1", top=100)
    marked = {row["name"] for row in rows if row["known_reversed"]}
    assert marked == {row["name"] for row in rows if ids(row)[::-1] in made.facts} != set()
    kept = [(r["name"], r["probability"]) for r in rows if r["name"] not in {*marked, "e3"}]
    both_ways = made.model.predict("e3", "r1", top=100, symmetric=True)
    assert [(row["name"], row["probability"]) for row in both_ways] == kept


def test_an_entity_answers_its_own_question_only_where_the_relation_has_a_loop(cli):
    settings, triples = settings_for("TransE_l2"), random_triples(9000, 1000, 2)
    tables, triples = random_tables(settings, 1000, 2), triples[triples[:, 0] != triples[:, 2]]
    tables["relations"][:] = 0  # so nothing is nearer to a query than its own entity
    splits = {"train": triples[200:], "valid": triples[:200], "test": np.int32([[9, 1, 9]])}
    (model := saved_model("model", settings, tables, splits)).build_index()
    for more in [{}, {"exact": True}, {"candidates": ["e3", "e4"]}, {"together_with": model}]:
        for relation, has_loop in {"r0": False, "r1": True}.items():
            for parts in [("e3", relation, None), (None, relation, "e3")]:
                names = [row["name"] for row in model.predict(*parts, **more)]
                assert names[0] == "e3" if has_loop else "e3" not in names
    pooled = model.predict(["e3", "e4"], "r0", candidates=["e3", "e4"])
    assert {(row["head"], row["tail"]) for row in pooled} == {("e3", "e4"), ("e4", "e3")}
    (best,) = model.predict("e3", "r0", top=1, exact=True)
    (judged,) = model.predict("e3", "r0", best["name"])
    assert (judged["rank"], judged["probability"]) == (1, best["probability"])
    assert model.evaluate(split="valid", eval_relations="r0")["HITS@1"] == 0  # there it competes


def test_a_doubtful_question_or_file_gets_a_note(cli):
    settings = settings_for("DistMult")
    splits = {"train": np.int32([[0, 0, 1], [0, 1, 1]]), "valid": np.int32([[2, 0, 1]])}
    saved_model("model", settings, random_tables(settings, 3, 2), splits, types=[*"aba"])
    line = "kgtrain predict model --head e0 --relation r0"
    assert not any(word in cli(line).err for word in ("swapped", "rough", "lacks"))
    assert "swapped" in cli(line.replace("e0", "e1")).err
    assert "'r1', so its probabilities are rough" in cli(line + " r1").err
    Path("more.tsv").write_text("e0\tr0\te2\ne0\tr0\tstranger\n")
    result = cli(line + " --data more.tsv")
    assert "1 triples of --data" in result.err and not table(result.out)
    assert [row["name"] for row in table(cli(line).out)] == ["e2"]
    Path("model/calibration.json").write_text("{")
    assert "without its calibration" in cli(line).err


def test_a_near_spelling_is_found_among_many_names_and_by_label(cli):
    settings, count = settings_for("DistMult", hidden_dim=2), 70_000
    labels = [""] * (count - 1) + ["Acetylsalicylic acid"]
    splits = {"train": random_triples(9, 9, 1)}
    tables = random_tables(settings, count, 1)
    model = saved_model("model", settings, tables, splits, labels=labels)
    for typed in ("acetylsalicilic acid", "E69999"):
        with pytest.raises(kgtrain.KgtrainError, match=r"the nearest \w+ 'e69999' \('Acetyls"):
            model.predict(typed, "r0")


def test_data_gives_the_facts_of_a_model_that_keeps_none(cli):
    made = Made()
    saved_model("bare", made.settings, made.tables, {})
    line = "kgtrain predict bare --head e3 --relation r1 --json"
    assert "known facts stay in" in cli(line).err
    assert "--data" in cli.refusal(line + " --explain")
    Path("data").mkdir()
    for split in made.splits:
        lines = (f"e{h}\tr{r}\te{t}\n" for h, r, t in np.load(f"model/{split}_triples.npy"))
        Path(f"data/{split}.tsv").write_text("".join(lines))
    expected = [row | {"type": ""} for row in made.model.predict("e3", "r1", explain=True)]
    assert json.loads(cli(line + " --data data --explain").out) == expected
    assert not Path("bare/calibration.json").exists()


def test_each_output_keeps_odd_names_as_text(cli, monkeypatch):
    settings, odd = settings_for("DistMult"), ["=1+1", "a\tb", "\x1b[2J", "-7", "日本\\n"]
    splits = {"train": np.array([[0, 0, 1], [1, 0, 2], [2, 0, 2]], np.int32)}
    saved_model("model", settings, random_tables(settings, 5, 1), splits, odd)
    line = "kgtrain predict model --head =1+1 --relation r0 --include_known --explain"
    assert {row["name"] for row in json.loads(cli(line + " --json").out)} == {*odd}
    rows = {row["name"]: row for row in table(cli(line).out)}
    assert {*rows} == {"\\=1+1", "a\\tb", "\x1b[2J", "-7", "日本\\\\n"}
    assert rows["\x1b[2J"]["paths"] == "\\=1+1 -[r0]-> a\\tb -[r0]-> \x1b[2J"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    out = cli(line).out
    assert "\x1b" not in out and "\t" not in out
    assert "known (train)" in out and "no training facts" in out


def test_a_command_needs_no_pytorch_and_ends_quietly_under_head(cli):
    Made()
    Path("queries.tsv").write_text("e3\tr1\t?\n" * 500)
    command = [sys.executable, "-X", "importtime", "-m", "kgtrain", "predict", "model"]
    with open("err", "w") as err:
        streams = {"stdout": subprocess.PIPE, "stderr": err}
        with subprocess.Popen([*command, "--queries", "queries.tsv"], **streams) as process:
            assert process.stdout.readline().startswith(b"query\trank")
            process.stdout.close()
    text = Path("err").read_text()
    assert process.returncode == 141 and "numpy" in text
    assert not any(word in text for word in ("Traceback", "Exception", " torch\n", " numba\n"))


@pytest.mark.parametrize("measure", ["cosine", "dot", "l1", "l2", "ext_jaccard"])
def test_similar_is_brute_force(cli, measure):
    made = Made(inverse_relations=True)
    rows = made.tables["entities"].astype(float)
    expected = [oracle.likeness(measure, rows[7], row) for row in rows]
    order = [id for id in np.argsort(expected)[::-1] if id != 7]
    found = json.loads(cli(f"kgtrain similar model e7 --measure {measure} --json").out)
    assert [row["name"] for row in found] == [f"e{id}" for id in order[:10]]
    assert [r["score"] for r in found] == pytest.approx([expected[id] for id in order[:10]], 1e-5)
    typed = made.model.similar("e7", measure=measure, type="odd", top=3)
    assert [row["name"] for row in typed] == [f"e{id}" for id in order if id % 2][:3]
    others = made.model.similar("r1", measure=measure, relations=True)
    assert sorted(row["name"] for row in others) == ["r0", "r2", "r3"]


@pytest.mark.parametrize("name", ["ComplEx", "TransE_l2"])
def test_an_index_finds_nearly_all_and_scores_them_exactly(cli, name):
    settings = settings_for(name)
    tables, splits = random_tables(settings, 5000), {"train": random_triples(9000, 5000, 4)}
    saved_model("model", settings, tables, splits)
    recalls = [float(line.split()[-1]) for line in cli("kgtrain index model").out.splitlines()]
    assert len(recalls) == 2 and min(recalls) > 0.93
    model, queries = kgtrain.load("model"), [(f"e{k}", "r1", "?") for k in range(40)]
    for ask in [
        lambda exact: model.predict(queries=queries, exact=exact),
        lambda exact: [r | {"query": q} for q in queries for r in model.similar(q[0], exact=exact)],
    ]:
        near, exact = ({(r["query"], r["name"], r["score"]) for r in ask(e)} for e in (False, True))
        assert len(near) == len(exact) == 400 and 360 < len(near & exact) < 400
    line = "kgtrain predict model --head e3 --relation r1"
    assert "by an index" in cli(line).err and "index" not in cli(line + " --exact").err
    Path("model/predict.faiss").write_bytes(Path("model/predict.faiss").read_bytes()[:-1])
    assert "damaged" in (result := cli(line)).err and result.out == cli(line + " --exact").out
    change_table("model", "entities", -tables["entities"])
    assert "another model's" in cli("kgtrain similar model e3").err


def test_an_index_needs_a_folder_and_faiss(cli, monkeypatch):
    with pytest.raises(kgtrain.KgtrainError, match="save the model"):
        kgtrain.train("sample", steps=1, valid=False, progress=False).build_index()
    Made()
    assert "1,000 entities or more" in cli.refusal("kgtrain index model")
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert "pip install faiss-cpu" in cli.refusal("kgtrain index model")
