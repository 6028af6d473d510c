"""Held-out accuracy, as a recipe's `eval_*` keys ask for it."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from typing import Any

from tqdm.auto import trange

from trl_ext.adapter.held_out import sample_groups
from trl_ext.adapter.session import Session
from trl_ext.analysis import accuracy
from trl_ext.engine.verdicts import threshold_fault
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
        self._columns = {name: self._column(name) for name in extras.eval_by or () if self._rows}
        self._warned = False

    def __call__(self, session: Session) -> dict[str, Any]:
        size = max(self._at_once * session.backend.ranks.count // self._samples, 1)
        hidden = None if session.backend.ranks.index == 0 else True
        reward, verdicts, scores = session.scorer.correctness_reward, [], []
        for start in trange(0, len(self._rows), size, desc="held out", leave=False, disable=hidden):
            rows = self._rows[start : start + size]
            groups = sample_groups(session, rows, self._samples, self._extras.eval_temperature, self._at_once, start)
            verdicts += [[rollout.correct for rollout in group.rollouts] for group in groups]
            scores += [rollout.rewards[reward] for group in groups for rollout in group.rollouts]
        if not self._warned and (fault := threshold_fault(reward, scores, self._extras.correct_threshold)):
            self._warned = True
            session.backend.log.warn(f"The held-out accuracy may mean nothing. {fault}")
        summary = accuracy.summarise(verdicts, self._ks, self._columns)
        if not summary["overall"]["prompts"] and not session.backend.loop.step:
            raise UsageError("The correctness reward could score no held-out prompt. Check the `answer` column.")
        return summary | {"temperature": self._temperature, "protocol": self._protocol(session)}

    def _column(self, name: str) -> list[Any]:
        if name not in self._rows[0]:
            raise UsageError("eval_by: " + unknown("column", name, self._rows[0]))
        values = [row[name] for row in self._rows]
        if (count := len(set(map(str, values)))) > _MOST_VALUES:
            raise UsageError(f"eval_by: {name!r} has {count} values. Name a column with at most {_MOST_VALUES}.")
        return values

    def _protocol(self, session: Session) -> str:
        """Accuracies can be compared if this is the same."""
        reward = session.scorer.correctness_reward
        facts = [
            [_question(row) for row in self._rows],
            [row.get("answer") for row in self._rows],
            reward,
            self._extras.correct_threshold,
            self._temperature,
        ]
        return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:16]


def _question(row: Mapping[str, Any]) -> Any:
    """Without any system prompt. A row that has no prompt states an environment's task in its other columns."""
    if "prompt" not in row:
        return {name: cell for name, cell in row.items() if name not in ("image", "images")}
    return row["prompt"][-1:] if isinstance(row["prompt"], list) else row["prompt"]
