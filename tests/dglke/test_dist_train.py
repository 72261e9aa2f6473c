"""DGL-KE's commands for several machines: their list of machines, and what they ask of ssh."""

import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.cli import ssh
from kgtrain.core.errors import KgtrainError
from kgtrain.dglke import dist_train as dglke_dist_train
from kgtrain.dglke import train as dglke_train
from kgtrain.dglke.dist_train import Machine, own_index, read_machines
from tests.commands import SCRIPTS
from tests.fakes.hosts import (
    HOSTS,
    ROOT,
    call,
    remote_words,
    reusing_fixtures,
    texts,
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ip_config.txt").write_text("".join(f"{host} 30050 8\n" for host in HOSTS))


def rank_command(*arguments):
    status, out, err = call(dglke_dist_train.main, "--dry_run", *arguments)
    assert status == 0, err
    first, second = (
        words[words.index("kgtrain.distributed.agent") + 3 :]
        for words in remote_words(out).values()
    )
    assert first == second
    return first, err


addresses = st.ip_addresses(v=4, network="10.0.0.0/8").map(str) | st.from_regex(
    r"node[a-z0-9-]{0,8}(\.lab)?", fullmatch=True
)
machines = st.builds(Machine, addresses, st.integers(1, 65535), st.none() | st.integers(0, 99))


@reusing_fixtures
@given(st.lists(machines, min_size=1, unique_by=lambda machine: machine.address), st.data())
def test_ip_config_is_read_however_it_was_saved(machines, data):
    def any_of(*options):
        return data.draw(st.sampled_from(options))

    lines = []
    for machine in machines:
        fields = [str(value) for value in vars(machine).values() if value is not None]
        lines += any_of([], [""], [" \t"], ["# 10.0.0.1 1 1"])
        gap = any_of(" ", "\t", "   ", "\xa0")
        lines.append(any_of("", " ") + gap.join(fields) + any_of("", " ", "\t", " # spare"))
    end = any_of("\n", "\r\n", "\r")
    Path("f").write_bytes((any_of("", "\ufeff") + end.join(lines) + any_of("", end)).encode())
    assert read_machines(Path("f")) == machines


@reusing_fixtures
@given(st.binary() | st.text("0127.-@ \n#ao=").map(str.encode))
def test_any_ip_config_is_refused_or_gives_plain_addresses(content):
    Path("f").write_bytes(content)
    with suppress(KgtrainError):
        for machine in read_machines(Path("f")):
            assert re.fullmatch(r"\w[\w.-]*", machine.address, re.ASCII)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b"-oProxyCommand=true 30050 8", "an IPv4 address or a host name"),
        (b"-v", "an IPv4 address or a host name"),
        (b"ann@10.0.0.2 30050 8", "no user or port"),
        (b"10.0.0.2:30050 8", "no user or port"),
        (b"10.0.0.256 30050 8", "not an IPv4 address"),
        (b"10.0.0.010 30050 8", "not an IPv4 address"),
        (b"10.0.0.2 65536 8", "from 1 to 65535"),
        (b"10.0.0.2 0 8", "from 1 to 65535"),
        (b"address port servers", "whole numbers"),
        (b"10.0.0.2 30050 8 1", "more than"),
        (b"10.0.0.1 30060 8", "listed twice"),
        (b"127.0.0.1 30050 8", "loopback"),
        ("10.0.0.2".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_line_is_named(line, problem):
    Path("f").write_bytes(b"10.0.0.1 30050 8\r\n\r\n" + line)
    with pytest.raises(KgtrainError, match=f"f, line 3: .*{problem}"):
        read_machines(Path("f"))


@reusing_fixtures
@given(texts.filter(lambda text: text not in ("", "--", "\\t")), st.floats(0, 1))
def test_a_rank_reads_the_flags_that_were_typed(text, number):
    typed = [f"--delim={text}", f"--data_files={text}", f"--save_path={text}", "-rc", f"{number}"]
    (_, *forwarded), _ = rank_command(*typed, "--seed=1")
    assert dglke_train.parse(forwarded) == dglke_train.parse([*typed, "--seed=1"])


def test_every_flag_of_dglke_train_is_forwarded_as_typed():
    typed = shlex.split(
        "--data_path d --dataset s --format udd_hrt --data_files e r t --delimiter , --gpu=-1 "
        "--mix_cpu_gpu --model_name ComplEx --hidden_dim 08 --gamma 1_0 --double_ent --double_rel "
        "--loss_genre Hinge --margin .5 --adversarial_temperature 2 --regularization_coef 1e-7 "
        "--regularization_norm 2 --has_edge_importance --batch_size 8 --neg_sample_size 4 "
        "--neg_deg_sample --lr 0.1234567891 --log_interval 3 --test --rel_part --async_update "
        "--force_sync_interval=-1 --valid --eval_interval 5 --no_checkpoints --no_eval_filter "
        "--checkpoint_seconds 1 --checkpoint_interval 2 --eval_percent 0.5 --batch_size_eval 2 "
        "--neg_sample_size_eval 9 --neg_deg_sample_eval --num_thread 2 --no_fused --seed 3 "
        "--hang_timeout 9 --sharded --peer_timeout 7 --precision float32 --max_step 5 "
        "--save_path p --no_save_emb --local_negatives .5"
    )
    exclusive = ["--pairwise", "--neg_adversarial_sampling"]
    for flag in exclusive:
        assert rank_command(*typed, flag)[0] == [dglke_train.__name__, *typed, flag]
    listed = set(
        re.findall(r"^  (?:-\w+(?: \w)?, )?(--\w+)", call(dglke_train.main, "-h")[1], re.M)
    )
    assert listed - {word.partition("=")[0] for word in typed + exclusive} == {
        "--help",
        "--num_proc",
    }


def test_dglkes_prefixes_keep_their_meaning():
    Path("key").touch()
    command, _ = rank_command(
        *shlex.split("--g 3 --a 2 --ssh key --pat . --num_c 2 --ip ip_config.txt --rel")
    )
    assert command[1:] == ["--gamma", "3", "--adversarial_temperature", "2", "--rel_part"]
    for prefix in ("--dry", "--resum=run", "--remote=python", "--stop=1"):
        assert "unrecognized" in call(dglke_dist_train.main, "--dry_run", prefix)[2]


def test_what_has_no_effect_gets_a_note():
    command, notes = rank_command("--num_proc", "8", "--margin", "2", "--rel_part")
    assert "--num_proc" not in command and "--rel_part" not in notes
    for text in ("--num_proc has no", "--margin has no", "server counts", "only the first port"):
        assert text in notes


def test_resuming_forwards_settings_alone():
    line = "--resume=-run --model RotatE --dataset d --max_step 9 --save_path p -log 5"
    command, notes = rank_command(*line.split())
    assert " ".join(command) == "kgtrain train --resume=-run --model_name RotatE --log_interval 5"
    assert "keeps its total" in notes and "does not use --dataset, --save_path" in notes


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("--model_name RotatE", "needs --double_ent"),
        ("--gpu 0 -1", "the CPU"),
        ("--max_step -1", "--max_step cannot"),
        ("--num_client_proc 0", "--num_client_proc must be at least 1"),
        ("--num_client_proc 1000", "times the number of machines must be at most"),
        ("--ip_config absent", "cannot read absent"),
        ("--ip_config /dev/null", "lists no machine"),
        ("--ssh_key absent", "is not a file"),
        ("--stop_timeout nan", "not a number from"),
        ("--resume run --lr -1", "--lr must be at least"),
        ("--resume run --no_save_emb", "drop --no_save_emb"),
    ],
)
def test_bad_flags_are_refused_before_any_ssh(line, problem):
    status, out, err = call(dglke_dist_train.main, "--dry_run", *line.split())
    assert status in (1, 2) and not out and problem in err


def test_the_users_ssh_options_come_first():
    Path("my key").touch()
    flags = "--ssh_option", "ConnectTimeout=1", "--ssh_key", "my key"
    words = shlex.split(call(dglke_dist_train.main, "--dry_run", *flags)[1].splitlines()[0])
    assert words[:4] == ["ssh", "-T", "-o", "ConnectTimeout=1"]
    assert words[-5:-1] == ["-i", "my key", "--", HOSTS[0]]


def test_a_client_must_be_on_exactly_one_line():
    assert "more than once" in call(dglke_dist_train.client)[2]
    Path("ip_config.txt").write_text("203.0.113.7 30050 8\n")  # reserved, so no machine's
    assert "no line" in call(dglke_dist_train.client)[2]
    assert own_index(["203.0.113.7", HOSTS[0]]) == 1


def test_the_server_says_what_replaces_it():
    status, _, err = call(
        dglke_dist_train.server, "--server_id", "3", "--hidden_dim=8", "--total_client", "4"
    )
    assert status == 0 and "dglke_client" in err


def test_help_imports_nothing_heavy():
    modules = ", ".join({script.partition(":")[0] for script in SCRIPTS.values()} | {ssh.__name__})
    code = f"import sys, {modules}; print({{'torch', 'numpy', 'pyarrow'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"
