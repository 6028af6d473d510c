"""The memory that each rank needs for one more token of the global batch."""

import gc
import io
import pickle
import tracemalloc
from contextlib import ExitStack, redirect_stdout, suppress
from unittest import mock

import torch

from benchmarks.speed.measuring import table
from benchmarks.speed.overhead import FAST
from benchmarks.speed.stubbed import Stub, stubbed_trainer
from trl_ext import LogProbs
from trl_ext.models.log_probs import LogProbStore
from trl_ext.trainer import get_session
from trl_ext.training.loss import PassLoss
from trl_ext.utils.distributed import Ranks

ROWS, TOKENS = 40, 1_500
PLUGINS = ["edge-advantage", "clip-cov"]
SOURCES = {"sampler": "our sampler's records", "engine": "log-probs as vLLM reports them", "generate": "`generate`"}


class Recorder:
    """Stands in for the group sampler."""

    def __init__(self, stub):
        self._stub = stub

    def __call__(self, input_ids, generation_config, **_):
        return self._stub.generate(input_ids, generation_config)

    def release(self):
        """There is no cache to free."""

    def pop_records(self, rollouts):
        return [LogProbs(*map(tuple, torch.rand(2, len(row.completion_ids)).tolist())) for row in rollouts]


def with_reported_logps(trainer):
    """Have each completion come with a list of log-probs."""
    generate = trainer._generate_single_turn

    def reporting(*args, **kwargs):
        ids, _, *others = generate(*args, **kwargs)
        return ids, [(-torch.rand(len(row))).tolist() for row in ids], *others

    trainer._generate_single_turn = reporting


def tensor_bytes():
    """tracemalloc sees Python's and NumPy's memory, but not torch's."""
    storages = [item.untyped_storage() for item in gc.get_objects() if type(item) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class Built(Exception):
    """Ends a run at its first pass."""


def held(rows, source):
    """The bytes that a run holds at its first pass, and its batch's tokens.

    All that is gathered goes through pickle, as between ranks. The batch is used twice, so it has old log-probs.
    """
    stub, figures = Stub(), []
    trainer = stubbed_trainer(stub, rows, TOKENS, plugins=PLUGINS, fast=FAST, num_iterations=2)

    def stop(*_):
        gc.collect()
        figures.append(tracemalloc.get_traced_memory()[0] + tensor_bytes())
        raise Built

    with ExitStack() as stack:
        stack.enter_context(stub.in_place())
        stack.enter_context(mock.patch.object(Ranks, "gather", lambda _, items: pickle.loads(pickle.dumps(items))))
        stack.enter_context(mock.patch.object(PassLoss, "compute", stop))
        if source == "sampler":
            stack.enter_context(mock.patch.object(LogProbStore, "sampler", Recorder(stub)))
        if source == "engine":
            with_reported_logps(trainer)
        gc.collect()
        before = tensor_bytes()
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        with suppress(Built), redirect_stdout(io.StringIO()):
            trainer.train()
    groups = get_session(trainer).step_runner.groups
    return figures[0] - before, sum(len(row.prompt_ids + row.completion_ids) for g in groups for row in g.rollouts)


def bytes_per_token(source="sampler") -> float:
    """What twice the rows add, over the tokens that they add. Of the `SOURCES`, the default takes the most."""
    held(8, source)  # fills what a process keeps once, such as its table of token ids
    (few_bytes, few_tokens), (more_bytes, more_tokens) = held(ROWS, source), held(2 * ROWS, source)
    return (more_bytes - few_bytes) / (more_tokens - few_tokens)


def run(options):
    table(
        ["rows come with", "bytes for each token"], [[name, f"{bytes_per_token(s):.1f}"] for s, name in SOURCES.items()]
    )
