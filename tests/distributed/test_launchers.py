"""The launchers, with a fake ssh and fake ranks. benchmarks/cluster runs the real ones."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kgtrain.cli import ssh
from kgtrain.core.errors import KgtrainError
from kgtrain.dglke import client as dglke_client
from kgtrain.dglke import dist_train as dglke_dist_train
from kgtrain.dglke import server as dglke_server
from kgtrain.dglke import train as dglke_train
from kgtrain.distributed.hosts import ip_config
from kgtrain.distributed.hosts.ip_config import Machine, read_machines
from kgtrain.distributed.hosts.ssh import Remote

ROOT = Path(__file__).parents[2]
FAKES = ROOT / "tests/fakes"
HOSTS = "127.0.0.1", "127.0.0.2"
AWKWARD = "a b\t'c' \"d\" $HOME `e` $(f) ;*\\\n!é"
reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
texts = st.text(st.sampled_from(AWKWARD + "-=~#&|") | st.characters(codec="utf-8", min_codepoint=1))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{FAKES}:{os.environ['PATH']}")
    monkeypatch.setenv("KGTRAIN_PYTHON", sys.executable)
    Path("ip_config.txt").write_text("".join(f"{host} 30050 8\n" for host in HOSTS))
    return tmp_path


@pytest.fixture
def call(capsys):
    """Runs a command in this process, for its status, output and messages."""

    def call(module, *arguments):
        status = 0
        try:
            module.main(list(arguments))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


def remote_words(dry_run):
    """For each host, the words of the command that it is sent."""
    words = shlex.split(dry_run)
    return {words[i + 1]: shlex.split(words[i + 2]) for i, w in enumerate(words) if w == "--"}


def rank_command(call, *arguments):
    status, out, err = call(dglke_dist_train, "--dry_run", *arguments)
    assert status == 0, err
    first, second = (words[words.index("--", 2) + 1 :] for words in remote_words(out).values())
    assert first == second
    return first, err


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Job:
    """A launcher in a process of its own, whose ranks play the parts given."""

    def __init__(self, module, parts, *arguments, **environment):
        fakes = {"PYTHONPATH": f"{FAKES}:{ROOT}", "PARTS": parts, "REPORTS": os.getcwd()}
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            env=os.environ | fakes | environment,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def started(self, count=0):
        wait_until(lambda: len([*Path().glob("started*.json")]) >= count)
        return [json.loads(path.read_text()) for path in sorted(Path().glob("started*.json"))]

    def ended(self):
        """Its status and messages, and the ranks that saved, once all of it has ended."""
        self.out, err = self.process.communicate(timeout=60)
        for rank in self.started():
            wait_until(
                lambda rank=rank: not (is_running(rank["pid"]) or is_running(rank["parent"]))
            )
        saved = sorted(int(path.stem[-1]) for path in Path().glob("saved*.json"))
        return self.process.returncode, err, saved


@pytest.fixture
def start():
    jobs = []

    def start(parts, *arguments, module="dglke_dist_train", **environment):
        jobs.append(Job(f"kgtrain.{module.replace('_', '.', 1)}", parts, *arguments, **environment))
        return jobs[-1]

    yield start
    for job in jobs:
        job.process.kill()
        for rank in job.started():
            if is_running(rank["pid"]):
                os.kill(rank["pid"], signal.SIGKILL)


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
@given(st.lists(texts, max_size=4), texts)
def test_any_text_passes_the_remote_shell(folder, words, value):
    python = folder / AWKWARD / "python's"
    if not python.exists():
        python.parent.mkdir()
        python.write_text('#!/bin/sh\nprintf \'%s\\0\' "$PWD" "$VALUE" "$@"')
        python.chmod(0o755)
    remote = Remote(f"~/{AWKWARD}", str(python), [], 1, 1)
    command = remote.command("host", words, environment={"VALUE": value})
    out = subprocess.check_output(command, env=os.environ | {"HOME": str(folder)})
    cwd, seen, *arguments = os.fsdecode(out).split("\0")[:-1]
    assert (cwd, seen) == (str(python.parent), value)
    assert arguments[arguments.index("--") + 1 :] == words


@reusing_fixtures
@given(texts.filter(lambda text: text not in ("", "--", "\\t")), st.floats(0, 1))
def test_a_rank_reads_the_flags_that_were_typed(call, text, number):
    typed = [f"--delim={text}", f"--data_files={text}", f"--save_path={text}", "-rc", f"{number}"]
    (_, *forwarded), _ = rank_command(call, *typed, "--seed=1")
    assert dglke_train.parse(forwarded) == dglke_train.parse([*typed, "--seed=1"])


def test_every_flag_of_dglke_train_is_forwarded_as_typed(call):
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
        "--save_path p --no_save_emb"
    )
    exclusive = ["--pairwise", "--neg_adversarial_sampling"]
    for flag in exclusive:
        assert rank_command(call, *typed, flag)[0] == [dglke_train.__name__, *typed, flag]
    listed = set(re.findall(r"^  (?:-\w+(?: \w)?, )?(--\w+)", call(dglke_train, "-h")[1], re.M))
    assert listed - {word.partition("=")[0] for word in typed + exclusive} == {
        "--help",
        "--num_proc",
    }


def test_dglkes_prefixes_keep_their_meaning(call):
    Path("key").touch()
    command, _ = rank_command(
        call, *shlex.split("--g 3 --a 2 --ssh key --pat . --num_c 2 --ip ip_config.txt --rel")
    )
    assert command[1:] == ["--gamma", "3", "--adversarial_temperature", "2", "--rel_part"]
    for prefix in ("--dry", "--resum=run", "--remote=python", "--stop=1"):
        assert "unrecognized" in call(dglke_dist_train, "--dry_run", prefix)[2]


def test_what_has_no_effect_gets_a_note(call):
    command, notes = rank_command(call, "--num_proc", "8", "--margin", "2", "--rel_part")
    assert "--num_proc" not in command and "--rel_part" not in notes
    for text in ("--num_proc has no", "--margin has no", "server counts", "only the first port"):
        assert text in notes


def test_resuming_forwards_settings_alone(call):
    line = "--resume=-run --model RotatE --dataset d --max_step 9 --save_path p -log 5"
    command, notes = rank_command(call, *line.split())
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
def test_bad_flags_are_refused_before_any_ssh(call, line, problem):
    status, out, err = call(dglke_dist_train, "--dry_run", *line.split())
    assert status in (1, 2) and not out and problem in err


def test_the_users_ssh_options_come_first(call):
    Path("my key").touch()
    flags = "--ssh_option", "ConnectTimeout=1", "--ssh_key", "my key"
    words = shlex.split(call(dglke_dist_train, "--dry_run", *flags)[1].splitlines()[0])
    assert words[:6] == ["ssh", "-T", "-o", "ConnectTimeout=1", "-i", "my key"]
    assert words[-3:-1] == ["--", HOSTS[0]]


def test_each_host_gets_its_ranks(start, folder):
    (folder / AWKWARD).mkdir()
    flags = "--num_client_proc=2", f"--path={folder / AWKWARD}", "--data_path", AWKWARD
    job = start("ends ends ends ends", *flags)
    assert job.ended()[0] == 0
    assert sorted(job.out.splitlines()) == [f"rank {rank} is here" for rank in range(4)]
    ranks = job.started(4)
    assert ranks[0]["parent"] == ranks[1]["parent"] != ranks[2]["parent"] == ranks[3]["parent"]
    for rank in ranks:
        assert rank["argv"][-3:] == [dglke_train.__name__, "--data_path", AWKWARD]
        facts = [rank[name] for name in ("cwd", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")]
        assert facts == [str(folder / AWKWARD), "4", HOSTS[0], "30050"]


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_ranks_save_and_end_with_their_launcher(start, number, status):
    job = start("waits waits")
    job.started(2)
    job.process.send_signal(number)
    assert job.ended()[::2] == (status, [0, 1])


def test_a_rank_that_does_not_stop_is_killed(start):
    job = start("deaf deaf", "--stop_timeout=0.2")
    job.started(2)
    job.process.kill()
    assert job.ended()[2] == []


def test_a_second_ctrl_c_kills(start):
    job = start("deaf deaf")
    job.started(2)
    wait_until(lambda: job.process.send_signal(signal.SIGINT) or job.process.poll() is not None)
    assert "rank 1 had not stopped, and was killed" in job.ended()[1]


@pytest.mark.parametrize(
    ("victim", "number", "lines"),
    [
        ("pid", signal.SIGUSR1, ["[127.0.0.2] error: the disk is full", "2 ended with status 1"]),
        ("pid", signal.SIGKILL, ["[127.0.0.2] rank 1 was ended by SIGKILL", "2 was ended by"]),
        ("parent", signal.SIGKILL, ["error: host 127.0.0.2 was ended by SIGKILL"]),
    ],
)
def test_a_failed_host_is_named_and_ends_the_others(start, victim, number, lines):
    job = start("waits deaf")
    os.kill(job.started(2)[1][victim], number)
    status, err, _ = job.ended()
    assert status == 1 and "host 127.0.0.1" not in err
    assert all(line in err for line in lines), err


def test_a_host_that_cannot_be_reached_is_named(start):
    status, err, _ = start("waits waits", UNREACHABLE=HOSTS[1]).ended()
    assert status == 1 and "No route to host" in err
    assert err.endswith("error: host 127.0.0.2 was lost, or ssh could not log in\n")


def test_a_missing_remote_python_names_its_flag(start):
    status, err, _ = start("", "--remote_python=/absent").ended()
    assert status == 1 and "name it with --remote_python" in err


def test_a_starter_stops_when_its_launcher_falls_silent(start):
    flags = f"--ranks 0 1 1 {HOSTS[0]} 1 --silence 0.2 --stop_timeout 60 -- kgtrain"
    job = start("waits", *flags.split(), module="distributed.hosts.starter")
    assert "silent" in job.process.stderr.readline()
    assert job.ended()[0] == 143


def test_a_stopped_torchrun_is_killed_once_it_has_no_workers(start):
    flags = "--silence", "600", "--stop_timeout", "600", "--", "torch.distributed.run"
    place = dict.fromkeys(("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"), "0")
    job = start("deaf", *flags, module="distributed.hosts.starter", **place)
    job.started(1)
    assert job.ended()[:2] == (137, "torchrun had not stopped, and was killed\n")


def test_a_client_starts_the_ranks_of_its_own_line(start):
    Path("ip_config.txt").write_text("127.0.0.2 30051 8\n")
    job = start("waits waits", "--num_client=2", "--lr=1e-7", module="dglke_client")
    for rank in job.started(2):
        assert rank["argv"][-2:] == ["--lr", "1e-7"]
        assert (rank["MASTER_ADDR"], rank["MASTER_PORT"]) == ("127.0.0.1", "30051")  # one host
    job.process.send_signal(signal.SIGINT)
    assert job.ended()[::2] == (130, [0, 1])


def test_a_client_must_be_on_exactly_one_line(call):
    assert "more than once" in call(dglke_client)[2]
    Path("ip_config.txt").write_text("203.0.113.7 30050 8\n")  # reserved, so no machine's
    assert "no line" in call(dglke_client)[2]
    assert ip_config.own_index([Machine("203.0.113.7"), Machine(HOSTS[0])]) == 1


def test_the_server_says_what_replaces_it(call):
    status, _, err = call(dglke_server, "--server_id", "3", "--hidden_dim=8", "--total_client", "4")
    assert status == 0 and "dglke_client" in err


def test_help_imports_nothing_heavy():
    modules = ", ".join(m.__name__ for m in (dglke_dist_train, dglke_client, ssh))
    code = f"import sys, {modules}; print({{'torch', 'numpy', 'pyarrow'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


def script(name, *arguments, **environment):
    done = subprocess.run(
        [ROOT / "launch" / name, *arguments],
        env={k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"} | environment,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout, done.stderr


def programs(folder, **bodies):
    """A PATH that has these shell scripts first."""
    for name, body in bodies.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def test_torchrun_reads_the_command_of_ssh_sh():
    from torch.distributed.run import parse_args

    train = [AWKWARD, "--output", "run", "-rc", "1e-7", "-m", "2", "-de", "-dr", "-log", "5"]
    own = "--hosts", ",".join(HOSTS), "--ranks_per_host=3", "--max_restarts=4", "--dry_run"
    status, out, err = script("ssh.sh", *train, *own)
    assert status == 0, err
    assert tuple(remote_words(out)) == HOSTS
    for host, words in remote_words(out).items():
        flags = parse_args(words[words.index("torch.distributed.run") + 1 :])
        assert [flags.training_script, *flags.training_script_args] == ["kgtrain", "train", *train]
        assert (flags.nnodes, flags.nproc_per_node, flags.max_restarts) == ("2", "3", 4)
        assert (flags.local_addr, flags.rdzv_endpoint) == (host, "127.0.0.1:29400")
        assert flags.rdzv_conf == f"is_host={int(host == HOSTS[0])}"
        assert "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in words


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("--hosts=-oProxyCommand=true d --output r", "a host name"),
        ("--hosts a,a d --output r", "listed twice"),
        ("--hosts a d --output r --hiden_dim 8", "unrecognized"),
        ("--hosts a d --output r --num_proc 2", "--ranks_per_host"),
        ("--hosts a d", "--output"),
    ],
)
def test_ssh_sh_refuses_bad_flags(call, line, problem):
    status, out, err = call(ssh, "--dry_run", *line.split())
    assert status in (1, 2) and not out and problem in err


@pytest.mark.parametrize(
    ("flags", "environment", "gpus"),
    [
        ([], {}, "0 1"),
        ([], {"CUDA_VISIBLE_DEVICES": "3,1,GPU-8f"}, "0 1 2"),
        ([], {"CUDA_VISIBLE_DEVICES": "3,-1,2"}, "0"),
        (["--gpu", "5", "2"], {"CUDA_VISIBLE_DEVICES": ""}, "5 2"),
    ],
)
@pytest.mark.parametrize("command", [[], ["dglke_train"]])
def test_multi_gpu_sh_names_every_gpu(folder, command, flags, environment, gpus):
    listing = r"printf 'GPU 0: A\n  MIG 1g Device 0\nGPU 1: B\n'"
    path = programs(folder, **{"nvidia-smi": listing, "fake": r"""printf '%s\0' "$@" """})
    environment = environment | {"PATH": path, "KGTRAIN_PYTHON": "fake"}
    _, out, _ = script("multi_gpu.sh", *command, AWKWARD, *flags, **environment)
    module = ["kgtrain.dglke.train"] if command else ["kgtrain", "train"]
    assert out.split("\0")[2:-1] == [*module, AWKWARD, "--gpu", *gpus.split()]
    _, line, _ = script("multi_gpu.sh", *command, AWKWARD, "--dry_run", *flags, **environment)
    assert subprocess.check_output(["bash", "-c", line], env={"PATH": path}, text=True) == out


def test_multi_gpu_sh_does_not_guess_a_count():
    status, _, err = script("multi_gpu.sh", "--dry_run", "sample", CUDA_VISIBLE_DEVICES="")
    assert status == 1 and "--gpu" in err


def test_slurm_sh_makes_a_rank_of_each_task(folder):
    path = programs(
        folder,
        sbatch='echo "$@" >&2; cat >job; SLURM_JOB_NODELIST="n[1-2]" SLURM_JOB_ID=7 bash job',
        scontrol=r"printf 'n1\nn2\n'",
        srun='shift; SLURM_PROCID=5 SLURM_NTASKS=6 exec "$@"',
        fake=r"""printf '%s\0' "$RANK/$WORLD_SIZE $MASTER_ADDR:$MASTER_PORT" "$@" """,
    )
    flags = "--nodes=2", AWKWARD, "--ranks_per_host", "3", "--sbatch", "--time=9", "--resume", "JOB"
    _, out, err = script("slurm.sh", *flags, PATH=path, KGTRAIN_PYTHON="fake")
    place, *words = out.split("\0")[:-1]
    assert (place, words[2:]) == ("5/6 n1:20007", ["kgtrain", "train", AWKWARD, "--resume", "JOB"])
    assert "--nodes=2 --ntasks-per-node=3" in err and err.endswith("--time=9\n")
    _, text, _ = script("slurm.sh", "--dry_run", *flags, KGTRAIN_PYTHON="fake")
    assert subprocess.check_output(["bash", "-c", text], env={"PATH": path}, text=True) == out


@pytest.mark.parametrize("line", ["", "d --nodes 0", "d --nodes", "d --sbatch x", "d --num_proc 2"])
def test_slurm_sh_refuses_bad_flags(line):
    status, out, err = script("slurm.sh", "--dry_run", *line.split())
    assert status == 1 and not out and "error" in err


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_scripts_pass_shellcheck():
    subprocess.run(["shellcheck", *ROOT.glob("launch/*.sh"), FAKES / "ssh"], check=True)
