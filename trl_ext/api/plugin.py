"""The base class of plugins, and what one can ask of the core."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import pluggy
from pydantic import BaseModel, ConfigDict

from trl_ext.api.plugin_findings import Remedy
from trl_ext.api.plugin_models import AuxiliaryModel, Comparison

hookimpl = pluggy.HookimplMarker("trl_ext")
"""pluggy's marker for a hook. A method needs none, unless it has one of two options.

With `optionalhook=True`, a trl-ext that lacks the hook passes the method over. With `specname`, the method may have
another name than its hook. Recipe order is the only order, so `tryfirst`, `trylast` and wrappers are refused.
"""


class Plugin(BaseModel):
    """A method. Its typed fields are its options, and its public methods are its hooks.

    Helpers and state go under names that start with an underscore. Any other method that is not a hook is an error,
    so a misspelt hook cannot pass unnoticed.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, hide_input_in_errors=True
    )

    name: ClassVar[str] = ""
    """For a class that no entry point names. By default, the class name as `my-plugin`."""
    paper: ClassVar[str] = ""
    sourcing: ClassVar[str] = ""
    """What the implementation rests on: the authors' code, the paper's formula, or second-hand notes."""
    departures: ClassVar[tuple[str, ...]] = ()
    """Where it differs from the paper."""
    remedies: ClassVar[tuple[Remedy, ...]] = ()
    """The [findings](diagnose.md#the-findings) that it treats."""
    state_version: ClassVar[int] = 1
    """Raise it when `state_dict` changes shape; `load_state_dict` receives the version that was saved."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a plugin's `setup` tells the core. All of it is checked before any weights load."""

    columns: tuple[str, ...] = ()
    """Dataset columns that it reads. Each must hold something in at least one row."""
    solutions: tuple[str, ...] = ()
    """Columns whose texts it trains on as whole rows. The user is told what share of them is too long for that."""
    verdicts: bool = False
    """Whether it acts on `Rollout.correct`. The user is then warned if `correct_threshold` does not fit the scores."""
    graded_form: str = ""
    """Options of its own under which it needs no verdicts, such as "metric: reward", for that warning."""
    indexed_data: bool = False
    """Whether it must recognise a prompt across steps, which a streamed dataset does not allow."""
    reference: bool = False
    """Whether it reads `Tokens.ref_logps`. The reference model is then loaded even if `beta` is 0."""
    models: Mapping[str, AuxiliaryModel] | None = None
    """The [other models](teachers.md) that it reads, by names of its own. The core loads, shards and saves them."""
    comparison: Comparison | None = None
    """What its `objective` and `extra_loss` find in `Tokens` of one of those. Only one plugin can ask for that."""
    further_steps: bool = False
    """Whether it calls `Run.further_step`. Each batch must then fill whole optimiser steps."""
    entropy: bool = True
    """Whether it reads `Tokens.entropy` in batch scope. If none does, vLLM's log-probs save a pass of the model."""
    total_reward: bool = False
    """Whether it changes `Rollout.reward` alone, which `normalize_then_sum` would ignore."""
    cost: str = ""
    """Any extra generation or passes of the model, in words, for `trl-ext check`."""
    unused_hooks: tuple[str, ...] = ()
    """Hooks of its own that its options leave nothing to do. The core then acts as if it did not have them."""
    traits: tuple[str, ...] = ()
    """What it does, in the words of the [traits](plugins.md#traits), so that other plugins' rules cover it."""
    conflicts: tuple[str, ...] | Mapping[str, str] = ()
    """Plugins that it cannot run beside. As a mapping, each entry has the reason and the cure, with `{other}` in it.

    Here and in `cautions`, `after`, `before` and `unused_beside`, an entry is a trait, a hook or a plugin's name, and
    stands for every other plugin that has it.
    """
    cautions: Mapping[str, str] | None = None
    """Plugins beside which it works less well. Each entry has the warning, with `{other}` for that plugin's name."""
    after: tuple[str, ...] = ()
    """Plugins that must be listed before it, if at all, since it would leave them nothing to do."""
    before: tuple[str, ...] = ()
    """Plugins that must be listed after it, if at all, since they should see its work."""
    unused_beside: Mapping[str, str] | None = None
    """Plugins beside which one of its own hooks must not act. Each entry has that hook, as for `unused_hooks`."""
    all_rows: bool = False
    """Whether its `objective` takes every row that names no other. Only one plugin can ask for that."""
    token_scope: Literal["row", "micro_batch", "batch"] = "micro_batch"
    """What its token hooks must see at once.

    - "row": a row's result depends on that row alone, so the core may skip and regroup rows.
    - "micro_batch": every row of one micro-batch on one rank. This switches off the fast paths that move rows.
    - "batch": `token_weights` is called once, before the update, on the whole generation batch, and its result
      serves every update on that batch. `objective` is called as for "row".
    """
    whole_groups: bool = False
    """Whether `start_update` must see each group whole. Micro-batches still split groups."""
    max_rounds: int = 10
    """With `keep_group`: the most rounds of drawing for one batch, or 0 for no cap. The smallest cap holds."""
    prompts_per_round: int | None = None
    """With `keep_group`: the prompts that each round draws; by default one batch's worth. The largest holds."""
    refill_margin: float | None = None
    """With `keep_group`: if given, a later round draws only this many times the prompts that should fill the batch.

    It goes by the share of the last round that was kept, and draws from `smallest_refill` to `prompts_per_round`.
    """
    smallest_refill: int = 1
    """With `refill_margin`: the fewest prompts of a later round."""
