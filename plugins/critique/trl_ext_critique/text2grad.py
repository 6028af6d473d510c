"""Text2Grad: a critic quotes good and poor spans of a response, and their tokens are rewarded or penalised."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trl_ext import Group, Needs, Plugin, Rollout, Run
from trl_ext.critics import AnyCritic, Attempt, PolicyCritic

_REQUEST = (
    "Question:\n{question}\n\nA response:\n{response}\n\nA reference:\n{solution}\n\n"
    'Reply with one JSON object. Under "critique", say briefly what is good and what is poor in the response. Under '
    '"good_spans" and "poor_spans", list the short passages that you mean, quoted from it exactly.'
)
_VALUES = {"good_spans": 1.0, "poor_spans": -1.0}
# Critics quote LaTeX without doubling its backslashes, so that \( is no JSON, and \frac begins with a form feed.
_BACKSLASH = re.compile(r'(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\')
_EITHER = {control: rf"(?:{control}|\\{letter})" for control, letter in zip("\b\f\n\r\t", "bfnrt", strict=True)}


def parse_spans(critique: str) -> list[tuple[str, float]] | None:
    """The quotes and their values, from the last JSON object that has either list. None if there is none."""
    critique = _BACKSLASH.sub(lambda match: match[1] or "\\\\", critique)
    for start in [i for i, character in enumerate(critique) if character == "{"][:-201:-1]:
        with suppress(ValueError, RecursionError):
            found = json.JSONDecoder(strict=False).raw_decode(critique, start)[0]
            if lists := {key: found[key] for key in _VALUES if isinstance(found.get(key), list)}:
                return [
                    (quote, _VALUES[key]) for key, quotes in lists.items() for quote in quotes if isinstance(quote, str)
                ]
    return None


def token_rewards(
    row: Rollout, spans: Sequence[tuple[str, float]], decode: Callable[[Sequence[int]], str]
) -> NDArray[np.float64]:
    """δ: each span's value on the tokens that overlap its first occurrence. Later spans win."""

    def written(count: int) -> int:
        return len(decode(row.completion_ids[:count]).rstrip("\ufffd"))  # less a character that is half written

    rewards, counts = np.zeros(len(row.completion_ids)), range(len(row.completion_ids) + 1)
    for quote, value in spans:
        if quote.strip() and (found := re.search("".join(_EITHER.get(c, re.escape(c)) for c in quote), row.text)):
            first = bisect_left(counts, found.start(), key=written)
            rewards[first - (written(first) > found.start()) : bisect_left(counts, found.end(), key=written)] = value
    return rewards


class Text2Grad(Plugin):
    """Turns the spans that a critic praises or faults into per-token advantages."""

    paper = "Text2Grad, arXiv 2505.22338"
    sourcing = "authors' code, adapted; the paper's formulas are known only second-hand"
    departures = (
        "There is no value head, so no results exist for this form. The KL penalty is TRL's, not a part of the reward.",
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
    """γλ: a token also gets later ones' rewards, times this for each step. The authors' is 0.95."""
    whiten: bool = False
    """Standardise the spans' advantages over the batch, as the authors do."""

    def setup(self, run: Run) -> Needs:
        self.critic.check(run)
        run.explain_idle("the critic never quoted a span in the JSON that was asked for")
        return Needs(cost="a critic's annotation of every rollout")

    def shape_advantages(self, groups: list[Group], run: Run) -> list[Group]:
        places = [(i, j) for i, g in enumerate(groups) for j, row in enumerate(g.rollouts) if row.fresh]
        attempts = [Attempt(groups[i], groups[i].rollouts[j], reveal=True, request=_REQUEST) for i, j in places]
        critiques = dict(zip(places, self.critic.critiques(attempts, run), strict=True))
        returns = {}
        for (place, critique), attempt in zip(critiques.items(), attempts, strict=True):
            run.log("parsed_share", (spans := parse_spans(critique)) is not None)
            if spans is not None:
                rewards = token_rewards(attempt.rollout, spans, run.decode)
                returns[place] = np.array([*accumulate(rewards[::-1], lambda later, own: own + self.decay * later)])[
                    ::-1
                ]
                run.count("tokens_marked", int(np.count_nonzero(rewards)))
        if self.whiten and returns:
            every = np.concatenate([*returns.values()])
            returns = {place: (values - every.mean()) / (every.std() + 1e-8) for place, values in returns.items()}
        for (i, j), critique in critiques.items():
            row = groups[i].rollouts[j]
            advantage = self.outcome_weight * np.asarray(row.advantage) + self.span_weight * returns.get((i, j), 0.0)
            mask = row.mask if self.outcome_weight or (i, j) in returns else (False,) * len(row.mask)
            edited = row.replace(advantage=advantage, mask=mask, meta={**row.meta, "critique": critique})
            groups[i] = groups[i].with_rollouts([*groups[i].rollouts[:j], edited, *groups[i].rollouts[j + 1 :]])
        return groups
