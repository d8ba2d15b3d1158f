"""An OpenAI-style API over tests/support/numpy_llama.py, which a test may make misbehave.

As a program it serves $LOCKSTEP_MODEL on $LOCKSTEP_PORT, and takes the model's faults as JSON.
"""

import json
import os
import sys
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.numpy_llama import Llama
from tests.support.program import ids

STOP = 2
LETTERS = range(260, 286)  # of make-model's vocabulary, in which each is a whole character


class Api(ThreadingHTTPServer):
    def __init__(self, model, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.model, self.requests, self.names = model, [], ["tiny"]
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.takes = {"ids", "text"}
        self.gives_ids, self.longest_top, self.stops = True, 20, True
        self.respell = lambda text: text
        self.template = "{content}"
        # Gets the handler and the answer, and returns another answer, or None if it has replied.
        self.meddle = lambda _handler, answer: answer
        vocabulary = json.loads((model.folder / "tokenizer.json").read_text())["model"]["vocab"]
        self.pieces = {index: piece for piece, index in vocabulary.items()}

    def text_of(self, token):
        return self.pieces[int(token)].replace("\u2581", " ")

    def prompt_in(self, body):
        """None if it takes no such prompt."""
        prompt = body.get("prompt")
        kind = "chat" if prompt is None else "text" if isinstance(prompt, str) else "ids"
        if kind not in self.takes or kind == "ids":
            return prompt if kind in self.takes else None
        if kind == "chat":
            prompt = "".join(self.template.format(**turn) for turn in body["messages"])
        return ids("tokenize", self.model.folder, "--prompt", self.respell(prompt))

    def complete(self, body, prompt, top):
        forced = [int(one) for one in body.get("logit_bias", ())]
        stops = forced == [STOP] and self.stops
        count = 1 if stops else body["max_tokens"]
        reply = self.model.reply(prompt, count, body["seed"], top, forced or LETTERS)
        name = (lambda token: f"token_id:{token}") if self.gives_ids else self.text_of
        content = [
            {"token": name(token), "logprob": logprob}
            | {
                "top_logprobs": [
                    {"token": name(one), "logprob": likeliest[one]} for one in likeliest
                ]
            }
            for token, logprob, likeliest in zip(*list(reply.values())[1:], strict=True)
        ]
        choice = {
            "text": "".join(map(self.text_of, reply["output_ids"])),
            "logprobs": {"content": content},
            "finish_reason": "stop" if stops else "length",
        }
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        return {"choices": [choice], "usage": usage}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        with suppress(OSError):
            self.send_response(status)
            for name, value in ({"Content_Length": len(body)} | headers).items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)

    def do_GET(self):
        self.server.requests.append((self.path, self.headers, None))
        listed = [{"id": name, "owned_by": "tests"} for name in self.server.names]
        self.send(*((200, {"data": listed}) if self.path == "/v1/models" else (404,)))

    def do_POST(self):
        api, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api.requests.append((self.path, self.headers, body))
        top, prompt = body.get("top_logprobs", body.get("logprobs")), api.prompt_in(body)
        if prompt is None or top > api.longest_top:
            self.send(400, {"error": "not so"})
        elif (answer := api.meddle(self, api.complete(body, prompt, top))) is not None:
            self.send(200, answer)


@contextmanager
def _in_background(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def mock_api(folder, **faults):
    return _in_background(Api(Llama(folder, **faults)))


@contextmanager
def gateway_to(url, path="/v1/chat/completions"):
    """The URL of a gateway that passes on only the list of models, and requests to that path."""

    class Gateway(_Handler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0)) or None
            if self.path not in ("/v1/models", path):
                self.send(404)
                return
            with closing(HTTPConnection(url.removeprefix("http://"))) as behind:
                behind.request(self.command, self.path, body, {"Content-Type": "application/json"})
                answer = behind.getresponse()
                self.send(answer.status, answer.read())

        def do_GET(self):
            self.do_POST()

    with _in_background(ThreadingHTTPServer(("127.0.0.1", 0), Gateway)) as server:
        yield f"http://127.0.0.1:{server.server_port}"


if __name__ == "__main__":
    served = Llama(Path(os.environ["LOCKSTEP_MODEL"]), **json.loads(sys.argv[1]))
    Api(served, int(os.environ["LOCKSTEP_PORT"])).serve_forever()
