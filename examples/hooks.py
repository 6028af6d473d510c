"""One small plugin for each hook. docs/hooks.md shows them, and a recipe can name them: examples/hooks.py:DropFlat."""

import numpy as np
import torch
from pydantic import PrivateAttr

from trl_ext import Divergence, Finding, MovingAverage, Needs, Plugin, Request, Surrogate, UsageError


class AddSolution(Plugin):
    """Adds the dataset's solution to each group."""

    def setup(self, run):
        if run.args.max_completion_length < 2:
            raise UsageError("no solution would fit. Raise max_completion_length.")
        return Needs(columns=("solution",))

    def edit_groups(self, groups, run):
        added = [run.solutions(group, "solution", 1) for group in groups]
        run.count("rows_added", sum(map(len, added)))
        return [group.with_rollouts([*group.rollouts, *rows]) for group, rows in zip(groups, added, strict=True)]


class EasyFirst(Plugin):
    """Keeps to the easier half of the prompts for the first half of the run."""

    _easy = PrivateAttr()

    def setup(self, run):
        if run.dataset_size:  # it is 0 under `trl-ext check --offline`
            difficulty = run.numbers("difficulty")
            self._easy = difficulty <= np.median(difficulty)

    def filter_prompts(self, candidates, run):
        run.count("draws_narrowed", run.progress < 0.5)
        return candidates[self._easy[candidates]] if run.progress < 0.5 else candidates


class GrowBatch(Plugin):
    """Starts on small batches, and reaches the full size at the end of the run."""

    def count_prompts(self, count, run):
        fewer = max(round(count * run.progress), 1)
        run.count("prompts_saved", count - fewer)
        return fewer


class HeadStart(Plugin):
    """Starts one rollout of each group with the first token of the solution."""

    def shape_requests(self, requests, group, run):
        starts = [run.rollout_from_text(group.prompt, text).completion_ids[:1] for text in group.texts("solution")[:1]]
        run.count("rows_started", len(starts))
        return [Request(group.prompt, prefix) for prefix in starts] + requests[len(starts) :]


class LengthCost(Plugin):
    """Charges a hundredth for each token."""

    def setup(self):
        return Needs(total_reward=True)

    def shape_rewards(self, groups, run):
        run.count("groups_charged", len(groups))
        return [group.with_rollouts([self._charged(row) for row in group.rollouts]) for group in groups]

    def _charged(self, row):
        return row.replace(reward=row.reward - 0.01 * len(row.completion_ids)) if row.awaits_advantage else row


class MedianBaseline(Plugin):
    """Measures each reward against its group's median."""

    def estimate_advantages(self, groups, run):
        run.count("groups_estimated", len(groups))
        return [np.subtract(group.total_rewards, np.median(group.total_rewards)) for group in groups]


class AtRandom(Plugin):
    """Draws prompts without regard to epochs."""

    def select_prompts(self, count, candidates, run):
        run.count("prompts_chosen", count)
        return run.rng.choice(candidates, count, replace=False)


class DropFlat(Plugin):
    """Trains only on groups whose rewards differ."""

    def setup(self):
        return Needs(max_rounds=2, cost="a second round of prompts for the groups that were dropped")

    def keep_group(self, group):
        return not group.flat


class CapAdvantages(Plugin):
    """Keeps every advantage within 1."""

    def shape_advantages(self, groups, run):
        run.count("rows_capped", sum(abs(row.mean_advantage) > 1 for group in groups for row in group.rollouts))
        return [g.with_rollouts([r.replace(advantage=np.clip(r.advantage, -1, 1)) for r in g.rollouts]) for g in groups]


class SurprisingTokens(Plugin):
    """Doubles the weight of the tokens that the policy found less likely than the batch's median token."""

    def setup(self):
        return Needs(token_scope="row")

    def token_values(self, tokens):
        return {"surprising": tokens.logps < tokens.logps[tokens.mask].median()}

    def token_weights(self, tokens):
        return 1 + tokens.values("surprising")


class UncertainTokens(Plugin):
    """Trains only on tokens whose entropy is above the mean of the whole update."""

    _mean = PrivateAttr()

    def setup(self):
        return Needs(token_scope="row")

    def start_update(self, tokens):
        self._mean = tokens.entropy[tokens.mask].mean()

    def token_weights(self, tokens, run):
        kept = tokens.entropy > self._mean
        run.count("tokens_dropped", (tokens.mask & ~kept).sum())
        return kept.float()


class TokenDropout(Plugin):
    """Drops the gradient of a random tenth of the tokens."""

    def setup(self):
        return Needs(token_scope="row")

    def token_weights(self, tokens, run):
        dropped = tokens.mask & (run.noise(tokens) < 0.1)
        run.count("tokens_dropped", dropped.sum())
        return torch.where(dropped, 0.0, 1.0)


class Unclipped(Plugin):
    """The importance-weighted policy gradient, without PPO's clip."""

    def setup(self):
        return Needs(all_rows=True, token_scope="row")

    def objective(self, tokens, run):
        run.count("tokens_trained", tokens.mask.sum())
        return Surrogate(tokens.logps - tokens.old_logps, tokens.advantages)  # or any (B, T) tensor of losses


class LeastSeen(Plugin):
    """Draws the prompts that have had the fewest informative groups."""

    _seen = PrivateAttr()

    def setup(self, run):
        self._seen = np.zeros(run.dataset_size)

    def select_prompts(self, count, candidates, run):
        run.count("prompts_chosen", count)
        return candidates[np.argsort(self._seen[candidates] + run.rng.random(len(candidates)))[:count]]

    def end_step(self, drawn):
        for group in drawn:
            self._seen[group.prompt_id] += not group.flat

    def state_dict(self):
        return self._seen

    def load_state_dict(self, state):
        self._seen = state


class StayClose(Plugin):
    """Penalises the KL divergence, over the whole vocabulary, from a moving average of the policy."""

    weight: float = 0.1

    def setup(self):
        return Needs(models={"average": MovingAverage(0.1)}, comparison=Divergence("average"), token_scope="row")

    def extra_loss(self, tokens, run):
        run.count("tokens_anchored", tokens.mask.sum())
        return self.weight * tokens.divergence


class Brief(Plugin):
    """Leaves long completions out of the loss, and says so if that is most of them."""

    limit: int = 3

    def token_weights(self, tokens, run):
        too_long = tokens.mask.sum(dim=1, keepdim=True) > self.limit
        run.count("rows_dropped", too_long.sum())
        run.log("dropped_share", too_long.float().mean(), weight=len(too_long))
        return (~too_long).float()

    def diagnose(self, history, run):
        share = history.mean(f"{run.name}/dropped_share", start=0.8)
        if share is None or share < 0.5:
            return []
        evidence = f"{run.name} drops {share:.0%} of the rows."
        return [Finding(name="low-limit", evidence=evidence, advice="Raise it.", setting="limit", value=2 * self.limit)]


EXAMPLES = {
    "setup": EasyFirst,
    "count_prompts": GrowBatch,
    "filter_prompts": EasyFirst,
    "select_prompts": AtRandom,
    "shape_requests": HeadStart,
    "edit_groups": AddSolution,
    "keep_group": DropFlat,
    "shape_rewards": LengthCost,
    "estimate_advantages": MedianBaseline,
    "shape_advantages": CapAdvantages,
    "token_values": SurprisingTokens,
    "start_update": UncertainTokens,
    "token_weights": TokenDropout,
    "objective": Unclipped,
    "extra_loss": StayClose,
    "end_step": LeastSeen,
    "diagnose": Brief,
    "state_dict": LeastSeen,
    "load_state_dict": LeastSeen,
}
