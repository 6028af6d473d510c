"""MT-GRPO: standardise turn-level and outcome rewards separately, and credit the former only to the tool call."""

import math

from pydantic import Field

from trl_ext import Group, Needs, Plugin, Rollout, Run, UsageError
from trl_ext_agents.spread import centred, divided, std
from trl_ext_agents.turn_rewards import all_add_up

_FLOAT32_ERROR = 2.0**-22
"""The approximate relative rounding error of a sum of a few float32 scores."""


def standardised(rewards: list[float], noise: float = 1e-12) -> list[float]:
    """Return z(x) = (x − mean) / (std + ε), or 0 if the rewards are within `noise` of one another."""
    deviations = centred(rewards, noise=noise)
    return divided(deviations, std(deviations))


class MtGrpo(Plugin):
    """Adds the advantage of a turn-level reward to the turn that calls a tool, on top of the outcome's."""

    paper = "MT-GRPO, arXiv 2505.11821"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "By default the turn-level reward is the sum over all turns but the last. The authors use reward functions, "
        "as `turn_reward_funcs` does.",
        "Any reply to the first turn counts as a tool result. The authors ignore replies that report a malformed call.",
        "The later form for more than two turns, with a tree of rollouts, is left out: the authors' code lacks it.",
    )

    turn_advantage_coef: float = Field(1.0, ge=0)
    """c: the weight of the turn-level advantage."""
    turn_reward_funcs: tuple[str, ...] = ()
    """The names of the turn-level reward functions. By default, the turns' own rewards are used."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("no group had both an episode of several turns and turn-level rewards that differed")
        if run.args.scale_rewards != "group":
            run.warn("it always divides by each group's standard deviation, so scale_rewards has no effect.")
        loses_groups = "equal totals can hide different turn-level rewards, and {other} drops such groups."
        cautions = {"keep_group": loses_groups, "drops flat groups": loses_groups}
        return Needs(traits=("credits turns",), cautions=cautions)

    def estimate_advantages(self, groups: list[Group], run: Run) -> list[list[float | tuple[float, ...]]]:
        self._check_rows(groups, run)
        return [self._advantages(group, run) for group in groups]

    def _advantages(self, group: Group, run: Run) -> list[float | tuple[float, ...]]:
        """Give the first turn A^O + c · A^T and later turns A^O. A one-turn episode gets its standardised total."""
        totals = group.total_rewards
        turn_level = [self._turn_level_reward(row, run) for row in group.rollouts]
        outcomes = [total - part for total, part in zip(totals, turn_level, strict=True)]
        noise = _FLOAT32_ERROR * max(map(abs, [*totals, *turn_level]))  # subtracting keeps the total's rounding error
        terms = zip(standardised(turn_level, noise), standardised(outcomes, noise), standardised(totals), strict=True)

        advantages: list[float | tuple[float, ...]] = []
        for row, (of_turn, of_outcome, merged) in zip(group.rollouts, terms, strict=True):
            later_turns = len(row.turns) - 1
            if later_turns < 1:
                advantages.append(merged)
                continue
            credit = self.turn_advantage_coef * of_turn
            advantages.append(row.per_token([of_outcome + credit, *[of_outcome] * later_turns]))
            run.count("turns_credited", credit != 0)
        return advantages

    def _turn_level_reward(self, row: Rollout, run: Run) -> float:
        """Return the turn-level reward R^T. The rest of the rollout's reward is the outcome reward R^O."""
        if not self.turn_reward_funcs:
            return math.fsum(turn.reward for turn in row.turns[:-1])
        weights = run.reward_weights
        return math.fsum(weights[name] * (row.rewards.get(name) or 0.0) for name in set(self.turn_reward_funcs))

    def _check_rows(self, groups: list[Group], run: Run) -> None:
        for name in self.turn_reward_funcs:
            if name not in run.reward_weights:
                known = ", ".join(map(repr, run.reward_weights))
                raise UsageError(f"turn_reward_funcs names {name!r}, but the run's rewards are {known}. Name those.")
        episodes = [row.episode for group in groups for row in group.rollouts if row.episode is not None]
        if groups and not episodes:
            run.warn(
                "the rollouts are not episodes, so none has a turn-level reward, and this is plain GRPO. Give the "
                "run tools, an environment_factory, or a rollout_func that returns env_mask."
            )
        elif groups and not self.turn_reward_funcs:
            if all(episode.rewards is None for episode in episodes):
                run.warn(
                    "nothing gives a turn-level reward, so this is plain GRPO. Set turn_reward_funcs, or give the "
                    "environment a reward_so_far, or return turn_rewards from the rollout_func."
                )
            elif not all_add_up(groups):
                run.warn(
                    "an episode's turn rewards do not add up to its reward. The outcome reward is computed as the "
                    "episode's reward minus the rewards of all turns but the last, so the reward functions must "
                    "include those turn rewards."
                )
            if any(turn.reward for group in groups for row in group.rollouts for turn in row.turns[1:-1]):
                run.warn(
                    "turns after the first earn turn-level rewards, and it credits those to the first turn alone. It "
                    "is meant for one call and an answer. For more calls, choose another plugin that credits turns."
                )
