"""A run of TRL, Unsloth or ms-swift, from its `trainer_state.json`. That file has metrics, and no settings."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from trl_ext.checkpoint import manifest
from trl_ext.diagnosis.case import Case, guess_correctness_reward, reward_names
from trl_ext.errors import UsageError
from trl_ext.runs import folder
from trl_ext.runs import folder_shapes as shapes

TRAINER_STATE_FILE = "trainer_state.json"
_Series = Mapping[str, Mapping[int, float]]
_METRIC_ALIASES = {
    "completion_length": "completions/mean_length",
    "response_clip_ratio": "completions/clipped_ratio",
    "clip_ratio": "clip_ratio/region_mean",
    "entropy/mean": "entropy",
}
"""What TRL before 0.17, Unsloth and ms-swift log, and TRL's name for it today."""


def find_trainer_state(home: Path) -> Path | None:
    """The state in a checkpoint, or the latest one in an `output_dir`."""
    checkpoints = [
        path for path in home.glob(f"checkpoint-*/{TRAINER_STATE_FILE}") if path.parent.name[11:].isdecimal()
    ]
    newest = sorted(checkpoints, key=lambda path: int(path.parent.name[11:]))[-1:]
    states = [*home.glob(TRAINER_STATE_FILE), *newest]
    return max(states, key=lambda path: path.stat().st_mtime, default=None)


def case_from_trainer_state(path: Path) -> Case:
    home = path.parent
    if (home / manifest.MANIFEST_NAME).exists() and (
        problem := manifest.verify_files(home, lambda name: name == path.name)
    ):
        raise UsageError(f"{home} is not whole: {problem}. Name another checkpoint.")
    try:
        state = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON ({error}). Name a run folder, or a whole {TRAINER_STATE_FILE}.") from None
    if not shapes.matches_schema(state, {"log_history": [{"step": int}]}):
        raise UsageError(
            f"{path} has no log_history with an integer step in each entry. Name a run folder, or a trainer's {TRAINER_STATE_FILE}."
        )
    # transformers writes NaN as it is, so a null here is a value that was not measured.
    records = [{name: value for name, value in record.items() if value is not None} for record in state["log_history"]]
    series = _with_current_names(folder.to_metric_series(records))
    if "reward" not in series:
        raise UsageError(f"{path} holds no metrics of GRPO. If it is a GRPO run, wait for its logging_steps.")
    names = reward_names(series)
    return Case(
        series=series,
        step=max(series["step"]),
        weights=_infer_reward_weights(names, series),
        correctness_reward=guess_correctness_reward(names),
    )


def _with_current_names(logged: _Series) -> dict[str, dict[int, float]]:
    """Rename the metrics as TRL names them today. A run that was resumed after an upgrade has both kinds of name."""
    series: dict[str, dict[int, float]] = {}
    for name, values in logged.items():
        is_bare_reward = re.match("(eval_)?rewards/", name) and not name.endswith(("/mean", "/std"))
        current = f"{name}/mean" if is_bare_reward else _METRIC_ALIASES.get(name, name)
        known = series.get(current, {})
        series[current] = dict(sorted(({**known, **values} if name == current else {**values, **known}).items()))
    # A mean length that varies, and keeps coming back to one long maximum, has met the limit with every completion.
    lengths = series.get("completions/mean_length", {})
    limit = max(lengths.values(), default=0)
    at_limit = {step: float(length == limit) for step, length in lengths.items()}
    if limit >= 64 and 3 <= sum(at_limit.values()) < len(lengths):
        series.setdefault("completions/clipped_ratio", at_limit)
    if "frac_reward_zero_std" not in series and "reward_std" in series:  # which was then the mean within groups
        series["flat_steps"] = {step: float(spread == 0) for step, spread in series["reward_std"].items()}
    return series


def _infer_reward_weights(names: list[str], series: _Series) -> dict[str, float]:
    """Those with which the rewards' means add up to the total's. They are NaN if that does not settle them."""
    columns = [series[f"rewards/{name}/mean"] for name in names]
    steps = [step for step in series.get("reward", ()) if all(step in column for column in columns)]
    if not names or not steps:
        return dict.fromkeys(names, np.nan)
    means = np.array([[column[step] for column in columns] for step in steps])
    totals = np.array([series["reward"][step] for step in steps])
    fitted, _, rank, _ = np.linalg.lstsq(means, totals)
    for weights in (np.ones(len(names)), *[fitted] * int(rank == len(names) < len(steps))):
        if np.allclose(means @ weights, totals, rtol=1e-3, atol=1e-4):
            return dict(zip(names, weights.round(4).tolist(), strict=True))
    return dict.fromkeys(names, np.nan)
