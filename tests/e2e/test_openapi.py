"""A server with an API key and CORS, checked and fuzzed against its own OpenAPI document."""

import json
import re
import subprocess
import sys
import uuid
from pathlib import Path

import jsonschema
import pytest

from support.photos import ask, noise
from support.rig import thread_server
from support.serving import CHAT, http, wait_for
from vergence.bench.server import LocalServer

KEY = {"authorization": "Bearer secret"}
ORIGIN = "https://app.example"
FLAGS = ["--api-key", "secret", "--allowed-origins", ORIGIN, "--max-model-len", "128"]
# The fuzzer cannot guess this host, so it cannot make the server fetch anything.
FLAGS += ["--allowed-media-domains", f"{uuid.uuid4().hex}.invalid"]


@pytest.fixture(scope="module")
def exposed(tiny_vlm, tmp_path_factory):
    with thread_server(tiny_vlm, *FLAGS, "--data-dir", tmp_path_factory.mktemp("data")) as server:
        yield server


@pytest.fixture(params=["none", "embed"])
def fuzzed(tiny_vlm, request):
    """Real processes, so that a crash in a native library cannot end the test run."""
    with LocalServer(tiny_vlm, *FLAGS, "--convert", request.param) as server:
        server.embeds = request.param == "embed"
        yield server


@pytest.fixture
def web(exposed):
    with http(exposed) as opened:
        yield opened


def test_a_browser_may_call_from_an_allowed_origin_only(web):
    preflight_headers = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    preflight = web.options(CHAT, headers=preflight_headers | {"origin": ORIGIN})
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (
        200,
        ORIGIN,
    )
    assert (
        web.options(
            CHAT, headers=preflight_headers | {"origin": "https://else.example"}
        ).status_code
        == 400
    )
    keyless = web.post(CHAT, headers={"origin": ORIGIN})
    assert (keyless.status_code, keyless.headers["access-control-allow-origin"]) == (401, ORIGIN)
    assert "x-request-id" in keyless.headers["access-control-expose-headers"]


def test_only_the_playground_and_the_health_checks_need_no_key(web):
    page = web.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    script = web.get("/static/main.js")
    assert (page.status_code, script.status_code) == (200, 200)
    assert script.headers["content-type"].startswith("text/javascript")
    paths = web.get("/openapi.json", headers=KEY).json()["paths"]
    for path in [*paths.keys() - {"/health", "/live"}, "/static/", "/static/%2e%2e/routes.py"]:
        assert web.get(path).status_code == 401, path
    assert web.get("/static/%2e%2e/routes.py", headers=KEY).status_code == 404


def test_every_route_is_described(web):
    description = web.get("/openapi.json", headers=KEY).json()
    paths = description["paths"]
    assert paths.keys() >= {CHAT, f"{CHAT}/batch", "/v1/completions", "/tokenize", "/v1/batches"}
    assert "security" in paths["/metrics"]["get"]
    assert all(operation["summary"] for path in paths.values() for operation in path.values())
    assert paths["/v1/models/{name}"]["get"]["parameters"][0]["name"] == "name"
    assert "security" not in paths["/health"]["get"]
    fields = description["components"]["schemas"]["ChatRequest"]["properties"]
    assert fields["temperature"]["anyOf"][0] == {"type": "number", "minimum": 0, "maximum": 2}


def test_real_requests_and_responses_match_the_schemas(web):
    web.headers.update(KEY)
    description = web.get("/openapi.json").json()
    uncalled = {
        (method, path) for path, methods in description["paths"].items() for method in methods
    }

    def check(value, content):
        schema = content["application/json"]["schema"] | {"components": description["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)
        while "$ref" in schema:
            schema = description["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        assert value.keys() <= schema.get("properties", value).keys()

    def call(method, path, name="", **sent):
        operation = description["paths"][path][method]
        uncalled.discard((method, path))
        if "json" in sent:
            check(sent["json"], operation["requestBody"]["content"])
        assert sent.get("params", {}).keys() <= {each["name"] for each in operation["parameters"]}
        reply = web.request(method, re.sub("{.*}", name, path), **sent).raise_for_status()
        content, kind = operation["responses"]["200"]["content"], reply.headers["content-type"]
        assert kind.partition(";")[0] in content
        if "json" not in kind:
            return None
        check(reply.json(), content)
        return reply.json()

    chat = {"messages": ask("Hi"), "max_tokens": 2, "logprobs": True, "top_logprobs": 2}
    call("post", CHAT, json=chat)
    call("post", CHAT, json=chat | {"stream": True})
    call("post", f"{CHAT}/batch", json=chat | {"messages": [ask("Hi")]})
    call("post", "/v1/completions", json={"prompt": "Hi", "max_tokens": 2, "logprobs": 2})
    call("post", "/tokenize", json={"messages": ask("Hi", noise(1))})
    call("post", "/detokenize", json={"tokens": [1]})
    turns = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    call("post", "/v1/messages", json=turns)
    call("post", "/v1/messages/count_tokens", json=turns)
    call("post", "/v1/responses/input_tokens", json={"input": turns["messages"]})
    stored = call("post", "/v1/responses", json={"input": "Hi", "max_output_tokens": 2})["id"]
    call("get", "/v1/responses/{response_id}", stored)
    call("delete", "/v1/responses/{response_id}", stored)
    call("get", "/v1/models/{name}", call("get", "/v1/models")["data"][0]["id"])
    for path in ("/health", "/live", "/version", "/metrics", "/openapi.json"):
        call("get", path)

    lines = "\n".join(json.dumps({"custom_id": n, "body": chat}) for n in range(5000)).encode()
    file = call("post", "/v1/files", data={"purpose": "batch"}, files={"file": lines})["id"]
    job = call("post", "/v1/batches", json={"input_file_id": file, "endpoint": CHAT})["id"]
    call("post", "/v1/batches/{batch_id}/cancel", job)
    wait_for(lambda: call("get", "/v1/batches/{batch_id}", job)["status"] == "cancelled")
    call("get", "/v1/batches", params={"limit": 1})
    call("get", "/v1/files", params={"order": "asc"})
    call("get", "/v1/files/{file_id}", file)
    call("get", "/v1/files/{file_id}/content", file)
    call("delete", "/v1/files/{file_id}", file)
    assert uncalled == {("post", "/v1/embeddings")}  # this server generates


@pytest.mark.slow
def test_fuzzed_requests_get_no_server_error(fuzzed, tmp_path):
    with http(fuzzed) as web:
        description = web.get("/openapi.json", headers=KEY).json()
    # A random model name would turn nearly every request into a 404.
    for name, schema in description["components"]["schemas"].items():
        if name.endswith("Request") and "model" in schema["properties"]:
            schema["properties"]["model"] = {"type": "null"}
    (tmp_path / "openapi.json").write_text(json.dumps(description))
    command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json"]
    command += ["--url", fuzzed.url, "--header", "Authorization: Bearer secret"]
    command += ["--checks", "not_a_server_error,response_schema_conformance"]
    command += [
        "--phases",
        "fuzzing",
        "--seed",
        "1",
        "--max-examples",
        "200" if fuzzed.embeds else "20",
    ]
    command += ["--include-path", "/v1/embeddings"] * fuzzed.embeds
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Traceback" not in fuzzed.log
    assert re.search(r" Request \S+ finished", fuzzed.log), "no request reached the model"
    with http(fuzzed) as web:
        assert web.get("/health").json()["restarts"] == 0
