"""Keeps a run folder up to date as training goes: costs, metrics, held-out accuracy and a sample of groups."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers

from trl_ext.analysis import accuracy, folder
from trl_ext.analysis.folder import EVALS, GROUPS, METRICS, RUN
from trl_ext.engine.sample import sample_batch
from trl_ext.fast.paths import NAMES

_SAMPLED_BATCHES = 12
_CONTEXT = 4


class Recording(transformers.TrainerCallback):  # type: ignore[misc]
    """Runs on every rank, and writes on the first.

    Args:
        about: What `run.json` says of the run, besides how it went.
        evaluate: Gives a summary of held-out accuracy. It is called before training, after it, and `every` steps.
        every: A number of steps, or a share of the run below 1.
        earlier: The folder of the run that this one resumes.
    """

    def __init__(
        self,
        trainer: Any,
        about: Mapping[str, Any],
        evaluate: Callable[[], dict[str, Any]] | None,
        every: float | None,
        earlier: Path | None,
    ) -> None:
        self._trainer, self._about, self._evaluate, self._every = trainer, about, evaluate, every
        self._earlier, self._path = earlier, Path(trainer.args.output_dir)
        self._writes: bool = trainer.args.should_save
        self._costs: dict[str, float] = dict.fromkeys(folder.COSTS, 0)
        self._started, self._next_sample = 0.0, 0.0
        self.evals: list[dict[str, Any]] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        kept = {
            name: [r for r in folder.read(self._earlier / name) if r["step"] <= state.global_step]
            if self._earlier
            else []
            for name in (METRICS, EVALS, GROUPS)
        }
        self._trainer.accelerator.wait_for_everyone()  # all have read what the first will now replace
        self.evals = kept[EVALS]
        self._costs = next(
            ({c: r[c] for c in folder.COSTS} for r in kept[METRICS][::-1] if "seconds" in r), self._costs
        )
        self._next_sample = kept[GROUPS][-1]["step"] + state.max_steps / _SAMPLED_BATCHES if kept[GROUPS] else 0
        self._describe(finished=False)
        for name, records in kept.items() if self._writes else ():
            folder.write(self._path / name, records)
        if not kept[METRICS]:
            self._append(METRICS, self._costs | self._held_out())

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Before any checkpoint of this step, so that the records never lag behind one."""
        trainer, step = self._trainer, state.global_step
        for cost, amount in (trainer._services.take_spent() | {"seconds": time.perf_counter() - self._started}).items():
            self._costs[cost] += amount
        record = dict(self._costs)
        if trainer._driver is not None and trainer._driver.groups:
            record |= self._batch(step, state.max_steps)
        every = self._every and (math.ceil(self._every * state.max_steps) if self._every < 1 else self._every)
        if step >= state.max_steps or (every and step % every == 0):
            for name, value in (scores := self._held_out()).items():
                trainer._metrics["train"][name].append(value)
                control.should_log = True
            record |= scores
        self._append(METRICS, record)

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **_: Any) -> None:
        self._append(METRICS, logs)

    def finish(self) -> None:
        """Call it once the model is saved."""
        self._describe(finished=True)

    def _batch(self, step: int, steps: int) -> dict[str, float]:
        driver = self._trainer._driver
        if step >= self._next_sample and driver.all_rows_seen:
            self._next_sample = step + steps / _SAMPLED_BATCHES
            pipeline = self._trainer._pipeline
            plain = pipeline.with_advantages(pipeline.drawn)
            for entry in sample_batch(plain, driver.groups, driver.token_weights(), self._pieces):
                self._append(GROUPS, entry)
        return {
            "flat_trained": sum(group.flat for group in driver.groups) / len(driver.groups),
            "live_rows": sum(rollout.has_advantage for group in driver.groups for rollout in group.rollouts),
        }

    def _pieces(self, ids: Sequence[int]) -> list[str]:
        """The text that each token adds to those before it. A character of several tokens goes to the last."""
        pieces, start = [], 0
        for end in range(1, len(ids) + 1):
            first = max(start - _CONTEXT, 0)
            before, after = (self._trainer._tokenizer.decode(list(ids[first:stop])) for stop in (start, end))
            whole = not after.endswith("\ufffd") or end == len(ids) or end - start >= _CONTEXT
            pieces.append(after[len(before) :] if whole else "")
            start = end if whole else start
        return pieces

    def _held_out(self) -> dict[str, float]:
        if self._evaluate is None:
            return {}
        self.evals.append({"step": self._trainer.state.global_step} | self._evaluate())
        self._append(EVALS, self.evals[-1])
        return accuracy.metrics(self.evals[-1])

    def _describe(self, finished: bool) -> None:
        trainer = self._trainer
        outcome = {
            "finished": finished,
            "steps": trainer.state.max_steps,
            "fast_paths": [name for name in NAMES if name in trainer.fast_paths],
            "outcomes": [asdict(outcome) for outcome in trainer.outcomes],
        }
        if self._writes:
            folder.write(self._path / RUN, [outcome | dict(self._about)])

    def _append(self, name: str, record: Mapping[str, Any]) -> None:
        if self._writes:
            folder.append(self._path / name, {"step": self._trainer.state.global_step} | dict(record))
