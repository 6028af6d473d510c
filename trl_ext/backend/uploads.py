"""Controls what leaves a trainer: its settings, its files, its model card, and the completions that it prints.

Secrets are kept out of the saved settings and the experiment trackers, and only the model is uploaded to the Hub.
"""

import glob
import re
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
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

_MODEL_FILES = ("README.md", "config.json", "generation_config.json", "model*.safetensors*", "pytorch_model*.bin*")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.*")


@contextmanager
def redact_settings(trainer: Any) -> Iterator[None]:
    """Keep secrets out of `training_args.bin` and the experiment trackers in the block. `args` itself keeps them.

    The trackers also get trl-ext's own settings, so that they can tell runs apart.
    """
    args = trainer.args
    to_dict = type(args).to_dict

    def redacted_fields() -> dict[str, Any]:
        return dict(redact_secrets({name: value for name, value in vars(args).items() if name not in methods}))

    def with_redacted_fields(setup: Any) -> Any:
        def call(*arguments: Any, **keywords: Any) -> None:
            changed = {name: value for name, value in redacted_fields().items() if value is not vars(args)[name]}
            with patch_attributes(args, **changed):
                setup(*arguments, **keywords)

        return call

    # Trackers call `to_dict`, and pickle calls `__getstate__`.
    methods = {
        "to_dict": lambda: redact_secrets(to_dict(args) | trainer._tracker_settings),
        "__getstate__": redacted_fields,
    }
    with patch_attributes(args, **methods), ExitStack() as stack:
        for tracker in trainer.callback_handler.callbacks:
            if isinstance(tracker, ClearMLCallback):  # this tracker reads the fields directly
                stack.enter_context(patch_attributes(tracker, setup=with_redacted_fields(tracker.setup)))
        yield


def upload_only_the_model(trainer: Any) -> AbstractContextManager[None]:
    """Limit any upload of `output_dir` in the block to the model, its tokenizer and its card.

    transformers would upload the whole folder. A checkpoint that `hub_strategy` asks for is still uploaded in full.
    """
    api = transformers.trainer.hf_api()
    upload_folder = api.upload_folder

    def upload_allowed_files(*, folder_path: str, **options: Any) -> Any:
        folder = Path(folder_path)
        if folder == Path(trainer.args.output_dir):
            allowed = _list_model_files(trainer, folder)
            top_level = {name.partition("/")[0] for name in allowed}
            others = [path for path in folder.iterdir() if path.name not in top_level]
            ignored = [glob.escape(path.name) + ("/*" if path.is_dir() else "") for path in others]
            options |= {"allow_patterns": [*map(glob.escape, allowed)], "ignore_patterns": ignored}
        return upload_folder(folder_path=folder_path, **options)

    return patch_attributes(api, upload_folder=upload_allowed_files)


def _list_model_files(trainer: Any, folder: Path) -> list[str]:
    """Return the relative paths of the model's files, its card, its tokenizer's files and any remote code.

    The names of the last two kinds vary, so they are found by saving those files once more, in a temporary folder.
    """
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    adapter_folders = ["", *(f"{glob.escape(name)}/" for name in getattr(model, "peft_config", ()) if name != "ref")]
    patterns = [*_MODEL_FILES, *(prefix + pattern for prefix in adapter_folders for pattern in _ADAPTER_FILES)]
    names = {path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)}
    with tempfile.TemporaryDirectory() as scratch:
        trainer.processing_class.save_pretrained(scratch)
        for part in (model, model.config):
            if part.is_remote_code():
                custom_object_save(part, scratch)
        names |= {path.relative_to(scratch).as_posix() for path in Path(scratch).rglob("*") if path.is_file()}
    return sorted(names)


def model_card_section(plugins: Mapping[str, Plugin]) -> str:
    """Return a Markdown section that lists the plugins and cites their papers.

    The plugins' options are left out, since they may hold paths, addresses and prompts.
    """
    lines = [
        "",
        "## Plugins",
        "",
        f"This model was trained with these plugins of trl-ext {version('trl-ext')}, in this order.",
        "",
    ]
    for name, plugin in plugins.items():
        paper = _escape_markdown(plugin.paper)
        paper = re.sub(r"arXiv (\d{4}\.\d{4,5})", r"[arXiv \1](https://arxiv.org/abs/\1)", paper)
        lines.append(f"- **{_escape_markdown(name)}**{f': {paper}' if paper else ''}")
        if plugin.sourcing:
            lines.append(f"  - Source: {_escape_markdown(plugin.sourcing)}")
        lines += [f"  - Departure: {_escape_markdown(departure)}" for departure in plugin.departures]
    return "\n".join([*lines, ""])


def _escape_markdown(text: str) -> str:
    """Return the text on one line, with everything that Markdown would read as markup escaped."""
    return re.sub(r"[\\`*_\[\]<>$~&]", r"\\\g<0>", " ".join(text.split()))


def escape_printed_completions() -> AbstractContextManager[None]:
    """Escape terminal control characters in the completions that TRL prints in the block.

    The saved files and the trackers' tables keep the texts as they are.
    """
    module = trl.trainer.grpo_trainer
    print_sample = module.print_prompt_completions_sample

    def print_escaped(prompts: Any, completions: Any, *others: Any, **options: Any) -> None:
        print_sample(_sanitise_nested(prompts), _sanitise_nested(completions), *others, **_sanitise_nested(options))

    return patch_attributes(module, print_prompt_completions_sample=print_escaped)


def _sanitise_nested(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_sanitise_nested(key): _sanitise_nested(item) for key, item in value.items()}
    if isinstance(value, list | deque):
        return [_sanitise_nested(item) for item in value]
    return sanitise_text(value) if isinstance(value, str) else value
