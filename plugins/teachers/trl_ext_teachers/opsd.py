"""OPSD: the policy learns from a copy of itself that has read the reference solution."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from trl_ext import Group, Needs, Run, prompts
from trl_ext_teachers.self_distillation import WITHOUT_REWARDS, Form, SelfDistillation, Teacher

_NOTE = (
    "A reference solution:\n{solution}\n\n"
    "Make sure that you understand it. Then reason your own way to the same answer, step by step, and give that in the "
    "form that the question asks for."
)


class Opsd(SelfDistillation):
    """Matches each next-token distribution to that of the initial model, which is also shown the solution."""

    paper = "Self-Distilled Reasoner, arXiv 2601.18734"
    sourcing = "authors' code of the first release; the cap and the settings of their revision are second-hand"
    departures = (
        "The student's prompt keeps its chat template, and padding reaches no prediction, unlike in the first release.",
        "The note is our own wording. The teacher writes no analysis of the solution first, which is an option there.",
        "The normaliser is loss_type's. The authors take a token mean in each micro-batch, which is bnpo's.",
        "The default loss is the first release's. The revision's, `mix: 0` with `cap: 0.05`, can unlearn the task.",
    )

    column: str = "solution"
    """The dataset's reference solutions. Of a list the first is shown, and a prompt without one is not trained on."""
    template: Annotated[str, prompts.fields("solution")] = _NOTE
    """The note that follows the question in the teacher's prompt, with {solution}."""
    form: Form = "full"
    """What is compared: the whole vocabulary, the teacher's likeliest tokens, or the sampled token alone."""
    mix: float = Field(0.5, ge=0, le=1)
    """The paper's β: 0 is KL(teacher ‖ student), 1 the reverse, and between is Jensen-Shannon. The revision has 0."""
    cap: float | None = Field(None, gt=0)
    """κ: the most that one entry of the vocabulary adds to a position's loss. The revision has 0.05."""
    top_k: int = Field(50, ge=2)
    """The tokens that `form: top_k` compares."""
    tail: bool = False
    """Whether all other tokens count as one more entry there. If not, the k are renormalised."""
    ratio_cap: float | None = Field(None, gt=0)
    """If set, each token's loss is weighted by π / π_old, up to this. It suits `form: sampled` on replayed rows."""
    teacher: Teacher = "frozen"
    """The policy as the run began, a moving average of it, or its current weights."""
    rate: float = Field(0.001, gt=0, le=1)
    """The share of the way to the policy that a moving teacher goes after each optimiser step."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle(f"no prompt that was drawn had anything in {self.column!r}")
        needs = self._needs(run, top_of="other", moves_per="step")
        return replace(needs, columns=(self.column,), traits=WITHOUT_REWARDS)

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        return [self._taught(group, [self._note(group, run)] * len(group.rollouts), run) for group in groups]

    def _note(self, group: Group, run: Run) -> str:
        solutions = group.texts(self.column)
        return prompts.fill(run, self.template, solution=solutions[0]) if solutions else ""
