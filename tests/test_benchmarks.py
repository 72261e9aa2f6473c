"""The harness's arithmetic. Nothing here is timed."""

import pytest

from benchmarks.published import MODELS, flags_of
from benchmarks.runs import Run
from kgtrain.cli.dglke_train import parse


def test_rates_leave_out_the_first_interval_and_add_up_over_workers():
    intervals = [(0, 9.0), (1, 9.0), (0, 1.0), (1, 4.0), (0, 3.0)]
    log = "".join(f"[proc {w}][Train] 100 steps take {s:.3f} seconds\n" for w, s in intervals)
    assert Run(log, 0, 0, 0).steps_a_second == pytest.approx(50 + 25)


def test_it_reads_the_real_dglkes_log(shared):
    run = Run((shared / "dglke-runs/ComplEx_umls_0.log").read_text(), 0, 0, 0)
    assert run.steps_a_second == pytest.approx(1000 / (0.830 + 0.758))
    assert (run.mrr, run.number("testing takes")) == (0.8328674628613789, 0.095)


@pytest.mark.parametrize("model", MODELS)
def test_the_published_flags_are_accepted(model):
    assert parse(flags_of(model).split())[1].model.model_name == model
