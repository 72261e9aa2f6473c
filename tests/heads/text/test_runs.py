"""Training with a retrieval head."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import kgtrain
from kgtrain.config.cost import RunFacts
from kgtrain.config.recipes import resolve
from kgtrain.core.arrays import SharedArray
from kgtrain.data.descriptions import read_texts
from kgtrain.heads.text import network, steps
from kgtrain.heads.text.encoder import Encoder
from kgtrain.heads.text.loss import RetrievalLoss
from kgtrain.heads.text.recipe import TextSettings
from kgtrain.inference.mixtures import fit_mix
from kgtrain.inference.model_folder import load_model
from kgtrain.inference.scope import Scope
from kgtrain.training import workers
from tests import threads
from tests.heads.text.support import tables_in, write_graph
from tests.support import at_call, contents, events, interrupt, metrics_in, saved_settings

ALONE, BOTH = "--objective retrieval", "--objective link retrieval --hidden_dim 16 -rc 0.01"
TUNED = "--fine_tune --warmup_steps 4 --encoder_lr 0.003"


def mrr_of(run):
    return events(run, "evaluated")[-1]["metrics"]["MRR"]


def test_unseen_entities_are_ranked_by_their_texts(cli, train, tmp_path):
    cli(f"{train} {ALONE} --output run --steps 150 --no_valid")
    assert mrr_of("run") > 0.8
    shuffled = write_graph(tmp_path / "shuffled", is_shuffled=True) / "entity_text.tsv"
    cli(f"{train} {ALONE} --output chance --steps 150 --no_valid --entity_text {shuffled}")
    assert mrr_of("chance") < 0.05


@pytest.mark.parametrize(
    "more", ["", "--separate_encoders --encode_chunk_size 50 --encoder_dropout"]
)
def test_fine_tuning_changes_the_encoder_that_the_model_holds(cli, train, encoder, data, more):
    cli(f"{train} {ALONE} --output run --steps 30 {TUNED} {more}")
    folders = [encoder, *sorted(Path("run/model").glob("*encoder"))]
    assert len({(each / "model.safetensors").read_bytes() for each in folders}) == 2 + bool(more)
    texts = dict(line.split("\t") for line in (data / "entity_text.tsv").read_text().splitlines())
    model = kgtrain.load("run").with_entities({"twin": texts["key_3_4"]})
    np.testing.assert_allclose(*model.entity_vectors(["twin", "key_3_4"]), atol=1e-5)
    scores = model.score([(name, "opens", "lock_3_4") for name in ("twin", "key_3_4")])
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        ALONE,
        f"{ALONE} {TUNED} --encoder_dropout --separate_encoders",
        f"{BOTH} {TUNED} --retrieval_interval 2",
    ],
)
def test_a_stopped_run_resumes_to_the_same_bytes_without_its_encoder(cli, train, encoder, flags):
    shutil.copytree(encoder, "own")
    line = f"{train} {flags} --encoder own --steps 24 --eval_interval 10 --no_keep_best"
    cli(f"{line} --output whole")
    with at_call(7, RetrievalLoss, "step", interrupt):
        assert cli.run(f"{line} --output run").status == 143
    assert 0 < events("run", "trained")[0]["steps"] < 24
    cli("kgtrain eval run")
    shutil.rmtree("own")
    cli("kgtrain train --resume run")
    assert contents("run/model") == contents("whole/model")


def test_its_settings_file_repeats_a_run(cli, train, data):
    cli(f"{train} {ALONE} --output run --steps 6")
    again = cli(f"kgtrain train {data} --config run/settings.toml --output again")
    assert "no effect" not in again.err
    assert contents("run/model") == contents("again/model")


@pytest.mark.slow
def test_workers_and_the_ranks_of_torchrun_train_one_model(cli, train):
    line = f"{train} {ALONE} {TUNED} --steps 21 --batch_size 40 --checkpoint_interval 5"
    assert "Encoding the texts" in cli(f"{line} --output workers --num_proc 2").err
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
        "-m",
    ]
    subprocess.run([*launcher, *line.split(), "--output", "ranks"], check=True, timeout=300)
    for name, table in tables_in(Path("workers")).items():
        found = tables_in(Path("ranks"))[name]
        if name == "train_triples":  # which workers keep in the order of their partitions
            found, table = (np.unique(each, axis=0) for each in (found, table))
        np.testing.assert_array_equal(found, table, name)
    assert mrr_of("ranks") == mrr_of("workers")
    assert metrics_in(cli("kgtrain eval ranks --json").out)["MRR"] == mrr_of("ranks")
    cli("kgtrain train --resume ranks --steps 25 --num_proc 1")
    assert events("ranks", "started")[-1]["first"] == 21


@pytest.mark.parametrize("gpus", ["", "--gpu 0 1 --precision float32"])
def test_two_workers_follow_one_process_on_their_joined_batch(cli, train, data, monkeypatch, gpus):
    """With every triple in each round, the joined batch is the same however they are dealt."""
    monkeypatch.setenv("KGTRAIN_CPU_AS_GPU", "1")
    lines = (data / "train.tsv").read_text().splitlines(keepends=True)[200:260]
    Path("few.tsv").write_text("".join(lines))
    line = f"{train.replace(str(data), 'few.tsv')} --entity_text {data}/entity_text.tsv {ALONE}"
    line += " --fine_tune --warmup_steps 0 --no_valid --neg_sample_size 0 --hard_negatives 0 -log 1"
    line += " --head_dropout 0"
    cli(f"{line} --output one --batch_size 60 --steps 12")
    cli(f"{line} --output two --batch_size 30 --steps 24 --num_proc 2 --encode_chunk_size 7 {gpus}")
    one, two = (
        [e["losses"]["loss"] for e in events(run, "interval") if not e["worker"]]
        for run in ("one", "two")
    )
    assert one[-1] < one[0] - 0.2
    assert two == pytest.approx(one, rel=1e-3)


def test_a_heads_weight_scales_its_loss_and_its_steps(cli, train):
    line = f"{train} {BOTH} --steps 4 --no_valid --lr_decay 0 -log 1"
    cli(f"{line} --output a --lr 0.1 --retrieval_lr 0.004 --link_weight 2 --retrieval_weight 0.5")
    cli(f"{line} --output b --lr 0.2 --retrieval_lr 0.002")
    for name, table in tables_in(Path("a")).items():
        np.testing.assert_array_equal(tables_in(Path("b"))[name], table, name)
    losses = events("a", "interval")[-1]["losses"]
    assert losses["loss"] == pytest.approx(2 * losses["link"] + 0.5 * losses["retrieval"])


@pytest.mark.parametrize(("size", "is_linked"), [(0.1, True), (30, False)])
def test_a_refit_keeps_the_mix_that_validation_gave(cli, train, size, is_linked):
    line = f"{train} {BOTH} --steps 60 --retrieval_interval 6 --init_size {size}"
    cli(f"{line} --output first")
    cli(f"{line} --output refit --refit")
    mixes = [tables_in(Path(run))["text_mix"].tolist() for run in ("first", "refit")]
    assert mixes[0] == mixes[1]
    assert (mixes[0][0][0] > 0) == is_linked


def test_a_stop_does_not_wait_for_a_validations_encoding(cli, train, monkeypatch):
    monkeypatch.setattr(steps, "_ENTITIES_AT_ONCE", 100)
    line = f"{train} {ALONE} {TUNED} --steps 6 --eval_interval 3 --no_keep_best"
    cli(f"{line} --output whole")
    encoded, calls = steps.encoded, []

    def noted(*arguments):
        calls.append(bool(events("run", "checkpointed")))
        if len(calls) == 9:  # after the relations, six blocks of entities, and one of validation
            interrupt()
        return encoded(*arguments)

    with patch.object(steps, "encoded", noted):
        assert cli.run(f"{line} --output run").status == 143
    assert calls.index(True) == 9
    cli("kgtrain train --resume run")
    assert contents("run/model") == contents("whole/model")


def test_a_model_that_ranks_by_type_takes_new_entities_with_theirs(cli, train):
    cli(f"{train} {BOTH} --output run --steps 3 --type_separator _ --typed_negatives")
    Path("new.csv").write_text("drug,name,summary\nlock_new,Lock,lock colour1 shape1\n")
    assert "--type_separator" in cli.refusal("kgtrain add run new.csv --output grown")
    cli("kgtrain add run new.csv --output grown --type_separator _")
    rows = kgtrain.load("grown").predict("key_1_1", "opens", top=600)
    assert [row["type"] for row in rows if row["name"] == "lock_new"] == ["lock"]


@pytest.fixture
def more(data):
    """The data with a relation and two entities more, whose names come first in its file."""
    shutil.copytree(data, "more")
    for name, line in {"train": "new_key\tfits\tnew_lock", "entity_text": "new_key\tkey"}.items():
        Path(f"more/{name}.tsv").write_text(f"{line}\n" + (data / f"{name}.tsv").read_text())
    return (
        "kgtrain train more --no_header --init_from run --seed 2 --precision float32 --num_thread 1"
    )


@pytest.mark.parametrize("flags", [f"{ALONE} {TUNED} --separate_encoders", BOTH])
def test_a_model_grows_from_its_own_weights_and_encoders(cli, train, more, flags):
    cli(f"{train} {flags} --output run --steps 30 --no_valid")
    cli(f"{more} --output start --steps 0 --no_valid")
    old, start = kgtrain.load("run"), kgtrain.load("start")
    assert start.entities == [*old.entities, "new_key", "new_lock"]
    triples = [(name, "opens", "lock_3_4") for name in old.entities[:40]]
    for head in saved_settings("run")["objective"]:
        before, now = (kgtrain.load(run, objective=head).score(triples) for run in ("run", "start"))
        np.testing.assert_allclose(now, before, atol=1e-3)
    cli(f"{more} --output grown --steps 30 --no_valid")
    fact = ("new_key", "fits", "new_lock")
    assert kgtrain.load("grown").score(fact) > start.score(fact)


@pytest.mark.parametrize("flags", [ALONE, BOTH])
def test_it_inherits_typed_negatives_only_if_they_were_its_own(cli, train, more, flags):
    cli(f"{train} {flags} --output run --steps 2 --no_valid --type_separator _ --typed_negatives")
    cli(f"{more} {ALONE} --output grown --steps 2 --no_valid --type_separator _")
    assert saved_settings("grown")["typed_negatives"] == (flags == ALONE)


def test_a_head_that_the_earlier_model_lacks_starts_from_noise(cli, train, encoder, more):
    cli(f"{train} {BOTH} --output run --steps 2 --no_valid")
    assert "kgtrain add" in cli.refusal(f"{more} --output frozen --freeze_known")
    assert "cannot change" in cli.refusal(f"{more} --output other --encoder other")
    cli(f"{more} --output link --steps 0 --objective link")
    line = f"{more} --init_from link --output both --steps 0 --encoder {encoder}"
    assert "only a link head" in cli.refusal(f"{line} {ALONE}")
    cli(f"{line} --objective link retrieval")
    rows = [tables_in(Path(run))["entities"] for run in ("run", "link", "both")]
    np.testing.assert_array_equal(rows[0], rows[1][:-2])
    np.testing.assert_array_equal(rows[1], rows[2])


def test_two_heads_on_shards_are_each_as_alone_and_rank_as_whole_tables_do(cli, train, monkeypatch):
    monkeypatch.setattr(workers, "leading", threads.leading)
    line = f"{train} --hidden_dim 16 -rc 0.01 --sharded --num_proc 3 --steps 60 --no_keep_best"
    cli(f"{line} --output link")
    cli(f"{line} --objective link retrieval --output both --retrieval_interval 2")
    np.testing.assert_array_equal(*(tables_in(Path(run))["entities"] for run in ("link", "both")))
    assert metrics_in(cli("kgtrain eval both --json").out)["MRR"] == pytest.approx(mrr_of("both"))
    model = load_model(Path("both"))
    heads, has_row = model.scorer().components, model.arrays["text_has_row"][:, 0] > 0
    mix = fit_mix(lambda _: heads, has_row, model.graph.splits, Scope(), lambda: None)
    assert model.arrays["text_mix"][0] == pytest.approx(mix, abs=1e-4)


def test_a_head_beside_overlapped_shards_is_as_beside_those_in_step(cli, train, more, monkeypatch):
    cli(f"{train} {BOTH} --output run --steps 2 --no_valid")
    monkeypatch.setattr(workers, "leading", threads.leading)
    line = f"{more} --sharded --num_proc 2 --steps 21 --retrieval_interval 3 --eval_interval 4"
    cli(f"{line} --output in_step --no_keep_best")
    cli(f"{line} --output overlapped --no_keep_best --async_update")
    one, other = (tables_in(Path(run)) for run in ("in_step", "overlapped"))
    np.testing.assert_array_equal(one["text_entities"], other["text_entities"])
    assert not np.array_equal(one["entities"], other["entities"])
    found = metrics_in(cli("kgtrain eval overlapped --json").out)
    assert found["MRR"] == pytest.approx(mrr_of("overlapped"))


def test_a_gpu_encodes_in_chunks_only_if_its_memory_is_short():
    def chunk(gigabytes, **flags):
        arrays = {"sizes": np.array([384, 11_000_000]), "entity_tokens": np.ones((1, 40))}
        inputs = {name: SharedArray.copy_of(each) for name, each in arrays.items()}
        facts = RunFacts(40_000, 10, 10**5, inputs=inputs, gpu_memory=gigabytes * 10**9)
        plan = resolve("auto", {"objective": ["retrieval"], "gpu": [0], **flags}, facts)
        return plan.settings.of(TextSettings).encode_chunk_size

    assert (chunk(80), chunk(16), chunk(80, num_proc=4, batch_size=1024)) == (0, 256, 256)


def test_a_gpu_has_fused_attention_and_the_same_features(cli, train, monkeypatch):
    made, of = [], Encoder.of
    monkeypatch.setenv("KGTRAIN_CPU_AS_GPU", "1")
    monkeypatch.setattr(Encoder, "of", lambda *a, **k: made.append(of(*a, **k)) or made[-1])
    line = f"{train} {ALONE} --no_fine_tune --steps 1 --no_valid --no_test --precision float32"
    for run, flags, kind in ("cpu", "", "eager"), ("gpu", "--gpu 0", "sdpa"):
        cli(f"{line} --output {run} {flags}")
        assert made[-1].model.config._attn_implementation == kind
    cpu, gpu = (tables_in(Path(run))[network.ANCHORS] for run in ("cpu", "gpu"))
    assert gpu == pytest.approx(cpu, abs=1e-4)


def test_long_texts_are_encoded_in_chunks_where_short_ones_are_not():
    def chunk(tokens):
        arrays = {"sizes": np.array([384, 11_000_000]), "entity_tokens": np.ones((1, tokens))}
        facts = RunFacts(
            memory=2**33, inputs={k: SharedArray.copy_of(a) for k, a in arrays.items()}
        )
        plan = resolve("auto", {"objective": ["retrieval"], "fine_tune": True}, facts)
        return plan.settings.of(TextSettings)

    assert (chunk(20).encode_chunk_size, chunk(200).encode_chunk_size) == (0, 64)


@pytest.mark.parametrize(
    "header", ["", "id,text", "drug,Summary", "relation,description", "id,label", "name,abstract"]
)
def test_a_header_of_texts_is_no_row(tmp_path, header):
    (tmp_path / "texts.csv").write_text(f'{header}\n007,"a, b"\n')
    assert [each.to_pylist() for each in read_texts(tmp_path / "texts.csv", None)] == [
        ["007"],
        ["a, b"],
    ]


@pytest.mark.parametrize("flags", [f"{ALONE} {TUNED}", f"{BOTH} --no_fine_tune"])
def test_a_device_trains_and_ranks_as_the_cpu_does(cli, train, monkeypatch, flags):
    import torch

    if not torch.cuda.is_available():
        monkeypatch.setenv("KGTRAIN_CPU_AS_GPU", "1")
    cli(f"{train} {flags} --output run --steps 40 --batch_size 100 --gpu 0")
    assert metrics_in(cli("kgtrain eval run --json").out)["MRR"] == pytest.approx(
        mrr_of("run"), abs=0.01
    )
    assert tables_in(Path("run"))["text_scale"] != np.log(np.float32(20))


def test_odd_texts_train_and_unknown_names_are_reported(cli, train):
    rows = [
        "id,name,description",
        "key_0_0,a,",
        'key_0_1,b,"鍵, ""🔑""\nkey"',
        f"key_0_2,c,{'lock ' * 50000}",
        "nobody,d,key",
    ]
    Path("texts.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    err = cli(f"{train} {ALONE} --output run --steps 2 {TUNED} --entity_text texts.csv").err
    assert "1 texts are for entities that no triple has, such as 'nobody'" in err
    assert "510 entities have no text" in err
    assert "1 entities' texts fill --max_tokens" in err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{ALONE} --max_tokens 100", "78 tokens at most"),
        (f"{ALONE} --entity_text twice.tsv", "two texts"),
        (f"{ALONE} --relation_text other.tsv", "names none of the graph's relations"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(cli, train, flags, words):
    Path("twice.tsv").write_text("key_0_0\tkey\nkey_0_0\tlock\n")
    Path("other.tsv").write_text("key_0_0\tkey\n")
    assert words in cli.refusal(f"{train} {flags} --output run")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("objective", "flag"),
    [
        ("link", "--fine_tune"),
        ("link", "--entity_text texts.tsv"),
        ("retrieval", "--hidden_dim 8"),
        ("retrieval", "--recipe dglke"),
        ("retrieval", "--retrieval_lr 1"),
        ("retrieval", "--encode_chunk_size 8"),
    ],
)
def test_a_flag_of_another_head_gets_a_note(cli, train, objective, flag):
    err = cli(f"{train} --objective {objective} {flag} --dry_run").err
    assert f"{flag.split()[0]} has no effect without" in err


def test_the_default_encoder_knows_what_words_mean(tmp_path):
    try:
        Encoder.named(TextSettings().encoder)
    except kgtrain.KgtrainError as error:
        pytest.skip(str(error))
    capitals = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"}
    triples = [(country, "capital", city) for country, city in capitals.items()]
    model = kgtrain.train(triples, objective="retrieval", steps=5, progress=False)
    model = model.with_entities(
        {"Q1": "Rome, a city on the Tiber", "Q2": "Oslo, a city on a fjord"}
    )
    for text, city in [("Italy", "Q1"), ("Norway", "Q2")]:
        rows = model.predict(head_text=text, relation="capital", candidates=["Q1", "Q2"])
        assert rows[0]["name"] == city
    model.save(tmp_path / "model")
    assert json.loads((tmp_path / "model/encoder/config.json").read_text())["hidden_size"] == 384
