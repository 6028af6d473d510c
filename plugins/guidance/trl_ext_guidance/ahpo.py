"""AHPO: imitate an expert, but only on prompts that the policy still mostly fails."""

from pydantic import Field
from torch import Tensor

from trl_ext import Group, Needs, Plugin, Remedy, Run, Tokens


def needs_expert(group: Group, threshold: int) -> bool:
    """Return ξ: whether fewer than `threshold` sampled rollouts are correct. False if none could be scored."""
    verdicts = [rollout.correct for rollout in group.drawn if rollout.correct is not None]
    return bool(verdicts) and sum(verdicts) < threshold


class Ahpo(Plugin):
    """Adds a reference solution's likelihood to the loss while a prompt has too few successes."""

    paper = "MM-HELIX, arXiv 2510.08540"
    sourcing = "the paper's formula; the authors publish no trainer"
    departures = (
        "The paper does not define its loss normalisation. Here loss_type normalises added solutions together with "
        "the sampled rollouts.",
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
    """The column with an expert's solution, or a list of solutions. A prompt without one gets plain GRPO."""
    success_threshold: int = Field(2, ge=1)
    """R̂: a solution is added while a group has fewer correct rollouts than this."""
    num_experts: int = Field(1, ge=1)
    """The maximum number of solutions to add for a prompt."""

    def setup(self, run: Run) -> Needs:
        if self.success_threshold > run.args.num_generations:
            run.warn("success_threshold exceeds num_generations, so the expert loss never switches off.")
        loses_rows = (
            "when {other} drops a prompt, its expert solution is dropped too, unless the batch cannot be filled "
            "without it."
        )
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
        """Return the imitation loss, −log π, for each token of a solution."""
        return -tokens.logps
