"""The part of a model card that names the run's plugins, and cites their papers.

What leaves a trainer: its settings, for files and trackers; its files, for the Hub; and its table of completions.
"""

import glob
import re
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import transformers
import trl
from transformers.dynamic_module_utils import custom_object_save
from transformers.integrations import ClearMLCallback

from trl_ext.api.plugin import Plugin
from trl_ext.utils.patching import patch_attributes
from trl_ext.utils.redaction import redact_secrets
from trl_ext.utils.text import sanitise_text


def model_card_section(plugins: Mapping[str, Plugin]) -> str:
    """Options are left out: they may hold paths, addresses and prompts."""
    lines = [
        "",
        "## Plugins",
        "",
        f"It was trained with these plugins of trl-ext {version('trl-ext')}, in this order.",
        "",
    ]
    for name, plugin in plugins.items():
        paper = re.sub(r"arXiv (\d{4}\.\d{4,5})", r"[arXiv \1](https://arxiv.org/abs/\1)", _as_text(plugin.paper))
        lines.append(f"- **{_as_text(name)}**{f': {paper}' if paper else ''}")
        if plugin.sourcing:
            lines.append(f"  - Source: {_as_text(plugin.sourcing)}")
        lines += [f"  - Departure: {_as_text(departure)}" for departure in plugin.departures]
    return "\n".join([*lines, ""])


def _as_text(words: str) -> str:
    """With nothing that Markdown would read as markup."""
    return re.sub(r"[\\`*_\[\]<>$~&]", r"\\\g<0>", " ".join(words.split()))


_OF_A_MODEL = ("README.md", "config.json", "generation_config.json", "model*.safetensors*", "pytorch_model*.bin*")
_OF_AN_ADAPTER = ("adapter_config.json", "adapter_model.*")


@contextmanager
def redact_settings(trainer: Any) -> Iterator[None]:
    """The settings keep their secrets, but `to_dict`, which trackers read, and `training_args.bin` get none."""
    args = trainer.args
    to_dict = type(args).to_dict

    def fields() -> dict[str, Any]:
        return dict(redact_secrets({name: value for name, value in vars(args).items() if name not in methods}))

    def without_secrets(setup: Any) -> Any:
        def call(*arguments: Any, **keywords: Any) -> None:
            with patch_attributes(
                args, **{name: value for name, value in fields().items() if value is not vars(args)[name]}
            ):
                setup(*arguments, **keywords)

        return call

    methods = {"to_dict": lambda: redact_secrets(to_dict(args)), "__getstate__": fields}
    with patch_attributes(args, **methods), ExitStack() as stack:
        for tracker in trainer.callback_handler.callbacks:
            if isinstance(tracker, ClearMLCallback):  # which reads the fields themselves
                stack.enter_context(patch_attributes(tracker, setup=without_secrets(tracker.setup)))
        yield


@contextmanager
def upload_only_the_model(trainer: Any) -> Iterator[None]:
    """transformers would upload all of `output_dir`. A checkpoint that `hub_strategy` asks for still goes whole."""
    api = transformers.trainer.hf_api()
    upload = api.upload_folder

    def upload_allowed(*, folder_path: str, **options: Any) -> Any:
        home = Path(folder_path)
        if home == Path(trainer.args.output_dir):
            allowed = _model_files(trainer, home)
            tops = {name.partition("/")[0] for name in allowed}
            others = [glob.escape(path.name) + "/*" * path.is_dir() for path in home.iterdir() if path.name not in tops]
            options |= {"allow_patterns": [*map(glob.escape, allowed)], "ignore_patterns": others}
        return upload(folder_path=folder_path, **options)

    with patch_attributes(api, upload_folder=upload_allowed):
        yield


def _model_files(trainer: Any, home: Path) -> list[str]:
    """The names of the model's files, its card's and its tokenizer's. The last are learnt by saving them once more."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    folders = ["", *(f"{glob.escape(name)}/" for name in getattr(model, "peft_config", ()) if name != "ref")]
    patterns = [*_OF_A_MODEL, *(folder + pattern for folder in folders for pattern in _OF_AN_ADAPTER)]
    names = {path.relative_to(home).as_posix() for pattern in patterns for path in home.glob(pattern)}
    with tempfile.TemporaryDirectory() as scratch:
        trainer.processing_class.save_pretrained(scratch)
        for part in (model, model.config):
            if part.is_remote_code():
                custom_object_save(part, scratch)
        names |= {path.relative_to(scratch).as_posix() for path in Path(scratch).rglob("*") if path.is_file()}
    return sorted(names)


@contextmanager
def escape_printed_completions() -> Iterator[None]:
    """For the terminal only: the files and the trackers' tables keep the texts as they are."""
    module = trl.trainer.grpo_trainer
    show = module.print_prompt_completions_sample

    def show_printable(prompts: Any, completions: Any, *others: Any, **options: Any) -> None:
        show(_printable(prompts), _printable(completions), *others, **_printable(options))

    with patch_attributes(module, print_prompt_completions_sample=show_printable):
        yield


def _printable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_printable(key): _printable(item) for key, item in value.items()}
    if isinstance(value, list | deque):
        return [_printable(item) for item in value]
    return sanitise_text(value) if isinstance(value, str) else value
