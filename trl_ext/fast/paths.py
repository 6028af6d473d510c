"""Decides which fast paths a run may use."""

from dataclasses import dataclass
from typing import Any

from trl_ext.engine.pipeline import Pipeline


@dataclass(frozen=True)
class FastPaths:
    off: dict[str, str]
    """The reason for each path that is off."""

    @property
    def dead_rows(self) -> bool:
        return "dead_rows" not in self.off

    def describe(self) -> list[str]:
        state = "on (entropy and clip_ratio cover the rows that are trained on)"
        return [f"dead_rows: {state if self.dead_rows else 'off, because ' + self.off['dead_rows']}"]


def choose(trainer: Any, pipeline: Pipeline, fast: bool) -> FastPaths:
    reason = _rows_are_coupled(trainer, pipeline) if fast else "fast is false"
    return FastPaths({"dead_rows": reason} if reason else {})


def _rows_are_coupled(trainer: Any, pipeline: Pipeline) -> str | None:
    """Why a row's gradient depends on the other rows of its micro-batch, if it does."""
    args = trainer.args
    if args.entropy_coef or args.use_adaptive_entropy:
        return "the entropy bonus is a mean over every row"
    if args.top_entropy_quantile < 1:
        return "top_entropy_quantile ranks the tokens of every row"
    if trainer.aux_loss_enabled:
        return "the router's auxiliary loss covers every row"
    for name in pipeline.hooks.owners("token_weights") + pipeline.hooks.owners("objective"):
        if pipeline.needs[name].token_scope == "micro_batch":
            return f"{name} reads whole micro-batches"
    return None
