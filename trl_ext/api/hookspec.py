"""A plugin implements a hook by defining a method with the hook's name. The method may omit any arguments that it does
not need. If several plugins implement a hook, they are called in the order in which they are listed. No hook runs
during evaluation.

The hooks are listed in the order in which they are called, except that `end_step` is called before `start_update`.
A *batch* is TRL's generation batch: the groups that are sampled together and then trained on. With
[`generate_ahead`](scaling.md#generating-ahead), the next batch's hooks up to `shape_requests` are called right after
`end_step`, and so before this batch's `start_update` and token hooks.

**Batch hooks** are `end_step` and the hooks from `count_prompts` to `shape_advantages`. Every rank calls them with the
same data: the whole batch, not that rank's shard. Write them as single-process code, and take all randomness from
`run.rng`. They may call the *services* of `run`, which are its methods that need the model, the tokenizer or the reward
functions.

**Token hooks** receive padded tensors on the training device, in a `Tokens` object. Avoid synchronising with the device
(do not call `.item()` or branch on a tensor), and take randomness from `run.noise`. `objective`, `extra_loss` and, by
default, `token_weights` are called on each micro-batch. Only one rank sees a micro-batch, so those calls cannot use a
service and must not change the plugin's state.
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
    """The signature and the documentation of every hook. docs/hooks.md is generated from this module."""

    @spec
    def setup(self, run: Run) -> Needs | None:
        """Check the run's settings and data, and return the plugin's requirements.

        It is called before any weights load, and also by `trl-ext check`, so the services of `run` are not available.
        Raise `UsageError` if the settings would leave the plugin nothing to do, however long the run is. Use
        `run.warn` for smaller problems.
        """

    @spec
    def count_prompts(self, count: int, run: Run) -> int:
        """Return how many prompts to sample for this batch, from 1 to `count`.

        It is called once per batch, and each plugin receives the previous plugin's result. Use it if your plugin fills
        the rest of the batch itself, for example from a replay buffer.
        """

    @spec
    def draw_groups(self, count: int, run: Run) -> Sequence[Group]:
        """Return up to `count` sampled groups, in place of the usual draw of `count` prompts.

        Get them from `run.draw` or `run.draw_until`, which call the next three hooks. It is called once per batch, and
        again whenever dropped groups have to be replaced. Only one plugin in a run may implement it. It does not work
        with `generate_ahead`, or with a streamed dataset.
        """

    @spec
    def filter_prompts(self, candidates: NDArray[np.int64], run: Run) -> NDArray[np.int64]:
        """Return the subset of the prompt ids in `candidates` that may be sampled now.

        It is called whenever prompts are chosen, just before `select_prompts`, and each plugin receives the previous
        plugin's result. Ids that a plugin passes directly to `run.draw` are not filtered.

        If too few prompts remain, the batch is smaller. If the batch would have no prompt at all, the result is
        ignored and the user is warned.

        This hook is also the place for work that needs the model before the first batch, or every few steps.
        """

    @spec
    def select_prompts(self, count: int, candidates: NDArray[np.int64], run: Run) -> Sequence[int]:
        """Choose `count` distinct prompt ids from `candidates`, which holds the ids not yet sampled for this batch.

        It is called after the previous batch's `end_step`, and again whenever dropped groups have to be replaced.
        Only one plugin in a run may implement it. Without one, prompts come in TRL's order.
        """

    @spec
    def shape_requests(self, requests: list[Request], group: Group, run: Run) -> Sequence[Request]:
        """Change how a group's rollouts will be sampled. Return as many requests as you receive.

        It is called for each group before sampling, so `group` has no rollouts yet. Each plugin receives the previous
        plugin's result.

        The resulting rollouts count as the policy's own samples. They are trained on under the group's prompt, even if
        the request had a different prompt, and a request's `prefix` is trained on as part of the completion.
        """

    @spec
    def edit_groups(self, groups: list[Group], run: Run) -> Sequence[Group]:
        """Add, replace or remove rollouts and groups, after they have been scored.

        Each plugin receives the previous plugin's result. Any returned rollout that has neither rewards nor an
        advantage is scored. So that plugins do not overwrite each other's work:

        - Replace only rollouts that are `fresh`, and set `origin=run.name` on the rollouts that you add.
        - Create an extra group with `Group.sibling`.
        - Do not change a group whose `drawn` is empty, because another plugin created it.
        """

    @spec
    def keep_group(self, group: Group, run: Run) -> bool:
        """Return whether to train on a group. It is called for each group after `edit_groups`.

        The first plugin that returns False drops the group, and later plugins are not asked. More prompts are then
        sampled and edited, in rounds, until the batch has its usual number of prompts. If a prompt's group is dropped,
        or is not needed to fill the batch, its sibling groups are dropped too.

        Sampling stops early after `Needs.max_rounds` rounds, or when no prompts are left. The user is then warned, and
        the step trains on the groups that were kept. In that case, the empty places are filled with any kept siblings
        of dropped groups.
        """

    @spec
    def shape_rewards(self, groups: list[Group], run: Run) -> Sequence[Group]:
        """Change `Rollout.reward`, the total reward from which advantages are computed.

        It is called once the batch is complete, and each plugin receives the previous plugin's result. Return the same
        groups with the same rollouts, and change only the rollouts whose `awaits_advantage` is true.

        With TRL's `normalize_then_sum`, advantages are computed from the separate scores in `Rollout.rewards`, and the
        total is ignored. See `Needs.total_reward`.
        """

    @spec
    def estimate_advantages(self, groups: list[Group], run: Run) -> Sequence[Sequence[float | Sequence[float]]]:
        """Return a list of advantages for each group. They replace TRL's mean baseline and `scale_rewards`.

        Each rollout's advantage is either one number or one number per token. `Rollout.per_token` expands per-turn
        values to per-token ones. Only one plugin in a run may implement this hook.

        The groups hold only the rollouts that have a reward and no advantage yet, so a group may have a single rollout.
        Rollouts that could not be scored get an advantage of 0.
        """

    @spec
    def shape_advantages(self, groups: list[Group], run: Run) -> Sequence[Group]:
        """Change `Rollout.advantage`, per rollout or per token, or remove tokens from `Rollout.mask`.

        Every rollout has an advantage by now: either the estimated one, or one that a plugin set earlier. Each plugin
        receives the previous plugin's result. Return the same groups with the same rollouts.
        """

    @spec
    def token_values(self, tokens: Tokens, run: Run) -> Mapping[str, Tensor]:
        """Compute per-token values that depend on the whole batch. Return a `(B, T)` tensor for each name.

        It is called once with each batch's final rollouts, and once for each extra optimiser step
        (`Run.further_step`). The results are stored in `Rollout.values`, so they stay with the rollout when it is
        shuffled, sent to a rank or checkpointed. Read them in another token hook with `Tokens.values`.

        Do not store such values in the plugin, indexed by `Tokens.rows`: an extra step numbers its rollouts from 0 too.
        """

    @spec
    def start_update(self, tokens: Tokens, run: Run) -> None:
        """Inspect all the rollouts that the next optimiser step will train on, under the current weights.

        Use it for statistics that your loss needs across micro-batches and ranks. It costs one no-grad forward pass.
        Every rank calls it before the step's micro-batches, so you need not checkpoint what it computes.

        It is called once per optimiser step, including extra steps. If a step spans several batches, it is called once
        per batch, because the later batches have not been generated when the step starts.

        For a zero-advantage rollout that training will skip, `tokens.old_logps` holds the current log-probs.
        """

    @spec
    def token_weights(self, tokens: Tokens, run: Run) -> Tensor:
        """Return non-negative weights for the policy loss, with shape `(B, T)` or `(B, 1)`.

        The weights of all plugins are multiplied, and no gradient flows through them. They do not change the loss's
        denominator, the KL penalty or the entropy bonus. `Needs.token_scope` decides which rollouts are in `tokens`.
        """

    @spec
    def objective(self, tokens: Tokens, run: Run) -> Tensor | Surrogate:
        """Compute the policy loss, in place of TRL's, for the rollouts whose `Rollout.objective` names this plugin.

        `tokens.mask` covers only those rollouts. Return one of:

        - A `(B, T)` tensor of per-token losses. They are normalised according to `loss_type`.
        - A `Surrogate`, for a per-token loss of PPO's clipped form.
        - A `(B,)` tensor with one loss per sequence. They are averaged over the batch, whatever `loss_type` is.

        With `Needs.all_rows`, this plugin is assigned every rollout that names no other objective, except for rollouts
        that have neither a reward nor an advantage. Otherwise the plugin must set `objective=run.name` on some rollouts
        itself, and it is refused if it has no hook that could do so.

        Token weights, the KL penalty and the entropy bonus still apply to these rollouts. So does the vLLM importance
        correction, as a token weight, unless the plugin has the trait "corrects for the sampler". TRL's clipping,
        `top_entropy_quantile` and `off_policy_mask_threshold` do not.
        """

    @spec
    def extra_loss(self, tokens: Tokens, run: Run) -> Tensor:
        """Return a `(B, T)` loss that is added to every rollout's loss, in the same way as the KL penalty.

        It is masked, and normalised according to `loss_type`, but token weights are not applied. It also trains
        zero-advantage rollouts, so it turns off the `dead_rows` fast path, which would skip them.
        """

    @spec
    def end_step(self, drawn: list[Group], trained: list[Group], run: Run) -> None:
        """Update the plugin's state, such as a replay buffer or a curriculum, from a complete batch.

        It is called once per batch, before any training on that batch, so `run.logprobs` still gives the log-probs of
        the policy that sampled it.

        Args:
            drawn: Every group that was sampled, unedited, including dropped groups. It is the same as `run.drawn`.
            trained: The groups that will be trained on.
        """

    @spec
    def diagnose(self, history: History, run: Run) -> Sequence[Finding]:
        """Return the problems that the plugin sees in the run so far.

        [`trl-ext diagnose`](diagnose.md#for-plugin-authors) shows them. The hook is called periodically and at the end
        of the run, and each result replaces the previous one. It runs only on rank 0, so it must not call a service,
        log a metric, use `run.rng` or change the plugin's state.
        """

    @spec
    def state_dict(self) -> Any:
        """Return the state to save in each checkpoint.

        It may contain None, booleans, numbers, strings, lists, tuples, sets, dicts (whose keys need not be strings),
        arrays, tensors, `Rollout`s and `Group`s. `Counter`, `OrderedDict`, `deque`, `defaultdict`, enums and named
        tuples also work. The first save warns if a value will be restored as a different type, and fails if a value
        cannot be saved.
        """

    @spec
    def load_state_dict(self, state: Any, version: int) -> None:
        """Restore the state that `state_dict` returned. It is called after `setup` when a run resumes.

        `version` is the `state_version` that the plugin had when the checkpoint was saved.
        """
