"""PolicyRollout: half of each group is sampled with a document in the prompt, and trained without it."""

from typing import Annotated

from pydantic import Field

from trl_ext import Group, Needs, Plugin, Run, prompts


class PolicyRollout(Plugin):
    """Doubles each group with rollouts that were sampled with a hint, and trains them without the hint."""

    paper = "Multimodal Policy Internalization, arXiv 2510.09474"
    sourcing = "the paper's formula; no code could be read"
    departures = (
        "The paper's earlier pretraining and fine-tuning stages are not implemented.",
        "A prompt may have images, but the document must be text.",
    )

    column: str = "solution"
    """The column with each prompt's document. A prompt without one gets no guided rollouts."""
    document: str | None = Field(None, min_length=1)
    """One document for all prompts, used instead of the column."""
    num_guided: int | None = Field(None, ge=1)
    """The number of guided rollouts for each prompt. The default is num_generations."""
    template: Annotated[str, prompts.fields("document", optional=("question",))] = "{document}\n\n{question}"
    """The guided prompt, with {document} and {question}."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle(f"no sampled prompt had anything in {self.column!r}")
        cost = f"{self.num_guided or run.args.num_generations} more rollouts of each prompt, which are trained on"
        return Needs(columns=() if self.document else (self.column,), traits=("acts on first attempts",), cost=cost)

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        guided_prompts = {}  # by the group's position
        for i, group in enumerate(groups):
            document = self.document or "\n\n".join(group.texts(self.column))
            if group.drawn and document:
                text = prompts.fill(run, self.template, question=prompts.question_of(group.prompt), document=document)
                guided_prompts[i] = prompts.with_question(group.prompt, text)

        size = self.num_guided or run.args.num_generations
        sampled = run.sample([groups[i] for i in guided_prompts], size, list(guided_prompts.values()))
        for i, guided in zip(guided_prompts, sampled, strict=True):
            under_plain_prompt = [row.under(groups[i].drawn[0]) for row in guided.rollouts]
            groups[i] = groups[i].with_rollouts([*groups[i].rollouts, *under_plain_prompt])
            run.log("guided_accuracy", sum(guided.verdicts) / size)
        run.count("rows_added", len(guided_prompts) * size)
        return groups
