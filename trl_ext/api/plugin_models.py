"""The models besides the policy that a plugin can read, and what its loss can ask of one."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal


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
