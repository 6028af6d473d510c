"""A fake vLLM engine that keeps vLLM's rules, for TRL's colocate mode."""

import os
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from trl.generation import vllm_generation

from trl_ext.testing import call, tiny_model, tiny_tokenizer

SCRIPT = {"a": ["yes", "no", "nah", "n"], "bb": ["n", "y", "nope", "yep"]}


class Params(SimpleNamespace):
    def clone(self):
        return Params(**vars(self))


class Engine:
    """Writes what SCRIPT says, or else "yup". `events` holds all that it was asked to do."""

    def __init__(self, max_model_len, max_num_seqs, **_):
        self.max_num_seqs, self.events, self.asked = max_num_seqs, [], []
        self.missing, self.tokenizer, self.temperatures = set(), tiny_tokenizer(), []
        self.llm_engine = mock.Mock()
        self.llm_engine.model_config.max_model_len = max_model_len or 2048

    def sleep(self, level):
        self.events.append("sleep")
        self.missing = {"weights", "kv_cache", "their values"}

    def wake_up(self, tags):
        self.events.append(f"wake {tags[0]}")
        self.missing -= set(tags)

    def reset_prefix_cache(self):  # with which TRL ends a push
        self.events.append("push")
        self.missing.discard("their values")

    def generate(self, prompts, sampling_params, use_tqdm):
        assert not self.missing
        self.events.append("generate")
        each = sampling_params if isinstance(sampling_params, list) else [sampling_params] * len(prompts)
        seen, outputs = Counter(), []
        for prompt, params in zip(prompts, each, strict=True):
            text = self.tokenizer.decode(prompt["prompt_token_ids"])
            room = self.llm_engine.model_config.max_model_len - len(prompt["prompt_token_ids"])
            if room < 1:
                raise ValueError("The decoder prompt is longer than the maximum model length")
            self.asked.append((text, params.max_tokens))
            self.temperatures.append(getattr(params, "temperature", None))
            reply = SCRIPT[text][seen[text] % 4] if text in SCRIPT else "yup"
            if text.startswith("u:"):  # an episode: a call, and an answer that depends on its result
                reply = call("double", n=seen[text]) if "<eos>t:" not in text else "yes" if "t:0" in text else "no"
            seen[text] += 1
            ids = self.tokenizer(reply + "<eos>")["input_ids"][: min(params.max_tokens, room)]
            logprobs = [{token: SimpleNamespace(rank=1, logprob=-1.0)} for token in ids]
            outputs.append(SimpleNamespace(**prompt, outputs=[SimpleNamespace(token_ids=ids, logprobs=logprobs)]))
        return outputs


@contextmanager
def faked():
    """Gives the list of the engines that TRL starts."""
    started = []

    def start(**settings):
        started.append(Engine(**settings))
        return started[-1]

    fakes = {
        "LLM": start,
        "SamplingParams": Params,
        "is_vllm_available": lambda min_version=None: min_version is None,
        "AutoConfig": SimpleNamespace(from_pretrained=lambda *_, **__: tiny_model().config),  # it has no folder
    }
    with (
        mock.patch.multiple(vllm_generation, create=True, **fakes),
        mock.patch("trl_ext.jobs.model.find_spec", return_value=True),
        mock.patch.dict(os.environ),  # TRL sets RANK and the like
    ):
        yield started
