"""Partial rollouts (APRIL): do not wait for a batch's longest completions, but finish them in the next batch."""

import math

from pydantic import Field, PrivateAttr

from trl_ext import Group, Needs, Plugin, Rollout, Run, UsageError


class PartialRollouts(Plugin):
    """Samples more prompts than a batch needs, trains on the groups that end first, and continues the others later."""

    paper = "APRIL: Active Partial Rollouts in Reinforcement Learning, arXiv 2509.18521"
    sourcing = "authors' code"
    departures = (
        "Each token's importance ratio is to the policy that sampled it. The authors' sampler keeps no log-probs.",
        "Complete groups that a batch does not need are kept for the next. The authors' code may drop some.",
        "It runs on trl-ext's own sampler, and not on an inference server.",
    )

    oversampling: float = Field(2.0, gt=1, le=8)
    """N' / N: how many groups are in flight for each group that a batch needs."""

    _unfinished: list[tuple[int, tuple[Rollout, ...]]] = PrivateAttr()
    """The prompt id and the rollouts of each group that no batch has taken yet, the oldest first."""

    def setup(self, run: Run) -> Needs:
        self._unfinished = []
        if self._in_flight(run.batch_prompts) == run.batch_prompts:
            raise UsageError(
                f"a batch of {run.batch_prompts} prompts would get no extra prompt. Raise it, or `oversampling`."
            )
        if run.dataset_size == run.batch_prompts:
            run.warn("one batch takes every prompt, so it waits for them all. Add prompts, or lower the batch size.")
        run.explain_idle("no group was left for a later batch")
        return Needs(
            stops_draws=True,
            indexed_data=True,
            cost=f"{self.oversampling:g} times as many rollouts at once, and a prefill of the unfinished ones",
        )

    def draw_groups(self, count: int, run: Run) -> list[Group]:
        earlier = [run.group(prompt_id, rollouts) for prompt_id, rollouts in self._unfinished]
        complete, unfinished = run.draw_until(count, earlier, new_prompts=self._in_flight(count) - len(earlier))
        self._unfinished = [(group.prompt_id, group.rollouts) for group in unfinished]

        earlier_tokens = {group.prompt_id: sum(row.length for row in group.rollouts) for group in earlier}
        tokens = sum(row.length for group in complete for row in group.rollouts)
        stale_tokens = sum(earlier_tokens.get(group.prompt_id, 0) for group in complete)
        run.log("off_policy_share", stale_tokens / max(tokens, 1), weight=tokens)
        run.count("groups_continued", sum(bool(earlier_tokens.get(group.prompt_id)) for group in complete))
        return complete

    def state_dict(self) -> list[tuple[int, tuple[Rollout, ...]]]:
        return self._unfinished

    def load_state_dict(self, state: list[tuple[int, tuple[Rollout, ...]]]) -> None:
        self._unfinished = state

    def _in_flight(self, count: int) -> int:
        return math.floor(self.oversampling * count + 1e-9)
