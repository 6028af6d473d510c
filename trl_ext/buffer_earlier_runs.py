"""Reads the rollouts that an earlier run's plugins kept in a checkpoint, and fits them to this run's prompts."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_ext.api.run import Run
from trl_ext.api.types import Group, Rollout
from trl_ext.checkpoint import manifest
from trl_ext.errors import UsageError
from trl_ext.utils.packed import get_packed_field

_STATE, _TOKENIZER = "trl_ext/state.json", "tokenizer.json"
_FILES = (_STATE, "trl_ext/state.safetensors", _TOKENIZER)


def find_earlier_checkpoint(source: str) -> Path:
    """The checkpoint that `source` names, or else the newest finished one of the run that it names."""
    folder = Path(source).expanduser()
    if not folder.is_dir():
        raise UsageError(
            f"{source} is no folder. Name an earlier run's output_dir, or one of its checkpoints. "
            "A file from `trl-ext collect` is a dataset, for a plugin that trains on solutions."
        )
    for candidate in (folder, *manifest.list_checkpoints(folder)):
        if (candidate / _STATE).is_file() and (candidate == folder or (candidate / manifest.MANIFEST_NAME).is_file()):
            return candidate
    raise UsageError(
        f"{source} holds no checkpoint of trl-ext, and only checkpoints hold rollouts. Name a run that saved one."
    )


def read_earlier_rollouts(source: str, vocabulary: Mapping[str, int]) -> list[Rollout]:
    """Every scored sample of the policy that any plugin has in the checkpoint, once each, from the oldest."""
    from trl_ext.checkpoint import state as checkpoint  # here, so that listing plugins need not load torch

    folder = find_earlier_checkpoint(source)
    if fault := manifest.verify_files(folder, lambda name: name in _FILES):
        raise UsageError(f"The rollouts in {folder} cannot be read: {fault}. Name another of its run's checkpoints.")
    _check_vocabulary(folder, vocabulary)
    found: dict[tuple[Any, ...], Rollout] = {}
    for row in _rollouts_in(checkpoint.read_plugin_states(folder)):
        key = row.prompt_ids, row.completion_ids, row.step, row.id
        is_news = key not in found or get_packed_field(row, "behaviour_logps") is not None
        if row.fresh and row.rewards and is_news:
            found[key] = row
    if not found:
        raise UsageError(
            f"{folder} holds no rollouts, since its run had no plugin that stores them. "
            "To learn from that run's model, use `trl-ext collect`."
        )
    return sorted(found.values(), key=lambda row: row.step)


def _check_vocabulary(folder: Path, vocabulary: Mapping[str, int]) -> None:
    """Each of the earlier run's tokens must have the same id now. Tokens that have been added since do no harm."""
    from tokenizers import Tokenizer

    try:
        earlier = Tokenizer.from_file(str(folder / _TOKENIZER)).get_vocab()
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(
            f"{folder / _TOKENIZER} cannot be read ({error}), so the vocabulary of its rollouts is unknown. "
            "Copy that run's tokenizer there."
        ) from error
    if moved := [token for token, number in earlier.items() if vocabulary.get(token) != number]:
        example = min(moved, key=earlier.__getitem__)
        raise UsageError(
            f"{folder} has another vocabulary: {len(moved):,} of its tokens, such as {example!r}, do not have the same "
            "id in this run. Name a run with this model's tokenizer, or pass on texts with `trl-ext collect`."
        )


def _rollouts_in(state: Any) -> Iterator[Rollout]:
    if isinstance(state, Rollout):
        yield state
    elif isinstance(state, Group):
        yield from (*state.drawn, *state.rollouts)
    elif isinstance(state, dict | list | tuple | deque):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _rollouts_in(item)


def match_to_prompts(rows: Sequence[Rollout], run: Run) -> tuple[dict[int, list[Rollout]], Counter[str]]:
    """The rows that suit this run, under the id of each prompt with the same tokens; and the others, by reason."""
    places: dict[tuple[int, ...], list[int]] = {row.prompt_ids: [] for row in rows if not _has_images(row)}
    for prompt_id in range(run.dataset_size if places else 0):
        prompt_ids = tuple(run.tokenize(run.group(prompt_id).prompt))
        if prompt_ids in places:
            places[prompt_ids].append(prompt_id)

    kept: dict[int, list[Rollout]] = {}
    left_out = Counter[str]()
    for row in rows:
        if reason := _why_unfit(row, places.get(row.prompt_ids, []), run):
            left_out[reason] += 1
            continue
        for prompt_id in places[row.prompt_ids]:
            kept.setdefault(prompt_id, []).append(_as_drawn(row, run))
    return kept, left_out


def _has_images(row: Rollout) -> bool:
    return bool(row.images or (row.episode is not None and row.episode.images))


def _why_unfit(row: Rollout, prompt_ids: Sequence[int], run: Run) -> str | None:
    if _has_images(row):
        return "with images, which cannot be recognised in another dataset"
    if not prompt_ids:
        return "whose prompt is not in the training set, with this system prompt and chat template"
    if row.length > (run.args.max_completion_length or math.inf):
        return "longer than max_completion_length"
    if row.episode is not None and len(prompt_ids) > 1:
        return "episodes whose prompt several tasks share"
    if row.episode is not None and not _has_these_rewards(row, run.reward_weights):
        return "episodes that were scored with other reward_funcs or reward_weights"
    return None


def _has_these_rewards(row: Rollout, weights: Mapping[str, float]) -> bool:
    if row.rewards.keys() != weights.keys() or row.reward is None:
        return False
    total = sum(weights[name] * (score or 0.0) for name, score in row.rewards.items())
    return math.isclose(total, row.reward, rel_tol=1e-6, abs_tol=1e-9)


def _as_drawn(row: Rollout, run: Run) -> Rollout:
    """The row without anything that plugins gave it, from before step 0. Only an episode keeps its scores."""
    is_masked = run.args.mask_truncated_completions and not row.finished
    plain = Rollout(
        row.prompt_ids,
        row.completion_ids,
        row.text,
        finished=row.finished,
        mask=(False,) * len(row.completion_ids) if is_masked else (),
        step=-1,
        behaviour_logps=get_packed_field(row, "behaviour_logps"),
        episode=row.episode,
    )
    return plain if row.episode is None else plain.replace(rewards=row.rewards, reward=row.reward, correct=row.correct)
