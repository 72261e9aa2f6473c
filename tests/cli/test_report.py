import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import kgtrain
from kgtrain.cli.report.entity_map import tsne
from kgtrain.cli.report.quality import predictions, rank_runs
from kgtrain.cli.report.runs import open_runs, read_history
from kgtrain.data.sample import sample_graph
from kgtrain.inference.model_folder import load_model
from tests.support import contents, named

SECTIONS = "curves", "time", "metrics", "map", "predictions", "variance", "settings"
SMALL = {"hidden_dim": 16, "regularization_coef": 0.02, "num_proc": 1, "progress": False}
HOSTILE = {
    "country_0": "<script>",
    "country_1": "$x^$",
    "country_2": "</title><img src=x>",
    "lives_in": "$y^$ <b>",
    "employs": "雇用 & \\frac",
}
QUIET = (
    "--disable-background-networking", "--disable-component-update", "--disable-sync",
    "--disable-gpu", "--disable-quic", "--no-first-run",
)  # fmt: skip


@pytest.fixture(autouse=True)
def few_points(monkeypatch):
    monkeypatch.setattr("kgtrain.cli.report.entity_map._POINTS", 250)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, graph = tmp_path_factory.mktemp("runs"), sample_graph()
    data = {
        split: [tuple(HOSTILE.get(name, name) for name in fact) for fact in named(graph, split)]
        for split in graph.splits
    }
    paths = [folder / "$z^$ <i>", folder / "other"]
    for path, lr in zip(paths, (0.3, 0.1), strict=True):
        watched = {"diagnostics": True, "diagnostics_repeats": 2, "megabatch_size": 3}
        kgtrain.train(data, output=path, steps=200, seed=1, lr=lr, **watched, **SMALL)
    return paths


def test_a_browser_finds_every_section_and_names_stay_text(cli, runs):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    before = [*map(contents, runs)]
    cli("kgtrain report --output out/report.html", *runs)
    assert [*map(contents, runs)] == before
    url, messages, requests = Path("out/report.html").absolute().as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda message: messages.append(message))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        assert not messages and requests == [url]
        assert not page.locator("script, img, i").count()
        for name in SECTIONS:
            assert page.locator(f"#{name} :is(svg, table)").first.is_visible()
        assert {"<script>", "$x^$", HOSTILE["country_2"]} <= {
            *page.locator("#map circle title").all_text_contents()
        }
        assert {*HOSTILE.values()} & {*page.locator("#map text").all_text_contents()}
        drawn = page.locator("#metrics svg text").all_text_contents()
        assert HOSTILE["lives_in"] in drawn and HOSTILE["employs"] in drawn
        legend = page.locator("#curves .legend").first.locator("li").all_text_contents()
        assert legend == [run.name for run in runs]
        differing = page.locator("#settings table").first.locator("td").all_text_contents()
        assert differing == ["lr", "0.3", "0.1"]
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_its_figures_are_those_of_eval_and_predict(runs):
    (ranked,), model = rank_runs(open_runs(runs), "test")[0], kgtrain.load(runs[1])
    found, ranks = model.evaluate(), ranked.ranks["other"]
    for name, mask in ranked.by_relation():
        own = found["relations"][name]
        assert np.mean(1 / ranks[mask]) == pytest.approx(own["MRR"])
        theirs = np.mean(1 / ranked.baselines["frequency"][mask])
        assert theirs == pytest.approx(own["baselines"]["frequency"]["MRR"])
    assert np.all(sum(mask for _, mask in ranked.by_degree()) == 1)
    degrees = ranked.graph.degrees[ranked.triples[:, ::2].T]
    assert np.array_equal(dict(ranked.by_degree())["5-16"], (degrees >= 5) & (degrees <= 16))
    for row in predictions(load_model(runs[1]), ranked, ranks):
        rows = model.predict(
            *(None if w == "?" else w for w in row["query"]), include_known=True, top=2000
        )
        best = [(each["name"], bool(each["known"])) for each in rows if each["known"] != "train"]
        assert row["top"] == best[:5]


def test_a_run_in_progress(cli):
    pages = []

    def look(step, values):
        if "train/loss" in values and step in (20, 60):
            with open("run/metrics.jsonl", "a") as file:  # a line that is half written
                size = file.tell()
                file.write('{"event": "inter')
                file.flush()
                cli("kgtrain report run --output report.html")
                file.truncate(size)
            pages.append(Path("report.html").read_text("utf-8"))

    for _ in range(2):  # the second replaces the first, whose model must not be shown as its own
        flags = {"steps": 80, "log_interval": 20, "checkpoint_interval": 40, "keep_best": False}
        kgtrain.train("sample", output="run", overwrite=True, callback=look, **flags, **SMALL)
        early, late = pages[-2:]
        assert "step 20 of 80; it has no model" in early and "<svg" in early
        assert "step 60 of 80; the model of step 40" in late and "<circle" in late


def test_steps_that_a_kill_lost_are_drawn_once(tmp_path):
    def started(first, workers):
        return {
            "event": "started",
            "first": first,
            "workers": workers,
            "steps": 40,
            "triples_per_step": 1,
        }

    def interval(step, loss):
        times = {"seconds": 2.0, "phases": {"update": 1.5}}
        return {"event": "interval", "worker": 0, "step": step, "losses": {"loss": loss}, **times}

    lines = [started(0, 1), interval(10, 3), interval(20, 2), interval(30, 9), started(20, 2)]
    lines += [interval(15, 1), {"event": "trained", "steps": 40, "seconds": 5}, started(0, 1)]
    (path := tmp_path / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    first, refit = read_history(path, refits=True)
    assert first.losses == [(10, 3), (20, 2), (30, 1)] and not refit.losses
    assert (first.seconds(30), first.seconds(40)) == (6, 9)
    assert first.times == {0: {"update": 4.5, "other": 1.5}}


@pytest.mark.slow
def test_odd_runs_get_a_page(cli, runs):
    shutil.copytree(runs[1] / "model", "alone")
    kgtrain.train([("a", "r", "b")], output="tiny", steps=0, progress=False)
    score = lambda h, r, t: (h * r * t).sum(-1)  # noqa: E731
    kgtrain.train("sample", output="own", score=score, steps=5, progress=False)
    kgtrain.load("alone").build_memory("memory")
    data = {split: named(load_model(runs[1]).graph, split) for split in ("train", "valid")}
    kgtrain.train(data, output="decoder", objective="memory", memory="memory", steps=5, **SMALL)
    cli("kgtrain report alone tiny own/model decoder --output report.html")
    page = Path("report.html").read_text("utf-8")
    assert "tiny is not ranked: it has no held-out" in page and "own is not ranked" in page
    assert page.count('class="map"') == 4 and "decoder, on random valid" in page
    assert not re.search(r"\bnan\b", page)


def test_refusals(cli, runs):
    Path("notes.txt").write_text("mine")
    assert "--overwrite" in cli.refusal("kgtrain report --output notes.txt", runs[0])
    assert Path("notes.txt").read_text() == "mine"
    assert "is a folder" in cli.refusal("kgtrain report --output .", runs[0])
    assert "not a run" in cli.refusal("kgtrain report nothing --output report.html")
    shutil.copytree(runs[1], "damaged")
    Path("damaged/metrics.jsonl").write_text('{"event": "started"}\n')
    assert "metrics.jsonl: cannot use line 1" in cli.refusal(
        "kgtrain report damaged --output r.html"
    )


def test_the_map_keeps_clusters_together():
    random, kinds = np.random.default_rng(0), np.arange(200) % 5
    vectors = random.normal(size=(5, 30))[kinds] + 0.5 * random.normal(size=(200, 30))
    places = tsne(vectors := vectors.astype(np.float32))
    assert np.array_equal(places, tsne(vectors))
    gaps = np.linalg.norm(places[:, None] - places, axis=2)
    assert np.all(kinds[gaps.argsort(axis=1)[:, :10]] == kinds[:, None])


@pytest.mark.parametrize("count", [1, 2, 3, 4, 40])
@pytest.mark.parametrize("value", [0, 1, np.nan, np.inf, 3e38])
def test_the_map_places_few_and_odd_vectors(count, value):
    places = tsne(np.full((count, 1), value, np.float32))
    assert places.shape == (count, 2) and np.isfinite(places).all()
