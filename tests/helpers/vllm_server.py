"""A stand-in vLLM server on loopback, which samples from a copy of the tiny model."""

import pytest
import torch
from peft import PeftModel
from trl.generation import vllm_client, vllm_generation

from tests.helpers.http_stub import serving
from trl_ext.testing import (
    tiny_model,
    tiny_tokenizer,
)

SCRIPT = {"a": ["yes", "no", "nah", "n"], "bb": ["n", "y", "nope", "yep"]}


def script(prompt, sample, _=0):
    return SCRIPT.get(prompt, ["yup"] * 99)[sample]


@pytest.fixture(name="server")
def vllm_server(monkeypatch):
    """It writes what `server.script` says, and reports its model's true log-probs plus `server.drift`.

    Those are at the request's temperature only if `server.mode` says so. It gives `server.first` for each first token.
    Like vLLM it refuses over 1,024 prompts at once, and like older ones a `max_tokens` that passes `server.context`.
    With `server.enable_lora` it loads adapters from their files, and samples from the one that a request names.
    """
    model, tokenizer = tiny_model(), tiny_tokenizer()
    models = {"tiny": model}

    def choice(prompt, sample, body):
        ids = tokenizer(stand_in.script(tokenizer.decode(prompt), sample) + "<eos>")["input_ids"][: body["max_tokens"]]
        ids = ids[: stand_in.longest]
        if body["logprobs"] is None:
            return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": None}
        logits = models[body["model"]](torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        stage, _, kind = (stand_in.mode or "raw_logprobs").partition("_")
        logits = logits / (body["temperature"] or 1) if stage == "processed" else logits
        values = logits.log_softmax(1) if kind == "logprobs" else logits
        logps = (values[range(len(ids)), ids] + stand_in.drift).tolist()
        if stand_in.first is not None:
            logps[0] = stand_in.first
        reported = {"tokens": [f"token_id:{i}" for i in ids], "token_logprobs": logps, "top_logprobs": [{}] * len(ids)}
        return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": reported}

    def respond(request):
        if request.path == "/v1/completions":
            return complete(request.body)
        stand_in.other_paths.append(request.path)
        if request.path == "/v1/load_lora_adapter":
            with torch.random.fork_rng(devices=[]):
                models[request.body["lora_name"]] = PeftModel.from_pretrained(tiny_model(), request.body["lora_path"])
        card = {"id": "tiny", "max_model_len": stand_in.context}
        config = {
            "model_config": {"logprobs_mode": stand_in.mode},
            "parallel_config": {"data_parallel_size": 1},
            "lora_config": {"max_lora_rank": 8, "max_loras": 2} if stand_in.enable_lora else None,
        }
        return 200, {"success": True, "data": [card], "vllm_config": config}

    def complete(body):
        stand_in.temperatures += [body["temperature"]] * len(body["prompt"])
        stand_in.calls.append(([tokenizer.decode(prompt) for prompt in body["prompt"]], body["n"], body["max_tokens"]))
        if len(body["prompt"]) > 1024 or max(map(len, body["prompt"])) + body["max_tokens"] > stand_in.context:
            return 400, {"error": "too many prompts, or too long"}
        return 200, {"choices": [choice(prompt, i, body) for prompt in body["prompt"] for i in range(body["n"])]}

    for module in (vllm_client, vllm_generation):
        monkeypatch.setattr(module, "is_vllm_available", lambda min_version=None: min_version is None)
    monkeypatch.setattr(vllm_client.VLLMClient, "init_communicator", lambda *_, **__: None)
    monkeypatch.setattr(
        vllm_client.VLLMClient, "update_named_params", lambda _, __, named: model.load_state_dict(dict(named))
    )
    with serving(respond, threaded=False) as stand_in:
        stand_in.calls, stand_in.drift, stand_in.longest, stand_in.context = [], 0.0, None, 2048
        stand_in.script, stand_in.temperatures = script, []
        stand_in.mode, stand_in.first = "processed_logprobs", None
        stand_in.enable_lora, stand_in.other_paths = False, []
        stand_in.settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": stand_in.url}
        yield stand_in
