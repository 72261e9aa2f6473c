"""The explorer's main jobs, in Chromium."""

import csv
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import kgtrain
from tests.cli.test_report import QUIET
from tests.server.support import FORMULA, MARKUP, TOKEN, serving

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser, server):
    """Whatever a test does with it, it raises no error and loads nothing from elsewhere."""
    page, faults, requests = browser.new_page(base_url=server.url), [], []
    for kind in ("pageerror", "dialog"):
        page.on(kind, lambda fault: faults.append(fault))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    page.close()
    assert not faults
    assert all(url.removeprefix("blob:").startswith("http://127.0.0.1:") for url in requests)


def card(page, title):
    return page.get_by_role("region", name=title)


def downloaded(page, title):
    with page.expect_download() as download:
        card(page, title).get_by_role("button", name="Download CSV").click()
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)]


def choose(field, text, option):
    field.fill(text)
    field.page.get_by_role("option", name=option).first.click()


def test_the_keyboard_leads_from_a_label_to_a_missing_fact_and_its_reasons(page, run):
    page.goto("/")
    expect(page.get_by_role("heading", level=1)).to_have_text("Explore the graph")
    for key in ["Tab", "Tab", *"lovel"]:
        page.keyboard.press(key)
    expect(page.get_by_role("option")).to_contain_text(["Ada Lovelace"])
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("Ada Lovelace")
    first = card(page, "Likely missing facts").get_by_role("listitem").first
    expect(first).to_contain_text("Ada Lovelace lives in Zürich")
    (row,) = kgtrain.load(run).predict("person_7", "lives_in", top=1)
    assert float(downloaded(page, "Likely missing facts")[0]["probability"]) == row["probability"]
    expect(card(page, "Similar entities").get_by_role("listitem")).to_have_count(10)

    first.get_by_role("link", name="Zürich").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    for _ in range(2):  # the view has a link of its own
        expect(page.get_by_role("heading", level=1)).to_have_text("Ada Lovelace lives in Zürich")
        drawn = page.get_by_role("figure").get_by_role("link")
        assert {FORMULA, MARKUP, "firm_7", "firm_67", "firm_127"} & {*drawn.all_text_contents()}
        expect(card(page, "Rules that apply")).to_contain_text("held")
        page.reload()
    page.go_back()
    expect(page.get_by_role("heading", level=1)).to_have_text("Ada Lovelace")


@pytest.mark.parametrize("asked", ["head=person_7", "tail=city_7"])
def test_the_reasons_have_the_probability_of_the_list(page, asked):
    page.goto(f"/#/predict?relation=lives_in&{asked}")
    first = card(page, "Likely missing facts").get_by_role("listitem").first
    shown = first.locator(".share").inner_text().strip()
    first.get_by_role("link", name="Why?").click()
    expect(page.get_by_role("main")).to_contain_text(f"a probability of {shown}.")


def test_a_question_is_built_answered_shared_and_downloaded(page, run):
    page.goto("/#/ask")
    conditions = page.get_by_role("group", name="Condition")
    choose(conditions.first.get_by_role("combobox", name="Relation"), "lives i", "lives in")
    choose(conditions.first.get_by_role("combobox", name="Tail"), "zür", "city_7")
    page.get_by_role("button", name="Add a condition").click()
    second = conditions.nth(1)
    second.get_by_role("combobox", name="Kind of condition").select_option("without")
    choose(second.get_by_role("combobox", name="Relation"), "works", "works_for")
    second.get_by_role("combobox", name="Head").fill("the answer")
    second.get_by_role("combobox", name="Tail").fill("firm_67")
    page.get_by_role("button", name="Find answers").click()
    asked = [("?x", "lives_in", "city_7")], [("?x", "works_for", "firm_67")]
    names = [row["name"] for row in kgtrain.load(run).query(*asked, top=50)]
    assert [row["name"].removeprefix("'") for row in downloaded(page, "Answers")] == names
    page.reload()
    expect(conditions.first.get_by_role("combobox", name="Tail")).to_have_value("Zürich")
    expect(card(page, "Answers").get_by_text("predicted").first).to_be_visible()


def test_names_stay_text_in_the_page_and_in_the_csv(page):
    page.goto("/#/entity?name=person_7")
    tails = {row["tail"] for row in downloaded(page, "Known facts")}
    assert {f"'{FORMULA}", MARKUP} <= tails
    card(page, "Known facts").get_by_role("link", name=MARKUP).first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(page.locator("[aria-busy]")).to_have_count(0)
    expect(page.locator("main img")).to_have_count(0)


def test_an_unknown_name_offers_others(page):
    page.goto("/#/entity?name=Ada+Lovelase")
    page.get_by_role("alert").get_by_role("link").first.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Ada Lovelace")


@pytest.mark.parametrize(
    "address",
    [
        "#/",
        "#/search?text=person",
        "#/entity?name=person_7",
        "#/predict?head=person_7&relation=lives_with",
        "#/why?head=person_7&relation=lives_in&tail=city_7",
        '#/ask?question={"where":[["?answer","lives_with","?A"],["?A","lives_in","city_7"]]}',
        "docs",
    ],
)
def test_every_view_fits_a_phone(page, address):
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(f"/{address}")
    expect(page.locator("main .card").first).to_be_visible()
    expect(page.locator("[aria-busy]")).to_have_count(0)
    expect(page.get_by_role("alert")).to_have_count(0)
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 360


def test_the_api_page_sends_a_request(page):
    page.goto("/docs")
    own = page.locator("details", has_text="GET /api/health")
    own.locator("summary").click()
    own.get_by_role("button", name="Send").click()
    expect(own.locator("pre")).to_contain_text('"status": "ok"')


def test_it_asks_for_the_token(page, run):
    with serving(run, token=TOKEN) as server:
        page.goto(f"{server.url}/#/entity?name=person_7")
        for token, said in {"wrong": "not the right one", TOKEN: "Ada Lovelace"}.items():
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_role("main")).to_contain_text(said)
