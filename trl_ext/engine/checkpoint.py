"""The `trl_ext/` folder of a checkpoint: the prompt cursor, plugin state, and any batch that is still in use."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from trl_ext.engine import manifest
from trl_ext.engine.codec import Decoder, Encoder
from trl_ext.engine.pipeline import Pipeline
from trl_ext.errors import UsageError

FORMAT = 1
_FOLDER = "trl_ext"
_REMOVED = "Plugin {!r} was in the checkpoint but is not in this run, so its state is dropped."


def save(checkpoint: Path, pipeline: Pipeline | None, position: dict[str, Any]) -> None:
    """Write the folder whole or not at all. Without a pipeline, `position` is that of TRL's own loop."""
    encoder = Encoder()
    partial, final = checkpoint / f"{_FOLDER}.partial", checkpoint / _FOLDER
    partial.mkdir(parents=True, exist_ok=True)
    (checkpoint / manifest.NAME).unlink(missing_ok=True)  # from here on, what was there before is no longer whole
    shutil.rmtree(final, ignore_errors=True)
    parts = {"own_loop": encoder.encode(position)} if pipeline is None else _parts(pipeline, position, encoder)
    encoder.write({"format": FORMAT} | parts, partial / "state")
    partial.rename(final)


def _parts(pipeline: Pipeline, position: dict[str, Any], encoder: Encoder) -> dict[str, Any]:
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
    return {"core": encoder.encode(core), "plugins": plugins}


def _open(checkpoint: Path) -> Decoder | None:
    if not (checkpoint / _FOLDER).is_dir():
        return None
    try:
        decoder = Decoder(checkpoint / _FOLDER / "state")
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(f"{checkpoint / _FOLDER} is damaged ({error}). Resume from an earlier checkpoint.") from error
    if decoder.document["format"] > FORMAT:
        raise UsageError(f"{checkpoint} was written by a newer trl-ext. Upgrade trl-ext to resume from it.")
    return decoder


def load_own_loop(checkpoint: Path, warn: Callable[[str], None]) -> Any:
    """The position of TRL's own loop, if that is what saved the checkpoint."""
    decoder = _open(checkpoint)
    for name in decoder.document.get("plugins", ()) if decoder else ():
        warn(_REMOVED.format(name))
    return decoder and decoder.decode(decoder.document.get("own_loop"))


def load(checkpoint: Path, pipeline: Pipeline) -> dict[str, Any] | None:
    """Restore the pipeline and its plugins, and return the `position` that was saved. None if no pipeline saved it."""
    decoder = _open(checkpoint)
    if decoder is None or "core" not in decoder.document:
        return None
    core, saved = decoder.decode(decoder.document["core"]), decoder.document["plugins"]
    if core["cursor"]["size"] != (pipeline.size or 0):
        change = f"The training set had {core['cursor']['size']} prompts in {checkpoint}, and has {pipeline.size} now"
        if keyed := [name for name in saved if name in pipeline.needs and pipeline.needs[name].indexed_data]:
            raise UsageError(f"{change}, but {keyed[0]!r} knows prompts by position. Resume with the same dataset.")
        pipeline.warn(f"{change}, so the order of prompts changes.")
    pipeline.batches, pipeline.step, pipeline.progress = core["batches"], core["step"], core["progress"]
    pipeline.cursor.load_state_dict(core["cursor"])
    pipeline.ledger.effects = core["effects"]
    for name in pipeline.plugins:
        _load_plugin(pipeline, name, saved.get(name), decoder)
    for name in (name for name in saved if name not in pipeline.plugins):
        pipeline.warn(_REMOVED.format(name))
    position: dict[str, Any] = core["position"]
    # A batch in use may need a plugin that is gone, and a new or changed one has not seen it.
    same = {n: entry["options"] for n, entry in saved.items()} == {n: _options(pipeline, n) for n in pipeline.plugins}
    return position if same else position | {"block": None}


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
