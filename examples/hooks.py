"""A small example plugin for each hook, as shown in docs/hooks.md. Try one with `examples/hooks.py:DropFlat`."""

import numpy as np
import torch
from pydantic import PrivateAttr

from trl_ext import Divergence, Finding, MovingAverage, Needs, Plugin, Request, Surrogate, UsageError


class AddSolution(Plugin):
    """Adds the dataset's worked solution to each group, as an extra rollout."""

    def setup(self, run):
        if run.args.max_completion_length < 2:
            raise UsageError("no solution would fit. Raise max_completion_length.")
        return Needs(columns=("solution",))

    def edit_groups(self, groups, run):
        added = [run.solutions(group, "solution", 1) for group in groups]
        run.count("rollouts_added", sum(map(len, added)))
        return [
            group.with_rollouts([*group.rollouts, *solutions]) for group, solutions in zip(groups, added, strict=True)
        ]


class EasyFirst(Plugin):
    """Samples only the easier half of the prompts during the first half of the run."""

    _easy = PrivateAttr()

    def setup(self, run):
        if run.dataset_size:  # the size is 0 under `trl-ext check --offline`
            difficulty = run.numbers("difficulty")
            self._easy = difficulty <= np.median(difficulty)

    def filter_prompts(self, candidates, run):
        run.count("selections_narrowed", run.progress < 0.5)
        return candidates[self._easy[candidates]] if run.progress < 0.5 else candidates


class GrowBatch(Plugin):
    """Starts with small batches, and reaches the full batch size at the end of the run."""

    def count_prompts(self, count, run):
        reduced = max(round(count * run.progress), 1)
        run.count("prompts_saved", count - reduced)
        return reduced


class BestSpread(Plugin):
    """Samples one prompt more than the batch needs, and leaves out the group whose rewards differ least."""

    def draw_groups(self, count, run):
        groups = sorted(run.draw(count + 1), key=lambda group: -np.ptp(group.total_rewards))
        run.count("groups_left_out", len(groups[count:]))
        return groups[:count]


class HeadStart(Plugin):
    """Starts one rollout in each group with the first token of the solution."""

    def shape_requests(self, requests, group, run):
        solutions = group.texts("solution")[:1]
        prefixes = [run.rollout_from_text(group.prompt, text).completion_ids[:1] for text in solutions]
        run.count("rollouts_started", len(prefixes))
        return [Request(group.prompt, prefix) for prefix in prefixes] + requests[len(prefixes) :]


class LengthCost(Plugin):
    """Subtracts 0.01 from the reward for each token."""

    def setup(self):
        return Needs(total_reward=True)

    def shape_rewards(self, groups, run):
        run.count("groups_penalised", len(groups))
        return [group.with_rollouts([self._penalise(rollout) for rollout in group.rollouts]) for group in groups]

    def _penalise(self, rollout):
        if not rollout.awaits_advantage:
            return rollout
        return rollout.replace(reward=rollout.reward - 0.01 * len(rollout.completion_ids))


class MedianBaseline(Plugin):
    """Uses the group's median reward as the baseline."""

    def estimate_advantages(self, groups, run):
        run.count("groups_estimated", len(groups))
        return [np.subtract(group.total_rewards, np.median(group.total_rewards)) for group in groups]


class AtRandom(Plugin):
    """Chooses each batch's prompts at random, ignoring epochs."""

    def select_prompts(self, count, candidates, run):
        run.count("prompts_chosen", count)
        return run.rng.choice(candidates, count, replace=False)


class DropFlat(Plugin):
    """Drops zero-variance groups, and samples other prompts in their place."""

    def setup(self):
        return Needs(max_rounds=2, cost="a second round of prompts for the groups that were dropped")

    def keep_group(self, group):
        return not group.flat


class CapAdvantages(Plugin):
    """Clips every advantage to the range from -1 to 1."""

    def shape_advantages(self, groups, run):
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        run.count("rollouts_capped", sum(abs(rollout.mean_advantage) > 1 for rollout in rollouts))
        return [group.with_rollouts([self._clip(rollout) for rollout in group.rollouts]) for group in groups]

    def _clip(self, rollout):
        return rollout.replace(advantage=np.clip(rollout.advantage, -1, 1))


class SurprisingTokens(Plugin):
    """Doubles the weight of tokens whose log-prob is below the batch's median."""

    def setup(self):
        return Needs(token_scope="row")

    def token_values(self, tokens):
        return {"surprising": tokens.logps < tokens.logps[tokens.mask].median()}

    def token_weights(self, tokens):
        return 1 + tokens.values("surprising")


class UncertainTokens(Plugin):
    """Trains only on tokens whose entropy is above the mean of the whole optimiser step."""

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
    """Drops the gradient of a random 10% of the tokens."""

    def setup(self):
        return Needs(token_scope="row")

    def token_weights(self, tokens, run):
        dropped = tokens.mask & (run.noise(tokens) < 0.1)
        run.count("tokens_dropped", dropped.sum())
        return torch.where(dropped, 0.0, 1.0)


class Unclipped(Plugin):
    """Uses the importance-weighted policy gradient, without PPO's clipping."""

    def setup(self):
        return Needs(all_rows=True, token_scope="row")

    def objective(self, tokens, run):
        run.count("tokens_trained", tokens.mask.sum())
        return Surrogate(tokens.logps - tokens.old_logps, tokens.advantages)  # or any (B, T) tensor of losses


class LeastSeen(Plugin):
    """Chooses the prompts that have least often produced a group with differing rewards."""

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
    """Leaves long completions out of the loss, and reports a finding if most completions are long."""

    limit: int = 3

    def token_weights(self, tokens, run):
        too_long = tokens.mask.sum(dim=1, keepdim=True) > self.limit
        run.count("rollouts_dropped", too_long.sum())
        run.log("dropped_share", too_long.float().mean(), weight=len(too_long))
        return (~too_long).float()

    def diagnose(self, history, run):
        share = history.mean(f"{run.name}/dropped_share", start=0.8)
        if share is None or share < 0.5:
            return []
        evidence = f"{run.name} drops {share:.0%} of the rollouts."
        return [Finding(name="low-limit", evidence=evidence, advice="Raise it.", setting="limit", value=2 * self.limit)]


EXAMPLES = {
    "setup": EasyFirst,
    "count_prompts": GrowBatch,
    "draw_groups": BestSpread,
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
