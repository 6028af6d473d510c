"""Runs whose episodes come from a `rollout_func`, or from a tiny model that calls tools by itself."""

import torch

from tests.helpers.episode_cases import double, doubled
from trl_ext.testing import (
    make_trainer,
    tiny_model,
    tiny_tokenizer,
)
from trl_ext.testing.agents import agent_tokenizer

TOKENIZER = tiny_tokenizer()


decode, encode = TOKENIZER.decode, TOKENIZER.encode


EPISODES = [["go", "[1]", "yes"], ["stay", "[22]", "go", "[3]", "no"], ["y"], ["go", "[1]", "nah"]]


def rollout_of(**fields):
    def rollout(prompts, trainer):
        episodes = [EPISODES[i % 4] for i in range(len(prompts))]
        parts = [[encode(text if i % 2 else f"{text}<eos>") for i, text in enumerate(own)] for own in episodes]
        return {
            "prompt_ids": [encode(prompt) for prompt in prompts],
            "completion_ids": [[token for ids in own for token in ids] for own in parts],
            "env_mask": [[1 - i % 2 for i, ids in enumerate(own) for _ in ids] for own in parts],
            "logprobs": None,
        } | {name: [field(own) for own in episodes] for name, field in fields.items()}

    return rollout


def ends_well(completions, **_):
    return [float(text.endswith(("yes", "y"))) for text in completions]


def with_rollout_func(*plugins, **fields):
    settings = {"reward_funcs": ends_well, "max_completion_length": 30, "fast": fields.pop("fast", True)}
    settings |= fields.pop("settings", {})
    return make_trainer(["a?"], rollout_func=rollout_of(**fields), plugins=plugins, **settings)


def memory(episode):
    """Each turn's prompt holds the last result alone."""
    return ["a?", *(f"last {result}:" for result in episode[1::2])]


def caller():
    """A tiny model whose tokens are those of whole calls, so that it makes some without any training."""
    tokenizer, model = agent_tokenizer(), tiny_model(vocab_size=105)
    tokenizer.add_tokens([doubled(1)[0], doubled(2)[0]])
    likely = torch.zeros(105).index_fill(0, torch.tensor([1, 103, 104]), 7.0)
    model.lm_head.bias = torch.nn.Parameter(likely)
    return {"model": model, "processing_class": tokenizer, "tools": [double], "max_tool_calling_iterations": 4}
