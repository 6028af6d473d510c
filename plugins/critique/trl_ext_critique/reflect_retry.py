"""Reflect, Retry, Reward: a reflection on a failure earns what the retry after it earns."""

from typing import Annotated

from pydantic import Field

from trl_ext import Group, Needs, Plugin, Prompt, Request, Run, UsageError, prompts

_ON_FIRST_ATTEMPTS = (
    *("a-star-po", "arpo", "critique", "dcpo", "edge-correction", "hbpo", "luffy", "policy-rollout", "remix", "rlep"),
    *("spear", "tba", "tempsamp", "text2grad"),
)
_Template = Annotated[str, prompts.fields(optional=("question",))]


class ReflectRetry(Plugin):
    """Trains the policy to write reflections on a failure that make its next try succeed."""

    paper = "Reflect, Retry, Reward, arXiv 2505.24726"
    sourcing = "second-hand: the abstract, the authors' blog and a third party's notes; not a verified reproduction"
    departures = (
        "Failures come from each step's own rollouts. The authors build a fixed set of them before training.",
        "That a group is several reflections on one failure, each with one retry, is inferred and not stated.",
    )

    train_attempts: bool = False
    """Also train on the first attempts, as plain GRPO would. The paper trains on the reflections alone."""
    max_tokens: int | None = Field(None, ge=1)
    """The longest reflection. By default, max_completion_length."""
    reflect_template: _Template = "That attempt failed. In a few sentences, say what went wrong and what would help."
    """The request for a reflection. It may hold {question}."""
    retry_template: _Template = "Now try the task again.\n\n{question}"
    """The request for the retry. It may hold {question}."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("no attempt was wrong")
        for other in () if self.train_attempts else [name for name in run.plugins if name in _ON_FIRST_ATTEMPTS]:
            raise UsageError(f"it drops the first attempts, which {other!r} works on. Set `train_attempts: true`.")
        return Needs(
            cost="for each prompt with a failure, a group of reflections and a retry after each",
            after=() if self.train_attempts else ("edit_groups",),
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        contexts = []
        for group in groups:
            if failed := [row for row in group.fresh if row.correct is False]:
                attempt = failed[run.rng.integers(len(failed))]
                context = self._follow(group, group.prompt, attempt.text, self.reflect_template, run)
                contexts += [(group, context)] * run.args.num_generations
        reflections = run.generate([Request(context, max_tokens=self.max_tokens) for _, context in contexts])
        asked = [
            (g, self._follow(g, c, r.text, self.retry_template, run))
            for (g, c), r in zip(contexts, reflections, strict=True)
        ]
        tries = zip(asked, run.generate([Request(prompt) for _, prompt in asked]), strict=True)
        retries = [group.rollouts[0] for group in run.score([g.with_rollouts([retry]) for (g, _), retry in tries])]
        rows = [
            row.replace(rewards=retry.rewards, reward=retry.reward, correct=retry.correct, meta={"retry": retry.text})
            for row, retry in zip(reflections, retries, strict=True)
        ]
        for retry in retries:
            run.log("retry_accuracy", bool(retry.correct))
        size = run.args.num_generations
        added = [contexts[start][0].sibling(rows[start : start + size]) for start in range(0, len(rows), size)]
        run.count("groups_added", len(added))
        return [group for group in groups if self.train_attempts or not group.drawn] + added

    def _follow(self, group: Group, prompt: Prompt, response: str, template: str, run: Run) -> Prompt:
        reply = prompts.fill(run, template, question=prompts.question_of(group.prompt))
        return prompts.with_turns(prompt, run.quote(response), reply)
