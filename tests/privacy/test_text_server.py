import json
import threading
import time

import pytest
from support.servers import completion, serving

from privacy import PrivacyError
from privacy.text import ServerModel
from privacy.text.chat import Request, ask, record


def request(text="one two three four five six"):
    return Request("system", text, record(), 50)


def status(script, **options):
    with serving(script) as server:
        return ServerModel("m", server.url, **options).chat([request()])[0].status, server.seen


def test_requests_run_side_by_side_and_keep_their_order():
    together = threading.Barrier(3, timeout=20)

    def script(body):
        together.wait()
        return body["messages"][-1]["content"]

    with serving(script) as server:
        replies = ServerModel("m", server.url, concurrency=3).chat([request(str(n)) for n in range(6)])
    assert [one.text for one in replies] == list("012345")


@pytest.mark.parametrize(
    ("reply", "expected", "tries"),
    [
        ((503, {}, {}), "server_error", 3),
        ((500, {"error": {"message": "exceeds the context size"}}, {}), "too_long", 3),
        (completion([{"type": "refusal", "refusal": "no"}]), "refused", 1),
        (completion([1]), "unreadable", 1),
        ((429, {}, {}), "server_error", 3),
        ((400, {"error": {"message": "maximum context length is 4096"}}, {}), "too_long", 1),
        ((200, {"choices": []}, {}), "unreadable", 1),
        (completion("{", finish="length"), "cut_off", 1),
        (completion(None, refusal="no"), "refused", 1),
        (completion("", finish="content_filter"), "refused", 1),
    ],
)
def test_each_fault_has_its_status_and_bounded_retries(reply, expected, tries):
    found, seen = status(lambda _: reply)
    assert (found, len(seen)) == (expected, tries)


def test_a_slow_server_times_out():
    assert status(lambda _: time.sleep(1) or "{}", timeout=0.1, retries=0)[0] == "timeout"


def test_trap_7_a_prompt_that_the_server_cut_or_that_cannot_fit_is_never_answered():
    assert status(lambda _: completion("{}", prompt_tokens=3))[0] == "too_long"
    assert status(lambda _: completion("{}", prompt_tokens=30))[0] == "ok"
    with serving(lambda _: "{}") as server:
        assert ServerModel("m", server.url, context=256).chat([request("word " * 300)])[0].status == "too_long"
    assert not server.seen


def test_a_server_without_schemas_is_asked_plainly_from_then_on():
    with serving(lambda body: (400, {}, {}) if "response_format" in body else "{}") as server:
        replies = ServerModel("m", server.url, concurrency=1).chat([request("a"), request("b")])
    assert [one.status for one in replies] == ["ok", "ok"]
    assert ["response_format" in one.body for one in server.seen] == [True, False, False]


@pytest.mark.parametrize("code", [400, 422, 500, 501])
@pytest.mark.parametrize(("has_schemas", "has_system"), [(False, True), (True, False), (False, False)])
def test_a_server_is_asked_in_the_fullest_form_that_it_takes(code, has_schemas, has_system):
    def form(body):
        return "response_format" in body, body["messages"][0]["role"] == "system"

    def script(body):
        return (code, {}, {}) if form(body)[0] > has_schemas or form(body)[1] > has_system else "{}"

    found, seen = status(script, retries=0)
    assert (found, form(seen[-1].body)) == ("ok", (has_schemas, has_system))
    assert seen[-1].body["messages"][0]["content"].startswith("system")


def test_a_broken_server_is_tried_in_every_form_only_once():
    with serving(lambda _: (500, {}, {})) as server:
        replies = ServerModel("m", server.url, concurrency=1, retries=0).chat([request(str(n)) for n in range(3)])
    assert ({one.status for one in replies}, len(server.seen)) == ({"server_error"}, 8 + 2)


def thinker(cut):
    return lambda body: '{"a": 1}' if body["max_tokens"] > 600 else cut


@pytest.mark.parametrize(
    "cut",
    [
        completion("", "length"),
        completion('<think>It may be {"a": 2}, or', "length"),
        completion('{"a', "length", reasoning_content="Let me see."),
    ],
)
def test_a_model_that_thinks_is_given_room_from_then_on(cut):
    with serving(thinker(cut)) as server:
        replies = ServerModel("m", server.url, concurrency=1).chat([request("a"), request("b")])
    assert [one.status for one in replies] == ["ok", "ok"]
    assert [one.body["max_tokens"] for one in server.seen] == [50, 50 + 4096, 50 + 4096]


def test_room_for_thoughts_stays_in_the_context_and_more_of_it_mends_a_cut_reply(tmp_path):
    with serving(thinker(completion("<think>{", "length"))) as server:

        def ask_with(**options):
            return ServerModel("m", server.url, cache=tmp_path / "cache", **options).chat([request()])[0].status

        assert [ask_with(thinking_tokens=tokens) for tokens in (0, 100, 1000)] == ["cut_off", "cut_off", "ok"]
        assert ask_with(context=700) == "ok"
    assert 600 < server.seen[-1].body["max_tokens"] < 700


def test_a_reasoning_models_larger_limit_counts_against_the_budget():
    with serving(lambda body: (400, {}, {}) if "max_tokens" in body else "{}") as server:
        assert ServerModel("m", server.url).chat([request()])[0].status == "ok"
        assert "response_format" in server.seen[-1].body
        with pytest.raises(PrivacyError, match="token_budget"):
            ServerModel("m", server.url, token_budget=3 * request().most_tokens).chat([request()])


@pytest.mark.parametrize(
    ("reply", "cause"),
    [((429, {"error": {"type": "insufficient_quota"}}, {}), "no credit"), ((400, {}, {}), "every form")],
)
def test_a_fault_that_no_retry_mends_is_named(reply, cause):
    with pytest.raises(PrivacyError, match=cause):
        status(lambda _: reply)


def test_a_run_that_the_budget_stopped_resumes_without_paying_twice(tmp_path):
    requests, options = [request(f"secret {n}") for n in range(6)], {"cache": tmp_path / "cache", "concurrency": 1}
    with serving(lambda _: completion("{}", prompt_tokens=40)) as server:
        with pytest.raises(PrivacyError, match="token_budget=220"):
            ServerModel("m", server.url, token_budget=220, **options).chat(requests)
        assert len(server.seen) == 4
        ServerModel("m", server.url, token_budget=220, **options).chat(requests)
    assert len(server.seen) == 6
    assert b"secret" not in (tmp_path / "cache").read_bytes()
    assert (tmp_path / "cache").stat().st_mode & 0o077 == 0


def test_a_passing_fault_is_not_cached(tmp_path):
    replies = iter([(503, {}, {}), "{}"])
    with serving(lambda _: next(replies)) as server:
        model = ServerModel("m", server.url, cache=tmp_path / "cache", retries=0)
        assert [model.chat([request()])[0].status for _ in range(2)] == ["server_error", "ok"]


@pytest.mark.parametrize("host", ["example.invalid", "localhost.example.invalid", "127.0.0.1.example.invalid"])
def test_trap_8_another_host_needs_an_opt_in(host):
    with pytest.raises(PrivacyError, match="allow_remote=true"):
        ServerModel("m", f"https://{host}/v1")
    assert ServerModel("m", f"https://{host}/v1", allow_remote=True).name == "m"


def test_trap_8_neither_a_redirect_nor_a_proxy_gets_the_text(monkeypatch):
    with serving(lambda _: "{}") as other:
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, other.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with pytest.raises(PrivacyError, match="HTTP 307"):
            status(lambda _: (307, {}, {"Location": f"{other.url}/chat/completions"}))
    assert not other.seen


def test_trap_8_only_the_named_key_is_sent_and_no_message_holds_one(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID"):
        monkeypatch.setenv(name, "sk-ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer sk-ambient\nX-Api-Key: sk-ambient")
    monkeypatch.setenv("MINE", "sk-mine")
    assert "sk-" not in str(status(lambda _: "{}")[1][0].headers)
    assert status(lambda _: "{}", key_variable="MINE")[1][0].headers["Authorization"] == "Bearer sk-mine"
    for attempt in (
        lambda: status(lambda _: (401, {"error": {"message": "bad key sk-mine"}}, {}), key_variable="MINE"),
        lambda: ServerModel("m", "http://localhost/v1", key_variable="sk-mine"),
        lambda: ServerModel("m", "http://me:sk-mine@localhost/v1"),
        lambda: ServerModel("m", "http://localhost/v1?key=sk-mine"),
    ):
        with pytest.raises(PrivacyError, match="key_variable") as caught:
            attempt()
        assert "sk-" not in str(caught.value)
        assert caught.value.__cause__ is None


def test_a_server_that_is_down_is_named():
    with serving(lambda _: "{}") as server:
        pass
    with pytest.raises(PrivacyError, match="No server answers"):
        ServerModel("m", server.url, retries=0).chat([request()])


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (['```json\n{"a": 1}\n```'], 1),
        (['<think>maybe {"a": 2}</think>Here: {"a": 1} Done.'], 1),
        (['[THINK]maybe {"a": 2}[/THINK]{"a": 1}'], 1),
        (['<think>maybe {"a": 2}', '{"a": 1}'], 1),
        (['```json\n{"a": 1, "b": "</think>{}"}\n```'], 1),
        ([completion([{"type": "thinking", "text": '{"a": 2}'}, {"type": "text", "text": '{"a":'}, " 1}"])], 1),
        (["I cannot help with that."], "refused"),
        (["hmm", json.dumps({"a": 1})], 1),
        (["hmm", '{"b": 1}'], "unreadable"),
    ],
)
def test_replies_are_unwrapped_and_asked_for_once_more(texts, expected):
    replies = iter(texts)
    with serving(lambda _: next(replies)) as server:
        assert ask(ServerModel("m", server.url), [request()], lambda _, reply: reply["a"]) == [expected]
    assert len(server.seen) == len(texts)
