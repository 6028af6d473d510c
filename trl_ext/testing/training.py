"""A small trainer whose weight update is the gradient, and ways to look at what it did.

Runs a function on two CPU ranks, on loopback.
"""

import functools
import gc
import inspect
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import datasets
import torch
from pydantic import PrivateAttr
from safetensors.torch import save_model
from torch import Tensor
from torch.multiprocessing.spawn import start_processes

from trl_ext import Group, GRPOConfig, GRPOTrainer, Plugin, Run
from trl_ext.api.episodes import AgentSetup
from trl_ext.backend import trl_api
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.testing.agents import (
    AgentScript,
    agent_tokenizer,
    script_agent,
    script_by_question,
    tiny_processor,
    tiny_vision_model,
)
from trl_ext.testing.models import Script, scripted, tiny_model, tiny_tokenizer
from trl_ext.trainer import get_session
from trl_ext.utils import distributed
from trl_ext.utils.images import has_images

LEARNING_RATE = 0.1
_EPISODE_LENGTH = 96
_CONFIG = {
    "use_cpu": True,
    "bf16": False,
    "optim": "sgd",
    "learning_rate": LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "max_steps": 1,
    "num_generations": 4,
    "per_device_train_batch_size": 8,
    "max_completion_length": 12,
    "shuffle_dataset": False,
    "activation_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def starts_with_answer(completions: Sequence[Any], answer: Sequence[str], **_: Any) -> list[float | None]:
    """1 if the completion starts with `answer`. One that starts with "?" cannot be scored."""
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
    return [None if text.startswith("?") else float(text.startswith(a)) for text, a in zip(texts, answer, strict=True)]


@functools.cache
def _saved_model(build: Callable[[], Any]) -> tempfile.TemporaryDirectory[str]:
    folder, model = tempfile.TemporaryDirectory(), build()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder.name)
    save_model(model, f"{folder.name}/model.safetensors")
    return folder


def build_with_reference(build: Callable[[], Any]) -> Any:
    """A new model, whose name is a folder from which TRL can load its reference model."""
    model = build()
    model.config.name_or_path = _saved_model(build).name
    return model


def make_trainer(
    prompts: Any,
    script: Script | AgentScript | Mapping[str, Sequence[Any]] | None = None,
    *,
    model: Any = None,
    trainer_class: Any = None,
    **settings: Any,
) -> Any:
    """A trainer on the tiny model: one step of plain gradient descent, on up to two prompts with four rollouts each.

    Args:
        prompts: A dataset; a list of prompts, or of dataset rows; or `{prompt: completions}`, which is the script too.
            A completion scores 1 if it starts with the row's `answer`, by default "y", None if with "?", and else 0.
        script: The completions of each prompt, or a function of the prompt, the sample's number within the call, and
            the number of earlier calls that held the prompt. A call holds up to a batch of rows. None samples from the
            model.
        trainer_class: By default, `trl_ext.GRPOTrainer`.
        settings: Any argument of the trainer, such as `plugins`, or of `GRPOConfig`. `reward_funcs=[]` gives a run
            without rewards. With `num_generations=1`, a batch is by default all the prompts, up to eight.

    With `tools` or an `environment_factory`, each listed prompt becomes a user's message, and a completion may be a
    list of turns, such as `[call("add", n=3), "yes"]`. Samples are then numbered on each rank by itself. Listed rows
    with an `image`, such as `tiny_image(0)`, become messages too, and get a tiny vision-language model.
    """
    if isinstance(prompts, Mapping):
        prompts, script = list(prompts), script or prompts
    acts = AgentSetup.from_arguments(settings).always_episodes
    if isinstance(prompts, list | tuple):
        prompts = _dataset(prompts, as_chats=acts)
    sees = isinstance(prompts, datasets.Dataset) and len(prompts) > 0 and has_images(prompts[0])
    if model is None:
        model = build_with_reference(tiny_vision_model if sees else tiny_model)
    if script is not None:
        _follow(model, script, in_turns=acts or sees)
    processor = tiny_processor() if sees else agent_tokenizer() if acts else tiny_tokenizer()
    if acts:
        settings = {"max_completion_length": _EPISODE_LENGTH} | settings
    if isinstance(prompts, Sized) and settings.get("num_generations") == 1:
        settings = {"per_device_train_batch_size": min(max(len(prompts), 1), 8)} | settings
    if isinstance(prompts, Sized) and len(prompts) == 1:
        settings = {"per_device_train_batch_size": settings.get("num_generations", 4)} | settings
    names = {*inspect.signature(trl_api.TrlGRPOTrainer).parameters, *inspect.signature(GRPOTrainer).parameters}
    defaults = {"reward_funcs": starts_with_answer, "processing_class": processor}
    keywords = defaults | {key: settings.pop(key) for key in names & set(settings)}
    scratch = tempfile.TemporaryDirectory()
    kind = GRPOConfig if settings.get("num_generations") == 1 else trl_api.TrlGRPOConfig
    config = kind(**(_CONFIG | {"output_dir": scratch.name} | settings))
    trainer_class = trainer_class or GRPOTrainer
    trainer = trainer_class(model, args=config, train_dataset=prompts, **keywords)
    trainer._testing_scratch = scratch  # removed along with the trainer
    return trainer


def _dataset(prompts: Sequence[Any], as_chats: bool) -> Any:
    rows = [{"answer": "y"} | (row if isinstance(row, dict) else {"prompt": row}) for row in prompts]
    for row in rows:
        if isinstance(row.get("prompt"), str) and (as_chats or has_images(row)):
            row["prompt"] = [{"role": "user", "content": row["prompt"]}]
    return datasets.Dataset.from_list(rows)


def _follow(model: Any, script: Any, in_turns: bool) -> None:
    if in_turns:
        script_agent(model, script if callable(script) else script_by_question(script))
    else:
        scripted(model, script if callable(script) else lambda prompt, sample, _: script[prompt][sample])


def get_pipeline(trainer: GRPOTrainer) -> Pipeline:
    """The engine behind a trainer that has plugins."""
    pipeline = get_session(trainer).pipeline
    assert pipeline is not None
    return pipeline


def weights(model: Any) -> Tensor:
    """All parameters, as one float64 vector."""
    return torch.cat([parameter.detach().cpu().double().flatten() for parameter in model.parameters()])


def weight_update(trainer: trl_api.TrlGRPOTrainer, **train_arguments: Any) -> Tensor:
    """Train, and return how far the weights moved."""
    before = weights(trainer.model)
    trainer.train(**train_arguments)
    return weights(trainer.model) - before


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """‖actual − expected‖ / ‖expected‖. It is NaN for two zero vectors, so an idle run passes no comparison."""
    return float((actual - expected).norm() / expected.norm())


class Recorder(Plugin):
    """Keeps the groups of every batch: as they were drawn, and as they were trained on."""

    _batches: list[tuple[list[Group], list[Group]]] = PrivateAttr(default_factory=list)

    @property
    def drawn(self) -> list[list[Group]]:
        return [drawn for drawn, _ in self._batches]

    @property
    def trained(self) -> list[list[Group]]:
        return [trained for _, trained in self._batches]

    def end_step(self, drawn: list[Group], trained: list[Group], run: Run) -> None:
        self._batches.append((drawn, trained))
        run.count("batches_recorded", 1)


T = TypeVar("T")
_PATIENCE = 300  # seconds


def run_on_two_ranks(function: Callable[[], T], pickle_by_value: Iterable[Any] = ()) -> list[T]:
    """Each rank's result. The modules of the objects in `sent` travel by value: a test's may not be importable."""
    modules = {sys.modules.get(getattr(item, "__module__", None) or "") for item in (function, *pickle_by_value)}
    by_value = [module for module in modules if module and not _is_installed(module)]
    for module in by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        job = cloudpickle.dumps(function)
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)
    method = distributed.get_process_context(["trl_ext.testing"]).get_start_method()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        start: Any = start_processes
        ranks = start(_work, (job, port, folder), nprocs=2, join=False, start_method=method)
        deadline = time.monotonic() + _PATIENCE
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the ranks had not finished after {_PATIENCE} seconds")
        finally:
            for process in ranks.processes:
                process.kill()
        return [cloudpickle.loads(Path(folder, rank).read_bytes()) for rank in "01"]


def _is_installed(module: Any) -> bool:
    file = getattr(module, "__file__", None)
    return not file or module.__name__.startswith("trl_ext") or file.startswith((sys.prefix, sys.base_prefix))


def _work(rank: int, job: bytes, port: int, folder: str) -> None:
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if sys.platform == "linux":  # gloo would take the interface of the machine's host name
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (for the life of the process)
    gc.freeze()  # so that the trainer's collections skip the imported modules
    tempfile.tempdir = folder
    torch.set_num_threads(1)
    Path(folder, str(rank)).write_bytes(cloudpickle.dumps(cloudpickle.loads(job)()))
    torch.distributed.destroy_process_group()
