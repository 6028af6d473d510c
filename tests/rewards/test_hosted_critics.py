"""The endpoint critic against a mock on loopback that keeps the rules of OpenAI's and Azure's chat completions.

From Microsoft's "Azure OpenAI REST API reference": a deployment's path needs `api-version` in the query, and a key goes
in the header `api-key`. From its "Azure OpenAI reasoning models": the fields that such models refuse. From OpenAI's API
reference: `max_completion_tokens` counts hidden reasoning too.
"""

import datetime
import json
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.helpers.http_stub import serving
from trl_ext import UsageError
from trl_ext.cli import main
from trl_ext.pipeline.hooks import resolve_plugins
from trl_ext.testing import Recorder, make_trainer

KEY, CRITIQUE = "sk-hunter2", "The math is off."
DEPLOYMENT, VERSION = "/openai/deployments/judge", "?api-version=2024-10-21"
NOT_FOR_REASONING = ("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias")
REASONING = {"max_tokens": None, "temperature": None, "max_completion_tokens": 8192, "reasoning_effort": "low"}


def answer(path, headers, body):
    """The status, and the reply's content or its error."""
    address = urlsplit(path)
    if address.path == "/v1/chat/completions":
        if headers["Authorization"] != f"Bearer {KEY}":
            return 401, "Incorrect API key provided"
    elif address.path == f"{DEPLOYMENT}/chat/completions" and "api-version" in parse_qs(address.query):
        if headers["api-key"] != KEY:
            return 401, f"Access denied for {headers['api-key']} of {headers['X-Team']}"
    else:
        return 404, "Resource not found"
    if body["model"] == "o4-mini":
        if refused := [name for name in NOT_FOR_REASONING if name in body]:
            return 400, f"Unsupported parameter: '{refused[0]}' is not supported with this model."
        if body.get("max_completion_tokens", 10**5) < 1000:
            return 200, ""
    return 200, CRITIQUE


@pytest.fixture
def service(monkeypatch):
    """`service.calls` holds each request's headers and body. The first `service.busy` get status 429."""

    def respond(request):
        mock.calls.append((request.headers, request.body))
        if len(mock.calls) <= mock.busy:
            return 429, {"error": {"message": "Slow down"}}
        status, text = answer(request.path, request.headers, request.body)
        return status, {"choices": [{"message": {"content": text}}]} if status == 200 else {"error": {"message": text}}

    for name, value in {"CRITIC_KEY": f"{KEY}\n", "TEAM": "math"}.items():
        monkeypatch.setenv(name, value)
    with serving(respond) as mock:
        mock.calls, mock.busy = [], 0
        mock.openai = {"base_url": f"{mock.url}/v1", "api_key_env": "CRITIC_KEY"}
        mock.azure = {"base_url": mock.url + DEPLOYMENT + VERSION, "headers": {"api-key": "${CRITIC_KEY}"}}
        yield mock


def critique(**settings):
    """What the critic wrote about the wrong attempts of one step. A failure ends the run."""
    critic, recorder = {"type": "endpoint", "model": "gpt-4o", "patience": 1, "backoff": 0} | settings, Recorder()
    make_trainer(["Q"], lambda *_: "no", plugins=[{"critique": {"critic": critic}}, recorder]).train()
    (written,) = [row.meta["critique"] for row in recorder.trained[0][0].rollouts if not row.fresh]
    return written


def test_by_default_a_request_has_only_the_usual_fields(service):
    assert critique(**service.openai, request="{response}") == CRITIQUE
    messages = [{"role": "user", "content": "no"}]
    assert service.calls[0][1] == {"model": "gpt-4o", "messages": messages, "temperature": 0.7}


def test_a_reasoning_model_is_reached_by_what_its_refusal_advises(service):
    with pytest.raises(UsageError, match=r"Unsupported parameter.*extra_body: \{max_tokens: null, temperature: null"):
        critique(**service.openai, model="o4-mini")
    assert critique(**service.openai, model="o4-mini", extra_body=REASONING) == CRITIQUE
    assert service.calls[-1][1]["reasoning_effort"] == "low"


@pytest.mark.parametrize("ending", ["", "/", "/chat/completions"])
def test_azure_is_reached_and_retried_at_each_form_of_its_address(service, ending):
    service.busy = 1
    assert critique(**service.azure | {"base_url": service.url + DEPLOYMENT + ending + VERSION}) == CRITIQUE
    assert [headers["Authorization"] for headers, _ in service.calls] == [None, None]


def test_further_headers_are_sent_and_leave_the_critique_whole(service):
    headers = {"X-Team": "of ${TEAM}", "X-Cache": True, "X-Version": datetime.date(2025, 1, 31)}
    assert critique(**service.openai, headers=headers) == CRITIQUE
    assert [service.calls[0][0][name] for name in headers] == ["of math", "true", "2025-01-31"]


@pytest.mark.parametrize(("key", "status"), [(KEY, 0), ("sk-revoked", 2)])
def test_no_secret_reaches_a_message_the_run_folder_or_a_checkpoint(
    service, recipe, capsys, caplog, monkeypatch, key, status
):
    monkeypatch.setenv("CRITIC_KEY", key)
    monkeypatch.setenv("TEAM", "team-of-ours")
    critic = {"type": "endpoint", "model": "o4-mini", "extra_body": REASONING, **service.azure}
    critic["headers"]["X-Team"] = "${TEAM}"
    path = recipe(f"plugins: [critique: {{critic: {json.dumps(critic)}}}]\nsave_strategy: steps\nsave_steps: 2")
    assert main(["train", path]) == status
    printed = "".join(capsys.readouterr()) + caplog.text
    saved = b"".join(file.read_bytes() for file in Path("out").rglob("*") if file.is_file())
    assert ("Access denied for <key> of <key>" in printed) == bool(status)
    assert "${CRITIC_KEY}" in Path("out/checkpoint-2/trl_ext/state.json").read_text()
    for secret in (key, "team-of-ours"):
        assert secret not in printed
        assert secret.encode() not in saved


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base_url": f"http://127.0.0.1/v1{VERSION}&api-key={KEY}"}, "query seems to hold a key"),
        ({"base_url": f"http://127.0.0.1/v1?{KEY}"}, "query seems to hold a key"),
        ({"headers": {"api-key": KEY}}, "seems to hold a secret"),
        *(({"headers": {name: KEY}}, "seems to hold a secret") for name in ("X-JWT", "X-Bearer", "pwd", "passphrase")),
        ({"base_url": f"http://127.0.0.1/v1?jwt={KEY}"}, "query seems to hold a key"),
        ({"headers": {"Authorization": f"Bearer {KEY}"}}, "seems to hold a secret"),
        ({"headers": f"api-key: {KEY}"}, "must map names to values"),
        ({"headers": {f"api-key:{KEY}": None}}, "name of a header"),
        ({"headers": {"X-Team": "${team}"}}, "in capitals"),
        ({"headers": {"X-Team": "one\ntwo"}}, "one line"),
        ({"extra_body": {"stream": True}}, "decides 'stream' itself"),
        ({"extra_body": {"api_key": KEY}}, "would be saved"),
    ],
)
def test_bad_settings_are_refused_without_repeating_a_key(settings, message):
    critic = {"type": "endpoint", "model": "m", "base_url": "http://127.0.0.1"} | settings
    with pytest.raises(UsageError, match=message) as refusal:
        resolve_plugins([{"critique": {"critic": critic}}])
    assert KEY not in str(refusal.value)


def test_a_variable_that_is_not_set_is_refused_before_any_call(service):
    with pytest.raises(UsageError, match="header api-key needs the environment variable NO_SUCH_KEY"):
        critique(**service.azure | {"headers": {"api-key": "${NO_SUCH_KEY}"}})
    assert not service.calls
