"""GiGPO: compare the episodes of a group, and also compare turns that began in the same state."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from difflib import SequenceMatcher

from pydantic import Field

from trl_ext import Group, Needs, Plugin, Run, UsageError
from trl_ext_agents.spread import EpisodeMean, batch_std, centred, divided, episode_advantages, std
from trl_ext_agents.turn_rewards import all_add_up


def discounted_returns(rewards: Sequence[float], gamma: float) -> list[float]:
    """Return Q_t = r_t + γ · Q_t+1 for each turn, with Q = 0 after the last."""
    returns, future = [], 0.0
    for reward in reversed(rewards):
        future = reward + gamma * future
        returns.append(future)
    return returns[::-1]


def step_groups(states: Sequence[Hashable], similarity: float | None = None) -> list[list[int]]:
    """Group the indices of equal states. With `similarity`, a state joins the first set whose first state is alike."""
    members: defaultdict[Hashable, list[int]] = defaultdict(list)
    first_of: dict[Hashable, Hashable] = {}
    for i, state in enumerate(states):
        if state not in first_of:
            alike = (first for first in members if _are_alike(state, first, similarity)) if similarity else iter(())
            first_of[state] = next(alike, state)
        members[first_of[state]].append(i)
    return list(members.values())


def _are_alike(state: Hashable, first: Hashable, similarity: float) -> bool:
    if not isinstance(state, str | tuple) or not isinstance(first, str | tuple):
        stray = first if isinstance(state, str | tuple) else state
        raise UsageError(
            f"`similarity` compares texts, or tuples such as token ids, but a turn's state is {stray!r:.60}. "
            "Give states as texts, or remove that option."
        )
    matcher = SequenceMatcher[Hashable](None, state, first)
    return matcher.quick_ratio() >= similarity and matcher.ratio() >= similarity  # the first is a cheap upper bound


class Gigpo(Plugin):
    """Adds to an episode's advantage how much better each turn did than the others from the same state."""

    paper = "GiGPO, arXiv 2505.10978"
    sourcing = "authors' code; matches their outputs"
    departures = (
        "The divisors follow `scale_rewards`, with TRL's ε of 1e-4. The authors' ε is 1e-6, and they have no `batch`.",
        "There is no penalty for an invalid action. If you add one to a turn's reward, it also reaches earlier turns.",
        "Equal values give an advantage of exactly 0, as does a group or step group with one member.",
    )

    gamma: float = Field(0.95, ge=0, le=1)
    """γ: the discount per turn."""
    omega: float = Field(1.0, ge=0)
    """ω: the weight of the step term, which compares turns that began in the same state."""
    episode_mean: EpisodeMean = "turns"
    """Whether the episode term's mean and standard deviation count an episode once per turn, or once as in GRPO."""
    similarity: float | None = Field(None, gt=0, lt=1)
    """Also group states whose difflib similarity is at least this. The authors use 0.95, or 0.9 for search."""

    def setup(self, run: Run) -> Needs:
        run.explain_idle("no two turns began in the same state and had different returns")
        loses_groups = "episodes with equal rewards can still differ turn by turn, and {other} drops such groups."
        cautions = {"keep_group": loses_groups, "drops flat groups": loses_groups}
        return Needs(traits=("credits turns",), cautions=cautions)

    def estimate_advantages(self, groups: list[Group], run: Run) -> list[list[tuple[float, ...]]]:
        """Give every token of a turn A = E + ω · S, the episode term plus the step term."""
        self._check_rows(groups, run)
        episode_terms = episode_advantages(groups, self.episode_mean, run.args.scale_rewards)
        step_terms = [self._step_terms(group, run) for group in groups]
        if run.args.scale_rewards == "batch":
            # Returns can differ where the episodes' rewards do not, and must not then be divided by ε alone.
            spread = max(batch_std(groups), std([term for terms in step_terms for term in terms]))
            step_terms = [divided(terms, spread) for terms in step_terms]

        advantages = []
        for group, of_episodes, of_turns in zip(groups, episode_terms, step_terms, strict=True):
            run.count("turns_credited", sum(self.omega * term != 0 for term in of_turns))
            steps, of_group = iter(of_turns), []
            for row, episode_term in zip(group.rollouts, of_episodes, strict=True):
                of_group.append(row.per_token([episode_term + self.omega * next(steps) for _ in row.turns]))
            advantages.append(of_group)
        return advantages

    def _step_terms(self, group: Group, run: Run) -> list[float]:
        """Return the step term S of every turn in the group: its return, relative to turns from the same state."""
        states: list[Hashable] = []
        returns: list[float] = []
        for row in group.rollouts:
            states += [turn.state for turn in row.turns]
            returns += discounted_returns([turn.reward for turn in row.turns], self.gamma)

        terms = [0.0] * len(returns)
        for members in step_groups(states, self.similarity):
            values = centred([returns[i] for i in members])
            if run.args.scale_rewards == "group":
                values = divided(values, std(values))
            for i, value in zip(members, values, strict=True):
                terms[i] = value
            run.log("step_group_size", len(members))
        return terms

    def _check_rows(self, groups: list[Group], run: Run) -> None:
        if groups and all(row.episode is None for group in groups for row in group.rollouts):
            run.warn(
                "the rollouts are not episodes, so it only multiplies GRPO's advantage by 1 + omega. Give the run "
                "tools, an environment_factory, or a rollout_func that returns env_mask."
            )
        if not all_add_up(groups):
            run.warn(
                "an episode's turn rewards do not add up to its reward. The episode term uses the episode's reward, "
                "and the step term uses only the turn rewards. If that is not intended, make reward_so_far or "
                "turn_rewards agree with the reward functions."
            )
