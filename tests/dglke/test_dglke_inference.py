"""`dglke_predict` and `dglke_emb_sim`."""

import math
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from kgtrain.inference import ranks
from tests import oracle
from tests.support import MODELS, random_tables, saved_model, settings_for

LISTS = {"h": [4, 1, 7], "r": [2, 0, 1], "t": [0, 5, 4], "l": [4, 1, 7]}
RECORDED = {
    "predict_batch_head": "'h_r_*' --data_files head.list rel.list --exec_mode batch_head "
    "--score_func logsigmoid",
    "predict_triplet_wise": "h_r_t --data_files head.list rel.list tail.list "
    "--exec_mode triplet_wise",
    "predict_all": "'*_r_t' --data_files rel.list tail.list --exec_mode all",
    "sim_batch_left": "'l_*' --data_files head.list --exec_mode batch_left --sim_func cosine",
    "sim_all": "l_r --data_files head.list tail.list --exec_mode all --sim_func ext_jaccard",
}


def read(path="result.tsv"):
    header, *rows = (line.split("\t") for line in Path(path).read_text().splitlines())
    return header, [row[:-1] for row in rows], [float(row[-1]) for row in rows]


@pytest.mark.parametrize("name", RECORDED)
def test_outputs_are_those_of_dglke(cli, shared, name):
    runs = shared / "dglke-runs"
    for path in runs.glob("queries/*.list"):
        Path(path.name).write_bytes(path.read_bytes())
    run, entities = runs / "ComplEx_umls_0", runs / "entities.tsv"
    if name.startswith("sim"):
        line = f"dglke_emb_sim --emb_file {run}/umls_ComplEx_entity.npy --mfile {entities}"
    else:
        line = f"dglke_predict --model_path {run} --entity_mfile {entities}"
        line += f" --rel_mfile {runs}/relations.tsv"
    out = cli(f"{line} --raw_data --topK 5 --format {RECORDED[name]}").out
    assert out == "Inference Done\nThe result is saved in result.tsv\n"
    header, rows, scores = read(runs / f"queries/{name}.tsv")
    assert read() == (header, rows, pytest.approx(scores, abs=2e-6))


@pytest.fixture
def lists(cli, monkeypatch):
    monkeypatch.setattr(ranks, "_QUERIES_AT_ONCE", 5)
    for letter, ids in LISTS.items():
        Path(letter).write_text("\n".join(map(str, ids)))  # with no last line break


def assert_best(letters, counts, mode, grouped, score):
    axes = [LISTS.get(letter, range(count)) for letter, count in zip(letters, counts, strict=True)]
    every = [*(zip(*axes, strict=True) if mode.endswith("wise") else product(*axes))]
    groups = (
        [every]
        if grouped is None
        else [[c for c in every if c[grouped] == id] for id in axes[grouped]]
    )
    _, rows, scores = read()
    expected = [s for group in groups for s in sorted(map(score, group), reverse=True)[:4]]
    assert scores == pytest.approx(expected, abs=1e-5)
    rows = [tuple(map(int, row)) for row in rows]
    assert scores == pytest.approx([*map(score, rows)], abs=1e-5)
    assert len({*rows}) == len(rows) and {*rows} <= {*every}


def predict(cli, name, form, mode, function, inverse=False):
    settings = settings_for(name, inverse_relations=inverse)
    tables = random_tables(settings, 9, 3)
    if not Path("model").exists():
        saved_model("model", settings, tables, {})
    rows = {key: torch.tensor(table).double() for key, table in tables.items()}

    def score(triple):
        h, r, t = triple
        if inverse and form in ("*_r_t", "*_*_t"):
            h, r, t = t, r + 3, h
        matrix = rows["projections"][r] if name == "TransR" else None
        ends = rows["entities"]
        value = float(oracle.score(settings.model, ends[h], rows["relations"][r], ends[t], matrix))
        gamma = settings.model.gamma * name.startswith(("Trans", "Rot", "Pair"))
        return value - gamma if function == "none" else -math.log1p(math.exp(-value))

    files = form.replace("*", "").replace("_", " ")
    flags = f"--format '{form}' --data_files {files} --exec_mode {mode} --score_func {function}"
    cli(f"dglke_predict --model model --topK 4 {flags}")
    grouped = {"batch_head": 0, "batch_rel": 1, "batch_tail": 2}.get(mode)
    assert_best(form.split("_"), (9, 3, 9), mode, grouped, score)


@pytest.mark.parametrize("form", ["h_r_t", "h_r_*", "h_*_t", "*_r_t", "h_*_*", "*_r_*", "*_*_t"])
@pytest.mark.parametrize("inverse", [False, True])
def test_every_format_in_every_mode(cli, lists, form, inverse):
    for mode in ("all", "batch_head", "batch_rel", "batch_tail"):
        predict(cli, "ComplEx", form, mode, "none", inverse)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_by_both_functions(cli, lists, name):
    predict(cli, name, "h_r_t", "triplet_wise", "none")
    predict(cli, name, "*_r_t", "batch_rel", "none")
    predict(cli, name, "h_*_*", "all", "logsigmoid")


@pytest.mark.parametrize("measure", ["cosine", "dot", "l1", "l2", "ext_jaccard"])
def test_every_likeness_in_every_format_and_mode(cli, lists, measure):
    np.save("rows.npy", rows := np.random.default_rng(0).normal(size=(9, 5)).astype(np.float32))

    def score(pair):
        return oracle.likeness(measure, *rows[[*pair]].astype(float))

    cases = [*product(["l_r", "l_*", "*_r", "*"], ["all", "batch_left"]), ("l_r", "pairwise")]
    for form, mode in cases:
        files = form.replace("*", "").replace("_", " ")
        flags = f"--format '{form}' --exec_mode {mode}" + f" --data_files {files}" * bool(files)
        cli(f"dglke_emb_sim --emb_file rows.npy --sim_func {measure} --topK 4 {flags}")
        letters = [*form.split("_"), "*"][:2]
        assert_best(letters, (9, 9), mode, 0 if mode == "batch_left" else None, score)


@pytest.mark.parametrize(
    ("flags", "content", "message"),
    [
        ("'h_r_*' --data_files h", "", "takes 2 --data_files, not 1"),
        ("'h_r_*' --data_files h r --exec_mode triplet_wise", "", "one length, not 3, 3, 9"),
        ("'h_*_*' --data_files f", "1\n9\n", "line 2: expected an id from 0 to 8"),
        ("'h_*_*' --data_files f", "e1\n", "add --raw_data"),
        ("'h_*_*' --data_files f --raw_data", "e11\n", "has no 'e11'; the nearest is 'e1'"),
        ("'h_*_*' --data_files f", "\n", "f is empty"),
        ("'h_*_*' --data_files h --raw_data --entity_mfile f", "0\ta\n", "f has 1 names"),
        ("'h_*_*' --data_files f --raw_data --topK 99", "e1\n", "a name has a tab"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_old_result(cli, lists, flags, content, message):
    settings, names = settings_for("DistMult"), [*(f"e{k}" for k in range(8)), "a\tb"]
    saved_model("ckpts", settings, random_tables(settings, 9, 3), {}, names)
    Path("f").write_text(content)
    Path("result.tsv").write_text("old")
    assert message in cli.refusal(f"dglke_predict --format {flags}")
    assert Path("result.tsv").read_text() == "old"


def test_a_folder_without_names_answers_by_ids(cli, lists, shared):
    run = Path("deep/run")
    run.mkdir(parents=True)
    for path in (shared / "dglke-runs/RotatE_umls_0").iterdir():
        (run / path.name).write_bytes(path.read_bytes())
    result = cli(f"dglke_predict --model_path {run} --format 'h_r_*' --data_files h r --gpu 0")
    assert len(read()[1]) == 10 and "--gpu has no effect" in result.err
