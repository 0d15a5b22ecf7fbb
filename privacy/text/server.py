"""Any server that speaks OpenAI's chat completions: vLLM, Ollama, llama.cpp or a hosted one."""

import ipaddress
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
from privacy.text.chat import Reply, Request

_BYTES_PER_TOKEN = 3  # English has about 4, so this overestimates
_ADVICE = dict.fromkeys([401, 402, 403], "Check the key in the variable that key_variable names.")
_ADVICE[404] = "Check the model's name, and that the url ends in /v1."
_OVERFLOW = re.compile(r"context (length|size|window)|context_length|too (long|many tokens)", re.I)


@dataclass
class ServerModel:
    """`key_variable` names the environment variable that holds a key; no key is sent without it.

    `context` is the server's, in tokens. `token_budget` bounds the tokens that this object asks for, replies included.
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
        for name, least in (("context", 256), ("concurrency", 1), ("retries", 0)):
            require_count(name, getattr(self, name), least=least)
        require_positive("timeout", self.timeout)
        if self.token_budget is not None:
            require_count("token_budget", self.token_budget)
        self._lock, self._spent, self._form, self._has_answered = threading.Lock(), 0, 0, False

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
        if kept := cache.get(*key):
            return Reply(**kept)
        reserved = (
            len((request.system + request.user).encode(errors="replace")) // _BYTES_PER_TOKEN + request.most_tokens
        )
        if reserved > self.context:
            return Reply("too_long")
        reply = self._send(client, request, reserved)
        if reply.status in ("ok", "cut_off") and "{" in reply.text:  # anything else is worth asking again
            cache.put(asdict(reply), *key)
        return reply

    def _charge(self, tokens: int) -> None:
        with self._lock:
            if self.token_budget is not None and self._spent + tokens > self.token_budget:
                raise PrivacyError(
                    f"The next request could pass token_budget={self.token_budget:,}. "
                    "Run again to go on: the answers in the cache aren't paid for twice."
                )
            self._spent += tokens

    def _send(self, client: Any, request: Request, reserved: int) -> Reply:
        """No error's text is passed on, as servers quote keys and prompts in them."""
        import openai

        plain = {"temperature": 0.1, "max_tokens": request.most_tokens}
        schema = {"type": "json_schema", "json_schema": {"name": "reply", "schema": request.schema, "strict": True}}
        reasoning = {"max_completion_tokens": 4 * request.most_tokens}  # such a model's thoughts count too
        forms: list[Any] = [
            plain | {"response_format": schema},
            plain,
            reasoning | {"response_format": schema},
            reasoning,
        ]
        for form in range(self._form, len(forms)):
            used = most = reserved + 3 * request.most_tokens * ("max_completion_tokens" in forms[form])
            self._charge(most)
            try:
                completion = client.chat.completions.create(model=self.name, messages=request.messages, **forms[form])
                self._form, self._has_answered = form, True
                reply, counted = _read(completion, request)
                used = counted or most
                return reply
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                used = 0
                if _OVERFLOW.search(str(error)):
                    return Reply("too_long")
                if form == len(forms) - 1 and not self._has_answered:
                    raise PrivacyError(f"{self.url} rejects every form of request. {_ADVICE[404]}") from None
            except openai.APITimeoutError:
                return Reply("timeout")
            except openai.APIConnectionError:
                if not self._has_answered:
                    raise PrivacyError(f"No server answers at {self.url}.") from None
                break
            except openai.APIStatusError as error:
                if "insufficient_quota" in (error.type, error.code):
                    raise PrivacyError(f"{self.url} says that the account has no credit left.") from None
                if error.status_code < 405:
                    advice = _ADVICE.get(error.status_code, "Give the address itself, as redirects aren't followed.")
                    raise PrivacyError(f"{self.url} answered HTTP {error.status_code}. {advice}") from None
                break
            except (AttributeError, LookupError, TypeError, ValueError, openai.APIError):
                return Reply("unreadable")
            finally:
                with self._lock:
                    self._spent += used - most
        return Reply("server_error")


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


def _read(completion: Any, request: Request) -> tuple[Reply, int]:
    choice, usage = completion.choices[0], completion.usage
    read, used = (getattr(usage, key, 0) or 0 for key in ("prompt_tokens", "total_tokens"))
    if 0 < read < len(request.user.split()):  # a word is at least one token, so the server cut the prompt in silence
        return Reply("too_long"), used
    if choice.finish_reason == "content_filter" or getattr(choice.message, "refusal", None):
        return Reply("refused"), used
    return Reply("cut_off" if choice.finish_reason == "length" else "ok", str(choice.message.content or "")), used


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
