"""Only the finished part of a critic's reply, outside its reasoning, is read. The endpoint is a stub on loopback."""

import random
from types import SimpleNamespace

import pytest
import torch
import transformers
import urllib3.util.retry

from tests.helpers.http_stub import serving
from trl_ext import UsageError
from trl_ext.critics import Attempt, PolicyCritic
from trl_ext.critics.endpoint import EndpointCritic
from trl_ext.critics.local import ModelCritic
from trl_ext.testing import FakeRun, make_group, tiny_model, tiny_tokenizer

GROUP = make_group([0])
ATTEMPT, VERDICT = Attempt(GROUP, GROUP.rollouts[0], reveal=False), "The attempt is wrong."
SECRET, CRITIQUE = "The reference has 42.", "Add again."


@pytest.fixture(scope="module")
def run():
    return FakeRun()


@pytest.fixture
def server(monkeypatch):
    """`server.answer()` gives a status, headers and a body. Waits are added up in `server.waited`, and take no time."""

    def respond(_):
        stub.calls += 1
        status, headers, body = stub.answer()
        return status, body, headers

    def sleep(seconds):
        stub.waited += seconds

    monkeypatch.setattr(urllib3.util.retry, "time", SimpleNamespace(sleep=sleep))
    with serving(respond) as stub:
        stub.calls, stub.waited = 0, 0
        url = f"{stub.url}/v1"
        stub.critic = lambda **options: EndpointCritic(base_url=url, model="m", patience=1, **options)
        yield stub


def completion(content, reason="stop", **message):
    return 200, {}, {"choices": [{"message": {"content": content, **message}, "finish_reason": reason}]}


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (completion(SECRET, "length"), "cut off.*raise its max_tokens"),
        (completion(None, "length", reasoning_content=SECRET), "cut off"),
        *(
            (completion(SECRET, reason), f"is '{reason}'")
            for reason in ("content_filter", "abort", "tool_calls", "new")
        ),
        (completion(SECRET, None), "did not finish"),
        (completion(f"Wrong. [THINK]{SECRET}"), "ended within its reasoning"),
        (completion(None, refusal="I cannot help."), "refused: 'I cannot help.'"),
        (completion([{"type": "refusal", "refusal": "I cannot help."}]), "refused: 'I cannot help.'"),
        (completion([{"type": "thinking", "text": SECRET}]), "was empty"),
    ],
)
def test_an_endpoints_incomplete_reply_is_a_failure_with_its_true_cause(server, run, answer, cause):
    server.answer = lambda: answer
    with pytest.raises(UsageError, match=cause):
        server.critic().critiques([ATTEMPT], run)
    with pytest.raises(UsageError, match=cause):
        server.critic().rulings([ATTEMPT], lambda reply, _: reply, run)


@pytest.mark.parametrize(
    "answer",
    [
        completion(CRITIQUE, "eos", refusal=None, reasoning_content=SECRET),
        completion(f"{SECRET} The attempt opens <think> twice.</think>\n{CRITIQUE}"),
        completion(f"[THINK]{SECRET}[/THINK]{CRITIQUE}"),
        completion([{"type": "text", "text": "Add "}, {"type": "text", "text": "again."}]),
        completion(
            [{"type": "thinking", "thinking": [{"type": "text", "text": SECRET}]}, {"type": "text", "text": CRITIQUE}]
        ),
    ],
)
def test_an_endpoints_complete_reply_is_read_without_its_reasoning(server, run, answer):
    server.answer = lambda: answer
    assert server.critic().critiques([ATTEMPT], run) == [CRITIQUE]


def test_cut_replies_are_not_taken_for_a_server_that_is_down(server, run):
    server.answer = lambda: completion(CRITIQUE, "length" if server.calls <= 16 else "stop")
    attempts = [Attempt(GROUP, GROUP.rollouts[0], False, response=str(i)) for i in range(32)]
    assert server.critic(concurrency=1).critiques(attempts, run) == [VERDICT] * 16 + [CRITIQUE] * 16


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "0.5"}])
def test_a_limit_by_the_minute_is_waited_out_without_using_the_runs_random_state(server, run, headers):
    server.answer = lambda: (429, headers, {}) if server.waited < 90 else completion(CRITIQUE)
    state = random.getstate()
    assert server.critic().critiques([ATTEMPT], run) == [CRITIQUE]
    assert random.getstate() == state


@pytest.mark.parametrize(("code", "calls"), [("rate_limit_exceeded", 8), ("insufficient_quota", 1)])
def test_a_limit_that_stays_is_given_up_and_named(server, run, code, calls):
    server.answer = lambda: (429, {}, {"error": {"code": code}})
    with pytest.raises(UsageError, match=f"429.*{code}"):
        server.critic().critiques([ATTEMPT], run)
    assert server.calls == calls


def reasoning_tokenizer(opens):
    """Its markers are special tokens, which decoding drops. With `opens`, its template opens the reasoning."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    tokenizer.chat_template += "<think>\n" * opens
    return tokenizer


LOCAL_REPLIES = [
    (True, f"{SECRET}</think>{CRITIQUE}", None, CRITIQUE),
    (False, f"<think>{SECRET}</think>{CRITIQUE}", None, CRITIQUE),
    (True, SECRET, None, VERDICT),
    (False, f"<think>{SECRET}", None, VERDICT),
    (True, f"{SECRET}</think>{CRITIQUE}", len(SECRET), VERDICT),
    (True, f"{SECRET}</think>{CRITIQUE}", len(SECRET) + 4, VERDICT),
]


@pytest.mark.parametrize(("opens", "reply", "limit", "expected"), LOCAL_REPLIES)
def test_the_policy_as_a_critic_keeps_its_reasoning_to_itself(opens, reply, limit, expected):
    tokenizer, group = reasoning_tokenizer(opens), make_group([0], prompt="a")
    group = type(group)(0, group.row | {"prompt": [{"role": "user", "content": "a"}]}, group.rollouts)
    run = FakeRun(script=lambda *_: reply, processing_class=tokenizer, model=tiny_model(vocab_size=len(tokenizer)))
    critic = PolicyCritic(request="{response}", max_tokens=limit)
    assert critic.critiques([Attempt(group, group.rollouts[0], False)], run) == [expected]
    assert run.metrics["critic_failures"] == (expected == VERDICT)


def test_the_policy_has_room_to_reason_as_long_as_it_does_in_a_completion():
    run = FakeRun(script=lambda *_: f"<think>{'x' * 560}</think>{CRITIQUE}", max_completion_length=100)
    assert PolicyCritic(request="{response}").critiques([ATTEMPT], run) == [CRITIQUE]


@pytest.mark.parametrize(
    ("opens", "reply", "limit", "expected"),
    [*LOCAL_REPLIES, (True, f"{'x' * 8000}</think>{CRITIQUE}", None, CRITIQUE)],
    ids=lambda value: str(value)[:30],
)
def test_so_does_a_frozen_model_which_has_room_to_reason(tmp_path, monkeypatch, run, opens, reply, limit, expected):
    tokenizer = reasoning_tokenizer(opens)
    for part in (tokenizer, tiny_model(vocab_size=len(tokenizer))):
        part.save_pretrained(tmp_path)

    def generate(self, input_ids, max_new_tokens, **_):
        return torch.cat([input_ids, tokenizer(reply + "<eos>", return_tensors="pt").input_ids[:, :max_new_tokens]], 1)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", generate)
    assert ModelCritic(model=str(tmp_path), max_tokens=limit).critiques([ATTEMPT], run) == [expected]
