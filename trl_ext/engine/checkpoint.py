"""The `trl_ext/` folder of a checkpoint: the prompt cursor, plugin state, and any batch that is still in use."""

import re
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from trl_ext.engine.codec import Decoder, Encoder
from trl_ext.engine.pipeline import Pipeline
from trl_ext.errors import UsageError

FORMAT = 1
_FOLDER = "trl_ext"


def save(checkpoint: Path, pipeline: Pipeline, position: dict[str, Any]) -> None:
    """Write the folder whole or not at all."""
    encoder = Encoder()
    plugins = {}
    for name, plugin in pipeline.plugins.items():
        plugins[name] = {"version": plugin.state_version, "options": _options(pipeline, name)}
        if name in pipeline.hooks.owners("state_dict"):
            plugins[name]["state"] = pipeline.call(name, "state_dict", encoder.encode)
    core = {
        "batches": pipeline.batches,
        "step": pipeline.step,
        "progress": pipeline.progress,
        "cursor": pipeline.cursor.state_dict(),
        "effects": pipeline.ledger.effects,
        "position": position,
    }
    partial, final = checkpoint / f"{_FOLDER}.partial", checkpoint / _FOLDER
    partial.mkdir(parents=True, exist_ok=True)
    encoder.write({"format": FORMAT, "core": encoder.encode(core), "plugins": plugins}, partial / "state")
    shutil.rmtree(final, ignore_errors=True)
    partial.rename(final)


def exists(checkpoint: Path) -> bool:
    return (checkpoint / _FOLDER).is_dir()


def load(checkpoint: Path, pipeline: Pipeline) -> dict[str, Any]:
    """Restore the pipeline and its plugins, and return the `position` that was saved."""
    try:
        decoder = Decoder(checkpoint / _FOLDER / "state")
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(f"{checkpoint / _FOLDER} is damaged ({error}). Resume from an earlier checkpoint.") from error
    if decoder.document["format"] > FORMAT:
        raise UsageError(f"{checkpoint} was written by a newer trl-ext. Upgrade trl-ext to resume from it.")
    core, saved = decoder.decode(decoder.document["core"]), decoder.document["plugins"]
    if core["cursor"]["size"] != (pipeline.size or 0):
        change = f"The training set had {core['cursor']['size']} prompts in {checkpoint}, and has {pipeline.size} now"
        if keyed := [name for name in saved if name in pipeline.needs and pipeline.needs[name].prompt_ids]:
            raise UsageError(f"{change}, but {keyed[0]!r} knows prompts by position. Resume with the same dataset.")
        pipeline.warn(f"{change}, so the order of prompts changes.")
    pipeline.batches, pipeline.step, pipeline.progress = core["batches"], core["step"], core["progress"]
    pipeline.cursor.load_state_dict(core["cursor"])
    pipeline.ledger.effects = core["effects"]
    for name in pipeline.plugins:
        _load_plugin(pipeline, name, saved.get(name), decoder)
    removed = [name for name in saved if name not in pipeline.plugins]
    for name in removed:
        pipeline.warn(f"Plugin {name!r} was in the checkpoint but is not in this run, so its state is dropped.")
    position: dict[str, Any] = core["position"]
    return position | {"block": None} if removed else position  # its rows may need a removed plugin


def _load_plugin(pipeline: Pipeline, name: str, saved: dict[str, Any] | None, decoder: Decoder) -> None:
    if saved is None:
        pipeline.warn(f"Plugin {name!r} is not in the checkpoint, so it starts afresh.")
        return
    if saved["version"] > pipeline.plugins[name].state_version:
        raise UsageError(f"The checkpoint holds state from a newer version of plugin {name!r}. Upgrade the plugin.")
    for option, value in _options(pipeline, name).items():
        if (before := saved["options"].get(option, value)) != value:
            pipeline.warn(f"Plugin {name!r} was saved with {option}={before}, and resumes with {option}={value}.")
    if "state" in saved and name in pipeline.hooks.owners("load_state_dict"):
        state = decoder.decode(saved["state"])
        pipeline.call(name, "load_state_dict", lambda _: None, state=state, version=saved["version"])


def _options(pipeline: Pipeline, name: str) -> dict[str, str]:
    """As text, since they are only compared and shown."""
    return {option: re.sub(r" at 0x\w+", "", repr(value)) for option, value in pipeline.plugins[name]}
