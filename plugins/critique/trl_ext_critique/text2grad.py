"""Text2Grad: a critic quotes good and poor spans of a response, and their tokens are rewarded or penalised."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trl_ext import Divergence, Frozen, Group, Needs, Plugin, Rollout, Run, UsageError
from trl_ext.critics import AnyCritic, Attempt, PolicyCritic

_REQUEST = (
    "Question:\n{question}\n\nA response:\n{response}\n\nA reference:\n{solution}\n\n"
    'Reply with one JSON object. Under "critique", say briefly what is good and what is poor in the response. Under '
    '"good_spans" and "poor_spans", list the short passages that you mean, quoted from it exactly.'
)
_VALUES = {"good_spans": 1.0, "poor_spans": -1.0}
# Critics quote LaTeX without escaping backslashes, so \( is invalid JSON, and \frac starts with a form feed.
_BACKSLASH = re.compile(r'(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\')
_ESCAPE_LETTERS = {"\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_MOST_OBJECTS = 200
"""How many opening braces, from the end of a critique, are tried as the start of its JSON."""


def parse_spans(critique: str) -> list[tuple[str, float]] | None:
    """Return (quote, ±1) pairs from the last JSON object that has either list, or None if there is no such object."""
    critique = _BACKSLASH.sub(lambda match: match[1] or "\\\\", critique)
    starts = [i for i, character in enumerate(critique) if character == "{"]
    for start in reversed(starts[-_MOST_OBJECTS:]):
        found = _object_at(critique, start)
        keys = [key for key in _VALUES if isinstance(found.get(key), list)]
        if keys:
            return [(quote, _VALUES[key]) for key in keys for quote in found[key] if isinstance(quote, str)]
    return None


def _object_at(text: str, start: int) -> Any:
    """Return the JSON object that starts at `start`, or an empty dict if none does."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, start)[0]
    except (ValueError, RecursionError):
        return {}


def _pattern(quote: str) -> str:
    """Build a regex for a quote, in which a control character also matches the escape that it came from."""
    parts = []
    for character in quote:
        if character in _ESCAPE_LETTERS:
            parts.append(rf"(?:{character}|\\{_ESCAPE_LETTERS[character]})")
        else:
            parts.append(re.escape(character))
    return "".join(parts)


def token_rewards(row: Rollout, spans: Sequence[tuple[str, float]], run: Run) -> NDArray[np.float64]:
    """Return δ: each span's value on the tokens that overlap its first occurrence. Later spans win."""
    places, values = [], []
    for quote, value in spans:
        found = re.search(_pattern(quote), row.text)
        if found and quote.strip():
            places.append(found.span())
            values.append(value)
    rewards = np.zeros(len(row.completion_ids))
    for tokens, value in zip(run.token_spans(row.completion_ids, places), values, strict=True):
        rewards[tokens] = value
    return rewards


def _without_results(row: Rollout, run: Run) -> Rollout:
    """Return only the policy's tokens, as one completion, so that a quote from a tool result marks nothing."""
    if row.episode is None:
        return row
    ids = row.own(row.completion_ids)
    return Rollout(row.prompt_ids, tuple(ids), run.decode(ids))


def discounted_returns(rewards: NDArray[np.float64], decay: float) -> NDArray[np.float64]:
    """Return A_t = Σ_l (γλ)^l · r_{t+l}, which is the paper's estimate with a value function of 0."""
    returns = np.zeros(len(rewards))
    later = 0.0
    for t in reversed(range(len(rewards))):
        returns[t] = rewards[t] + decay * later
        later = returns[t]
    return returns


class Text2Grad(Plugin):
    """Turns the spans that a critic marks as good or poor into per-token advantages."""

    paper = "Text2Grad, arXiv 2505.22338"
    sourcing = "authors' code, adapted; the paper's formulas are known only second-hand"
    departures = (
        "There is no value head, so the paper has no results for this form. The KL's weight is fixed.",
        "By default the group's advantage stays, and the policy annotates. The authors use spans alone, from a tuned "
        "8B annotator.",
    )

    critic: AnyCritic = PolicyCritic()
    """Sees every response, and gives a JSON object with the lists `good_spans` and `poor_spans`."""
    span_weight: float = Field(1.0, gt=0)
    """The weight of the spans' advantage."""
    outcome_weight: float = Field(1.0, ge=0)
    """The weight of the group's advantage. At 0, as in the paper, a response without an annotation is dropped."""
    decay: float = Field(0.0, ge=0, le=1)
    """γλ: a token also gets later tokens' rewards, discounted by this per token. The authors use 0.95."""
    whiten: bool = False
    """Standardise the spans' advantages over the batch, as the authors do."""
    kl_weight: float = Field(0.0, ge=0)
    """β: each token's reward is δ − β · KL, with the full-vocabulary KL from the initial policy. It needs `decay`."""

    def setup(self, run: Run) -> Needs:
        if self.kl_weight and not self.decay:
            raise UsageError(
                "the KL at a position does not depend on the token chosen there, so kl_weight can only affect "
                "earlier tokens, through `decay`. Set `decay`, for instance to 0.95, or use `beta` instead of "
                "kl_weight."
            )
        if self.kl_weight and run.args.beta:
            run.warn("with both kl_weight and `beta`, the KL penalty is applied twice. Set `beta: 0`.")
        self.critic.check(run)
        run.explain_idle("the critic never quoted a span in the JSON that was asked for")
        loses_groups = "it also learns from spans in all-correct and all-wrong groups, and {other} drops those groups."
        return Needs(
            traits=(
                "acts on first attempts",
                "reweights advantages",
                "rewards spans",
                "learns without rewards",
                "learns from single rows",
            ),
            models={"reference": Frozen()} if self.kl_weight else None,
            cautions={"keep_group": loses_groups},
            cost="a critic's annotation of every rollout" + ", and a pass of two models" * bool(self.kl_weight),
        )

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        attempts = [Attempt(group, row, reveal=True, request=_REQUEST) for group in groups for row in group.fresh]
        critiques = self.critic.critiques(attempts, run)
        returns = self._span_returns(attempts, critiques, run)
        edited = iter(
            self._apply_annotation(attempt.rollout, critiques[i], returns.get(i)) for i, attempt in enumerate(attempts)
        )
        return [group.with_rollouts([next(edited) if row.fresh else row for row in group.rollouts]) for group in groups]

    def _span_returns(self, attempts: list[Attempt], critiques: list[str], run: Run) -> dict[int, NDArray[np.float64]]:
        """Return the per-token span advantages of each attempt whose critique parses, by the attempt's index."""
        rewards = {}
        for i, (attempt, critique) in enumerate(zip(attempts, critiques, strict=True)):
            spans = parse_spans(critique)
            run.log("parsed_share", spans is not None)
            if spans is not None:
                rewards[i] = token_rewards(_without_results(attempt.rollout, run), spans, run)
                run.count("tokens_marked", int(np.count_nonzero(rewards[i])))
        if attempts and not rewards:
            run.warn("no annotation in a batch could be parsed, so that batch got no span rewards. Check `critic`.")
        if self.kl_weight and rewards:
            rows = [attempts[i].rollout for i in rewards]
            for i, row, kl in zip(rewards, rows, run.divergences(rows, Divergence("reference")), strict=True):
                own = np.array(row.own(kl))
                rewards[i] -= self.kl_weight * own
                run.log("kl", own.mean(), weight=len(own))

        returns = {i: discounted_returns(values, self.decay) for i, values in rewards.items()}
        if not self.whiten or not returns:
            return returns
        pooled = np.concatenate(list(returns.values()))
        spread = np.sqrt(pooled.var() + 1e-8)  # at least 1e-4, so that a KL of rounding errors stays small
        return {i: (values - pooled.mean()) / spread for i, values in returns.items()}

    def _apply_annotation(self, row: Rollout, critique: str, returns: NDArray[np.float64] | None) -> Rollout:
        """Attach the critique, and set the advantage to the weighted sum of the group's and the spans' advantages."""
        advantage = self.outcome_weight * np.asarray(row.advantage)
        mask = row.mask
        if returns is not None:
            of_spans = np.zeros(len(mask))
            of_spans[row.own(range(len(mask)))] = returns
            advantage = advantage + self.span_weight * of_spans
        elif self.outcome_weight == 0:
            mask = (False,) * len(row.mask)
        return row.replace(advantage=advantage, mask=mask, meta={**row.meta, "critique": critique})
