"""A stand-in vLLM server on loopback, which samples from a copy of the tiny model."""

import itertools
import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from peft import PeftModel
from trl.generation import vllm_client, vllm_generation

from tests.helpers.http_stub import serving
from trl_ext.testing import tiny_model, tiny_tokenizer

SCRIPT = {"a": ["yes", "no", "nah", "n"], "bb": ["n", "y", "nope", "yep"]}


def script(prompt, sample, _=0):
    return SCRIPT.get(prompt, ["yup"] * 99)[sample]


def find_candidates(logits, ids, top_k, top_p):
    """A `(T, V)` mask of what top-k and then top-p leave. A scripted token is a candidate however unlikely it is."""
    likeliest = logits.detach().topk(top_k or logits.shape[1], dim=1)
    probabilities = likeliest.values.softmax(dim=1)
    is_kept = probabilities.cumsum(dim=1) - probabilities < top_p
    mask = torch.zeros_like(logits, dtype=torch.bool).scatter(1, likeliest.indices, is_kept)
    mask[range(len(ids)), ids] = True
    return mask


class Behaviour:
    """How the server answers. Tests change these attributes."""

    def __init__(self, model, tokenizer):
        self.model, self.tokenizer, self.models = model, tokenizer, {"tiny": model}
        self.script = script
        """What it writes. With None it really samples."""
        self.drift = 0.0
        """Added to its model's true log-probs. They are at the request's temperature only if `mode` says so."""
        self.first = None
        """If set, the log-prob that it reports for each first token."""
        self.mode = "processed_logprobs"
        self.offers_candidates, self.trainer_has_top_k = None, False
        """Whether it has `--return-sampling-mask`. With None, it has if the newest trainer sets `top_k`."""
        self.longest, self.context = None, 2048
        """Like older vLLMs, it refuses a `max_tokens` that passes `context`."""
        self.enable_lora = False
        """Whether it loads adapters from their files, and samples from the one that a request names."""
        self.before_sampling = lambda: None
        """Is called for each request, and may wait. It may also return a status and a body to answer with."""
        self.counts_tokens = False
        """Whether its metrics show a growing count of tokens."""
        self.calls, self.temperatures, self.other_paths, self.events = [], [], [], []
        self._lock, self._count = threading.Lock(), itertools.count()
        self._random = torch.Generator().manual_seed(0)

    def respond(self, request):
        if request.path == "/v1/completions":
            return self._complete(request.body)
        if request.path == "/inference/v1/generate":
            body = request.body
            return self._complete(body["sampling_params"] | {"prompt": [body["token_ids"]], "model": body["model"]})
        if request.path == "/metrics":
            return 200, f"vllm:generation_tokens_total {next(self._count) * self.counts_tokens}\n".encode()
        self.other_paths.append(request.path)
        if request.path == "/v1/load_lora_adapter":
            with torch.random.fork_rng(devices=[]):
                adapter = PeftModel.from_pretrained(tiny_model(), request.body["lora_path"])
            self.models[request.body["lora_name"]] = adapter
        config = {
            "model_config": {"logprobs_mode": self.mode, "return_sampling_mask": self._returns_candidates()},
            "parallel_config": {"data_parallel_size": 1},
            "lora_config": {"max_lora_rank": 8, "max_loras": 2} if self.enable_lora else None,
        }
        return 200, {"success": True, "data": [{"id": "tiny", "max_model_len": self.context}], "vllm_config": config}

    def load_weights(self, named):
        self.events.append("weights")
        assert not self.model.load_state_dict(dict(named), strict=False).unexpected_keys  # a tied head is not sent

    def _returns_candidates(self):
        return self.trainer_has_top_k if self.offers_candidates is None else self.offers_candidates

    def _complete(self, body):
        if self._returns_candidates() and min(body["temperature"], body["top_k"]) <= 0:
            return 400, {"error": "candidate sets need a temperature and a top_k above 0"}
        if answer := self.before_sampling():
            return answer
        with self._lock, torch.no_grad():
            self.temperatures += [body["temperature"]] * len(body["prompt"])
            self.calls.append((list(map(self.tokenizer.decode, body["prompt"])), body["n"], body["max_tokens"]))
            self.events.append("sampled")
            if len(body["prompt"]) > 1024 or max(map(len, body["prompt"])) + body["max_tokens"] > self.context:
                return 400, {"error": "too many prompts, or too long"}
            pairs = [(prompt, ids) for prompt in body["prompt"] for ids in self._write(prompt, body)]
            return 200, {"choices": [self._describe(prompt, ids[: self.longest], body) for prompt, ids in pairs]}

    def _write(self, prompt, body):
        if self.script is not None:
            texts = [self.script(self.tokenizer.decode(prompt), sample) + "<eos>" for sample in range(body["n"])]
            return [self.tokenizer(text)["input_ids"][: body["max_tokens"]] for text in texts]
        ids, eos = torch.tensor([prompt] * body["n"]), self.tokenizer.eos_token_id
        while ids.shape[1] < len(prompt) + body["max_tokens"] and not (ids[:, len(prompt) :] == eos).any(dim=1).all():
            logits = self.models[body["model"]](ids).logits[:, -1] / body["temperature"]
            is_kept = find_candidates(logits, [], body["top_k"], body["top_p"])
            ids = torch.cat([ids, (logits.softmax(dim=1) * is_kept).multinomial(1, generator=self._random)], dim=1)
        return [row[: row.index(eos) + 1] if eos in row else row for row in ids[:, len(prompt) :].tolist()]

    def _describe(self, prompt, ids, body):
        choice = {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": None}
        if body["logprobs"] is None:
            return choice
        logits = self.models[body["model"]](torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        stage, _, kind = (self.mode or "raw_logprobs").partition("_")
        if stage == "processed":
            logits = logits / (body["temperature"] or 1)
        if stage == "processed" and (body["top_k"] > 0 or body["top_p"] < 1):
            is_kept = find_candidates(logits, ids, body["top_k"], body["top_p"])
            logits = logits.masked_fill(~is_kept, -torch.inf)
            choice["sampling_mask"] = [row.nonzero().flatten().tolist() for row in is_kept]
        values = logits.log_softmax(1) if kind == "logprobs" else logits
        logps = (values[range(len(ids)), ids] + self.drift).tolist()
        if self.first is not None:
            logps[0] = self.first
        reported = {"tokens": [f"token_id:{i}" for i in ids], "token_logprobs": logps, "top_logprobs": [{}] * len(ids)}
        return choice | {"logprobs": reported}


@contextmanager
def standing_in(model=None, tokenizer=None):
    """Yield a running server's `Behaviour`, whose `settings` make a trainer use it.

    The transfer of weights needs NCCL, so it alone is replaced, by a copy within the process.
    """
    server = Behaviour(model or tiny_model(), tokenizer or tiny_tokenizer())

    def is_available(min_version=None):
        return min_version in (None, "0.28.0")  # the first with candidate sets

    def start_generation(*args, **settings):
        server.trainer_has_top_k = (settings | settings["generation_kwargs"])["top_k"] > 0
        return vllm_generation.VLLMGeneration(*args, **settings)

    transfer = {
        "init_communicator": lambda *_, **__: None,
        "update_named_params": lambda _, __, named: server.load_weights(named),
    }
    with (
        mock.patch.object(vllm_client, "is_vllm_available", is_available),
        mock.patch.object(vllm_generation, "is_vllm_available", is_available),
        mock.patch("trl.trainer.grpo_trainer.is_vllm_available", is_available),
        mock.patch("trl.trainer.grpo_trainer.VLLMGeneration", start_generation),
        mock.patch("trl_ext.jobs.model.find_spec", return_value=True),
        mock.patch.multiple(vllm_client.VLLMClient, **transfer),
        serving(server.respond) as http_server,
    ):
        server.http, server.url = http_server, http_server.url
        server.settings = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
        yield server


@pytest.fixture(name="server")
def vllm_server():
    with standing_in() as server:
        yield server
