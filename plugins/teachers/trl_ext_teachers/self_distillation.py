"""The code that SDPO and OPSD share: the teacher is a copy of the policy with a note in its prompt."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field
from torch import Tensor

from trl_ext import Divergence, Frozen, Group, MovingAverage, Needs, Plugin, Rollout, Run, Tokens, TopK
from trl_ext_teachers.contexts import Ids, teacher_context
from trl_ext_teachers.divergences import divergence, with_tail

Form = Literal["top_k", "full", "sampled"]
Teacher = Literal["moving", "frozen", "live"]

WITHOUT_REWARDS = ("learns without rewards", "learns from single rows")
_LARGEST_LOG_RATIO = 20.0
_UNREAD = {"top_k": (), "full": ("top_k", "tail"), "sampled": ("top_k", "tail", "cap")}
"""The options that each form ignores."""


def is_free(row: Rollout) -> bool:
    """Whether the rollout can be distilled: it is trained on, and no other plugin has given it a loss."""
    return row.objective is None and row.weight > 0 and any(row.mask)


def capped_ratio(logps: Tensor, other_logps: Tensor, cap: float) -> Tensor:
    """Return a capped importance weight, without gradient."""
    return (logps - other_logps).detach().clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO).exp().clamp(max=cap)


class SelfDistillation(Plugin):
    """The shared options and loss. A subclass sets the defaults, and writes each rollout's note."""

    form: Form
    mix: float
    top_k: int
    tail: bool
    cap: float | None
    ratio_cap: float | None
    teacher: Teacher
    rate: float
    max_prompt_tokens: int = Field(10240, ge=1)
    """The maximum length of the teacher's prompt. A note that does not fit is shortened in the middle."""

    def objective(self, tokens: Tokens, run: Run) -> Tensor:
        loss = self._divergence(tokens)
        count = tokens.mask.sum()
        run.log("divergence", loss.detach().where(tokens.mask, 0.0).sum() / count.clamp(min=1), weight=count)
        if self.form == "sampled":
            loss = loss * tokens.logps
        if self.ratio_cap is None:
            return loss
        return loss * capped_ratio(tokens.logps, tokens.old_logps, self.ratio_cap)

    def _divergence(self, tokens: Tokens) -> Tensor:
        """Return D at each position. With `form: sampled`, return the estimate log p − log q, without gradient."""
        if self.form == "full":
            assert tokens.divergence is not None
            return tokens.divergence
        if self.form == "sampled":
            assert tokens.other_logps is not None
            return tokens.logps.detach() - tokens.other_logps
        student, teacher = tokens.top_logps, tokens.other_top_logps
        assert student is not None
        assert teacher is not None
        if self.tail:
            return divergence(with_tail(student), with_tail(teacher), self.mix, self.cap)
        return divergence(student.log_softmax(dim=-1), teacher.log_softmax(dim=-1), self.mix, self.cap)

    def _needs(self, run: Run, top_of: Literal["policy", "other"], moves_per: Literal["batch", "step"]) -> Needs:
        """Return the shared `Needs`. The methods differ in whose top k they use, and when the teacher is updated."""
        self._warn_of_unread_options(run)
        teachers: dict[Teacher, Frozen | MovingAverage] = {
            "moving": MovingAverage(self.rate, per=moves_per),
            "frozen": Frozen(),
            "live": MovingAverage(1.0, per="step"),
        }
        comparisons: dict[Form, TopK | Divergence] = {
            "top_k": TopK("teacher", self.top_k, of=top_of),
            "full": Divergence("teacher", self.mix, cap=self.cap),
            "sampled": TopK("teacher", 1),  # the cheapest that gives `Tokens.other_logps`
        }
        lost = "the loss ignores advantages, so {other} would have no effect. Remove one."
        changes_advantages = ("estimate_advantages", "reweights advantages", "rewards spans", "scores subgroups")
        loses_groups = "it learns from groups whose rewards are all equal too, and {other} drops them."
        return Needs(
            models={"teacher": teachers[self.teacher]},
            comparison=comparisons[self.form],
            all_rows=True,
            token_scope="row",
            conflicts=dict.fromkeys((*changes_advantages, "ranks rewards"), lost),
            cautions={
                "shape_rewards": "the loss ignores the total reward, so it ignores the changes that {other} makes.",
                "keep_group": loses_groups,
                "drops flat groups": loses_groups,
            },
            after=("masks tokens",),  # such a plugin may skip rollouts that have an objective
            cost="a forward pass of the teacher, on a longer prompt, in each update",
        )

    def _warn_of_unread_options(self, run: Run) -> None:
        for option in _UNREAD[self.form]:
            if option in self.model_fields_set and getattr(self, option):
                run.warn(f"`{option}` has no effect with `form: {self.form}`.")
        if self.form == "sampled" and "mix" in self.model_fields_set and self.mix != 1:
            run.warn("`mix` has no effect with `form: sampled`, which always estimates KL(student ‖ teacher).")
        if self.teacher != "moving" and "rate" in self.model_fields_set:
            run.warn(f"`rate` has no effect with `teacher: {self.teacher}`.")

    def _taught(self, group: Group, notes: Sequence[str], run: Run) -> Group:
        """Give each distillable rollout this loss and its teacher's prompt. Mask those that have no note."""
        contexts: dict[tuple[Ids, str], Ids | None] = {}
        rows = []
        for row, note in zip(group.rollouts, notes, strict=True):
            if not is_free(row):
                rows.append(row)
                continue
            key = row.prompt_ids, note
            if note and key not in contexts:
                contexts[key] = teacher_context(run, group, row, note, self.max_prompt_tokens)
            context = contexts.get(key)
            run.count("rows_distilled", context is not None)
            run.log("distilled_share", context is not None)
            if context is None:
                rows.append(row.replace(mask=(False,) * len(row.mask)))
            else:
                rows.append(row.replace(context_ids=context, objective=run.name))
        return group.with_rollouts(rows)
