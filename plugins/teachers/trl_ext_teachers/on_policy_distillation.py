"""On-policy distillation: a frozen teacher grades each token that the student wrote."""

import numpy as np
from pydantic import Field

from trl_ext import Frozen, Group, LogProbs, Needs, Plugin, Remedy, Rollout, Run


def _is_graded(row: Rollout) -> bool:
    """Whether the teacher scores this rollout. It skips other plugins' losses, where advantages mean other things."""
    return row.objective is None and row.weight > 0 and any(row.mask)


class OnPolicyDistillation(Plugin):
    """Adds the gap between a frozen teacher's log-prob and the student's to each token's advantage."""

    paper = "On-Policy Distillation, Thinking Machines Lab"
    sourcing = "authors' code, and two other implementations"
    replaces_configs = ("AsyncDistillationConfig", "DistillationConfig", "GKDConfig", "GOLDConfig")
    departures = (
        "Both models are evaluated at the sampling temperature. The authors evaluate the teacher at temperature 1.",
        "The task advantage follows scale_rewards. The authors only subtract the group's mean.",
        "Each token gets only its own log-prob gap. The authors' optional discounted sum of later gaps is omitted.",
    )
    remedies = (
        Remedy(
            "all-wrong",
            needs="a stronger model with the same vocabulary",
            shown="It clearly beat plain GRPO on a tiny task.",
        ),
    )

    teacher: str = Field(min_length=1)
    """A model or adapter (a folder or Hub id), or a vLLM server's URL. It must have the student's vocabulary."""
    coefficient: float = Field(1.0, gt=0)
    """c in: A = task advantage + c · (log p_teacher − log p_old)."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("every rollout was masked, or had another plugin's objective")
        return Needs(
            models={"teacher": Frozen(self.teacher)},
            traits=("learns without rewards", "learns from single rows", "reweights advantages", "rewards spans"),
            cautions={"keep_group": "it learns from groups whose rewards are all equal too, and {other} drops them."},
            after=("shape_advantages",),  # a later one would rescale or replace the teacher's term
            cost="a forward pass of the teacher",
        )

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        """Add the log-prob gaps to the advantages. p_old is the current policy, even for a replayed rollout."""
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
