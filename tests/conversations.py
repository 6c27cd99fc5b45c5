"""Conversations, a stand-in for the sentence encoder, and a mock endpoint."""

import json
import re
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from mechplan.studies.memory import Controller, Policy, Similarity

OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello."}]


def word_counts(texts):
    vectors = np.zeros((len(texts), 512))
    for row, text in zip(vectors, texts, strict=True):
        row[[zlib.crc32(word.encode()) % 512 for word in re.findall(r"\w+", text.lower())]] = 1
    return vectors


def controller(store, vote=lambda _: True, policy=None, **parts):
    return Controller(store, vote, policy=policy or Policy(min_tokens=0), similarity=Similarity(word_counts), **parts)


def chat(reply, answer="Fine."):
    return [{"role": "assistant", "content": answer}, {"role": "user", "content": reply}]


def tools(*results):
    """One block of parallel calls. Their ids repeat from block to block, as they do in real logs."""
    calls = [
        {"id": f"c{i}", "type": "function", "function": {"name": "get", "arguments": "{}"}} for i in range(len(results))
    ]
    answers = [{"role": "tool", "tool_call_id": f"c{i}", "content": text} for i, text in enumerate(results)]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *answers]


def history(turns, name="item"):
    return OPENING + [m for turn in range(1, turns + 1) for m in tools(f"the {name} has code ZX{1000 + turn}")]


def assert_valid(messages):
    """OpenAI's rule: each call is answered at once, and each result answers a call."""
    waiting = []
    for message in messages:
        if message["role"] == "tool":
            waiting.remove(message["tool_call_id"])
        else:
            assert not waiting
            waiting = [call["id"] for call in message.get("tool_calls") or []]
            assert waiting or message["content"] is not None
    assert not waiting


@contextmanager
def mock_endpoint(*replies):
    """Yields a URL and the requests made. A reply is text, or a status and a body; the last one repeats."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append({**body, "key": self.headers["Authorization"]})
            reply = replies[min(len(requests), len(replies)) - 1]
            if isinstance(reply, str):
                whole = {
                    "choices": [{"message": {"role": "assistant", "content": reply}}],
                    "usage": {"total_tokens": 77},
                }
                reply = 200, json.dumps(whole)
            self.send_response(reply[0])
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(reply[1].encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", requests
        server.shutdown()
