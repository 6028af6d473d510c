"""On-policy distillation: a frozen teacher grades each token that the student wrote."""

import numpy as np
from pydantic import Field

from trl_ext import Frozen, Group, LogProbs, Needs, Plugin, Remedy, Rollout, Run


def _is_graded(row: Rollout) -> bool:
    """Whether the teacher reads the row. Under another plugin's objective, its advantage has another meaning."""
    return row.objective is None and row.weight > 0 and any(row.mask)


class OnPolicyDistillation(Plugin):
    """Adds the gap between a frozen teacher's log-prob and the student's to each token's advantage."""

    paper = "On-Policy Distillation, Thinking Machines Lab"
    sourcing = "authors' code, and two other implementations"
    departures = (
        "Both models are read at the sampling temperature. The authors read the teacher at 1.",
        "The task advantage follows scale_rewards. The authors only subtract the group's mean.",
        "A token gets its own gap alone. The authors' discounted sum of later gaps, off by default, is not built.",
    )
    remedies = (
        Remedy(
            "all-wrong",
            needs="a stronger model with the same vocabulary",
            shown="It clearly beat plain GRPO on a tiny task.",
        ),
    )

    teacher: str = Field(min_length=1)
    """A model's folder or hub id, an adapter's, or the URL of a vLLM server. It must have the student's vocabulary."""
    coefficient: float = Field(1.0, gt=0)
    """c in: A = task advantage + c · (log p_teacher − log p_old)."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("every row was masked, or had another plugin's objective")
        return Needs(
            models={"teacher": Frozen(self.teacher)},
            traits=("learns without rewards", "learns from single rows", "reweights advantages", "rewards spans"),
            cautions={"keep_group": "it learns from groups whose rewards are all equal too, and {other} drops them."},
            after=("shape_advantages",),  # a later one would rescale or replace the teacher's term
            cost="a pass of the teacher",
        )

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        """Add the gaps. p_old is the policy at the batch's start, even on a replayed row, whose old gap is stale."""
        rows = [row for group in groups for row in group.rollouts if _is_graded(row)]
        readings = zip(rows, run.logprobs(rows, model="teacher"), run.logprobs(rows), strict=True)
        graded = iter([self._with_gaps(row, teacher, student, run) for row, teacher, student in readings])
        return [
            group.with_rollouts([next(graded) if _is_graded(row) else row for row in group.rollouts])
            for group in groups
        ]

    def _with_gaps(self, row: Rollout, teacher: LogProbs, student: LogProbs, run: Run) -> Rollout:
        gaps = np.where(row.mask, np.subtract(teacher.logps, student.logps), 0.0)
        tokens = sum(row.mask)
        run.count("tokens_distilled", tokens)
        if row.fresh:  # only the student's own samples estimate KL(student ‖ teacher)
            run.log("kl", -float(gaps.sum()) / tokens, weight=tokens)
        return row.replace(advantage=np.add(row.advantage or 0.0, self.coefficient * gaps))
