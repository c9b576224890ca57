"""TLS, a proxy's prefix, JSON logs and versions, on one real server."""

import json
import ssl
import subprocess
from datetime import datetime
from importlib.metadata import version

import httpx2
import pytest

from support.faults.sitecustomize import RAISES
from support.photos import ask
from support.rig import run_command
from support.serving import CHAT, wait_for, with_faults
from vergence.bench.server import LocalServer

BODY = {"messages": ask("Hi"), "max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    certificate = "req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test"
    certificate += " -addext subjectAltName=IP:127.0.0.1"
    for command in (certificate, "pkey -in key -out locked -aes256 -passout pass:word"):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def secured(tiny_llm, keys, faults):
    flags = ["--ssl-certfile", keys / "cert", "--ssl-keyfile", keys / "key", "--api-key", "secret"]
    flags += ["--ssl-ca-certs", keys / "cert", "--ssl-cert-reqs", "2"]
    flags += ["--root-path", "/vision/", "--trust-remote-code", "--log-format", "json"]
    server = LocalServer(tiny_llm, *map(str, flags), env=with_faults(faults))
    server.url = server.url.replace("http", "https")
    try:
        wait_for(lambda: "Ready at https://" in server.log or server.process.poll() is not None)
        yield server
    finally:
        server.stop()


@pytest.fixture
def web(secured, keys):
    context = ssl.create_default_context(cafile=keys / "cert")
    context.load_cert_chain(keys / "cert", keys / "key")
    settings = {"headers": {"x-api-key": "secret"}, "timeout": 180, "trust_env": False}
    with httpx2.Client(base_url=secured.url, verify=context, **settings) as client:
        yield client


def test_only_a_client_with_a_certificate_gets_through_tls(secured, web, keys):
    stream = web.post(CHAT, json=BODY | {"stream": True})
    assert (stream.text[-8:], stream.headers["x-vergence-replica"]) == ("[DONE]\n\n", "0")
    anonymous = ssl.create_default_context(cafile=keys / "cert")
    for url in (secured.url, secured.url.replace("https", "http")):
        with pytest.raises(httpx2.TransportError):
            httpx2.get(f"{url}/live", verify=anonymous, trust_env=False)


@pytest.mark.parametrize("prefix", ["", "/vision"])
def test_a_proxy_may_keep_or_remove_the_root_path(web, prefix):
    assert web.post(prefix + CHAT, json=BODY).json()["usage"]["completion_tokens"] == 6
    assert web.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/vision"}]
    assert "<title>Vergence" in web.get(prefix or "/", follow_redirects=True).text
    del web.headers["x-api-key"]
    assert web.get(f"{prefix}/health").status_code == 200
    assert web.post(f"{prefix}/v1/messages").json()["error"]["type"] == "authentication_error"


def test_the_version_is_in_the_log_a_route_and_a_metric(secured, web, tiny_llm):
    expected = {"version": version("vergence"), "model": tiny_llm, "model_commit": None}
    assert web.get("/version").json() == expected
    assert f"with Vergence {expected['version']}" in secured.log
    (line,) = (x for x in web.get("/metrics").text.splitlines() if x.startswith("vergence:build"))
    assert f'version="{expected["version"]}"' in line


@pytest.mark.slow
def test_every_line_of_the_log_is_json_through_crashes(secured, web, set_fault):
    secured.processes()["core"].send_signal(11)  # its dump bypasses `logging`
    web.post(CHAT, json=BODY | {"seed": RAISES})
    web.post(CHAT, json=BODY, headers={"x-request-id": "mine"}).raise_for_status()
    wait_for(lambda: "mine" in secured.log)
    records = [*map(json.loads, secured.log.splitlines())]
    assert all(datetime.fromisoformat(each["time"]).tzinfo for each in records)
    for words in ("Ignoring --trust", "Segmentation fault", "failed\nTraceback"):
        assert any(words in each["message"] for each in records), words
    (mine,) = (each for each in records if each.get("request_id") == "mine")
    assert (mine["level"], mine["output_tokens"], mine["replica"]) == ("INFO", 6, 0)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--ssl-keyfile key", "need --ssl-certfile"),
        ("--ssl-certfile cert", "and its key"),
        ("--ssl-certfile absent --ssl-keyfile key", "No such file"),
        ("--ssl-certfile cert --ssl-keyfile locked", "encrypted"),
        ("--ssl-certfile cert --ssl-keyfile key --ssl-ca-certs cert", "--ssl-cert-reqs"),
        ("--ssl-certfile cert --ssl-keyfile key --ssl-ciphers none", "--ssl-ciphers must"),
        ("--root-path https://host/vision", "--root-path"),
    ],
)
def test_a_mistake_stops_the_start_before_the_model_loads(keys, flags, words, monkeypatch, capfd):
    monkeypatch.chdir(keys)
    assert run_command("serve", "/no/model", *flags.split()) == 1
    assert words in capfd.readouterr().err
