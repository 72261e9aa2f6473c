import json
import subprocess
import sys

import pytest

from tests.support import package_copy

PAIRED = """
from kgtrain.core.score_models.parts import ScoreModel, StartingPoint, halves, joined


def query(anchors, relations, sign):
    (a, b), (u, v) = halves(anchors), halves(relations)
    return joined(b * u, a * v) if sign > 0 else joined(b * v, a * u)


MODELS = [ScoreModel("Paired", query, "dot", StartingPoint(32, 12, 0.1, 1e-6), parts=2)]
"""
USE = """
from kgtrain.cli.main import main
main("train sample --output run --model_name Paired --hidden_dim 32 --steps 300 -rc 0.01".split())
main("eval run --json".split())
main("predict run --head person_7 --relation lives_in --include_known --top 1".split())
"""


@pytest.mark.slow
def test_a_new_model_is_one_file(tmp_path):
    (package_copy(tmp_path) / "core/score_models/paired.py").write_text(PAIRED)
    lines = subprocess.check_output([sys.executable, "-c", USE], cwd=tmp_path, text=True)
    *_, report, _, answer = lines.splitlines()
    assert json.loads(report)["MRR"] > 0.3 and "\tcity_" in answer
