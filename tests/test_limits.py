"""What the machine allows, and work that stays in proportion to its input."""

import subprocess
import sys
import tomllib
import tracemalloc
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kgtrain.core import machine
from kgtrain.core.machine import allowed_cores
from kgtrain.data import known
from tests.support import random_triples, saved_settings

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")


def cgroups(folder, membership, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")
    (folder / "membership").write_text(membership)
    return folder, folder / "membership"


@pytest.mark.parametrize("group", ["", "slurm/", "slurm/job_1/", "slurm/job_1/step_0/"])
@pytest.mark.parametrize(
    ("membership", "root", "limit", "use"),
    [
        ("0::/slurm/job_1/step_0\n", "", "memory.max", "memory.current"),
        ("0::/slurm/job_1/step_0\n", "", "memory.high", "memory.current"),
        ("5:cpu,cpuacct:/\n4:memory:/slurm/job_1/step_0\n0::/\n", "memory/",
         "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)  # fmt: skip
def test_a_limit_of_any_cgroup_above_bounds_the_memory(
    tmp_path, group, membership, root, limit, use
):
    files = {limit: 1000, use: 700, "memory.stat": "anon 500\ninactive_file 150\nactive_file 50"}
    files = {f"{root}{group}{name}": each for name, each in files.items()}
    others = {f"{root}slurm/job_2/{name}": 1 for name in (limit, use)}
    assert machine.shared_bytes(*cgroups(tmp_path, membership, files | others)) == 500
    unlimited = {f"{root}{group}{limit}": "max"}
    assert machine.shared_bytes(*cgroups(tmp_path, membership, unlimited)) > 10**6


@pytest.mark.parametrize("group", ["", "user.slice/"])
def test_a_quota_of_any_cgroup_above_bounds_the_cores(tmp_path, monkeypatch, group):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16 if logical else 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(12), raising=False)
    for quota, cores in [("max", 8), ("250000", 3), ("5000", 1)]:
        files = {f"{group}cpu.max": f"{quota} 100000"}
        assert allowed_cores(*cgroups(tmp_path, "0::/user.slice/a.scope\n", files)) == cores
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(2))
    assert allowed_cores(tmp_path / "none") == 2


@ON_LINUX
def test_ulimit_bounds_the_plan(cli):
    line = "train sample --output run --hidden_dim 400000 --steps 1 --batch_size 1 --no_valid"
    script = f'ulimit -v 4000000; exec "$0" -m kgtrain {line} --optimizer Adagrad'
    done = subprocess.run(["bash", "-c", script, sys.executable], capture_output=True, text=True)
    assert done.returncode == 1 and "are available under `ulimit -v`" in done.stderr


def test_a_dry_run_says_that_the_run_would_be_refused(cli):
    line = "kgtrain train sample --output run --hidden_dim"
    assert "refused" not in cli(f"{line} 8 --dry_run").err
    cause = cli.refusal(f"{line} 1000000000").partition("error: ")[2].partition(", and")[0]
    result = cli(f"{line} 1000000000 --dry_run")
    assert all(f"would be refused: {cause}" in text for text in (result.out, result.err))
    assert tomllib.loads(result.out)["hidden_dim"] == 10**9 and not Path("run").exists()


def test_more_workers_than_cores_get_a_note(cli, monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 1)
    line = "kgtrain train sample --output run --overwrite --hidden_dim 8 --steps 2 --no_valid"
    assert "workers share" not in cli(line).err
    for each in (line, "kgtrain eval run"):
        assert "note: 2 workers share 1 core" in cli(f"{each} --num_proc 2").err


@ON_LINUX
@pytest.mark.parametrize("feed", ["cat g.tsv | {}", "{} < g.tsv"])
def test_a_run_from_standard_input_is_resumed_on_its_own_copy(cli, feed):
    Path("g.tsv").write_text("".join(f"e{h}\tr{r}\te{t}\n" for h, r, t in random_triples(99, 9, 2)))
    line = feed.format('"$0" -m kgtrain train /dev/stdin --output run --steps 2')
    subprocess.run(["bash", "-c", line, sys.executable], check=True, capture_output=True)
    assert "own copy" in cli("kgtrain train --resume run --steps 4").err
    assert saved_settings("run")["steps"] == 4


@pytest.mark.parametrize("relations", [6000, 10**6])
def test_many_relations_among_few_entities_take_little_memory(relations):
    triples = random_triples(60_000, 14, relations)
    tracemalloc.start()
    found = known.find_inverses(triples)
    known.families(found, relations)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300e6 and len(found.relations) <= 4 * len(triples)


@given(st.integers(1, 150), st.integers(2, 7), st.integers(1, 4), st.integers(1, 40))
def test_inverses_are_those_that_sets_give_in_blocks_of_any_size(size, entities, relations, block):
    triples = random_triples(size, entities, relations, seed=block)
    facts = {(h, r, t) for h, r, t in triples.tolist() if h != t}
    sizes = Counter(r for _, r, _ in facts)
    counts = Counter((r, s) for h, r, t in facts for s in sizes if (t, s, h) in facts)
    expected = [
        (r, s, count / sizes[r])
        for (r, s), count in sorted(counts.items())
        if count >= 0.8 * (max if count < 10 else min)(sizes[r], sizes[s])
    ]
    with patch.object(known, "_TRIPLES_AT_ONCE", block):
        assert [*zip(*known.find_inverses(triples), strict=True)] == expected


def test_a_pair_that_is_listed_one_way_is_one_family():
    found = known.Inverses(np.array([0, 3]), np.array([2, 2]), np.ones(2))
    assert known.families(found, 4).tolist() == [0, 1, 0, 0]
