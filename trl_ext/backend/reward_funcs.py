"""Calls of the reward functions. TRL makes them, and this module guards them, in TRL's own loop as well.

- `RewardGuard` wraps TRL's `_calculate_rewards`. It gives the functions whole groups on any number of ranks, raises one
  rank's error on all ranks, and warns of set-ups that would silently spoil the scores.
- `wrap_reward_func` checks what one function returns, and lets it see where the model's reasoning ends.
- `TrlScoring` has TRL score rollouts that it did not sample, such as those that plugins inject.
"""

import copy
import inspect
import pickle
import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import trl
import trl.rewards
from torch import Tensor
from trl.trainer.utils import get_callable_name

from trl_ext.api.types import Rollout
from trl_ext.backend.tokenization import ReasoningRestorer
from trl_ext.backend.trl_api import GenerateResult
from trl_ext.errors import UsageError
from trl_ext.pipeline.requirements import NO_REWARD
from trl_ext.rewards.reasoning import (
    REASONING_MARKERS,
    DecodedText,
    extract_text,
    marker_opened_by_prompt,
    unclosed_marker,
    without_reasoning,
)
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.images import prompt_with_images
from trl_ext.utils.patching import patch_attributes

_RETURN_FIX = "Return a list with one number for each completion, or None in place of one that it cannot score."
_TRAINING_GROUPS_FIX = (
    "Make per_device_train_batch_size × steps_per_generation (by default gradient_accumulation_steps) a multiple of "
    "num_generations."
)
_EVALUATION_GROUPS_FIX = "Make per_device_eval_batch_size a multiple of num_generations_eval."


class TrlScoring:
    """Describes the trainer's reward functions, and scores rollouts with them outside TRL's generation."""

    def __init__(self, trainer: Any, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks

    @property
    def weights(self) -> dict[str, float]:
        """Each reward function's weight, by a name that is made unique."""
        names = deduplicate_names(self._trainer.reward_func_names)
        return dict(zip(names, self._trainer.reward_weights.tolist(), strict=True))

    @property
    def parameter_names(self) -> set[str]:
        """The names of the parameters of all the reward functions."""
        functions = [func for func in self._trainer.reward_funcs if not isinstance(func, torch.nn.Module)]
        return {name for func in functions for name in inspect.signature(func).parameters}

    def score(self, rows: list[dict[str, Any]], rollouts: Sequence[Rollout]) -> list[list[float]]:
        """Score this rank's rollouts, without logging anything. Every rank must call this, with equally many.

        The rollouts are given to TRL as a `rollout_func`'s output, so they are decoded exactly as sampled ones are.

        Args:
            rows: The dataset row of each rollout.

        Returns:
            For each rollout, each reward function's score. NaN means that the function returned None.
        """
        trainer, prompts = self._trainer, [prompt_with_images(row) for row in rows]
        prompt_ids = [list(rollout.prompt_ids) for rollout in rollouts]
        completion_ids = [list(rollout.completion_ids) for rollout in rollouts]
        output = {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}
        with (
            patch_attributes(trainer, rollout_func=lambda *_: output, use_vllm=False, tools=[]),
            # TRL's metrics describe the policy's own rollouts, so the metrics of these are discarded.
            patch_attributes(
                trainer,
                _metrics=defaultdict(lambda: defaultdict(list)),
                _pending_metrics=defaultdict(list),
                _pending_extra_logs=defaultdict(list),
            ),
            patch_attributes(trainer.state, num_input_tokens_seen=trainer.state.num_input_tokens_seen),
        ):
            completions = GenerateResult(*trainer._generate(prompts)).completions
            for i, rollout in enumerate(rollouts):
                if rollout.episode is not None and rollout.episode.messages is not None:
                    completions[i] = copy.deepcopy(list(rollout.messages))
            scores_of_all_ranks = trainer._calculate_rewards(rows, prompts, completions, completion_ids)
        return self._ranks.shard(scores_of_all_ranks.tolist())


class RewardGuard:
    """Guards one trainer's `_calculate_rewards`."""

    def __init__(self, trainer: Any, warn: Callable[[str], None]) -> None:
        self._trainer, self._warn = trainer, warn
        self._ranks = Ranks(trainer.accelerator)
        self.reasoning = ReasoningRestorer(trainer._tokenizer)
        self._restored_completions: list[Any] | None = None
        """The completions that are being scored, with their reasoning markers restored."""
        self._has_reviewed_scores = False
        self._split_group_size = 0
        """The size of the current groups, if their rows must be brought together from several ranks. Otherwise 0."""
        self._groups_fix = ""
        """Which settings would give each rank whole groups."""
        if trainer.eval_dataset is not None:  # fail now, and not hours later at the first evaluation
            rows = trainer.args.per_device_eval_batch_size
            self._needs_regrouping(rows, trainer.num_generations_eval, _EVALUATION_GROUPS_FIX)

    def expect_groups(self, rows_per_rank: int) -> AbstractContextManager[None]:
        """Wrap TRL's generation and scoring of this many rows on each rank, and note whether that splits any group."""
        trainer = self._trainer
        size, fix = trainer.num_generations_eval, _EVALUATION_GROUPS_FIX
        if trainer.model.training:
            size, fix = trainer.num_generations, _TRAINING_GROUPS_FIX
        split_size = size if self._needs_regrouping(rows_per_rank, size, fix) else 0
        return patch_attributes(self, _split_group_size=split_size, _groups_fix=fix)

    def calculate(self, trl_calculate: Callable[..., Tensor], *arguments: list[Any]) -> Tensor:
        """Call TRL's `_calculate_rewards` with these arguments, and check the result. Every rank must call this.

        Returns:
            The scores of all ranks' rows, with a column for each reward function.
        """
        trainer = self._trainer
        calculate = partial(self._calculate_and_sync_errors, trl_calculate)
        scores = self._score_whole_groups(calculate, arguments) if self._split_group_size else calculate(*arguments)
        if infinite := torch.isinf(scores).nonzero().tolist():
            row, column = infinite[0]
            raise UsageError(
                f"At step {trainer.state.global_step} the reward function {trainer.reward_func_names[column]!r} "
                f"returned {scores[row, column]}. Return a number that fits a float32, or None for a completion that "
                "it cannot score."
            )
        self._review_first_scores(scores)
        return scores

    def _named_funcs(self) -> list[tuple[str, Any]]:
        return list(zip(self._trainer.reward_func_names, self._trainer.reward_funcs, strict=True))

    def _calculate_and_sync_errors(self, trl_calculate: Callable[..., Tensor], *arguments: list[Any]) -> Tensor:
        """Score with each function wrapped, and raise an error from any rank on all ranks.

        TRL ends its scoring with a gather, in which the other ranks would wait for ever for a rank that has failed.
        """
        module, has_synced = trl.trainer.grpo_trainer, False
        gather = module.gather

        def gather_unless_failed(scores: Tensor) -> Any:
            nonlocal has_synced
            has_synced = True
            self._ranks.sync_errors()
            return gather(scores)

        self._restored_completions = None
        funcs = [wrap_reward_func(func, name, self._restore_reasoning) for name, func in self._named_funcs()]
        with patch_attributes(module, gather=gather_unless_failed), patch_attributes(self._trainer, reward_funcs=funcs):
            try:
                return trl_calculate(*arguments)
            except Exception as error:
                if not has_synced:
                    self._ranks.sync_errors(error)
                raise

    def _restore_reasoning(self, arguments: dict[str, Any]) -> list[Any]:
        if self._restored_completions is None:  # computed once, for all the functions
            self._restored_completions = self.reasoning.restore(
                arguments["completions"], arguments["prompts"], arguments["completion_ids"]
            )
        return self._restored_completions

    # Groups that are split over ranks. A user's reward function may compare the completions of a group.

    def _needs_regrouping(self, rows_per_rank: int, group_size: int, fix: str) -> bool:
        """Return whether a user's function would get only part of a group. Raise if it cannot be given the rest."""
        if not rows_per_rank % group_size or self._ranks.count == 1:
            return False
        user_funcs = [(name, func) for name, func in self._named_funcs() if not is_bundled(func)]
        for name, func in user_funcs:
            if self._trainer.environment_factories and "environments" in inspect.signature(func).parameters:
                raise UsageError(
                    f"The reward function {name!r} cannot get whole groups: it reads `environments`, which stay on "
                    f"their ranks, and each rank has {rows_per_rank} rollouts from groups of {group_size}. {fix}"
                )
        return bool(user_funcs)

    def _score_whole_groups(self, calculate: Callable[..., Tensor], arguments: Sequence[list[Any]]) -> Tensor:
        """Score in two calls, and add up the results. In each call, the functions of the other call return zeros.

        The bundled functions score this rank's own rows. For the user's functions the ranks exchange their rows, so
        that each rank scores some whole groups.
        """
        trainer, ranks, size, fix = self._trainer, self._ranks, self._split_group_size, self._groups_fix
        funcs = trainer.reward_funcs
        with patch_attributes(trainer, reward_funcs=[func if is_bundled(func) else _zero_reward for func in funcs]):
            scores = calculate(*arguments)

        with ranks.propagate_errors():
            try:
                local_endings = self.reasoning.get_prompt_endings(len(arguments[0]))
                local_rows = pickle.dumps(list(zip(*arguments, local_endings, strict=True)))
            except Exception as error:  # a rollout_func may return any object for the reward functions
                raise UsageError(f"Rollouts cannot be sent to the rank that scores them: {error}. {fix}") from None
        rows = [row for of_rank in ranks.gather([local_rows]) for row in pickle.loads(of_rank)]
        shard = [row for start in ranks.shard(range(0, len(rows), size)) for row in rows[start : start + size]]
        *regrouped_arguments, prompt_endings = map(list, zip(*shard, strict=True))

        logged_before = set(trainer._pending_extra_logs)
        user_funcs = [_zero_reward if is_bundled(func) else func for func in funcs]
        environments = trainer.environments and _UnavailableEnvironments(fix)
        with (
            patch_attributes(trainer, reward_funcs=user_funcs, environments=environments),
            patch_attributes(self.reasoning, prompt_endings=prompt_endings),
        ):
            scores = scores + calculate(*regrouped_arguments)[: len(rows)]
        # The last ranks may have repeated a group to make the shards equal. Remove what was logged for the repeats.
        for name in set(trainer._pending_extra_logs) - logged_before:
            del trainer._pending_extra_logs[name][max(len(rows) - ranks.index * len(shard), 0) :]
        return scores

    # Warnings about reasoning models

    def _review_first_scores(self, scores: Tensor) -> None:
        """On the run's first scores, warn of a reward function that does not suit the model's reasoning format."""
        completions, self._restored_completions = self._restored_completions, None  # frees the texts
        if self._has_reviewed_scores or not completions or self._trainer.reward_func_names == [NO_REWARD]:
            return
        self._has_reviewed_scores = True
        texts = [text.full_text if isinstance(text, DecodedText) else text for text in map(extract_text, completions)]
        all_truncated = all(map(unclosed_marker, texts))
        for (name, func), column in zip(self._named_funcs(), scores.T, strict=True):
            all_zero = bool((column == 0).all())
            if all_truncated and all_zero:
                self._warn(
                    f"The first {len(texts)} completions all ended before their reasoning did, and {name!r} gave each "
                    "a reward of 0. If that is common, raise max_completion_length, or turn thinking off in "
                    "chat_template_kwargs."
                )
            elif all_zero and (problem := self._find_marker_problem(func)):
                self._warn(f"The reward function {name!r} gave 0 to each of the first completions. {problem}")
            elif unwrap_function(func) is trl.rewards.accuracy_reward and any(without_reasoning(t) != t for t in texts):
                self._warn(
                    f"The reward function {name!r} can mistake a guess in the model's reasoning for its final answer. "
                    "Use reasoning_accuracy_reward or math_answer."
                )

    def _find_marker_problem(self, func: Any) -> str | None:
        """Describe how the prompts may keep `func` from finding the reasoning markers. Return None if they do not."""
        endings = self.reasoning.prompt_endings
        if not endings:
            return None
        if needs_think_tags(func) and all(ending.endswith(tuple(REASONING_MARKERS.values())) for ending in endings):
            return "The chat template closes the reasoning in the prompt. Turn thinking on in chat_template_kwargs."
        if not is_bundled(func) and all(map(marker_opened_by_prompt, endings)):
            marker = marker_opened_by_prompt(endings[0])
            return f"The prompt opens {marker}, so the function must not expect a completion to start with it."
        return None


class _UnavailableEnvironments:
    """Takes the place of `environments` for regrouped rows, and raises if a function reads it from its `**kwargs`."""

    def __init__(self, fix: str) -> None:
        self._fix = fix

    def __getitem__(self, _: Any = None) -> Any:
        raise UsageError(f"A reward function reads `environments`, but its group is spread over ranks. {self._fix}")

    __len__ = __getitem__


def _zero_reward(prompts: Sequence[Any], **_: Any) -> list[float]:
    return [0.0] * len(prompts)


# Wrapping one function


def wrap_reward_func(func: Any, name: str, restore_reasoning: Callable[[dict[str, Any]], list[Any]]) -> Any:
    """Return a version of `func` that sees the reasoning markers, and whose result is checked.

    Args:
        func: A reward function. A reward model is returned unchanged.
        name: What error messages call the function.
        restore_reasoning: Takes the keyword arguments of TRL's call, and returns `ReasoningRestorer.restore` of them.
    """
    if isinstance(func, torch.nn.Module):
        return func

    def call_func(arguments: dict[str, Any]) -> Any:
        completions = restore_reasoning(arguments)
        if needs_think_tags(func):
            completions = [_with_think_tags(completion) for completion in completions]
        return func(**arguments | {"completions": completions})

    def call_and_check(**arguments: Any) -> list[float | None]:
        return _validate_scores(call_func(arguments), name, len(arguments["prompts"]))

    async def await_and_check(**arguments: Any) -> list[float | None]:
        return _validate_scores(await call_func(arguments), name, len(arguments["prompts"]))

    return await_and_check if is_async(func) else call_and_check


def _with_think_tags(completion: Any) -> Any:
    """Return the completion as a chat whose text includes its reasoning, which is the form that TRL's rewards read."""
    text = extract_text(completion)
    if not isinstance(text, DecodedText) and not isinstance(completion, str):
        return completion
    return [{"role": "assistant", "content": text.full_text if isinstance(text, DecodedText) else text}]


def _validate_scores(output: Any, name: str, count: int) -> list[float | None]:
    """Return a reward function's output as a list. Raise unless it has a number or None for each completion."""
    returned = f"The reward function {name!r} returned"
    if inspect.iscoroutine(output):
        output.close()
        raise UsageError(f"{returned} a coroutine. Define it with `async def`, and await what it calls.")
    if not _is_list_like(output):
        raise UsageError(f"{returned} {reprlib.repr(output)}, which is not a list. {_RETURN_FIX}")
    values = list(output)
    if len(values) != count:
        raise UsageError(f"{returned} {len(values)} scores for {count} completions. {_RETURN_FIX}")
    scores: list[float | None] = []
    for value in values:
        if value is not None and not _is_number(value):
            raise UsageError(f"{returned} {reprlib.repr(value)} for a completion, which is not a number. {_RETURN_FIX}")
        scores.append(None if value is None else float(value))
    return scores


def _is_list_like(output: Any) -> bool:
    """Accept arrays, tensors and generators too. A dict's keys, or a set, would silently be read as the scores."""
    try:
        iter(output)
    except TypeError:
        return False
    return not isinstance(output, str | bytes | Mapping | Set)


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (
        TypeError,
        ValueError,
        OverflowError,
        RuntimeError,
    ):  # torch raises the last for a tensor of several numbers
        return False
    return not isinstance(value, str | bytes)


# Inspecting reward functions


def get_reward_names(reward_funcs: Any) -> list[str]:
    """Return the names that TRL will give the reward functions, without loading any reward model."""
    names = []
    for func in reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]:
        source = getattr(getattr(func, "config", None), "name_or_path", func)
        if source is not None:
            names.append(source.split("/")[-1] if isinstance(source, str) else get_callable_name(source))
    return names


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Make repeated names unique: two partials of one function become `name` and `name_2`."""
    unique: list[str] = []
    for name in names:
        candidates = (name if n == 1 else f"{name}_{n}" for n in range(1, 2 * len(names) + 1))
        unique.append(next(c for c in candidates if c not in unique and (c == name or c not in names)))
    return unique


def unwrap_function(func: Any) -> Any:
    """Return the function behind any partials and decorators."""
    func = inspect.unwrap(func)
    return unwrap_function(func.func) if isinstance(func, partial) else func


def is_async(func: Any) -> bool:
    """Return whether calling this function, partial or callable object gives a coroutine."""
    while isinstance(func, partial):
        func = func.func
    return inspect.iscoroutinefunction(func) or inspect.iscoroutinefunction(type(func).__call__)


def is_bundled(func: Any) -> bool:
    """Return whether this is a reward model, or a function of TRL or trl-ext. These score each completion by itself."""
    module = getattr(unwrap_function(func), "__module__", None) or ""
    return isinstance(func, torch.nn.Module) or module.startswith(("trl.", "trl_ext.rewards", "trl_ext.backend"))


def needs_think_tags(func: Any) -> bool:
    """Return whether this is one of TRL's rewards that give 0 to a text without `<think>` or `</think>`."""
    if getattr(func, "keywords", {}).get("reasoning_delimiters"):
        return False
    inner = unwrap_function(func)
    return inner is trl.rewards.think_format_reward or inner is trl.rewards.reasoning_accuracy_reward
