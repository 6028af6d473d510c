"""Every hook, in the order in which they fire, except that `end_step` comes before `start_update`.

A plugin implements a hook by having a method of that name, with whichever of the arguments it wants. Where several
plugins implement one, they are called in recipe order. No hook runs during evaluation.

The hooks up to `shape_advantages`, and `end_step`, fire for each generation batch (or round of one, or `group`), and
see the global batch, identical on every rank. Write them as single-process code, and take all randomness from
`run.rng`. They may call the services of `run`.

The token hooks see tensors on the training device. They should not wait for it (no `.item()`, no branching on a
tensor), and they take randomness from `run.noise`. On a micro-batch they run on one rank only, so there they cannot
call a service, and must not change the plugin's state.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import pluggy

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    from trl_ext.api.plugin import Finding, History, Needs
    from trl_ext.api.run import Run
    from trl_ext.api.types import Group, Request, Surrogate, Tokens

spec = pluggy.HookspecMarker("trl_ext")


class HookSpecs(Protocol):
    @spec
    def setup(self, run: Run) -> Needs | None:
        """Look at the settings and the data, and say what the plugin needs.

        Runs before any weights load, and under `trl-ext check`, so no service is available. Raise `UsageError` for
        settings under which the plugin would do nothing in a run of any length; use `run.warn` for lesser doubts.
        """

    @spec
    def count_prompts(self, count: int, run: Run) -> int:
        """How many prompts this batch draws: from 1 to `count`. Each plugin receives the result of the one before.

        It fires once for each batch, and suits a plugin that fills the rest of the batch itself.
        """

    @spec
    def filter_prompts(self, candidates: NDArray[np.int64], run: Run) -> NDArray[np.int64]:
        """Those of the prompt ids that may be drawn now. Each plugin receives the result of the one before.

        It fires whenever prompts are chosen, and works with any owner of `select_prompts`; ids that a plugin passes to
        `run.draw` are not filtered. If too few are left, the batch is smaller. A filter that would leave a batch with
        no prompt at all is passed over, with a warning. It is also the place for work that needs the model before the
        first batch, or every so many steps.
        """

    @spec
    def select_prompts(self, count: int, candidates: NDArray[np.int64], run: Run) -> Sequence[int]:
        """Choose `count` distinct prompt ids out of `candidates`, the ids not yet drawn for this batch.

        One plugin at most may own this; without one, prompts come in TRL's order. It fires after the previous batch's
        `end_step`, and again for each refill.
        """

    @spec
    def shape_requests(self, requests: list[Request], group: Group, run: Run) -> Sequence[Request]:
        """Change how each of a group's rollouts will be sampled. Each plugin receives the result of the one before.

        Return as many requests as were given. The group has no rollouts yet. They will count as the policy's own, and
        be trained under the group's prompt, prefix and all, whatever prompt they were sampled under.
        """

    @spec
    def edit_groups(self, groups: list[Group], run: Run) -> Sequence[Group]:
        """Add, replace or drop scored rollouts and groups. Each plugin receives the result of the one before.

        Replace only rollouts that are `fresh`, and give new ones `origin=run.name`, so that editors never overwrite
        each other. Make an extra group with `Group.sibling`, and leave alone those whose `drawn` is empty.
        The core scores any row that comes back with neither rewards nor an advantage.
        """

    @spec
    def keep_group(self, group: Group, run: Run) -> bool:
        """Whether an edited group is worth training on. All plugins must agree, and the first refusal settles it.

        The core draws further prompts, and edits them, until a batch's worth of prompts have each kept a group. The
        siblings of a dropped or surplus group go with it. At `Needs.max_rounds`, or when every prompt has been drawn,
        it warns and trains on what it has, and dropped prompts' siblings that were kept take the empty places.
        """

    @spec
    def shape_rewards(self, groups: list[Group], run: Run) -> Sequence[Group]:
        """Change `reward`, the total that advantages come from, once the batch is complete. Chained like `edit_groups`.

        The groups must keep their rows. Change only those for which `awaits_advantage` holds.
        Under `normalize_then_sum`, advantages come from the named `rewards` instead; see `Needs.total_reward`.
        """

    @spec
    def estimate_advantages(self, groups: list[Group], run: Run) -> Sequence[Sequence[float | Sequence[float]]]:
        """An advantage for each row of each group, in place of TRL's mean baseline and `scale_rewards`.

        One plugin at most may own this. The groups hold only the rows that have a reward and no advantage yet, so one
        may be down to a single row. Unscorable rows get 0. In place of a number, a row may get one for each token,
        such as `Rollout.per_token` makes from one for each turn.
        """

    @spec
    def shape_advantages(self, groups: list[Group], run: Run) -> Sequence[Group]:
        """Change `advantage`, for a row or per token, or narrow `mask`. Chained like `edit_groups`.

        Every rollout arrives with an advantage: its preset one, or the estimate. The groups must keep their rows.
        """

    @spec
    def token_values(self, tokens: Tokens, run: Run) -> Mapping[str, Tensor]:
        """Numbers for each token that rest on the whole batch, as a `(B, T)` tensor under each name.

        It fires once for each batch, with its final rows, and once for each further step's. The core puts the results
        in each row's `values`, so they follow the row through shuffling, ranks and checkpoints. A token hook reads them
        with `Tokens.values`. Never keep such a table in the plugin: a further step's rows are numbered afresh.
        """

    @spec
    def start_update(self, tokens: Tokens, run: Run) -> None:
        """Look at all the rows that the next optimiser step takes from this batch, under the weights as they are now.

        It fires once for each optimiser step, further steps too. A step that takes rows from several batches has one
        call for each, since the later batches have not been generated when it starts.

        It is for statistics that `objective` needs across micro-batches and ranks, and costs a forward pass without
        gradient. It fires on every rank, before any of those micro-batches, so what it keeps needs no saving. A row
        that the core will skip for want of an advantage has its current log-probs as its old ones.
        """

    @spec
    def token_weights(self, tokens: Tokens, run: Run) -> Tensor:
        """Weights of at least 0 for the policy loss, as `(B, T)` or `(B, 1)`. All plugins' weights are multiplied.

        They carry no gradient. They leave the denominator, the KL penalty and the entropy bonus as they are.
        `Needs.token_scope` decides which rows `tokens` holds.
        """

    @spec
    def objective(self, tokens: Tokens, run: Run) -> Tensor | Surrogate:
        """The `(B, T)` loss of the rows whose `Rollout.objective` names this plugin, in place of TRL's surrogate.

        A loss of the clipped form may be returned as a `Surrogate`. A `(B,)` result is one loss for each sequence,
        which the core averages over the batch's rows whatever the `loss_type`. With `Needs.all_rows`, the core names
        this plugin in every row that names no other, unless the row is unscorable and has no advantage. Without that,
        the plugin must name itself in some rows, and is refused if it has no hook in which it could.

        `tokens.mask` covers just those rows. The core applies the token weights, and the normaliser of `loss_type`.
        The KL penalty and the entropy bonus still reach these rows. TRL's clipping, `top_entropy_quantile`,
        `off_policy_mask_threshold` and the vLLM correction do not.
        """

    @spec
    def extra_loss(self, tokens: Tokens, run: Run) -> Tensor:
        """A `(B, T)` loss that is added to the objective of every row, as the KL penalty is.

        The core applies the mask and the normaliser of `loss_type`, but no token weights. It reaches rows without an
        advantage too, so the fast path `dead_rows` is off.
        """

    @spec
    def end_step(self, drawn: list[Group], trained: list[Group], run: Run) -> None:
        """Learn from a finished generation batch: the place to update buffers and curricula.

        `drawn` is `run.drawn`: every group, unedited, dropped ones too. `trained` holds the groups to train on.
        It fires once, before any training on them, so `run.logprobs` still describes the policy that sampled them.
        """

    @spec
    def diagnose(self, history: History, run: Run) -> Sequence[Finding]:
        """What the plugin finds wrong with the run so far, for [`trl-ext diagnose`](diagnose.md#for-plugin-authors).

        It fires after some steps and at the end, and each result takes the place of the last. It runs on the first rank
        alone, so it cannot call a service, log a metric, draw from `run.rng` or change the plugin's state.
        """

    @spec
    def state_dict(self) -> Any:
        """The state to save with each checkpoint.

        It may hold None, booleans, numbers, strings, lists, tuples, sets, dicts with any of these as keys, arrays,
        tensors, Rollouts and Groups, and also a Counter, OrderedDict, deque, defaultdict, enum or named tuple. The
        first save warns of a value that will come back as another type, and fails on one that cannot be saved.
        """

    @spec
    def load_state_dict(self, state: Any, version: int) -> None:
        """Take back what `state_dict` returned, after `setup`. `version` is the `state_version` that saved it."""
