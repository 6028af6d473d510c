"""The `trl_ext/` folder of a checkpoint: the prompt cursor, plugin state, and any batch that is still in use.

Saves checkpoints whole, and finds the last whole one.
"""

import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError

from trl_ext.checkpoint import changes, manifest
from trl_ext.checkpoint.serialization import StateDecoder, StateEncoder
from trl_ext.errors import UsageError
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.utils.distributed import Ranks

FORMAT = 3
STATE_FOLDER = "trl_ext"
_REMOVED = "Plugin {!r} was in the checkpoint but is not in this run, so its state is dropped."


def save_state(checkpoint: Path, pipeline: Pipeline | None, position: dict[str, Any]) -> None:
    """Write the folder whole or not at all. Without a pipeline, `position` is that of TRL's own loop."""
    encoder = StateEncoder()
    partial, final = checkpoint / f"{STATE_FOLDER}.partial", checkpoint / STATE_FOLDER
    partial.mkdir(parents=True, exist_ok=True)
    (checkpoint / manifest.MANIFEST_NAME).unlink(
        missing_ok=True
    )  # from here on, what was there before is no longer whole
    shutil.rmtree(final, ignore_errors=True)
    parts = {"own_loop": encoder.encode(position)} if pipeline is None else _parts(pipeline, position, encoder)
    encoder.write({"format": FORMAT} | parts, partial / "state")
    partial.rename(final)


def _parts(pipeline: Pipeline, position: dict[str, Any], encoder: StateEncoder) -> dict[str, Any]:
    plugins = {}
    for name, plugin in pipeline.registry.plugins.items():
        plugins[name] = {"version": plugin.state_version, "options": changes.serialize_options(plugin)}
        if name in pipeline.plugins_with("state_dict"):
            plugins[name]["state"] = pipeline.registry.call(name, "state_dict", encoder.encode)
            _warn_of_types(pipeline, name, encoder.type_changes)
    core = {
        **pipeline.clock.to_state(),
        "cursor": pipeline.prompt_sampler.state_dict(),
        "rows": changes.compute_column_digests(pipeline.dataset),
        "effects": pipeline.metrics.effects,
        "position": position,
    }
    return {"core": encoder.encode(core), "plugins": plugins}


def _warn_of_types(pipeline: Pipeline, name: str, simplified: set[str]) -> None:
    for phrase in sorted(simplified):
        pipeline.registry.runs[name].warn(f"in its saved state, {phrase}. Its load_state_dict must convert that back.")
    simplified.clear()


@contextmanager
def _reading(checkpoint: Path) -> Iterator[None]:
    """Report an error in reading as damage. In a checkpoint without checksums, only reading shows it."""
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise UsageError(
            f"{checkpoint / STATE_FOLDER} is damaged ({cause}). Resume from an earlier checkpoint."
        ) from error


def _open(checkpoint: Path) -> StateDecoder | None:
    if not (checkpoint / STATE_FOLDER).is_dir():
        return None
    decoder = StateDecoder(checkpoint / STATE_FOLDER / "state")
    if decoder.document["format"] > FORMAT:
        raise UsageError(f"{checkpoint} was written by a newer trl-ext. Upgrade trl-ext to resume from it.")
    return decoder


def load_trl_loop_position(checkpoint: Path, warn: Callable[[str], None]) -> Any:
    """The position of TRL's own loop, if that is what saved the checkpoint."""
    with _reading(checkpoint):
        decoder = _open(checkpoint)
        if decoder is None:
            return None
        for name in decoder.document.get("plugins", ()):
            warn(_REMOVED.format(name))
        return decoder.decode(decoder.document.get("own_loop"))


def read_plugin_states(checkpoint: Path) -> list[Any]:
    """What each plugin saved, whether or not it is installed."""
    with _reading(checkpoint):
        decoder = _open(checkpoint)
        if decoder is None:
            return []
        return [decoder.decode(saved.get("state")) for saved in decoder.document.get("plugins", {}).values()]


def load_state(checkpoint: Path, pipeline: Pipeline) -> dict[str, Any] | None:
    """Restore the pipeline and its plugins, and return the `position` that was saved. None if no pipeline saved it."""
    with _reading(checkpoint):
        decoder = _open(checkpoint)
        if decoder is None or "own_loop" in decoder.document:
            return None
        core, saved = decoder.decode(decoder.document["core"]), decoder.document["plugins"]
        _check_rows(checkpoint, core, saved, pipeline)
        pipeline.clock.load_state(core)
        pipeline.prompt_sampler.load_state_dict(core["cursor"])
        pipeline.metrics.effects = core["effects"]
        unchanged = _report_changes(saved, pipeline)
        for name in pipeline.registry.plugins:
            if name in saved:
                _load_plugin(pipeline, name, saved[name], decoder)
        position: dict[str, Any] = core["position"]
    # A batch in use may need a plugin that is gone, and a new or changed one has not seen it.
    return position if unchanged else position | {"block": None}


def _check_rows(checkpoint: Path, core: dict[str, Any], saved: dict[str, Any], pipeline: Pipeline) -> None:
    """Refuse other problems than those by whose positions a plugin has kept its state. Warn of any other change."""
    if core["cursor"]["size"] != (pipeline.dataset_size or 0):
        change = f"The training set had {core['cursor']['size']} prompts in {checkpoint}, and has {pipeline.dataset_size} now"
        other_problems = True
    elif columns := changes.find_changed_columns(core.get("rows", {}), pipeline.dataset):
        change = changes.describe_changed_columns(columns)
        other_problems = "prompt" in columns or "answer" in columns
    else:
        return
    keyed = [name for name in saved if name in pipeline.registry.needs and pipeline.registry.needs[name].indexed_data]
    if keyed and other_problems:
        raise UsageError(
            f"{change}, but {keyed[0]!r} knows prompts by position. Resume with the same dataset, in the same order, "
            "or start a new run from the checkpoint's model."
        )
    pipeline.warn(f"{change}, so the run does not go on as it would have.")


def _report_changes(saved: dict[str, Any], pipeline: Pipeline) -> bool:
    """Warn of each plugin that was added, removed or reconfigured. True if there is none."""
    lines = [_REMOVED.format(name) for name in saved if name not in pipeline.registry.plugins]
    for name, plugin in pipeline.registry.plugins.items():
        if name in saved:
            lines += [
                f"Plugin {name!r} {change}."
                for change in changes.describe_option_changes(saved[name]["options"], plugin)
            ]
        else:
            lines.append(f"Plugin {name!r} is not in the checkpoint, so it starts afresh.")
    for line in lines:
        pipeline.warn(line)
    return not lines


def _load_plugin(pipeline: Pipeline, name: str, saved: dict[str, Any], decoder: StateDecoder) -> None:
    if saved["version"] > pipeline.registry.plugins[name].state_version:
        raise UsageError(f"The checkpoint holds state from a newer version of plugin {name!r}. Upgrade the plugin.")
    if "state" in saved and name in pipeline.plugins_with("load_state_dict"):
        decoder.fallback_module = type(pipeline.registry.plugins[name]).__module__
        decoder.type_changes.clear()
        state = decoder.decode(saved["state"])
        _warn_of_types(pipeline, name, decoder.type_changes)
        pipeline.registry.call(name, "load_state_dict", lambda _: None, state=state, version=saved["version"])


_passed_over: set[Path] = set()
"""Checkpoints that this process found not to be whole. None may take a good one's place under `save_total_limit`."""


def choose_checkpoint(
    wanted: str | Path | bool, output_dir: str, ranks: Ranks | None = None, checksum_shard: slice = slice(0)
) -> tuple[Path, list[str]]:
    """The checkpoint that `resume_from_checkpoint` means, and a line for each newer one that is passed over.

    The `ranks` that are about to resume share the checksums out. Without them, only a `share` of those is compared.
    """
    folders = manifest.list_checkpoints(Path(output_dir)) if wanted is True else [Path(str(wanted)).expanduser()]
    folders = ranks.broadcast(folders) if ranks else folders
    skipped: list[str] = []
    for folder in folders:
        fault = _fault_on_any_rank(folder, ranks) if ranks else _fault(folder, checksum_shard)
        if fault is None:
            return folder, skipped
        _passed_over.add(folder.resolve())
        skipped.append(f"{folder} is not whole: {fault}.")
    cure = "Name another, or start afresh." if skipped else "Start afresh, without resume_from_checkpoint."
    where = f" in {output_dir}" if wanted is True else ""
    raise UsageError(" ".join([f"There is no whole checkpoint{where} to resume from.", *skipped[:1], cure]))


def _fault_on_any_rank(folder: Path, ranks: Ranks) -> str | None:
    """Ranks that see the same manifest share its files out. Nodes with disks of their own each have another."""
    listing = None
    with suppress(OSError):
        listing = zlib.crc32((folder / manifest.MANIFEST_NAME).read_bytes())
    listings = ranks.gather([listing])
    share = slice(listings[: ranks.index].count(listing), None, listings.count(listing))
    with ranks.propagate_errors():
        fault = _fault(folder, share)
    return next(filter(None, ranks.gather([fault])), None)


def _fault(folder: Path, share: slice) -> str | None:
    if fault := manifest.verify_checkpoint(folder, share):
        return fault
    try:  # without a checksum, a changed byte may have left it valid JSON
        state = transformers.TrainerState.load_from_json(folder / "trainer_state.json")
    except (OSError, ValueError, TypeError) as error:
        return f"trainer_state.json is damaged ({error})"
    numbers = isinstance(state.global_step, int) and isinstance(state.epoch, int | float)
    if not numbers or "TrainerControl" not in state.stateful_callbacks:
        return "trainer_state.json is damaged"
    return None


def read_global_step(folder: Path) -> int:
    """The optimiser steps that had been taken when this checkpoint was saved."""
    return int(transformers.TrainerState.load_from_json(folder / "trainer_state.json").global_step)


def finalize_checkpoint(folder: Path, limit: int | None, best: str | None) -> None:
    """Mark a checkpoint that every rank has written as whole, and only then delete those beyond `limit`."""
    manifest.write_manifest(folder)
    _passed_over.discard(folder.resolve())
    manifest.rotate_checkpoints(folder, limit, best, _passed_over)
