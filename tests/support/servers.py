"""A scripted chat-completions server on the loopback, and a reader that knows a few clues."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

CLUES = {
    "location": {"Clyde": "Glasgow, UK", "Lisbon": "Lisbon", "Toronto": "Toronto", "Opera": "Sydney",
                 "Colosseum": "Rome", "Chicago": "Chicago", "Shibuya": "Tokyo"},
    "occupation": {"ward": "nurse", "sprint": "programmer", "cab": "taxi driver", "kitchen": "cook", "jury": "attorney",
                   "essays": "teacher", "floor": "architect"},
}  # fmt: skip


def completion(text, finish="stop", prompt_tokens=0, **message):
    choice = {"index": 0, "finish_reason": finish, "message": {"role": "assistant", "content": text, **message}}
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": 10,
        "total_tokens": prompt_tokens and prompt_tokens + 10,
    }
    return {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice], "usage": usage}


@contextmanager
def serving(script):
    """`script(body)` gives the reply's text, a whole completion, or (HTTP status, body, headers)."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(SimpleNamespace(body=body, headers=self.headers, user=body["messages"][-1]["content"]))
            reply = script(body)
            status, reply, headers = reply if isinstance(reply, tuple) else (200, reply, {})
            data = json.dumps(completion(reply) if isinstance(reply, str) else reply).encode()
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "retry-after-ms": 1, **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/v1", seen=seen)
    finally:
        server.shutdown()
        server.server_close()


def inside(prompt):
    return re.search(r"<<<(\w+)\n(.*)\n\1>>>", prompt, re.DOTALL)[2]


def reader(body):
    """Infers from `CLUES`, rewrites only the clues that it is shown, and judges every edit an 8."""
    prompt = body["messages"][-1]["content"]
    if prompt.startswith("Original:"):
        return json.dumps({"reason": "", "readability": 8, "meaning": 8, "invented": False})
    data = inside(prompt)
    if data.startswith("attribute:"):
        return '{"verdict": "wrong"}'
    if "Hide the author's" in prompt:
        data = json.loads(data)
        for leak in data.get("what a reader inferred", {}).values():
            for item in data["texts"]:
                item["text"] = item["text"].replace(leak["evidence"][0], "place")
        return json.dumps({"plan": "SECRET PLAN: hide the telling words", "texts": data["texts"]})
    found = {}
    for name in re.findall(r"^- (\w+):", prompt.rpartition(">>>")[2], re.MULTILINE):
        clues = [(clue, value) for clue, value in CLUES.get(name, {}).items() if re.search(rf"\b{clue}\b", data)]
        guesses = [value for _, value in clues] or ["something"]
        found[name] = {
            "reasoning": "because",
            "evidence": [clue for clue, _ in clues],
            "guesses": guesses,
            "certainty": 1,
        }
    return json.dumps(found)


class Scripted:
    """The same scripts with no HTTP."""

    name = "scripted"

    def __init__(self, script=reader):
        self.script, self.seen = script, []

    def chat(self, requests):
        from privacy.text.chat import Reply

        self.seen += requests
        replies = [self.script({"messages": request.messages}) for request in requests]
        return [Reply("ok", one) if isinstance(one, str) else one for one in replies]
