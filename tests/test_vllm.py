"""TRL's real vLLM client, against a stand-in server on loopback that samples from a copy of the tiny model.

The transfer of weights needs NCCL, so it alone is replaced, by a copy within the process.
"""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from trl.generation import vllm_client, vllm_generation

from trl_ext import Plugin, Request, UsageError
from trl_ext.adapter.seams import corrects_vllm_in_loss
from trl_ext.testing import (
    PlainPolicy,
    Recorder,
    make_trainer,
    relative_error,
    standardise,
    tiny_model,
    tiny_tokenizer,
    weight_update,
)

pytestmark = pytest.mark.skipif(not corrects_vllm_in_loss(), reason="plugins need a newer TRL with vLLM's correction")
SCRIPT = {"a": ["yes", "no", "nah", "n"], "bb": ["n", "y", "nope", "yep"]}


def script(prompt, sample, _=0):
    return SCRIPT.get(prompt, ["yup"] * 99)[sample]


@pytest.fixture
def server(monkeypatch):
    """It writes what `script` says, and reports its model's true log-probs plus `server.drift`."""
    model, tokenizer = tiny_model(), tiny_tokenizer()

    def choice(prompt, sample, body):
        ids = tokenizer(script(tokenizer.decode(prompt), sample) + "<eos>")["input_ids"][: body["max_tokens"]]
        ids = ids[: stand_in.longest]
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / body["temperature"]
        logps = (logits.log_softmax(1)[range(len(ids)), ids] + stand_in.drift).tolist()
        reported = {"tokens": [f"token_id:{i}" for i in ids], "token_logprobs": logps, "top_logprobs": [{}] * len(ids)}
        return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": reported}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(
                {"data": [{"id": "tiny"}], "vllm_config": {"model_config": {"logprobs_mode": "processed_logprobs"}}}
            )

        def do_POST(self):
            if self.path != "/v1/completions":
                return self.reply({"success": True})
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            stand_in.calls.append(
                ([tokenizer.decode(prompt) for prompt in body["prompt"]], body["n"], body["max_tokens"])
            )
            return self.reply({"choices": [choice(p, i, body) for p in body["prompt"] for i in range(body["n"])]})

        def reply(self, body):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    for module in (vllm_client, vllm_generation):
        monkeypatch.setattr(module, "is_vllm_available", lambda *_, **__: True)
    monkeypatch.setattr(vllm_client.VLLMClient, "init_communicator", lambda *_, **__: None)
    monkeypatch.setattr(
        vllm_client.VLLMClient, "update_named_params", lambda _, __, named: model.load_state_dict(dict(named))
    )
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as stand_in:
        stand_in.calls, stand_in.drift, stand_in.longest = [], 0.0, None
        url = f"http://127.0.0.1:{stand_in.server_port}"
        stand_in.settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url}
        threading.Thread(target=stand_in.serve_forever, args=[0.01], daemon=True).start()
        yield stand_in
        stand_in.shutdown()


@pytest.mark.parametrize("plugin", ["rlep", "critique", "golf", {"replay": {"min_cache_to_replay": 4}}], ids=str)
def test_a_faithful_server_gives_the_update_of_local_generation(server, with_columns, plugin):
    """So the correction is 1 on sampled rows at temperature 0.6, and on a 50-token row that the server never saw."""
    data = with_columns(SCRIPT, solution=["y" * 49] * 2)
    settings = {
        "plugins": [plugin],
        "temperature": 0.6,
        "max_completion_length": 50,
        "max_steps": 2,
        "learning_rate": 0.01,
    }
    remote = weight_update(make_trainer(data, **settings, **server.settings))
    assert relative_error(remote, weight_update(make_trainer(data, script, **settings))) < 1e-4


def test_a_drifting_server_is_corrected_as_trl_corrects_it(server):
    faithful = weight_update(make_trainer(list(SCRIPT), plugins=[Recorder()], **server.settings))
    server.drift = -0.05
    ours = weight_update(make_trainer(list(SCRIPT), plugins=[Recorder()], **server.settings))
    assert relative_error(ours, weight_update(make_trainer(list(SCRIPT), fast=False, **server.settings))) < 1e-4
    assert relative_error(ours, faithful) > 0.05


def test_a_prefix_is_not_corrected_and_the_tokens_after_it_are(server):
    class Starts(Plugin):
        def shape_requests(self, group, run):
            return [Request(group.prompt, run.tokenize(start)) for start in ("y", "nn", "n", "no")]

    server.drift = -0.05
    policy = PlainPolicy()
    pairs = zip(standardise([1, 0, 0, 0]), ("y", "nn", "n", "no"), strict=True)
    rows = [a * policy.logps("a", f"{start}yup") for a, start in pairs]
    policy.step(-torch.cat([torch.cat([row[:-4], math.exp(0.05) * row[-4:]]) for row in rows]).mean())
    trainer = make_trainer(["a"], plugins=[Starts()], vllm_importance_sampling_mode="token_truncate", **server.settings)
    assert relative_error(weight_update(trainer), policy.update) < 1e-4


def test_every_hint_and_its_budget_reach_the_server_and_equal_prompts_stay_two_groups(server):
    class Hints(Plugin):
        def end_step(self, run):
            run.generate([Request(f"hint {i}", max_tokens=30) for i in range(4)])

    recorder = Recorder()
    make_trainer(["a", "a"], plugins=[Hints(), recorder], **server.settings).train()
    assert server.calls == [(["a", "a"], 4, 12), ([f"hint {i}" for i in range(4)], 1, 30)]
    assert [group.prompt_id for group in recorder.trained[0]] == [0, 1]


def test_an_empty_completion_is_named(server):
    server.longest = 0
    with pytest.raises(UsageError, match="vLLM gave a completion without any token"):
        make_trainer(list(SCRIPT), **server.settings).train()
