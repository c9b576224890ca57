"""A peer that computes nothing. It is run as a driver, or with --host and --port as a server."""

import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from drivers.protocol import Timing, serve

PROMPT_TOKENS = 100


class StandIn:
    def __init__(self, seconds=1.0, fault=None, pids=None, **_):
        self.seconds, self.fault = seconds, fault
        if pids:
            worker = subprocess.Popen(["sleep", "60"])
            Path(pids).write_text(f"{os.getpid()} {worker.pid}")
        if fault == "no model":
            raise FileNotFoundError("no such [b]model\x1b[2J")

    def run(self, batch):
        fault = self.fault if len(batch.contents) > 1 else None  # so it answers solo
        if fault == "crash":
            raise ValueError("no batches")
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hang":
            time.sleep(60)
        if fault == "as baseline":
            return None
        count = len(batch.contents)
        prompt_tokens = count * PROMPT_TOKENS + (fault == "long prompt")
        output_tokens = count * batch.max_tokens - (fault == "short answer")
        isa = os.environ.get("ONEDNN_MAX_CPU_ISA", "any")
        return Timing(self.seconds, prompt_tokens, output_tokens, isa)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": "a"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": body["max_tokens"]}
        self.reply(
            {"choices": [{"text": body["model"], "finish_reason": "length"}], "usage": usage}
        )

    def reply(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


if "--port" in sys.argv:
    HTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
elif {"export", "drivers.quantize_encoder"} & {*sys.argv}:
    with Path(sys.argv[-1], "exports").open("a") as exports:
        print(*sys.argv[1:], file=exports)
else:
    sys.argv[1:] = sys.argv[-1:]
    serve(StandIn)
