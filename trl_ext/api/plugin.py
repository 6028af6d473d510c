"""What a plugin can say that it does, so that others state their rules on that and not on its name.

The models besides the policy that a plugin can read, and what its loss can ask of one.

What a diagnosis reads and says, and how a plugin offers itself as a fix. docs/diagnose.md lists the findings.

The base class of plugins, and what one can ask of the core.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

import pluggy
from pydantic import BaseModel, ConfigDict

TRAITS = {
    "drops flat groups": "It leaves groups that are all right or all wrong out of the update.",
    "acts on first attempts": "It does its work only if the groups that the policy drew are trained on.",
    "retries or replaces rows": "It picks fresh rows of a group, to have them tried again or to put others there.",
    "gives rows their own loss": "It sets `Rollout.objective` on some rows, such as an expert's.",
    "ranks rewards": "It replaces each reward with a value that follows from its rank in the group.",
    "reweights advantages": "It scales or shifts advantages by something besides the rewards, such as entropy.",
    "scores subgroups": "It splits a group into parts, and adds a part's score to the advantage of each row in it.",
    "rewards spans": "It rewards or penalises parts of a completion, such as quoted spans or single steps.",
    "compares rows": "It weighs or picks a row by the others of its group, so it needs more than one row there.",
    "masks tokens": "It narrows `Rollout.mask`, so that only some tokens of a completion are trained on.",
    "corrects for the sampler": "Its loss reads `Tokens.sampler_logps`, and so does the work of TRL's vLLM correction.",
    "credits turns": "It gives each turn of an episode an advantage of its own, from `Rollout.turns`.",
    "writes single-turn answers": "It trains on rows that it generates or writes in one turn, without the tools.",
    "reads one turn": "It takes a completion for one text by the policy, and continues it or marks places in it.",
    "learns without rewards": "It gives rows a gradient whatever their rewards, so the run needs no reward function.",
    "learns from single rows": "It gives a row a gradient without a group around it, so `num_generations` may be 1.",
}
"""Each trait, with its meaning. A trait's name has spaces, which tells it from a plugin's or a hook's."""

NOT_ON_EPISODES = {
    "writes single-turn answers": "it trains on answers of one turn, which call no tool and meet no environment",
    "reads one turn": "it takes a completion for one text by the policy, without turns or tools' results",
    "shape_requests": "it changes how a completion is sampled, and TRL's loop samples each turn by itself",
}
"""The traits and hooks with which a plugin cannot be right on episodes, each with the reason."""


@dataclass(frozen=True)
class Frozen:
    """A model that never changes. It must have the policy's vocabulary. Plugins that name the same one share it."""

    source: str | None = None
    """A model's folder or hub id, an adapter's, or the URL of a vLLM server. None is the policy as the run began."""

    @property
    def is_served(self) -> bool:
        """Whether it is a server, which gives the log-probs of given tokens and nothing else."""
        return self.source is not None and self.source.startswith(("http://", "https://"))


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The policy as it was: at first as the run began, and then as at the last `Run.snapshot`.

    Only the weights that are trained are copied, so under LoRA it costs only the adapter.
    """

    every: int = 0
    """If above 0, it is also taken just before every so many optimiser steps, once their gradient is known."""
    reference: bool = False
    """Whether it takes the place of the reference model, in the KL penalty and in `Tokens.ref_logps`."""

    def __post_init__(self) -> None:
        if self.every < 0:
            raise ValueError(f"a Snapshot's `every` must be at least 0, not {self.every}")


@dataclass(frozen=True)
class MovingAverage:
    """An average of the policy's trained weights, in float32. It starts as the policy."""

    rate: float
    """τ in: average ← (1 − τ) · average + τ · policy."""
    _: KW_ONLY
    per: Literal["batch", "step"] = "batch"
    """It moves after the last optimiser step of each batch, or after every one."""

    def __post_init__(self) -> None:
        if not 0 < self.rate <= 1 or self.per not in ("batch", "step"):
            raise ValueError("a MovingAverage needs a rate above 0 and at most 1, per 'batch' or per 'step'")


AuxiliaryModel = Frozen | Snapshot | MovingAverage


@dataclass(frozen=True)
class TopK:
    """Asks for `Tokens.top_logps` and `Tokens.other_top_logps`: two models' log-probs of the k likeliest tokens."""

    model: str
    """A name in the plugin's `Needs.models`."""
    k: int
    _: KW_ONLY
    of: Literal["policy", "other"] = "policy"
    """Whose likeliest tokens they are."""

    def __post_init__(self) -> None:
        if self.k < 1 or self.of not in ("policy", "other"):
            raise ValueError("a TopK needs a k of at least 1, of 'policy' or of 'other'")


@dataclass(frozen=True)
class Divergence:
    """Over the whole vocabulary, between the policy's distribution p and another model's q, at each position."""

    model: str
    """A name in the plugin's `Needs.models`."""
    mix: float = 1.0
    """α. At 1 it is KL(p‖q), and at 0 KL(q‖p). Between, (1 − α) · KL(p‖m) + α · KL(q‖m), with m = (1 − α) p + α q."""
    _: KW_ONLY
    cap: float | None = None
    """The most that one entry of the vocabulary may add to the sum. A capped entry has no gradient."""

    def __post_init__(self) -> None:
        if not 0 <= self.mix <= 1:
            raise ValueError(f"a Divergence's mix must be from 0 to 1, not {self.mix}")


Comparison = TopK | Divergence


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that is wrong with a run."""

    name: str
    """Such as "entropy-collapse". A `Remedy` refers to it by this."""
    evidence: str
    """A sentence, with the numbers."""
    advice: str
    """What to try, in words."""
    setting: str
    """The recipe key to change. In a plugin's finding, it may be one of that plugin's options."""
    value: Any = None
    """The value to try for `setting`, if one can be named."""
    grave: bool = False
    """Whether the run is surely being wasted. Training then says so at once."""


@dataclass(frozen=True)
class Remedy:
    """An entry of `Plugin.remedies`: `trl-ext diagnose` then offers the plugin for this finding."""

    finding: str
    needs: str = ""
    """What the user must have for it, such as "worked solutions"."""
    shown: str = ""
    """The gain that it was measured to bring, and where. Without one, the user is told that there is none."""
    options: Mapping[str, Any] | None = None
    """Options to try it with."""
    columns: tuple[str, ...] = ()
    """The dataset columns that hold what it `needs`. If a run has them, the printed comparison tests the plugin."""


@dataclass(frozen=True, kw_only=True)
class History:
    """A run's metrics so far."""

    series: Mapping[str, Mapping[int, float]]
    """Each metric's values, by ascending step. A value stands for the steps since the one before it."""
    step: int

    def mean(self, metric: str, start: float = 0.0, end: float = 1.0) -> float | None:
        """The mean between two shares of the steps up to the metric's last value. None if it was never logged."""
        values = self.series.get(metric)
        if not values:
            return None
        last = max(values)
        if last == 0:
            return values[0]
        total, covered, previous = 0.0, 0.0, 0
        for step, value in values.items():
            overlap = min(step, end * last) - max(previous, start * last)
            if overlap > 0:
                total, covered = total + overlap * value, covered + overlap
            previous = step
        return total / covered if covered else None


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
    """The [other models](plugins.md) that it reads, by names of its own. The core loads, shards and saves them."""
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
