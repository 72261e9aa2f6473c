"""What users store, made from the sample graph, with the answers that it gave when it was made.

`python -m tests.stored N` writes the archive of format N. That of a released format never changes.
"""

import contextlib
import io
import json
import shlex
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import kgtrain
from kgtrain.cli.main import main
from tests.heads.text.support import make_encoder

_SMALL = "--hidden_dim 8 -rc 0.01 --num_proc 1 --seed 0 --precision float32 --patience 0 --no_test"
_LINK = f"{_SMALL} --steps 400 --gradient_samples 0"
_MAKING = f"""
train sample --output link {_LINK} --type_separator _ --eval_interval 100
index link
memory build link --output memory --neighbours 2
memory add memory facts.tsv
train sample --output decoder {_LINK} --objective memory --memory memory
train sample --output text {_LINK} --objective link retrieval --encoder encoder --max_tokens 8 \
    --fine_tune --separate_encoders --retrieval_interval 100
train sample --output transr {_SMALL} --recipe dglke --model_name TransR --steps 20
partition sample --output partition --num_parts 2 --method metis
"""
_QUESTION = "--head person_7 --relation lives_with --top 3 --json"
_ASKED = [
    *(f"predict {run} {_QUESTION}" for run in ("link", "decoder", "text")),
    f"predict link {_QUESTION} --memory memory",
    f"predict link {_QUESTION} --memory decoder",
    f"predict link {_QUESTION} --memory memory --include_known --exact",
    "predict text --head_text person --relation lives_in --top 3 --json",
    "similar link city_7 --top 3 --json",
    "similar transr lives_in --relations --top 3 --json",
]
_STEPS = {"link": 400, "decoder": 400, "text": 400, "transr": 20}


def archive(version):
    return Path(__file__).with_name(f"format_{version}.tar.xz")


def _run(line):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        main(shlex.split(line))
    return out.getvalue()


def answers():
    """Of the current folder's models."""
    return {line: json.loads(_run(line)) for line in _ASKED}


def continuations():
    """What its checkpoints, a settings file and its partition lead to. That changes the runs."""
    _run("train partition --output again --config link/settings.toml --steps 3 --no_valid")
    for run, steps in _STEPS.items():
        _run(f"train --resume {run} --steps {steps + 3}")
    return {run: kgtrain.load(run).entity_vectors("city_7").tolist() for run in [*_STEPS, "again"]}


def _make(target):
    make_encoder(Path("encoder"), 4, ["person", "city", "lives", *"0123456789"])
    Path("facts.tsv").write_text("person_7\tlives_with\tperson_90\n")
    for line in _MAKING.replace("\\\n", "").strip().splitlines():
        _run(line)
    shutil.rmtree("encoder")
    recorded = {"answers": answers()}  # which leave their calibrations and mixtures
    with tempfile.TemporaryDirectory() as copy, contextlib.chdir(shutil.copytree(".", f"{copy}/c")):
        recorded["continuations"] = continuations()
    Path("recorded.json").write_text(json.dumps(recorded, indent=1))
    with tarfile.open(target, "w:xz") as file:
        file.add(".", filter=lambda own: own.replace(uid=0, gid=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    path = archive(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _make(path)
