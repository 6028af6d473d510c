"""Greedy accuracy on held-out prompts."""

from typing import Any

from tqdm.auto import tqdm

from trl_ext.adapter.services import Services
from trl_ext.patching import patched
from trl_ext.types import Group, Request


def greedy_accuracy(trainer: Any, dataset: Any) -> tuple[int, int]:
    """The number of correct answers, and of answers that the correctness reward could score."""
    services: Services = trainer._services
    kept = {k: v for k, v in trainer.generation_kwargs.items() if k not in ("temperature", "top_k", "top_p", "min_p")}
    config = type(trainer.generation_config)(**kept | {"do_sample": False})
    verdicts: list[bool | None] = []
    was_training = trainer.model.training
    trainer.model.eval()
    rows, size = list(dataset), trainer.args.generation_batch_size
    starts = tqdm(range(0, len(rows), size), desc="held-out", leave=False, disable=services.ranks.index > 0)
    with patched(trainer, generation_config=config):
        for chunk in (rows[start : start + size] for start in starts):
            rollouts = services.generate([Request(row["prompt"]) for row in chunk])
            groups = services.score([Group(0, row, (rollout,)) for row, rollout in zip(chunk, rollouts, strict=True)])
            verdicts += [group.rollouts[0].correct for group in groups]
    trainer.model.train(was_training)
    return verdicts.count(True), len(verdicts) - verdicts.count(None)
