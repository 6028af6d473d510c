"""GOLF: refine from a group's pooled failures, and feed a success back into the group."""

import math
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from trl_ext import Group, Needs, Plugin, Prompt, Rollout, Run, Surrogate, Tokens, prompts
from trl_ext.critics import AnyCritic, Attempt, TemplateCritic

_FAILURE = "A failed attempt, which scored {reward}:\n{response}\n\nFeedback on it:\n{critique}"
_REQUEST = (
    "{question}\n\n{failures}\n\n"
    "Write one complete solution that keeps what is sound in these attempts and repairs the rest. Do not mention the "
    "attempts or the feedback, and do not reason backwards from a given answer."
)


class Golf(Plugin):
    """Has the policy refine a group's pooled failures, trains on the refinements, and injects one that succeeds."""

    paper = "GOLF, arXiv 2603.04597"
    sourcing = "authors' code; the paper's objective differs, and is known only second-hand"
    departures = (
        "The request is our own wording, and uses the task's chat settings. All-correct groups generate nothing.",
        "An injected rollout is the whole refinement. For code, the authors inject only its code block.",
    )

    critic: AnyCritic = TemplateCritic()
    """Writes the feedback. The default says that the attempt is wrong, and adds the `answer` if there is one."""
    success_threshold: float = Field(0.125, gt=0, le=1)
    """τ: a refinement is injected if fewer than ⌈τ · n⌉ of a group's n rollouts are correct."""
    num_injected: int = Field(1, ge=1)
    """k: the maximum number of failed rollouts to replace."""
    gamma: float = Field(0.1, gt=0)
    """γ in an injected rollout's loss, −A · p / (p + γ)."""
    shaping: bool = True
    """Whether injected rollouts use that loss, which barely moves very unlikely tokens, instead of the usual one."""
    max_prompt_tokens: int = Field(8192, ge=1)
    """The longest request to refine. Failures are added to it, shortest first, while they fit."""
    template: Annotated[str, prompts.fields("failures", optional=("question",))] = _REQUEST
    """The request to refine, with {question} and {failures}."""
    failure_template: Annotated[str, prompts.fields(optional=("response", "critique", "reward"))] = _FAILURE
    """One failure in the request, with {response}, {critique} and {reward}."""

    def setup(self, run: Run) -> Needs:
        self.critic.check(run)
        run.explain_idle("no group had a failure that fitted in max_prompt_tokens")
        traits = ["retries or replaces rows"]
        if self.shaping:
            traits.append("gives rows their own loss")
        return Needs(
            verdicts=True,
            traits=tuple(traits),
            cost="a second group for each prompt with a failure, which is trained on",
            token_scope="row",
        )

    def edit_groups(self, groups: list[Group], run: Run) -> list[Group]:
        """Sample a group of refinements for each group with failures, inject successes, and train on both groups."""
        failures = []
        for group in groups:
            wrong = [row for row in group.fresh if row.correct is False]
            failures.append([Attempt(group, row, reveal=True).transcribed(run) for row in wrong])
        critiques = iter(self.critic.critiques([attempt for attempts in failures for attempt in attempts], run))

        requests: dict[int, Prompt] = {}
        for i, attempts in enumerate(failures):
            request = self._request(attempts, [next(critiques) for _ in attempts], run)
            if request:
                requests[i] = request
        refined = run.sample([groups[i] for i in requests], run.args.num_generations, list(requests.values()))
        run.count("groups_added", len(refined))

        for i, refinements in zip(requests, refined, strict=True):
            successes = [row for row in refinements.rollouts if row.correct]
            groups[i] = self._inject(groups[i], successes, run)
        return groups + refined

    def objective(self, tokens: Tokens) -> Surrogate:
        """Return −A · p / (p + γ) for each token of an injected rollout."""
        return Surrogate.saturating(tokens.logps, tokens.advantages, self.gamma)

    def _request(self, attempts: Sequence[Attempt], critiques: Sequence[str], run: Run) -> Prompt | None:
        """Build the request to refine a group's failures, with as many as fit. Return None if none fits."""
        reviewed = list(zip(attempts, critiques, strict=True))
        reviewed.sort(key=lambda pair: pair[0].rollout.length)
        request = None
        listed = []
        for attempt, text in reviewed:
            score = f"{attempt.rollout.reward:g}"
            listed.append(prompts.fill(run, self.failure_template, **attempt.fields, critique=text, reward=score))
            question = prompts.fill(run, self.template, **attempt.fields, failures="\n\n".join(listed))
            prompt = prompts.with_question(attempt.group.prompt, question)
            if len(run.tokenize(prompt)) > self.max_prompt_tokens:
                break
            request = prompt
        return request

    def _inject(self, group: Group, successes: Sequence[Rollout], run: Run) -> Group:
        """Replace failed rollouts with successful refinements, if fewer than ⌈τ · n⌉ of the group are correct."""
        run.log("refinement_accuracy", len(successes) / run.args.num_generations)
        needed = math.ceil(self.success_threshold * len(group.rollouts) - 1e-9)  # 1e-9 absorbs rounding error
        if sum(group.verdicts) >= needed:
            return group
        failed = [row for row in group.fresh if row.correct is False]
        leaving = self._pick(failed, run)
        joining = self._pick(successes, run)
        run.count("rows_replaced", min(len(leaving), len(joining)))
        objective = run.name if self.shaping else None
        # A refinement was sampled under the request to refine, but is trained under the task's own prompt.
        injected = [row.under(failed[0]).replace(objective=objective) for row in joining]
        return group.replacing(leaving, injected)

    def _pick(self, rows: Sequence[Rollout], run: Run) -> list[Rollout]:
        """Pick up to k of the rollouts at random."""
        return [rows[i] for i in run.rng.permutation(len(rows))[: self.num_injected]]
