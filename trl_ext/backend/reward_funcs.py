"""Supervises one trainer's reward functions, and warns, once each, of what would silently spoil their scores."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import trl.rewards

from trl_ext.backend.reward_funcs_reward_calls import is_bundled, needs_think_tags, unwrap_function, wrap_reward_func
from trl_ext.backend.tokenization_thoughts import ReasoningRestorer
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
from trl_ext.utils.patching import patch_attributes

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
