"""A newcomer's first mistakes, each of which gets its remedy."""

import json
from pathlib import Path

import pytest

import kgtrain


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("train sample --max_step 5", "the nearest is --steps"),
        ("train sample --dim=5", "the nearest is --hidden_dim"),
        ("train sample --hidden-dim 5", "the nearest is --hidden_dim"),
        ("train sample --save_path a", "the nearest is --output"),
        ("train --dataset sample", "dglke_train"),
        ("train sample --zzz", "--help lists"),
        ("predict run --topK 5", "the nearest is --top"),
    ],
)
def test_an_unknown_flag(cli, line, remedy):
    assert remedy in cli.refusal(f"kgtrain {line}")


def test_a_column_of_notes_that_is_mostly_empty(cli):
    rows = (f"a{k},likes,b{k},{'checked' * (k % 5 == 4)}\n" for k in range(40))
    Path("g.csv").write_text("Who,Link,What,Notes\n" + "".join(rows))
    assert "has 4 columns" in (said := cli.refusal("kgtrain stats g.csv")) and "--columns" in said


def test_a_model_with_no_test_split_and_unknown_keywords(cli):
    Path("g.tsv").write_text("".join(f"a{k % 40}\tr\tb{k // 40}\n" for k in range(4000)))
    model = kgtrain.train("g.tsv", output="run", steps=2, hidden_dim=4, regularization_coef=0.1)
    assert "--split valid" in cli.refusal("kgtrain eval run")
    with pytest.raises(kgtrain.KgtrainError, match="the nearest is top"):
        model.predict("a1", "r", topK=1)
    with pytest.raises(kgtrain.KgtrainError, match="give baselines as false"):
        model.evaluate(no_baselines=True)


def test_the_advice_covers_a_header_that_is_not_recognised(cli):
    rows = (f"a{k},likes,b{k},2026-01-{1 + k % 28:02},c{k % 3}\n" for k in range(40))
    Path("g.csv").write_text("Who,Did,What,When,Shop\n" + "".join(rows))
    assert "by name if this row is a header" in cli.refusal("kgtrain stats g.csv")
    assert "header" not in cli.refusal("kgtrain stats g.csv --no_header")
    found = json.loads(cli("kgtrain stats g.csv --columns Who Did What --json").out)
    assert found["splits"]["train"]["triples"] == 40


def test_advice_that_counts_columns_tells_python_to_count_from_zero(cli):
    rows = [(f"a{k}", "likes", f"b{k}", f"c{k % 3}") for k in range(40)]
    with pytest.raises(kgtrain.KgtrainError, match="--columns 1 2 3") as refusal:
        kgtrain.train(rows, steps=1)
    assert "count from 0" in refusal.value.__notes__[0]
    assert kgtrain.train(rows, steps=1, columns=[0, 1, 2]).relations == ["likes"]
    Path("g.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    assert "Python" not in cli.refusal("kgtrain stats g.csv")
