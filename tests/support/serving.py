"""Helpers for tests that talk to a server over HTTP."""

import asyncio
import inspect
import os
import time
from pathlib import Path

import httpx2
import openai
import psutil

CHAT = "/v1/chat/completions"


def sdk(server, **settings):
    """An openai client for the server."""
    settings = {"api_key": "none", "max_retries": 0, "timeout": 180} | settings
    return openai.OpenAI(base_url=f"{server.url}/v1", **settings)


def http(server):
    return httpx2.Client(base_url=server.url, timeout=180, trust_env=False)


def with_faults(folder):
    """An environment in which files in `folder` inject faults. See faults/sitecustomize.py."""
    hooks = str(Path(__file__).with_name("faults"))
    path = os.pathsep.join(filter(None, [hooks, os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "FAULTS_FOLDER": str(folder)}


def wait_for(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"never true: {inspect.getsource(condition)}"
        time.sleep(0.02)


async def eventually(condition, timeout_s=90):
    """`wait_for`, without blocking the event loop."""
    await asyncio.to_thread(wait_for, condition, timeout_s)


def is_at_rest(client):
    """Whether the server has no open request and no KV block in use."""
    health = client.get("/health").json()
    return health.get("open_requests") == health.get("used_kv_blocks") == 0


def has_exited(process):
    """Whether a psutil process has ended, even if nobody has reaped it yet."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
