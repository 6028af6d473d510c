"""Memory and step time over 2,000 steps of the proving ground, with stateful plugins.

Run it as `python -m benchmarks.reliability.soak`.
"""

import tempfile
import time
from statistics import fmean, median

import psutil
import transformers

from trl_ext.jobs import job
from trl_ext.recipe import loader
from trl_ext.utils.text import print_table

STEPS, WINDOW = 2000, 250
PLUGINS = ["vade", "vcrl", "replay", "arpo", {"spear": {"replay_size": 32}}, "dcpo", "history-resampling"]


class Watch(transformers.TrainerCallback):
    def __init__(self):
        self.times, self.memory = [], []

    def on_step_begin(self, *_, **__):
        self._start = time.process_time()

    def on_step_end(self, *_, **__):
        self.times.append(time.process_time() - self._start)
        self.memory.append(psutil.Process().memory_info().rss / 2**20)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        changes = {"plugins": PLUGINS, "max_steps": STEPS, "logging_steps": WINDOW, "output_dir": scratch}
        changes |= {"learning_rate": 2e-5, "eval_every": None}  # it learns slowly, so that the work stays alike
        trainer, watch = job.prepare_job(loader.read_recipe("proving-ground") | changes).build_trainer(), Watch()
        trainer.add_callback(watch)
        trainer.train()
    rows = [
        [
            f"{start + 1}-{start + WINDOW}",
            f"{fmean(watch.memory[start : start + WINDOW]):.0f}",
            f"{1000 * median(watch.times[start : start + WINDOW]):.0f}",
            f"{sum(value for name, value in logged.items() if name.endswith('/buffer_tokens')):,.0f}",
        ]
        for start, logged in zip(range(0, STEPS, WINDOW), trainer.state.log_history, strict=False)
    ]
    print_table(["steps", "resident MB", "median CPU ms a step", "tokens in buffers"], rows)
