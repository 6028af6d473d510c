"""Reflect, Retry, Reward: a reflection on a failure earns what the retry after it earns."""

from typing import Annotated, NamedTuple

from pydantic import Field

from trl_ext import Group, Needs, Plugin, Prompt, Request, Rollout, Run, prompts

_Template = Annotated[str, prompts.fields(optional=("question",))]


class _Failure(NamedTuple):
    """One wrong attempt of a group."""

    group: Group
    context: Prompt
    """The task, the attempt, and the request to reflect on it."""


def rewarded_by_retry(reflection: Rollout, retry: Rollout) -> Rollout:
    """Give the reflection the rewards of the retry that followed it. The retry itself is not trained on."""
    notes = {"retry": retry.text}
    return reflection.replace(rewards=retry.rewards, reward=retry.reward, correct=retry.correct, meta=notes)


class ReflectRetry(Plugin):
    """Trains the policy to write reflections on a failure that make its next try succeed."""

    paper = "Reflect, Retry, Reward, arXiv 2505.24726"
    sourcing = "second-hand: the abstract, the authors' blog and a third party's notes; not a verified reproduction"
    departures = (
        "Failures come from each step's own rollouts. The authors build a fixed set of them before training.",
        "We inferred that a group is several reflections on one failure, each with one retry. The sources do not say "
        "so.",
        "By default the first attempts are trained on too. The paper trains on the reflections alone.",
    )

    train_attempts: bool = True
    """Also train on the first attempts, as plain GRPO would. Otherwise first-attempt accuracy can decay."""
    max_tokens: int | None = Field(None, ge=1)
    """The longest reflection. By default, max_completion_length."""
    reflect_template: _Template = "That attempt failed. In a few sentences, say what went wrong and what would help."
    """The request for a reflection. It may hold {question}."""
    retry_template: _Template = "Now try the task again.\n\n{question}"
    """The request for the retry. It may hold {question}."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("no attempt was wrong")
        cost = "for each prompt with a failure, a group of reflections and a retry after each"
        traits = ("retries or replaces rows",)
        if self.train_attempts:
            return Needs(verdicts=True, cost=cost, traits=traits)
        reason = "the first attempts, which {other} works on, are dropped. Set `train_attempts: true`."
        return Needs(
            verdicts=True,
            cost=cost,
            traits=traits,
            conflicts={"acts on first attempts": reason},
            after=("edit_groups",),
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        size = run.args.num_generations
        failures = self._pick_failures(groups, run)
        repeated = [failure for failure in failures for _ in range(size)]
        reflections = run.generate([Request(failure.context, max_tokens=self.max_tokens) for failure in repeated])
        retries = self._retry(repeated, reflections, run)

        rows = []
        for reflection, retry in zip(reflections, retries, strict=True):
            rows.append(rewarded_by_retry(reflection, retry))
            run.log("retry_accuracy", bool(retry.correct))
        added = [failure.group.sibling(rows[i * size : (i + 1) * size]) for i, failure in enumerate(failures)]
        run.count("groups_added", len(added))
        if self.train_attempts:
            return groups + added
        return [group for group in groups if not group.drawn] + added

    def _pick_failures(self, groups: list[Group], run: Run) -> list[_Failure]:
        """Pick one wrong attempt at random from each group that has any."""
        failures = []
        for group in groups:
            wrong = [row for row in group.fresh if row.correct is False]
            if wrong:
                attempt = prompts.transcript(run, group, wrong[run.rng.integers(len(wrong))])
                context = self._follow(group, group.prompt, attempt, self.reflect_template, run)
                failures.append(_Failure(group, context))
        return failures

    def _retry(self, failures: list[_Failure], reflections: list[Rollout], run: Run) -> list[Rollout]:
        """Sample and score a retry after each reflection."""
        requests = []
        for failure, reflection in zip(failures, reflections, strict=True):
            prompt = self._follow(failure.group, failure.context, reflection.text, self.retry_template, run)
            requests.append(prompt)
        return [group.rollouts[0] for group in run.sample([failure.group for failure in failures], 1, requests)]

    def _follow(self, group: Group, prompt: Prompt, response: str, template: str, run: Run) -> Prompt:
        """Extend the conversation with the policy's response, and then with the request in `template`."""
        reply = prompts.fill(run, template, question=prompts.question_of(group.prompt))
        return prompts.with_turns(prompt, run.quote(response), reply)
