"""Stands between TRL and each reward function: checks what it returns, and lets graders see where reasoning ends.

Supervises one trainer's reward functions, and warns, once each, of what would silently spoil their scores.

Scores whole groups where TRL has dealt a group's rows to several ranks, since a reward may compare them.

Gives the faults of rewards and rollouts a message, and raises it on every rank, in TRL's own loop as well.

Scoring, by TRL, of rows that it did not draw; and the reward functions' names.
"""

import copy
import functools
import inspect
import pickle
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import trl
import trl.rewards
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

_CURE = "Return a list with one number for each completion, or None in place of one that it cannot score."


def is_async(func: Any) -> bool:
    while isinstance(func, functools.partial):
        func = func.func
    return inspect.iscoroutinefunction(func) or inspect.iscoroutinefunction(type(func).__call__)


def unwrap_function(func: Any) -> Any:
    """The function behind any partials and decorators."""
    func = inspect.unwrap(func)
    return unwrap_function(func.func) if isinstance(func, functools.partial) else func


def is_bundled(func: Any) -> bool:
    """Whether it is a reward model, or one of TRL's or our own functions. These score each row by itself."""
    module = getattr(unwrap_function(func), "__module__", None) or ""
    return isinstance(func, torch.nn.Module) or module.startswith(("trl.", "trl_ext.rewards", "trl_ext.backend"))


def needs_think_tags(func: Any) -> bool:
    """Whether it is one of TRL's rewards that give 0 to a text without `<think>` or `</think>`."""
    if getattr(func, "keywords", {}).get("reasoning_delimiters"):
        return False
    return any(
        unwrap_function(func) is f for f in (trl.rewards.think_format_reward, trl.rewards.reasoning_accuracy_reward)
    )


def wrap_reward_func(func: Any, name: str, restored: Callable[[dict[str, Any]], list[Any]]) -> Any:
    """`func`, as TRL should call it. From TRL's arguments, `restored` gives completions with `DecodedText` texts."""
    if isinstance(func, torch.nn.Module):
        return func

    def start(arguments: dict[str, Any]) -> Any:
        completions = restored(arguments)
        if needs_think_tags(func):
            completions = [_with_tags(completion) for completion in completions]
        return func(**arguments | {"completions": completions})

    def call(**arguments: Any) -> list[float | None]:
        return _scores(start(arguments), name, len(arguments["prompts"]))

    async def wait(**arguments: Any) -> list[float | None]:
        return _scores(await start(arguments), name, len(arguments["prompts"]))

    return wait if is_async(func) else call


def _with_tags(completion: Any) -> Any:
    text = extract_text(completion)
    if not isinstance(text, DecodedText) and not isinstance(completion, str):
        return completion
    return [{"role": "assistant", "content": text.full_text if isinstance(text, DecodedText) else text}]


def _scores(output: Any, name: str, count: int) -> list[float | None]:
    returned = f"The reward function {name!r} returned"
    if inspect.iscoroutine(output):
        output.close()
        raise UsageError(f"{returned} a coroutine. Define it with `async def`, and await what it calls.")
    if not _is_listing(output):
        raise UsageError(f"{returned} {reprlib.repr(output)}, which is not a list. {_CURE}")
    values = list(output)
    if len(values) != count:
        raise UsageError(f"{returned} {len(values)} scores for {count} completions. {_CURE}")
    scores: list[float | None] = []
    for value in values:
        if value is not None and not _is_number(value):
            raise UsageError(f"{returned} {reprlib.repr(value)} for a completion, which is not a number. {_CURE}")
        scores.append(None if value is None else float(value))
    return scores


def _is_listing(output: Any) -> bool:
    """Arrays, tensors and generators will do. A dict's keys, or a set, would be read as scores without an error."""
    try:
        iter(output)
    except TypeError:
        return False
    return not isinstance(output, str | bytes | Mapping | Set)


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last is torch's, for several numbers
        return False
    return not isinstance(value, str | bytes)


_TRAINING_CURE = (
    "Make per_device_train_batch_size × steps_per_generation (by default gradient_accumulation_steps) a multiple of "
    "num_generations."
)
_EVALUATION_CURE = "Make per_device_eval_batch_size a multiple of num_generations_eval."


class RewardGuard:
    def __init__(self, trainer: Any, warn: Callable[[str], None]) -> None:
        self._trainer, self._warn = trainer, warn
        self.thoughts = ReasoningRestorer(trainer._tokenizer)
        self._completions: list[Any] | None = None
        self._reviewed = False
        self.split_group_size = 0
        """The size of the groups that are being drawn, if they must be joined over ranks to be scored. Else 0."""
        self.cure = ""
        """The settings that would give each rank whole groups."""
        args = trainer.args
        if trainer.eval_dataset is not None:  # now, and not hours later at the first evaluation
            self._check_split(args.per_device_eval_batch_size, trainer.num_generations_eval, _EVALUATION_CURE)

    @contextmanager
    def supervising(self) -> Iterator[None]:
        trainer, self._completions = self._trainer, None
        funcs = [wrap_reward_func(func, name, self._restored) for name, func in self._funcs()]
        with patch_attributes(trainer, reward_funcs=funcs):
            yield

    def review(self, scores: Any) -> None:
        """Compare the first completions that are scored with what the reward functions expect of reasoning."""
        completions, self._completions = self._completions, None  # or their texts would outlive the call
        if self._reviewed or not completions or self._trainer.reward_func_names == [NO_REWARD]:
            return
        self._reviewed = True
        texts = [text.full_text if isinstance(text, DecodedText) else text for text in map(extract_text, completions)]
        all_cut = all(map(unclosed_marker, texts))
        for (name, func), column in zip(self._funcs(), scores.T, strict=True):
            always_zero = bool((column == 0).all())
            if all_cut and always_zero:
                self._warn(
                    f"The first {len(texts)} completions all ended within their reasoning, and {name!r} gave each 0. "
                    "If that is common, raise max_completion_length, or turn thinking off in chat_template_kwargs."
                )
            elif always_zero and (fault := self._tag_fault(func)):
                self._warn(f"The reward function {name!r} gave 0 to each of the first completions. {fault}")
            elif unwrap_function(func) is trl.rewards.accuracy_reward and any(without_reasoning(t) != t for t in texts):
                self._warn(
                    f"The reward function {name!r} can take a guess within the model's reasoning for its answer. "
                    "Use reasoning_accuracy_reward or math_answer."
                )

    def drawing(self, rows: int) -> AbstractContextManager[None]:
        """Wraps TRL's generation and scoring of so many rows on each rank."""
        trainer = self._trainer
        size, cure = trainer.num_generations_eval, _EVALUATION_CURE
        if trainer.model.training:
            size, cure = trainer.num_generations, _TRAINING_CURE
        return patch_attributes(self, split_group_size=size if self._check_split(rows, size, cure) else 0, cure=cure)

    def _check_split(self, rows: int, size: int, cure: str) -> bool:
        """Whether a function that may compare a group's rows would get only some. Refuses one that cannot get all."""
        is_split = rows % size and self._trainer.accelerator.num_processes > 1
        split = [(name, func) for name, func in self._funcs() if is_split and not is_bundled(func)]
        for name, func in split:
            if self._trainer.environment_factories and "environments" in inspect.signature(func).parameters:
                raise UsageError(
                    f"The reward function {name!r} cannot get whole groups: it reads `environments`, which stay on "
                    f"their ranks, and each rank has {rows} rows from groups of {size}. {cure}"
                )
        return bool(split)

    def _tag_fault(self, func: Any) -> str | None:
        """Why the prompts may keep `func` from finding the markers of reasoning."""
        endings = self.thoughts.endings
        if not endings:
            return None
        if needs_think_tags(func) and all(ending.endswith(tuple(REASONING_MARKERS.values())) for ending in endings):
            return "The chat template closes the reasoning in the prompt. Turn thinking on in chat_template_kwargs."
        if not is_bundled(func) and all(map(marker_opened_by_prompt, endings)):
            opener = marker_opened_by_prompt(endings[0])
            return f"The prompt opens {opener}, so the function must not expect a completion to start with it."
        return None

    def _funcs(self) -> list[tuple[str, Any]]:
        return list(zip(self._trainer.reward_func_names, self._trainer.reward_funcs, strict=True))

    def _restored(self, arguments: dict[str, Any]) -> list[Any]:
        if self._completions is None:  # once for all functions
            given = arguments["completions"], arguments["prompts"], arguments["completion_ids"]
            self._completions = self.thoughts.restore(*given)
        return self._completions


def score_whole_groups(
    trainer: Any, watch: RewardGuard, calculate: Callable[..., Any], columns: Sequence[list[Any]]
) -> Any:
    """The scores of all ranks' rows, as `calculate` gives them. Every rank must call it.

    `columns` are the arguments of `calculate`, each with one entry for each of this rank's rows. Functions that score
    a row by itself get those. For the others the ranks exchange their rows, and each scores some whole groups.
    """
    ranks, size, funcs = Ranks(trainer.accelerator), watch.split_group_size, trainer.reward_funcs
    with patch_attributes(trainer, reward_funcs=[func if is_bundled(func) else _zeros for func in funcs]):
        scores = calculate(*columns)

    with ranks.propagate_errors():
        try:
            own = pickle.dumps(list(zip(*columns, watch.thoughts.endings_of(len(columns[0])), strict=True)))
        except Exception as error:  # a rollout_func may return any object for the rewards
            raise UsageError(f"Rows cannot be sent to the rank that scores them: {error}. {watch.cure}") from None
    rows = [row for of_rank in ranks.gather([own]) for row in pickle.loads(of_rank)]
    share = [row for start in ranks.shard(range(0, len(rows), size)) for row in rows[start : start + size]]
    *regrouped, endings = map(list, zip(*share, strict=True))
    logged_before = set(trainer._pending_extra_logs)
    others = [_zeros if is_bundled(func) else func for func in funcs]
    with (
        patch_attributes(trainer, reward_funcs=others, environments=trainer.environments and _OnOtherRanks(watch.cure)),
        patch_attributes(watch.thoughts, endings=endings),
    ):
        scores = scores + calculate(*regrouped)[: len(rows)]
    # The last ranks may have repeated a group to get equal shares. TRL joins what they logged in rank order.
    for name in set(trainer._pending_extra_logs) - logged_before:
        del trainer._pending_extra_logs[name][max(len(rows) - ranks.index * len(share), 0) :]
    return scores


class _OnOtherRanks:
    """Stands in for `environments`, to refuse a function that takes them from `**kwargs` when it reads them."""

    def __init__(self, cure: str) -> None:
        self._cure = cure

    def __getitem__(self, _: Any = None) -> Any:
        raise UsageError(f"A reward function reads `environments`, but its group is spread over ranks. {self._cure}")

    __len__ = __getitem__


def _zeros(prompts: Sequence[Any], **_: Any) -> list[float]:
    return [0.0] * len(prompts)


def checked_rewards(trainer: Any, watch: RewardGuard, calculate: Callable[..., Any], *columns: list[Any]) -> Any:
    """The scores from `calculate`, which is TRL's `_calculate_rewards` and takes the `columns`."""
    guarded = partial(_calculate_together, trainer, watch, calculate)
    scores = score_whole_groups(trainer, watch, guarded, columns) if watch.split_group_size else guarded(*columns)
    if infinite := torch.isinf(scores).nonzero().tolist():
        row, column = infinite[0]
        raise UsageError(
            f"At step {trainer.state.global_step} the reward function {trainer.reward_func_names[column]!r} returned "
            f"{scores[row, column]}. Return a number that fits a float32, or None for a row that it cannot score."
        )
    watch.review(scores)
    return scores


def _calculate_together(trainer: Any, watch: RewardGuard, calculate: Callable[..., Any], *columns: list[Any]) -> Any:
    """TRL ends its scoring with a collective. A rank that fails before it must meet the others there first."""
    ranks, module = Ranks(trainer.accelerator), trl.trainer.grpo_trainer
    gather, gathered = module.gather, []

    def gather_unless_failed(scores: Any) -> Any:
        gathered.append(True)
        ranks.sync_errors()
        return gather(scores)

    with patch_attributes(module, gather=gather_unless_failed), watch.supervising():
        try:
            return calculate(*columns)
        except Exception as error:
            if not gathered:
                ranks.sync_errors(error)
            raise


def get_reward_names(reward_funcs: Any) -> list[str]:
    """The names that TRL will give the reward functions, found without loading a reward model."""
    names = []
    for func in reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]:
        source = getattr(getattr(func, "config", None), "name_or_path", func)
        if source is not None:
            names.append(source.split("/")[-1] if isinstance(source, str) else get_callable_name(source))
    return names


class TrlScoring:
    def __init__(self, trainer: Any, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks

    @property
    def weights(self) -> dict[str, float]:
        """Each reward function's weight, by a name that no other has."""
        names = deduplicate_names(self._trainer.reward_func_names)
        return dict(zip(names, self._trainer.reward_weights.tolist(), strict=True))

    @property
    def parameter_names(self) -> set[str]:
        """The names of all the reward functions' parameters."""
        functions = [func for func in self._trainer.reward_funcs if not isinstance(func, torch.nn.Module)]
        return {name for func in functions for name in inspect.signature(func).parameters}

    def score(self, rows: list[dict[str, Any]], rollouts: Sequence[Rollout]) -> list[list[float]]:
        """Each function's score, or NaN, for completions that the trainer did not draw. It logs nothing.

        The rows pass as a `rollout_func`'s, so that they are decoded exactly as sampled ones are.
        """
        trainer, prompts = self._trainer, [prompt_with_images(row) for row in rows]
        prompt_ids = [list(row.prompt_ids) for row in rollouts]
        completion_ids = [list(row.completion_ids) for row in rollouts]
        given = {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": None}
        with (
            patch_attributes(trainer, rollout_func=lambda *_: given, use_vllm=False, tools=[]),
            # TRL's metrics describe the policy's own rollouts, so these rows write theirs to scratch.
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


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Repeated names, such as two partials of one function, become `name`, `name_2` and so on."""
    result: list[str] = []
    for name in names:
        candidates = (name if n == 1 else f"{name}_{n}" for n in range(1, 2 * len(names) + 1))
        result.append(next(c for c in candidates if c not in result and (c == name or c not in names)))
    return result
