"""SDPO: the policy learns from a copy of itself that has seen a correct attempt, or feedback on this one."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field
from torch import Tensor

from trl_ext import Group, Needs, Rollout, Run, Tokens, prompts
from trl_ext.critics import AnyCritic, Attempt
from trl_ext_teachers.self_distillation import WITHOUT_REWARDS, Form, SelfDistillation, Teacher, capped_ratio, is_free

_SOLUTION = "A correct solution:\n{solution}\n\nNow answer the question correctly yourself."
_FEEDBACK = "Feedback on an earlier attempt, which failed:\n{feedback}\n\nNow answer the question correctly."
_THOUGHT = re.compile(r"<think>.*?</think>\s*", re.DOTALL)


def without_thoughts(text: str) -> str:
    """Remove the reasoning from a text. If the chat template opened it, the text has only the closing tag."""
    if "<think>" not in text.partition("</think>")[0] and "</think>" in text:
        text = f"<think>{text}"
    return _THOUGHT.sub("", text)


def tool_output(row: Rollout, run: Run) -> str:
    """Return everything that the tools or the environment replied in an episode, without the policy's turns."""
    results = [prompts.question_of([dict(message)]) for message in row.messages if message["role"] == "tool"]
    if not results:  # a rollout_func reports no such messages
        ends = [*(turn.start for turn in row.turns[1:]), len(row.completion_ids)]
        results = [run.decode(row.completion_ids[turn.end : end]) for turn, end in zip(row.turns, ends, strict=False)]
    return "\n".join(result.strip() for result in results if result.strip())


class Sdpo(SelfDistillation):
    """Distils a moving average of the policy, which is shown a correct attempt or feedback, into the policy."""

    paper = "Reinforcement Learning via Self-Distillation, arXiv 2601.20802"
    sourcing = "authors' code; matches their outputs, and TRL's SDPOTrainer"
    replaces_configs = ("SDPOConfig",)
    departures = (
        "A note that is too long is shortened in the middle. The authors truncate the end of the prompt, which "
        "removes the assistant's header.",
        "The notes are our own wording. A success is a rollout that is `correct`. Correct rollouts get no feedback.",
        "The authors' other teacher, which mixes the initial and the current logits, is not implemented.",
    )

    critic: AnyCritic | None = None
    """The critic that writes feedback on each wrong rollout for which there is no correct attempt to show."""
    tool_feedback: bool = True
    """Whether an episode's tool results are used as its feedback when there is no critic."""
    solution_template: Annotated[str, prompts.fields("solution")] = _SOLUTION
    """The note that follows the question in the teacher's prompt, with {solution}."""
    feedback_template: Annotated[str, prompts.fields("feedback")] = _FEEDBACK
    """The note for a rollout that has only {feedback}."""
    form: Form = "top_k"
    """What is compared: the student's likeliest tokens, the whole vocabulary, or the sampled token alone."""
    mix: float = Field(0.5, ge=0, le=1)
    """α: 1 is KL(student ‖ teacher), 0 the reverse, and between is Jensen-Shannon. The authors use 1 on code."""
    top_k: int = Field(100, ge=2)
    """The number of tokens that `form: top_k` compares."""
    tail: bool = True
    """With `form: top_k`, whether all other tokens count as one extra outcome. If not, the top k are renormalised."""
    cap: float | None = Field(None, gt=0)
    """If set, the maximum that one vocabulary entry adds to a position's loss."""
    ratio_cap: float | None = Field(2.0, gt=0)
    """Each token's loss is weighted by min(π / π_old, this). None removes that weight."""
    sampler_cap: float | None = Field(2.0, gt=0)
    """With vLLM, the loss is also weighted by min(π_old / π_vLLM, this), instead of TRL's correction."""
    teacher: Teacher = "moving"
    """A moving average of the policy (`moving`), the initial policy (`frozen`), or its current weights (`live`)."""
    rate: float = Field(0.05, gt=0, le=1)
    """τ: the moving average's update rate, applied after each batch."""

    def setup(self, run: Run) -> Needs:
        if self.critic:
            self.critic.check(run)
        run.explain_idle(
            "no rollout had a correct attempt in its group, or feedback. Check correct_threshold, or set `critic`"
        )
        has_feedback = self.critic is not None or (self.tool_feedback and run.can_branch)
        needs = self._needs(run, top_of="policy", moves_per="batch")
        traits = ("corrects for the sampler", *(WITHOUT_REWARDS if has_feedback else ()))
        return replace(needs, verdicts=True, traits=traits)

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        by_prompt: dict[int, list[Group]] = {}
        for group in groups:
            by_prompt.setdefault(group.prompt_id, []).append(group)
        notes = [self._solution_notes(group, by_prompt[group.prompt_id], run) for group in groups]

        places, attempts = [], []
        for i, group in enumerate(groups):
            for j, row in enumerate(group.rollouts):
                if is_free(row) and not notes[i][j] and not row.correct:
                    places.append((i, j))
                    attempts.append(Attempt(group, row, reveal=False))
        for (i, j), feedback in zip(places, self._feedback(attempts, run), strict=True):
            if feedback:
                notes[i][j] = prompts.fill(run, self.feedback_template, feedback=feedback)
            run.log("rows_with_feedback", bool(feedback), total=True)
        return [self._taught(group, own, run) for group, own in zip(groups, notes, strict=True)]

    def objective(self, tokens: Tokens, run: Run) -> Tensor:
        loss = super().objective(tokens, run)
        if not run.args.use_vllm or self.sampler_cap is None or tokens.sampler_logps is None:
            return loss
        return loss * capped_ratio(tokens.old_logps, tokens.sampler_logps, self.sampler_cap)

    def _solution_notes(self, group: Group, relatives: Sequence[Group], run: Run) -> list[str]:
        """Return each rollout's note, made from the first other correct rollout in its group, or "" if there is none.

        If the group has none, a correct rollout for the same prompt in another group is used, such as a replayed one.
        """
        successes = [(place, row) for place, row in enumerate(group.rollouts) if row.correct]
        elsewhere = [row for other in relatives if other is not group for row in other.rollouts if row.correct]
        notes = []
        for place, row in enumerate(group.rollouts):
            shown = [success for other_place, success in successes if other_place != place]
            shown += [success for success in elsewhere if success.prompt_ids == row.prompt_ids]
            solution = without_thoughts(prompts.transcript(run, group, shown[0])) if shown and is_free(row) else ""
            notes.append(prompts.fill(run, self.solution_template, solution=solution) if solution.strip() else "")
        return notes

    def _feedback(self, attempts: Sequence[Attempt], run: Run) -> list[str]:
        """Return the feedback on each attempt, or "" where there is none."""
        if self.critic is None:
            return [tool_output(attempt.rollout, run) if self.tool_feedback else "" for attempt in attempts]
        feedback = []
        for attempt, critique in zip(attempts, self.critic.critiques(attempts, run), strict=True):
            # A failed critic falls back on "wrong", which would only be a guess for an unscored rollout.
            is_a_guess = attempt.rollout.correct is None and critique == attempt.fields["verdict"]
            feedback.append("" if is_a_guess else critique)
        return feedback
