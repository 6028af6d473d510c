"""Builders for unit tests: the arguments for calling a hook directly, and a reference policy for checking a formula."""

import copy
import dataclasses
import statistics
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from trl_ext.api.episodes import Episode
from trl_ext.api.plugin import Plugin
from trl_ext.api.run import Run
from trl_ext.api.tensors import pad_advantages
from trl_ext.api.types import Group, Rollout, Tokens
from trl_ext.kernels import pad_rows
from trl_ext.testing.agents import tiny_processor
from trl_ext.testing.models import tiny_model, tiny_tokenizer
from trl_ext.testing.training import LEARNING_RATE, get_pipeline, make_trainer, starts_with_answer, weights

_Rows = Sequence[Sequence[float]]
_Advantages = Sequence[float | Sequence[float]]


def make_group(
    rewards: Sequence[float | None],
    texts: Sequence[str] | None = None,
    advantages: _Advantages | None = None,
    *,
    prompt: str = "a",
    prompt_id: int = 0,
    **columns: Any,
) -> Group:
    """Return a group as if the policy had sampled it, with one rollout for each reward.

    A reward of 1 or more counts as correct, and None means that the rollout could not be scored. `columns` are added to
    the dataset row.
    """
    if texts is None:
        texts = ["?" if reward is None else "yes" if reward >= 1 else "no" for reward in rewards]
    tokenizer = tiny_tokenizer()
    given: Sequence[Any] = advantages or [None] * len(rewards)
    rollouts = tuple(
        Rollout(
            prompt_ids=tokenizer(prompt)["input_ids"],
            completion_ids=tokenizer(text + tokenizer.eos_token)["input_ids"],
            text=text,
            rewards={starts_with_answer.__name__: reward},
            reward=reward,
            correct=None if reward is None else reward >= 1,
        ).replace(advantage=advantage)
        for reward, text, advantage in zip(rewards, texts, given, strict=True)
    )
    return Group(prompt_id, {"prompt": prompt, "answer": "y"} | columns, rollouts, drawn=rollouts)


def make_episodes(turn_rewards: _Rows, states: Sequence[Sequence[Hashable]] | None = None) -> Group:
    """Return a group of episodes with these rewards and states for their turns.

    An episode's reward is the sum of its turns' rewards. Each turn has two tokens, and one token of tool output
    separates consecutive turns.
    """
    group, rollouts = make_group([sum(rewards) for rewards in turn_rewards]), []
    for i, (rollout, rewards) in enumerate(zip(group.rollouts, turn_rewards, strict=True)):
        episode = Episode(
            spans=tuple((3 * turn, 3 * turn + 2) for turn in range(len(rewards))),
            rewards=tuple(map(float, rewards)),
            states=tuple(states[i]) if states else None,
        )
        ids = tiny_tokenizer()("?".join(["x<eos>"] * len(rewards)))["input_ids"]
        rollouts.append(dataclasses.replace(rollout, completion_ids=ids, mask=(), episode=episode))
    return Group(group.prompt_id, group.row, tuple(rollouts), drawn=tuple(rollouts))


def make_tokens(
    logps: _Rows,
    advantages: _Advantages | None = None,
    *,
    old_logps: _Rows | None = None,
    ref_logps: _Rows | None = None,
    entropy: _Rows | None = None,
) -> Tokens:
    """Return the `Tokens` of one group, from rows of log-probs that may differ in length.

    `logps` requires a gradient. By default, every advantage and every entropy is 1, and the old log-probs equal
    `logps`.
    """
    rollouts = tuple(
        Rollout((0,), (0,) * len(row)).replace(advantage=advantage)
        for row, advantage in zip(logps, advantages or [1.0] * len(logps), strict=True)
    )
    mask = pad_rows([rollout.mask for rollout in rollouts], dtype=torch.bool)
    return Tokens(
        logps=pad_rows(logps).requires_grad_(),
        old_logps=pad_rows(old_logps or logps),
        ref_logps=pad_rows(ref_logps) if ref_logps else None,
        entropy=pad_rows(entropy) if entropy else mask.float(),
        advantages=pad_advantages(rollouts, mask.shape[1], mask.device).expand_as(mask),
        mask=mask,
        rollouts=rollouts,
        rows=torch.arange(len(rollouts)),
        groups=torch.zeros(len(rollouts), dtype=torch.int64),
    )


class FakeRun(Run):
    """A `Run` for calling a hook directly. It never trains, and its services use the tiny model.

    If a `plugin` is given, its `setup` is called. `step` and `progress` set where the run claims to be. The other
    arguments are those of `make_trainer`.
    """

    def __init__(
        self,
        plugin: Plugin | None = None,
        prompts: Any = ("a", "b"),
        script: Any = None,
        *,
        step: int = 0,
        progress: float = 0.0,
        **settings: Any,
    ) -> None:
        self._trainer = make_trainer(prompts, script, plugins=[Plugin() if plugin is None else plugin], **settings)
        self._trainer.model.train()
        pipeline = get_pipeline(self._trainer)
        pipeline.clock.reset_to(batch=step + 1, step=step, progress=progress)
        self._trainer.state.global_step = step
        super().__init__(next(iter(pipeline.registry.plugins)), pipeline)

    @property
    def metrics(self) -> dict[str, float]:
        """Everything that has been logged and counted so far, without the plugin's name as a prefix."""
        metrics, _ = copy.deepcopy(self._host.metrics).flush(lambda local: local)
        return {name.removeprefix(f"{self.name}/"): value for name, value in metrics.items()}


def standardise(rewards: Sequence[float]) -> list[float]:
    """Return GRPO's advantages for one group's rewards: (reward − mean) / (std + 1e-4)."""
    return [(reward - statistics.fmean(rewards)) / (statistics.stdev(rewards) + 1e-4) for reward in rewards]


class PlainPolicy:
    """A simple reference policy, on which a test can write out a method's loss and compare the update.

    It is a float64 copy of `model`, or of the tiny model. It computes one rollout at a time from the full logits, and
    its `step` matches the optimiser of `make_trainer`.
    """

    def __init__(self, model: Any = None) -> None:
        self.model = (tiny_model() if model is None else copy.deepcopy(model)).double()
        for module in self.model.modules():  # a trainer patches `forward` with a closure over the original model
            vars(module).pop("forward", None)
        self._tokenizer = tiny_tokenizer()
        self._start = weights(self.model)

    def logps(self, prompt: str, completion: str, temperature: float = 1.0) -> Tensor:
        """Return the log-prob of each character of the completion, and of the end token after it."""
        distributions, ids = self._distributions(prompt, completion)
        return (distributions / temperature).log_softmax(dim=1)[torch.arange(len(ids)), ids]

    def turn_logps(self, question: str, texts: Sequence[str], image: Any = None) -> list[Tensor]:
        """Return the log-probs of each turn of an episode, as `logps` does for a completion.

        `texts` alternates between the policy's turns and the tools' results. To use an `image`, build the policy from
        the trainer's vision-language model.
        """
        image_tokens, pixels = "", {}
        if image is not None:
            processed = tiny_processor()(images=[image], text=["<image>"], return_tensors="pt")
            image_tokens, pixels = (
                "<image>" * processed["input_ids"].shape[1],
                {"pixel_values": processed["pixel_values"].double()},
            )
        encode = tiny_processor().tokenizer.encode if image_tokens else self._tokenizer.encode
        ids, spans = encode(f"u:{image_tokens}{question}<eos>a:"), []
        for i, text in enumerate(texts):
            new = encode(f"t:{text}<eos>a:" if i % 2 else f"{text}<eos>")
            if i % 2 == 0:
                spans.append((len(ids), len(ids) + len(new)))
            ids += new
        distributions = self.model(input_ids=torch.tensor([ids]), **pixels).logits[0].log_softmax(dim=1)
        return [distributions[torch.arange(start - 1, end - 1), ids[start:end]] for start, end in spans]

    def entropy(self, prompt: str, completion: str) -> Tensor:
        """Return the policy's entropy at each character of the completion, and at the end token."""
        distributions, _ = self._distributions(prompt, completion)
        return -(distributions.exp() * distributions).sum(dim=1)

    def step(self, loss: Any) -> None:
        """Take one step of gradient descent on `loss`."""
        self.model.zero_grad()
        loss.backward()
        with torch.no_grad():
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter -= LEARNING_RATE * parameter.grad

    @property
    def update(self) -> Tensor:
        """The total change of the weights so far, to compare with `weight_update`."""
        return weights(self.model) - self._start

    def _distributions(self, prompt: str, completion: str) -> tuple[Tensor, list[int]]:
        """Return the log-probs over the vocabulary at each completion token, and the completion's ids."""
        prompt_ids, ids = (self._tokenizer(text)["input_ids"] for text in (prompt, completion + "<eos>"))
        logits = self.model(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1]
        return logits.log_softmax(dim=1), ids
