"""Small plugins that read other models and take further steps, for the tests of those parts of the core."""

from typing import Any

from trl_ext import Divergence, Needs, Plugin, Snapshot, TopK

HINT = (5, 6)
"""Token ids that the other model reads in front of the prompt."""


class Distils(Plugin):
    """Trains on a divergence from the model, or with `k` on the squared gaps at the top k. `added` keeps GRPO too."""

    model: Any
    k: int = 0
    added: bool = False
    per_row: bool = False
    hinted: bool = True

    def setup(self, run):
        return Needs(
            models={"teacher": self.model},
            comparison=TopK("teacher", self.k) if self.k else Divergence("teacher", 0.3),
            all_rows=not self.added,
            unused_hooks=("objective",) if self.added else ("extra_loss",),
            token_scope="row",
        )

    def edit_groups(self, groups, run):
        run.count("groups", len(groups))
        if not self.hinted:
            return groups
        return [g.with_rollouts([row.replace(context_ids=HINT + row.prompt_ids) for row in g.rollouts]) for g in groups]

    def objective(self, tokens):
        return (self._loss(tokens) * tokens.mask).sum(dim=1) if self.per_row else self._loss(tokens)

    def extra_loss(self, tokens):
        return self._loss(tokens)

    def _loss(self, tokens):
        if self.k:
            return (tokens.top_logps - tokens.other_top_logps).square().sum(dim=2)
        return tokens.divergence - 0.1 * tokens.other_logps * tokens.logps


class Trails(Plugin):
    """Has the reference model follow the policy."""

    every: int

    def setup(self, run):
        return Needs(models={"reference": Snapshot(every=self.every, reference=True)})

    def end_step(self, run):
        run.count("batches", 1)


class Revisits(Plugin):
    """Takes a further step on each batch's first three rows, with advantages of its own."""

    when: str

    def setup(self, run):
        return Needs(further_steps=True)

    def end_step(self, trained, run):
        rows = [row.replace(advantage=1.0 - i) for i, row in enumerate(trained[0].rollouts[:3])]
        run.further_step([trained[0].sibling(rows)], self.when)
