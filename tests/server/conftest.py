import pytest

import kgtrain
from kgtrain.data.sample import sample_graph
from tests.server.support import FORMULA, LABELS, MARKUP, MISSING, serving
from tests.support import named


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    graph, run = sample_graph(), tmp_path_factory.mktemp("served") / "run"
    odd = {"person_407": FORMULA, "person_807": MARKUP}
    data = {
        split: [tuple(odd.get(n, n) for n in own) for own in named(graph, split) if own != MISSING]
        for split in graph.splits
    }
    described = {flag: run.with_name(f"{flag}.tsv") for flag in LABELS}
    for flag, labels in LABELS.items():
        described[flag].write_text("".join(f"{k}\t{v}\n" for k, v in labels.items()), "utf-8")
    small = {"hidden_dim": 32, "regularization_coef": 0.01, "num_proc": 1, "progress": False}
    kgtrain.train(data, output=run, epochs=15, seed=0, rerank=True, **described, **small)
    return run


@pytest.fixture(scope="session")
def server(run):
    with serving(run) as own:
        yield own
