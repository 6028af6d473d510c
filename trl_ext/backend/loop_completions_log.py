"""Keeps TRL's table of completions (`log_completions`) true to the rows that are trained on."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import trl

from trl_ext.api.types import Group


def clear_completions_table(trainer: Any, capacity: int) -> None:
    for key, column in trainer._logs.items():
        is_table = isinstance(column, dict)
        trainer._logs[key] = defaultdict(lambda: deque(maxlen=capacity)) if is_table else deque(maxlen=capacity)


def get_extra_log_columns(trainer: Any) -> dict[str, list[Any]]:
    """What the reward functions gave to `log_extra`, where it has one value for each row."""
    rows = len(trainer._logs["prompt"])
    return {name: list(values) for name, values in trainer._logs["extra"].items() if len(values) == rows}


def write_completions_table(trainer: Any, groups: Sequence[Group], extras: Sequence[Mapping[str, Any]]) -> None:
    """Replace the table with these groups. `extras` holds each row's extra columns."""
    rows = [(group, rollout) for group in groups for rollout in group.rollouts]
    clear_completions_table(trainer, max(len(rows), trainer.args.generation_batch_size))
    logs = trainer._logs
    if trainer.log_completions:  # else nothing reads the texts, and searching them for secrets is slow
        redact = getattr(trl.trainer.utils, "redact_secrets", lambda value: value)  # only newer TRL has it
        prompts = [group.row.get("prompt", group.prompt) for group, _ in rows]  # without the pixels
        completions = [row.text if isinstance(group.prompt, str) else list(row.messages) for group, row in rows]
        logs["prompt"].extend(redact(prompts))
        logs["completion"].extend(redact(completions))
    for _, rollout in rows:
        logs["advantages"].append(rollout.mean_advantage)
        for name in trainer.reward_func_names:
            score = rollout.rewards.get(name)
            logs["rewards"][name].append(math.nan if score is None else score)
    for name in sorted({name for extra in extras for name in extra}):
        logs["extra"][name].extend(extra.get(name) for extra in extras)
