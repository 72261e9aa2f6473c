"""What a person sees of `kgtrain train`, on a terminal of 80 columns."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import kgtrain
from kgtrain.cli.commands import COMMANDS
from kgtrain.cli.train import SAMPLE_FACT
from kgtrain.data.sample import sample_graph
from tests.commands import ROOT
from tests.examples import PAGES, blocks, screen, unprinted
from tests.support import events, named, printed_metrics, random_triples, write_splits

RERANKS = True
QUICK = "--hidden_dim 16 --steps 40 --seed 0"


def suggested(err):
    return shlex.join(shlex.split(err[err.index("  kgtrain predict") :].replace("\\\n", "")))


@pytest.mark.skipif(sys.platform == "win32", reason="it has no pseudo-terminals")
def test_the_sample_takes_twenty_lines_and_its_next_command_works(cli):
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    command, shown = [sys.executable, "-m", "kgtrain", "train", "sample"], b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        try:
            while block := os.read(ours, 4096):
                shown += block
        except OSError:  # which is how Linux says that the other end is closed
            pass
    os.close(ours)
    lines = screen(shown.decode())
    assert process.returncode == 0 and len(lines) <= 20, lines
    assert max(map(len, re.split("[\r\n]", shown.decode()))) <= 80  # the bar too
    assert lines[0].startswith("1,442 entities") and lines[1].startswith("Plan: ComplEx")
    assert re.search(r"Training +\d+%.*left, loss \d", shown.decode())

    rows = {own[0]: own[1] for line in lines if len(own := re.split(r"  +", line)) == 6}
    found = json.loads(cli("kgtrain eval runs/sample --json").out)
    assert rows["Test split"] == "MRR" and rows["model"] == f"{found['MRR']:.4f}"
    for name, own in found["baselines"].items():
        assert rows[f"{name.replace('_', ' ')} baseline"] == f"{own['MRR']:.4f}"
    ((_, example), *_) = (each for each in blocks(PAGES[ROOT / "README.md"]) if "Plan:" in each[1])
    assert not unprinted(example, "\n".join(lines), 0.1)
    assert events("runs/sample", "interval")[0]["phases"]["forward"] > 0

    (row,) = json.loads(cli(suggested("\n".join(lines)), "--json").out)
    assert (row["rank"], row["known"]) == (1, "test") and row["rules"]
    assert SAMPLE_FACT in named(sample_graph(), "test")


@pytest.mark.parametrize("flag", ["--verbose", "--log_interval 20"])
def test_details_come_on_request(terminal, flag):
    details = "The recipe chose --model_name ComplEx", "triples/s", "(sample ", "  validation  MRR"
    brief = terminal(f"kgtrain train sample {QUICK}")
    assert not brief.out and not any(each in brief.err for each in details)
    whole = terminal(f"kgtrain train sample {QUICK} {flag}").err
    assert all(each in whole for each in details) and "frequency baseline" in whole


def test_a_log_keeps_the_details_and_a_program_gets_the_metrics(cli):
    result = cli(f"kgtrain train sample {QUICK}")
    assert "triples/s" in result.err and not re.search("[\r\x1b]", result.err)
    assert printed_metrics(result.out) == printed_metrics(cli("kgtrain eval runs/sample").out)


def test_python_is_brief_too(terminal, capsys):
    kgtrain.train("sample", steps=40, hidden_dim=16)
    brief = capsys.readouterr().err
    assert "frequency baseline" in brief and "triples/s" not in brief and "/kgtrain-" not in brief
    kgtrain.train("sample", steps=40, hidden_dim=16, verbose=True)
    assert "triples/s" in capsys.readouterr().err


def test_a_loss_to_a_baseline_stands_out_with_advice(terminal):
    err = terminal(f"kgtrain train sample {QUICK}").err
    (note,) = re.findall(r"\x1b\[1;31m\n(.*)\x1b\[0m", err, re.S)
    assert "loses to the shared-neighbour vote" in note and "kgtrain stats" in note
    assert max(map(len, screen(err))) <= 80


def test_a_run_without_output_gets_a_new_folder(cli):
    facts = [f"-{k} x,o'clock,$({k % 9})\n" for k in range(50)]
    Path("my data.v2.csv").write_text("head,relation,tail\n" + "".join(facts))
    for folder in ("mydata", "mydata-2"):
        err = cli(f"kgtrain train 'my data.v2.csv' {QUICK}").err
        assert f"its model is in {Path('runs', folder)}." in err
    row, *_ = json.loads(cli(suggested(err), "--json").out)
    assert row["relation"] == "o'clock" and row["head"].startswith("-")
    assert "needs --output" in cli.refusal("kgtrain train sample --overwrite")


def test_the_bare_command_lists_every_command_by_task(cli):
    out = cli("kgtrain").out
    listed = re.findall(r"^  (\w+)  +\w", out, re.M)
    assert sorted(listed) == sorted({name.split()[0] for name in COMMANDS})
    assert "Train a model:" in out and max(map(len, out.splitlines())) <= 80
    assert "build" in cli("kgtrain memory").out


RERANKED = "--hidden_dim 8 --steps 100 -rc 0.01 --seed 0"


def test_a_refit_says_which_model_a_figure_is_of(terminal):
    err = terminal(f"kgtrain train sample {RERANKED} --refit").err
    assert err.index("Test split") < err.index("Validation before refit") and "loses" not in err
    fitted, _ = events("runs/sample", "reranked")
    assert f"raises the MRR from {fitted['before']:.3f} to {fitted['after']:.3f}." in err


def test_a_validation_that_decides_nothing_is_shown_too(terminal):
    flags = "--no_test --no_keep_best --patience 0 --eval_interval 20"
    err = terminal(f"kgtrain train sample {QUICK} {flags}").err
    last = events("runs/sample", "evaluated")[-1]["metrics"]["MRR"]
    assert re.search(f"Last validation.*\nmodel +{last:.4f}", err)


def test_a_resumed_run_of_dglke_gets_a_summary(terminal):
    write_splits(Path("g"), **{s: random_triples(99, 20, 2, len(s)) for s in ("train", "test")})
    data = "--data_path g --format raw_udd_hrt --data_files train.tsv test.tsv test.tsv"
    first = terminal(f"dglke_train --dataset g {data} --hidden_dim 8 --max_step 2 --test")
    assert "Test split" not in first.err + first.out and "To predict" not in first.err
    err = terminal("kgtrain train --resume ckpts/TransE_g_0 --steps 4").err
    assert "Test split" in err and terminal(suggested(err)).out


def test_the_metrics_reach_a_terminal_whose_errors_go_to_a_file(cli, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert len(printed_metrics(cli(f"kgtrain train sample {QUICK}").out)) == 5


def test_the_suggested_question_is_likely_to_have_answers_left(cli):
    bought = [(k, 1, 100 + (k + j) % 9) for k in range(30) for j in range(1 if k == 17 else 4)]
    write_splits(Path("g"), train=[*((k, 0, 200 + k % 3) for k in range(150)), *bought])
    assert "--head e17 --relation r1" in suggested(cli(f"kgtrain train g {QUICK}").err)
