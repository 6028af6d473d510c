"""Held-out accuracy, as a recipe's `eval_*` keys ask for it."""

import hashlib
import itertools
import json
from typing import Any

from tqdm.auto import trange

from trl_ext.adapter import support
from trl_ext.adapter.held_out import sample_groups
from trl_ext.analysis import accuracy
from trl_ext.errors import UsageError, unknown
from trl_ext.recipe.schema import Extras

_MOST_VALUES = 100


class Evaluation:
    """Building one refuses what cannot work. Without `held_out` it checks only the settings."""

    def __init__(self, extras: Extras, args: Any, held_out: Any) -> None:
        self._extras, self._at_once = extras, extras.eval_batch_size or args.generation_batch_size // args.world_size
        self._temperature = args.temperature if extras.eval_temperature is None else extras.eval_temperature
        self._samples = extras.eval_samples or (8 if self._temperature else 1)
        self._ks = extras.eval_k or accuracy.default_ks(self._samples)
        if not self._temperature and self._samples > 1:
            raise UsageError("At eval_temperature 0 all samples are the same. Set eval_samples to 1.")
        if not 1 <= min(self._ks) <= max(self._ks) <= self._samples:
            raise UsageError(f"Each eval_k must be from 1 to eval_samples ({self._samples}). Change one of the two.")
        if args.use_vllm and self._temperature != args.temperature:
            raise UsageError("With vLLM, held-out prompts are sampled at `temperature`. Remove eval_temperature.")
        self._rows = [] if held_out is None else list(itertools.islice(held_out, extras.eval_limit))
        if self._rows and support.has_images(self._rows[0]):
            raise UsageError("Held-out accuracy does not work with images. Remove eval_accuracy and eval_every.")
        self._columns = {name: self._column(name) for name in extras.eval_by or () if self._rows}

    def __call__(self, trainer: Any) -> dict[str, Any]:
        size = max(self._at_once * trainer.args.world_size // self._samples, 1)
        hidden = None if trainer.accelerator.is_main_process else True
        verdicts = []
        for start in trange(0, len(self._rows), size, desc="held out", leave=False, disable=hidden):
            rows = self._rows[start : start + size]
            groups = sample_groups(trainer, rows, self._samples, self._extras.eval_temperature, self._at_once, start)
            verdicts += [[rollout.correct for rollout in group.rollouts] for group in groups]
        summary = accuracy.summarise(verdicts, self._ks, self._columns)
        if not summary["overall"]["prompts"] and not trainer.state.global_step:
            raise UsageError("The correctness reward could score no held-out prompt. Check the `answer` column.")
        return summary | {"temperature": self._temperature, "protocol": self._protocol(trainer)}

    def _column(self, name: str) -> list[Any]:
        if name not in self._rows[0]:
            raise UsageError("eval_by: " + unknown("column", name, self._rows[0]))
        values = [row[name] for row in self._rows]
        if (count := len(set(map(str, values)))) > _MOST_VALUES:
            raise UsageError(f"eval_by: {name!r} has {count} values. Name a column with at most {_MOST_VALUES}.")
        return values

    def _protocol(self, trainer: Any) -> str:
        """Accuracies can be compared if this is the same."""
        questions = [r["prompt"][-1:] if isinstance(r["prompt"], list) else r["prompt"] for r in self._rows]
        reward = self._extras.correctness_reward or trainer.reward_func_names[0]
        facts = [
            questions,
            [row.get("answer") for row in self._rows],
            reward,
            self._extras.correct_threshold,
            self._temperature,
        ]
        return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:16]
