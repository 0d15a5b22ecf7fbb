"""Any server that speaks OpenAI's chat completions: vLLM, Ollama, llama.cpp or a hosted one."""

import ipaddress
import itertools
import os
import re
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import urlsplit

from privacy.errors import PrivacyError, require_count, require_positive
from privacy.text.cache import Cache
from privacy.text.chat import THOUGHTS, Reply, Request

_BYTES_PER_TOKEN = 3  # English has about 4, so this overestimates
_ADVICE = dict.fromkeys([401, 402, 403], "Check the key in the variable that key_variable names.")
_ADVICE[404] = "Check the model's name, and that the url ends in /v1."
_OVERFLOW = re.compile(r"context (length|size|window)|context_length|too (long|many tokens)", re.I)


@dataclass(frozen=True)
class _Form:
    """A way to put a request. Servers differ in which they take, and say so only by failing."""

    is_reasoning: bool  # OpenAI's reasoning models take no temperature, and have another name for the limit
    merges_system: bool
    omits_schema: bool

    def body(self, request: Request, limit: int) -> dict[str, Any]:
        merged = [{"role": "user", "content": f"{request.system}\n\n{request.user}"}]
        body: dict[str, Any] = {"messages": merged if self.merges_system else request.messages}
        body |= {"max_completion_tokens": limit} if self.is_reasoning else {"temperature": 0.1, "max_tokens": limit}
        schema = {"type": "json_schema", "json_schema": {"name": "reply", "schema": request.schema, "strict": True}}
        return body if self.omits_schema else body | {"response_format": schema}


_FORMS = [_Form(*choices) for choices in itertools.product([False, True], repeat=3)]


@dataclass
class ServerModel:
    """`key_variable` names the environment variable that holds a key; no key is sent without it.

    `context` is the server's, in tokens. `token_budget` bounds the tokens that this object asks for, replies included.
    `thinking_tokens` is added to the limit of each reply, as far as `context` allows, once the model is seen to think.
    """

    name: str
    url: str
    allow_remote: bool = False
    key_variable: str | None = None
    cache: str | os.PathLike[str] | None = None
    context: int = 8192
    concurrency: int = 4
    timeout: float = 300
    retries: int = 2
    token_budget: int | None = None
    thinking_tokens: int = 4096

    def __post_init__(self) -> None:
        self._is_local = is_local(self.url)
        if not self._is_local and self.allow_remote is not True:
            raise PrivacyError(
                f"{urlsplit(self.url).hostname} is not this machine, and would see the texts unprotected. "
                "Set allow_remote=true to send them there."
            )
        if self.key_variable is not None and not re.fullmatch(
            r"\s*[!-~]+\s*", os.environ.get(str(self.key_variable), "")
        ):
            raise PrivacyError(
                "key_variable must be the name of an environment variable that holds a key, not the key."
            )
        for name, least in (("context", 256), ("concurrency", 1), ("retries", 0), ("thinking_tokens", 0)):
            require_count(name, getattr(self, name), least=least)
        require_positive("timeout", self.timeout)
        if self.token_budget is not None:
            require_count("token_budget", self.token_budget)
        self._lock, self._spent, self._form, self._has_answered = threading.Lock(), 0, 0, False
        self._thinks = self._has_tried_all_forms = False

    def chat(self, requests: Sequence[Request]) -> list[Reply]:
        import openai

        key = os.environ[self.key_variable].strip() if self.key_variable else "none"
        # A redirect, or a proxy from the environment, would take the texts to a host that nobody allowed.
        transport = openai.DefaultHttpxClient(
            follow_redirects=False, trust_env=not self._is_local, event_hooks={"request": [_strip]}
        )
        limits: Any = {"timeout": self.timeout, "max_retries": self.retries, "http_client": transport}
        headers = {"Authorization": f"Bearer {key}"}  # or one from the client's own environment variables would win
        with openai.OpenAI(base_url=self.url, api_key=key, default_headers=headers, **limits) as client:
            pool = ThreadPoolExecutor(self.concurrency)
            try:
                return list(pool.map(lambda request: self._reply(client, request), requests))
            except KeyboardInterrupt:
                print("Waiting for the requests under way, to keep their answers. Ctrl-C stops that.", file=sys.stderr)
                raise
            finally:
                pool.shutdown(cancel_futures=True)

    def _reply(self, client: Any, request: Request) -> Reply:
        cache, key = Cache(self.cache), (self.name, self.url, self.context, asdict(request))
        if (kept := cache.get(*key)) and kept["status"] == "ok":
            return Reply(**kept)
        if kept := cache.get(*key, self.thinking_tokens):
            return Reply(**kept)
        size = len((request.system + request.user).encode(errors="replace")) // _BYTES_PER_TOKEN
        if size + request.most_tokens > self.context:
            return Reply("too_long")
        reply = self._send(client, request, size)
        if "{" in reply.text:  # anything else is worth asking again, and so is a cut reply once it has more room
            cache.put(asdict(reply), *key, *[self.thinking_tokens] * (reply.status != "ok"))
        return reply

    def _charge(self, tokens: int) -> None:
        with self._lock:
            if self.token_budget is not None and self._spent + tokens > self.token_budget:
                raise PrivacyError(
                    f"The next request could pass token_budget={self.token_budget:,}. "
                    "Run again to go on: the answers in the cache aren't paid for twice."
                )
            self._spent += tokens

    def _send(self, client: Any, request: Request, size: int) -> Reply:
        """`size` is the prompt's, in tokens. No error's text is passed on, as servers quote keys and prompts."""
        import openai

        room, place = min(self.thinking_tokens, self.context - size - request.most_tokens), self._form
        is_unsettled = not (self._has_answered or self._has_tried_all_forms)
        while place < len(_FORMS):
            limit = request.most_tokens + room * (self._thinks or _FORMS[place].is_reasoning)
            used = most = size + limit
            self._charge(most)
            try:
                completion = client.chat.completions.create(model=self.name, **_FORMS[place].body(request, limit))
                self._form, self._has_answered = place, True
                reply, counted, has_thought = _read(completion, request)
                used, self._thinks = counted or most, self._thinks or has_thought
                if reply.status != "cut_off" or not has_thought or limit == request.most_tokens + room:
                    return reply
            except openai.APITimeoutError:
                return Reply("timeout")
            except openai.APIConnectionError:
                if not self._has_answered:
                    raise PrivacyError(f"No server answers at {self.url}.") from None
                return Reply("server_error")
            except openai.APIStatusError as error:
                used = 0 if error.status_code < 500 else most
                if status := self._status(error, is_unsettled, is_last=place == len(_FORMS) - 1):
                    return Reply(status)
                place += 1
            except (AttributeError, LookupError, TypeError, ValueError, openai.APIError):
                return Reply("unreadable")
            finally:
                with self._lock:
                    self._spent += used - most
        self._has_tried_all_forms = True
        return Reply("server_error")

    def _status(self, error: Any, is_unsettled: bool, is_last: bool) -> str | None:
        """None if another form of the request may succeed. Some servers answer 500 to a form that they don't take."""
        code = error.status_code
        if "insufficient_quota" in (error.type, error.code):
            raise PrivacyError(f"{self.url} says that the account has no credit left.") from None
        if code in (400, 413, 422, 500) and _OVERFLOW.search(str(error)):
            return "too_long"
        if code in (400, 422):
            if is_last and not self._has_answered:
                raise PrivacyError(f"{self.url} rejects every form of request. {_ADVICE[404]}") from None
            return None
        if code < 405:
            advice = _ADVICE.get(code, "Give the address itself, as redirects aren't followed.")
            raise PrivacyError(f"{self.url} answered HTTP {code}. {advice}") from None
        return None if code in (500, 501) and is_unsettled else "server_error"


def _strip(request: Any) -> None:
    """The client adds headers from OPENAI_* variables, which were meant for another host."""
    for name in set(request.headers) - {
        "accept",
        "authorization",
        "content-length",
        "content-type",
        "host",
        "user-agent",
    }:
        del request.headers[name]


def _read(completion: Any, request: Request) -> tuple[Reply, int, bool]:
    """The reply, the tokens that it used, and whether the model thought before it answered."""
    choice, usage = completion.choices[0], completion.usage
    read, used = (getattr(usage, key, 0) or 0 for key in ("prompt_tokens", "total_tokens"))
    if 0 < read < len(request.user.split()):  # a word is at least one token, so the server cut the prompt in silence
        return Reply("too_long"), used, False
    content = choice.message.content or ""
    parts = [
        {"text": one} if isinstance(one, str) else one for one in (content if type(content) is list else [content])
    ]
    kinds = {part.get("type", "text") for part in parts}
    if choice.finish_reason == "content_filter" or getattr(choice.message, "refusal", None) or "refusal" in kinds:
        return Reply("refused"), used, False
    text = "".join(part["text"] for part in parts if part.get("type", "text") in ("text", "output_text"))
    is_cut = choice.finish_reason == "length"
    signs = (
        is_cut and not text.lstrip().startswith(("{", "```")),  # some servers hide thoughts, and some don't mark them
        THOUGHTS.match(text.lstrip()),
        kinds & {"thinking", "reasoning"},
        *(getattr(choice.message, key, None) for key in ("reasoning_content", "reasoning")),
        getattr(getattr(usage, "completion_tokens_details", None), "reasoning_tokens", None),
    )
    return Reply("cut_off" if is_cut else "ok", text), used, any(signs)


def is_local(url: str) -> bool:
    try:
        parts = urlsplit(str(url))
        host, _ = parts.hostname, parts.port
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https"):
        raise PrivacyError("url must look like http://localhost:8000/v1.")
    if "@" in parts.netloc or re.search(r"[?#\\\s]", url):
        raise PrivacyError("url can't hold a password, a query or a space. Give a key through key_variable.")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
