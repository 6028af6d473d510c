"""A tiny trainer whose weight update is proportional to the gradient, and helpers for inspecting and running it."""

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

T = TypeVar("T")
LEARNING_RATE = 0.1
_EPISODE_LENGTH = 96
_TIMEOUT_SECONDS = 300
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


def make_trainer(
    prompts: Any,
    script: Script | AgentScript | Mapping[str, Sequence[Any]] | None = None,
    *,
    model: Any = None,
    trainer_class: Any = None,
    **settings: Any,
) -> Any:
    """Return a trainer for the tiny model.

    By default it takes one step of plain gradient descent, on up to two prompts with four rollouts each. A completion
    scores 1 if it starts with the row's `answer` (by default "y"), None if it starts with "?", and 0 otherwise.

    Args:
        prompts: A dataset, a list of prompts, a list of dataset rows, or `{prompt: completions}`. The last form also
            serves as the script.
        script: What the model generates. This is either `{prompt: completions}`, or a function as for `scripted`. One
            call of `generate` holds up to a batch of rollouts. With None, the model really samples.
        trainer_class: By default, `trl_ext.GRPOTrainer`.
        settings: Any argument of the trainer, such as `plugins`, or of `GRPOConfig`. `reward_funcs=[]` gives a run
            without rewards. With `num_generations=1`, a batch holds all the prompts by default, up to eight.

    With `tools` or an `environment_factory`, each listed prompt becomes a user message, and a completion may be a list
    of turns, such as `[call("add", n=3), "yes"]`. Each rank then numbers its samples separately. Listed rows with an
    `image`, such as `tiny_image(0)`, also become messages, and the trainer gets a tiny vision-language model.
    """
    if isinstance(prompts, Mapping):
        prompts, script = list(prompts), script or prompts
    uses_episodes = AgentSetup.from_arguments(settings).always_episodes
    if isinstance(prompts, list | tuple):
        prompts = _make_dataset(prompts, as_chats=uses_episodes)
    uses_images = isinstance(prompts, datasets.Dataset) and len(prompts) > 0 and has_images(prompts[0])
    if model is None:
        model = build_with_reference(tiny_vision_model if uses_images else tiny_model)
    if script is not None:
        _apply_script(model, script, in_turns=uses_episodes or uses_images)
    processor = tiny_processor() if uses_images else agent_tokenizer() if uses_episodes else tiny_tokenizer()
    if uses_episodes:
        settings = {"max_completion_length": _EPISODE_LENGTH} | settings
    if isinstance(prompts, Sized) and settings.get("num_generations") == 1:
        settings = {"per_device_train_batch_size": min(max(len(prompts), 1), 8)} | settings
    if isinstance(prompts, Sized) and len(prompts) == 1:
        settings = {"per_device_train_batch_size": settings.get("num_generations", 4)} | settings
    trainer_arguments = {
        *inspect.signature(trl_api.TrlGRPOTrainer).parameters,
        *inspect.signature(GRPOTrainer).parameters,
    }
    defaults = {"reward_funcs": starts_with_answer, "processing_class": processor}
    keywords = defaults | {key: settings.pop(key) for key in trainer_arguments & set(settings)}
    scratch = tempfile.TemporaryDirectory()
    config_class = GRPOConfig if settings.get("num_generations") == 1 else trl_api.TrlGRPOConfig
    config = config_class(**(_CONFIG | {"output_dir": scratch.name} | settings))
    trainer_class = trainer_class or GRPOTrainer
    trainer = trainer_class(model, args=config, train_dataset=prompts, **keywords)
    trainer._testing_scratch = scratch  # removed along with the trainer
    return trainer


def _make_dataset(prompts: Sequence[Any], as_chats: bool) -> Any:
    """Build a dataset from prompts or rows. A text prompt becomes a chat with `as_chats`, or if its row has images."""
    rows = [{"answer": "y"} | (row if isinstance(row, dict) else {"prompt": row}) for row in prompts]
    for row in rows:
        if isinstance(row.get("prompt"), str) and (as_chats or has_images(row)):
            row["prompt"] = [{"role": "user", "content": row["prompt"]}]
    return datasets.Dataset.from_list(rows)


def _apply_script(model: Any, script: Any, in_turns: bool) -> None:
    """Make the model follow a script, which is a function or a mapping from prompts to completions."""
    if in_turns:
        script_agent(model, script if callable(script) else script_by_question(script))
    else:
        scripted(model, script if callable(script) else lambda prompt, sample, _: script[prompt][sample])


def starts_with_answer(completions: Sequence[Any], answer: Sequence[str], **_: Any) -> list[float | None]:
    """Score 1 if a completion starts with `answer`, None if it starts with "?", and 0 otherwise."""
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
    return [None if text.startswith("?") else float(text.startswith(a)) for text, a in zip(texts, answer, strict=True)]


def build_with_reference(build: Callable[[], Any]) -> Any:
    """Build a model, and point its `name_or_path` at a saved copy from which TRL can load the reference model."""
    model = build()
    model.config.name_or_path = _save_model_once(build).name
    return model


@functools.cache
def _save_model_once(build: Callable[[], Any]) -> tempfile.TemporaryDirectory[str]:
    """Save the model that `build` returns to a temporary folder, which lasts as long as the process."""
    folder, model = tempfile.TemporaryDirectory(), build()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder.name)
    save_model(model, f"{folder.name}/model.safetensors")
    return folder


def get_pipeline(trainer: GRPOTrainer) -> Pipeline:
    """Return the pipeline of a trainer that has plugins."""
    pipeline = get_session(trainer).pipeline
    assert pipeline is not None
    return pipeline


def weights(model: Any) -> Tensor:
    """Return all of a model's parameters as one float64 vector."""
    return torch.cat([parameter.detach().cpu().double().flatten() for parameter in model.parameters()])


def weight_update(trainer: trl_api.TrlGRPOTrainer, **train_arguments: Any) -> Tensor:
    """Train, and return the change of the weights as one vector. `train_arguments` are passed to `train`."""
    before = weights(trainer.model)
    trainer.train(**train_arguments)
    return weights(trainer.model) - before


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return ‖actual − expected‖ / ‖expected‖.

    The result is NaN for two zero vectors, so a run that changes nothing cannot pass a comparison.
    """
    return float((actual - expected).norm() / expected.norm())


class Recorder(Plugin):
    """A plugin that records the groups of every batch, both as sampled and as trained on."""

    _batches: list[tuple[list[Group], list[Group]]] = PrivateAttr(default_factory=list)

    @property
    def drawn(self) -> list[list[Group]]:
        """For each batch, the groups as the policy sampled them."""
        return [drawn for drawn, _ in self._batches]

    @property
    def trained(self) -> list[list[Group]]:
        """For each batch, the groups that were trained on."""
        return [trained for _, trained in self._batches]

    def end_step(self, drawn: list[Group], trained: list[Group], run: Run) -> None:
        self._batches.append((drawn, trained))
        run.count("batches_recorded", 1)


def run_on_two_ranks(function: Callable[[], T], pickle_by_value: Iterable[Any] = ()) -> list[T]:
    """Run a function on two CPU ranks that communicate over loopback, and return each rank's result.

    Args:
        pickle_by_value: Objects whose modules are sent to the ranks by value, as the module of `function` is. A test's
            module may not be importable there. Installed modules are always imported instead.
    """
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
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        start: Any = start_processes
        ranks = start(_run_rank, (job, port, folder), nprocs=2, join=False, start_method=method)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the ranks had not finished after {_TIMEOUT_SECONDS} seconds")
        finally:
            for process in ranks.processes:
                process.kill()
        return [cloudpickle.loads(Path(folder, rank).read_bytes()) for rank in "01"]


def _is_installed(module: Any) -> bool:
    """Return whether a child process can be relied on to import this module."""
    file = getattr(module, "__file__", None)
    return not file or module.__name__.startswith("trl_ext") or file.startswith((sys.prefix, sys.base_prefix))


def _run_rank(rank: int, job: bytes, port: int, folder: str) -> None:
    """Run the pickled job as one of the two ranks, and save its result in `folder`."""
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if sys.platform == "linux":  # gloo would take the interface of the machine's host name
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115 (for the life of the process)
    gc.freeze()  # so that the trainer's garbage collections skip the imported modules
    tempfile.tempdir = folder
    torch.set_num_threads(1)
    Path(folder, str(rank)).write_bytes(cloudpickle.dumps(cloudpickle.loads(job)()))
    if torch.distributed.is_initialized():  # a command ends the group itself
        torch.distributed.destroy_process_group()
