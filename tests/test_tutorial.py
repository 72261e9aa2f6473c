import runpy
from pathlib import Path

from tests.commands import ROOT
from tests.test_manual import PAGES, blocks

RERANKS = True


def test_the_tutorial_ends_in_a_right_and_explained_shortlist(cli):
    first, *lines = blocks(PAGES[ROOT / "docs/tutorial.md"], "sh").splitlines()
    runpy.run_path(str(ROOT / first.removeprefix("python ")))
    results = {line.split()[1]: cli(line) for line in lines}
    assert "neighbour_vote" in results["eval"].out and "loses" not in results["eval"].err
    header, *rows = (line.split("\t") for line in results["predict"].out.splitlines())
    best = dict(zip(header, rows[0], strict=True))
    assert int(best["name"].removeprefix("Drug::")) % 30 == 7  # the disease's pathway
    assert f"{best['name']},{best['relation']},Disease::7\n" not in Path("drugs.csv").read_text()
    assert 0 < float(best["probability"]) < 1 and "[confidence 0." in best["rules"]
    assert "Gene::" in results["predict"].out
    assert Path("drugs/vectors/entity_vectors.parquet").exists()
