"""`kgtrain serve`: its answers are those of the commands, and it refuses the rest."""

import asyncio
import http.client
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kgtrain
from kgtrain.api.server import guard
from kgtrain.inference.model_folder import load_model
from tests.server.support import FORMULA, MISSING, TOKEN, serving
from tests.support import contents, named

ASKED = {"head": "person_7", "relation": "lives_in"}


def rounded(value):
    """A product's last digits depend on its batch and its threads, and a probability has three."""
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(rounded, value)]
    return pytest.approx(value, rel=0.011) if isinstance(value, float) else value


def test_its_rows_are_those_of_the_python_methods(server, run):
    model, where = kgtrain.load(run), [["?p", "lives_in", "Zürich"], ["?p", "works_for", "?f"]]
    for path, fields in [
        ("predict", ASKED),
        ("predict", {"relation": "lives in", "tail": "Zürich", "top": 3, "explain": True}),
        ("predict", {"head": ["person_1", "person_2"], "tail": "city_1", "include_known": True}),
        ("predict", ASKED | {"candidates": ["city_1", "city_2"]}),
        ("query", {"where": where, "without": [["?p", "lives_with", FORMULA]], "top": 30}),
        ("similar", {"name": ["city_1", "city_2"], "measure": "l2"}),
        ("similar", {"vector": model.entity_vectors("city_1").tolist()}),
    ]:
        assert server.post(path, **fields)["rows"] == rounded(getattr(model, path)(**fields)) != []
    triples = [MISSING, ("person_8", "lives_in", "city_8")]
    assert server.post("score", triples=triples)["rows"] == rounded(model.predict(queries=triples))
    vectors = server.post("vectors", names=["city_1", "Zürich"])["vectors"]
    assert vectors == model.entity_vectors(["city_1", "city_7"]).tolist()
    answer = server.post("predict", **ASKED, top=1)
    assert answer["model"] == server.get("health")["model"]
    assert answer["labels"] == {"person_7": "Ada Lovelace", "city_7": "Zürich"}
    assert answer["relation_labels"] == {"lives_in": "lives in"}


def test_questions_that_wait_together_each_get_their_own_answer(server, run):
    model = kgtrain.load(run)
    asked = [
        {("head", "tail")[k % 2]: f"person_{k}", "relation": "lives_with", "top": 2 + k % 3}
        for k in range(90)
    ]
    asked[::9] = [ASKED | {"head": "nobody"}] * 10
    with ThreadPoolExecutor(16) as clients:
        answers = clients.map(lambda own: server.client.post("/api/predict", json=own), asked)
    for own, answer in zip(asked, answers, strict=True):
        if own.get("head") == "nobody":
            assert answer.status_code == 404
        else:
            assert answer.json()["rows"] == rounded(model.predict(**own))


def test_search_and_an_entitys_facts(server, run):
    def found(text, **more):
        return [row["name"] for row in server.get("search", text=text, **more)["rows"]]

    assert found("ZÜRICH") == ["city_7", "city_8"] and found("love ada") == ["person_7"]
    assert found("Lovelase")[0] == "person_7" and found("lives i", relations=True)[0] == "lives_in"
    graph, answer = load_model(run).graph, server.get("entity", name="Ada Lovelace")
    facts = {
        (*("person_7", group["relation"], row["name"])[:: 1 if is_tail else -1], row["known"])
        for group in answer["facts"]
        for is_tail in [group["side"] == "tail"]
        for row in group["rows"]
    }
    assert facts == {(*f, s) for s in graph.splits for f in named(graph, s) if "person_7" in f}
    assert server.get("entity", name="Zürich")["relation_labels"] == {"lives_in": "lives in"}
    first = server.get("missing", name="person_7")["rows"][0]
    assert (first["head"], first["relation"], first["tail"]) == MISSING


def test_an_unknown_name_gets_a_404_with_suggestions(server):
    name = "Ada Lovelase"
    for path, fields in [
        ("predict", ASKED | {"head": name}),
        ("query", {"where": [["?x", "lives_with", name]]}),
        ("score", {"triples": [[name, "lives_in", "city_1"]]}),
        ("similar", {"name": name}),
        ("vectors", {"names": [name]}),
    ]:
        response = server.client.post(f"/api/{path}", json=fields)
        assert (response.status_code, response.json()["suggestions"][0]) == (404, "person_7")
    assert server.client.get("/api/entity", params={"name": name}).status_code == 404


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("predict", '{"head": ', "JSON"),
        ("predict", "[]", "body"),
        ("predict", {"relation": "lives_in"}, "two or three"),
        ("predict", ASKED | {"tpo": 3}, "tpo"),
        ("predict", ASKED | {"memory": "run"}, "memory"),
        ("predict", ASKED | {"top": 1001}, "1000"),
        ("predict", ASKED | {"top": 101, "explain": True}, "100"),
        ("predict", {"head": ["a"] * 11, "relation": ["r"] * 10}, "100 combinations"),
        ("predict", ASKED | {"candidates": "settings.toml"}, "none of the names"),
        ("query", {"where": [["?x", "lives_with", "?x"]]}, "tree"),
        ("query", {"where": [["?x", "lives_in", "city_1"]] * 9}, "8 conditions"),
        ("score", {"triples": [["a", "b"]]}, "triples"),
        ("score", {"triples": [["a", "b", "c"]] * 101}, "100"),
        ("similar", {"vector": [1, 2]}, "32"),
        ("similar", '{"vector": [NaN]}', "finite"),
        ("similar", '{"name": "\\ud800"}', "name"),
        ("vectors", {"names": []}, "names"),
    ],
)
def test_a_malformed_or_costly_request_gets_a_422(server, path, body, message):
    sent = {"content" if isinstance(body, str) else "json": body}
    response = server.client.post(
        f"/api/{path}", headers={"content-type": "application/json"}, **sent
    )
    assert response.status_code == 422 and message in response.json()["detail"]


def test_a_large_request_is_refused_before_it_has_been_sent(server):
    port, piece = server.client.base_url.port, b"%x\r\n%b\r\n" % (2**20 + 1, b" " * (2**20 + 1))
    for header, start in [
        (("Content-Length", 10**9), b""),
        (("Transfer-Encoding", "chunked"), piece),
    ]:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        connection.putrequest("POST", "/api/predict")
        connection.putheader(*header)
        connection.endheaders(start)
        assert connection.getresponse().status == 413
        connection.close()


def test_slow_requests_time_out_and_too_many_are_turned_away(monkeypatch):
    monkeypatch.setattr(guard, "_SECONDS_TO_SEND", 0.01)
    scope = {"type": "http", "path": "/", "headers": [(b"host", b"localhost")], "server": ("", 1)}
    guarded, statuses = guard.Guard(None, [], ""), []

    async def send(message):
        statuses.extend([message["status"]] if "status" in message else [])

    async def crowd():
        never = asyncio.Event().wait
        await asyncio.gather(*(guarded(scope, never, send) for _ in range(guard.MOST_AT_ONCE + 2)))
        await guarded(scope, never, send)

    with ThreadPoolExecutor(1) as thread:  # since a browser's test may have left a loop in this one
        thread.submit(asyncio.run, crowd()).result()
    assert statuses == [503] * 2 + [408] * (guard.MOST_AT_ONCE + 1)


def test_a_foreign_host_is_refused(server):
    for path in ("/", "/api/health", "/api/search"):
        for host, status in {"other.test": 403, "localhost.test": 403, "localhost:1": 200}.items():
            assert server.client.get(path, headers={"host": host}).status_code == status


def test_the_openapi_description_has_every_address(server):
    assert {*server.client.get("/openapi.json").json()["paths"]} >= {
        f"/api/{name}"
        for name in ("search", "predict", "query", "score", "similar", "vectors", "health")
    }


def test_a_token_guards_every_answer(run):
    with serving(run, "--allowed_hosts", "graph.test", token=TOKEN) as server:
        client = server.client
        client.headers["host"] = "graph.test"
        paths = client.get("/openapi.json").json()["paths"]
        for given in ({}, {"authorization": "Bearer no"}, {"authorization": TOKEN}):
            for path in paths.keys() - {"/api/health"}:
                assert client.request(*paths[path], path, headers=given).status_code == 401
        assert server.get("health")["status"] == "ok"
        client.headers["authorization"] = f"Bearer {TOKEN}"
        assert server.post("predict", **ASKED)["rows"]


@pytest.mark.parametrize(
    ("flags", "token"), [("--host 0.0.0.0", ""), ("--allowed_hosts a.test", ""), ("", "short")]
)
def test_it_does_not_listen_for_others_without_a_token(cli, run, monkeypatch, flags, token):
    monkeypatch.setenv("KGTRAIN_TOKEN", token)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listens"))
    assert "set KGTRAIN_TOKEN" in cli.refusal(f"kgtrain serve {run} {flags}")


def test_a_port_that_is_taken_is_named(cli, server, run):
    assert "cannot listen" in cli.refusal(
        f"kgtrain serve {run} --port {server.client.base_url.port}"
    )


def test_it_moves_to_a_replaced_model_without_a_failed_or_mixed_answer(cli, run):
    shutil.copytree(run / "model", "served")
    models = [kgtrain.load(run), kgtrain.load(run).update(forget="city_0", output="other")]
    rows, answers = [own.predict(**ASKED) for own in models], []
    expected = rounded(rows)
    program = "import kgtrain, logging, sys; logging.basicConfig(level='INFO'); "
    program += "kgtrain.load(sys.argv[1]).serve(0)"
    with serving("served", program=program) as server, ThreadPoolExecutor(4) as clients:
        identities, is_done = [server.get("health")["model"]], threading.Event()

        def ask():
            while not is_done.is_set():
                answers.append(server.post("predict", **ASKED))

        jobs = [clients.submit(ask) for _ in range(4)]
        try:
            for turn in range(1, 4):
                models[turn % 2].save("served", overwrite=True)
                identities.append(server.says(r"new model .* as (\w+)")[1])
                assert server.post("predict", **ASKED)["rows"] == expected[turn % 2]
            shutil.rmtree("served")
            server.says("earlier model is still served")
            assert server.post("predict", **ASKED)["rows"] == expected[1]
        finally:
            is_done.set()
        for job in jobs:
            job.result()
    assert rows[0] != expected[1] and {own["model"] for own in answers} == {*identities}
    assert all(own["rows"] == expected[identities.index(own["model"])] for own in answers)


def test_it_writes_nothing_into_a_model_that_has_yet_to_be_calibrated(cli, run):
    shutil.copytree(run / "model", "served", ignore=shutil.ignore_patterns("calibration.json"))
    before = contents("served")
    with serving("served") as server:
        assert server.post("predict", head="person_7", tail="city_7")["rows"][0]["probability"]
    assert contents("served") == before
