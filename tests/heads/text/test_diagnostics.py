import json
from pathlib import Path

import numpy as np
import pytest

from tests.heads.text.support import tables_in
from tests.heads.text.test_runs import ALONE, BOTH, TUNED
from tests.support import events

QUICK = "--diagnostics_repeats 2 --megabatch_size 2"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [f"{ALONE} {TUNED}", f"{BOTH} --retrieval_interval 2"])
def test_diagnostics_change_no_byte(cli, train, flags):
    line = f"{train} {flags} --steps 12 --num_proc 1 --no_valid --no_test"
    cli(f"{line} --output off")
    cli(f"{line} --diagnostics {QUICK} --output on")
    on, off = tables_in(Path("on")), tables_in(Path("off"))
    assert all(np.array_equal(on[name], off[name]) for name in off)
    heads = [event["found"]["head"] for event in events("on", "diagnosed")]
    assert heads == ["link", "retrieval"][-1 - ("link" in flags) :]
    (found,) = json.loads(cli(f"kgtrain diagnose on --objective retrieval --json {QUICK}").out)
    assert found["batch_size"] == events("on", "diagnosed")[-1]["found"]["batch_size"]
    cli("kgtrain report on --output report.html")
    assert "Dense weights: corrected" in Path("report.html").read_text("utf-8")


def test_dense_weights_are_measured_with_their_dropout_locked(cli, train):
    cli(f"{train} {ALONE} --steps 20 --batch_size 16 --neg_sample_size 8 --no_valid --output run")
    still, moving = (
        json.loads(cli(f"kgtrain diagnose run --json --megabatch_size 5 --lr {lr}").out)[0]["parts"]
        for lr in (0, 0.003)
    )
    assert [*still] == ["dense", "relations"]
    dense = still["dense"]
    assert dense["mean_ratio"][0] == pytest.approx(1 / 5, rel=0.4) and not np.any(dense["distance"])
    assert dense["from_triples"][0] > 0 and dense["from_negatives"][0] > 0 < dense["from_rest"][0]
    distances = [value for value, _ in moving["dense"]["distance"]]
    assert distances[0] == 0 and all(np.diff(distances) > 0)
