"""AHPO: imitate an expert, but only on prompts that the policy still mostly fails."""

from pydantic import Field
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Remedy, Run, Tokens


def needs_expert(group: Group, threshold: int) -> bool:
    """ξ: whether fewer than `threshold` of the policy's own rollouts are correct. An unscorable group says nothing."""
    verdicts = [rollout.correct for rollout in group.drawn if rollout.correct is not None]
    return bool(verdicts) and sum(verdicts) < threshold


class Ahpo(Plugin):
    """Adds a reference solution's likelihood to the loss while a prompt has too few successes."""

    paper = "MM-HELIX, arXiv 2510.08540"
    sourcing = "the paper's formula; the authors publish no trainer"
    departures = (
        "The paper leaves its normaliser undefined. Here expert rows share that of loss_type, and count only when on.",
    )
    remedies = (
        Remedy(
            "all-wrong",
            needs="worked solutions",
            shown="It clearly beat plain GRPO on a tiny task.",
            columns=("solution",),
        ),
    )

    column: str = "solution"
    """Holds an expert's solution, or a list of them. A prompt without one gets plain GRPO."""
    success_threshold: int = Field(2, ge=1)
    """R̂: the expert's term is on while a group has fewer successes than this."""
    num_experts: int = Field(1, ge=1)
    """The most solutions to add for a prompt."""

    def setup(self, run: Run) -> Needs:
        if self.success_threshold > run.args.num_generations:
            run.warn("success_threshold exceeds num_generations, so the expert's term never switches off.")
        loses_rows = "a prompt that {other} drops loses its expert's row too, unless the batch cannot be filled."
        run.explain_idle(f"no prompt with a solution had fewer than {self.success_threshold} successes")
        return Needs(
            verdicts=True,
            columns=(self.column,),
            solutions=(self.column,),
            token_scope="row",
            traits=("gives rows their own loss",),
            cautions={"keep_group": loses_rows},
            cost="training on a solution for each hard prompt",
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        experts = []
        for group in groups:
            if not needs_expert(group, self.success_threshold):
                continue
            for solution in run.solutions(group, self.column, self.num_experts):
                experts.append(group.sibling([solution.replace(advantage=1.0, objective=run.name)]))
        run.count("rows_added", len(experts))
        return groups + experts

    def objective(self, tokens: Tokens) -> Tensor:
        """The expert's term, −log π, on each token of a solution."""
        return -tokens.logps
