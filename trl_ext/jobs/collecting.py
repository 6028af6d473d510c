"""Samples a model over a training set for verified solutions, in a way that can be picked up again."""

from collections.abc import Sized

from tqdm.auto import tqdm

from trl_ext.api.episodes import encode_solution_turns
from trl_ext.api.types import Rollout
from trl_ext.errors import UsageError
from trl_ext.jobs.collect import ProgressFile
from trl_ext.jobs.job import Job
from trl_ext.pipeline.requirements_verdicts import describe_threshold_problem
from trl_ext.training.session import Session
from trl_ext.training.session_held_out import sample_held_out_groups
from trl_ext.utils.images import has_images

_EARLY_CHECK_SCORES = 256
"""The settings are judged after about so many, to save a long collection, and again at the end."""


def collect_solutions(job: Job, session: Session, samples: int, progress: ProgressFile) -> list[list[str]]:
    """For each prompt, the completions that finished and are correct."""
    dataset, at_once = job.train_set, job.extras.eval_batch_size or 1
    if not isinstance(dataset, Sized) or has_images(dataset[0]):  # type: ignore[index]
        raise UsageError("collect needs a dataset that is not streamed and has no images.")
    size, total = max(at_once // samples, 1), len(dataset)
    starts = range(len(progress.found), total, size)
    early = starts.start + _EARLY_CHECK_SCORES // (size * samples) * size
    reward, scores, fault = job.correctness_reward, set[float | None](), None
    are_finished: list[bool] = []  # of the correct completions
    with tqdm(desc="collect", total=total, initial=len(progress.found), unit="prompt") as bar:
        for start in starts:
            if kept := progress.saved_from(start):  # it lay beyond a damaged line
                progress.add(kept)
                bar.update(len(kept))
                continue
            rows = [job.train_set[i] for i in range(start, min(start + size, total))]
            groups = sample_held_out_groups(session, rows, samples, None, at_once, start)
            solved = [[row for row in group.rollouts if row.correct and row.finished] for group in groups]
            progress.add([[_solution_text(row, session) for row in of_group] for of_group in solved])
            bar.update(len(rows))
            scores.update(rollout.rewards[reward] for group in groups for rollout in group.rollouts)
            are_finished += [row.finished for group in groups for row in group.rollouts if row.correct]
            if start in (early, starts[-1]) and not fault:
                fault = describe_threshold_problem(
                    reward, scores, job.extras.correct_threshold
                ) or _find_truncation_problem(are_finished)
                if fault:
                    session.backend.log.warn(f"The collected solutions may not be the ones that you want. {fault}")
    return progress.found


def _find_truncation_problem(are_finished: list[bool]) -> str | None:
    cut_off = are_finished.count(False)
    if cut_off <= len(are_finished) / 2:
        return None
    return (
        f"{cut_off:,} of {len(are_finished):,} correct completions so far were cut off, and those are not kept. "
        "Raise max_completion_length."
    )


def _solution_text(row: Rollout, session: Session) -> str:
    """Of an episode, only the policy's turns are kept. Playing them again gives the tools' results."""
    calls_a_tool = any(message.get("tool_calls") for message in row.messages)  # which control tokens may mark
    if len(row.turns) < 2 and not calls_a_tool:
        return row.text
    decode = session.backend.generation.tokenizer.decode
    turns = [list(row.completion_ids[turn.start : turn.end]) for turn in row.turns]
    return encode_solution_turns([decode(ids, clean_up_tokenization_spaces=False) for ids in turns])
