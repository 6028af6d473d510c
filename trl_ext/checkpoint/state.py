"""Saves and restores trl-ext's own state in a checkpoint, and chooses the checkpoint to resume from.

That state is in the checkpoint's `trl_ext/` folder: the position in the prompts, each plugin's options and state, and
any batch that is still being trained on. The keys of its document are a stored format, and must not change.
"""

import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from safetensors import SafetensorError

from trl_ext.checkpoint import changes, manifest
from trl_ext.checkpoint.serialization import StateDecoder, StateEncoder
from trl_ext.errors import UsageError
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.utils.distributed import Ranks

FORMAT = 3
STATE_FOLDER = "trl_ext"
_PLUGIN_REMOVED = "Plugin {!r} was in the checkpoint but is not in this run, so its state is dropped."

_damaged_checkpoints: set[Path] = set()
"""The checkpoints that failed verification in this process. `save_total_limit` deletes these before any good one."""


# Saving


class RunState(NamedTuple):
    """All that a checkpoint stores of a run, besides what TRL saves."""

    position: dict[str, Any]
    """Where training stands: from `StepRunner.to_state`, or else the state of TRL's loop."""
    core: Mapping[str, Any] = {}
    plugins: Mapping[str, Any] = {}
    """This and `core` are from `Pipeline.to_state`."""


def save_state(checkpoint: Path, pipeline: Pipeline | None, state: RunState) -> None:
    """Write the checkpoint's `trl_ext/` folder, either completely or not at all.

    `pipeline` is None if TRL's loop is running.
    """
    encoder = StateEncoder()
    partial, final = checkpoint / f"{STATE_FOLDER}.partial", checkpoint / STATE_FOLDER
    partial.mkdir(parents=True, exist_ok=True)
    # If this overwrites an older checkpoint, that one must stop counting as complete first.
    (checkpoint / manifest.MANIFEST_NAME).unlink(missing_ok=True)
    shutil.rmtree(final, ignore_errors=True)
    if pipeline is None:
        contents = {"own_loop": encoder.encode(state.position)}
    else:
        contents = _encode_pipeline(pipeline, state, encoder)
    encoder.write({"format": FORMAT} | contents, partial / "state")
    partial.rename(final)


def finalize_checkpoint(folder: Path, limit: int | None, best: str | None) -> None:
    """Mark a checkpoint as complete, and only then delete old ones. Every rank must have written its files by now.

    Args:
        limit: The value of `save_total_limit`.
        best: The best checkpoint so far, which is never deleted.
    """
    manifest.write_manifest(folder)
    _damaged_checkpoints.discard(folder.resolve())
    manifest.rotate_checkpoints(folder, limit, best, _damaged_checkpoints)


def _encode_pipeline(pipeline: Pipeline, state: RunState, encoder: StateEncoder) -> dict[str, Any]:
    plugins = {}
    for name, plugin in pipeline.registry.plugins.items():
        plugins[name] = {"version": plugin.state_version, "options": changes.serialize_options(plugin)}
        if name in state.plugins:
            try:
                plugins[name]["state"] = encoder.encode(state.plugins[name])
            except Exception as error:
                raise pipeline.registry.plugin_error(name, f"state_dict: {type(error).__name__}: {error}") from error
            _warn_of_type_changes(pipeline, name, encoder.type_changes)
    core = {**state.core, "rows": changes.compute_column_digests(pipeline.dataset), "position": state.position}
    return {"core": encoder.encode(core), "plugins": plugins}


def _warn_of_type_changes(pipeline: Pipeline, name: str, type_changes: set[str]) -> None:
    """Warn of each type in a plugin's state that is restored as a plainer type, and then empty the set."""
    for phrase in sorted(type_changes):
        pipeline.registry.runs[name].warn(f"in its saved state, {phrase}. Its load_state_dict must convert that back.")
    type_changes.clear()


# Choosing a checkpoint to resume from


def choose_checkpoint(
    resume_from: str | Path | bool, output_dir: str, ranks: Ranks | None = None, checksum_shard: slice = slice(0)
) -> tuple[Path, list[str]]:
    """Find and verify the checkpoint that `resume_from_checkpoint` refers to.

    Args:
        resume_from: A checkpoint's path, or True for the newest complete checkpoint in `output_dir`.
        ranks: If given, every rank must call this, and the ranks split the checksums between them.
        checksum_shard: Without `ranks`, the files whose checksums are compared, as in `verify_checkpoint`. By default
            there are none, and only sizes are checked.

    Returns:
        The checkpoint, and a sentence about each newer one that failed verification.

    Raises:
        UsageError: There is no complete checkpoint.
    """
    wants_newest = resume_from is True
    folders = manifest.list_checkpoints(Path(output_dir)) if wants_newest else [Path(str(resume_from)).expanduser()]
    folders = ranks.broadcast(folders) if ranks else folders
    rejections: list[str] = []
    for folder in folders:
        problem = _verify_on_all_ranks(folder, ranks) if ranks else _verify_resumable(folder, checksum_shard)
        if problem is None:
            return folder, rejections
        _damaged_checkpoints.add(folder.resolve())
        rejections.append(f"{folder} is not intact: {problem}.")
    location = f" in {output_dir}" if wants_newest else ""
    fix = "Name another checkpoint, or start afresh." if rejections else "Start afresh, without resume_from_checkpoint."
    raise UsageError(" ".join([f"There is no complete checkpoint{location} to resume from.", *rejections[:1], fix]))


def _verify_on_all_ranks(folder: Path, ranks: Ranks) -> str | None:
    """Verify a checkpoint on all ranks together, and return the first problem that any of them finds.

    Ranks that see the same manifest split its files between them. Nodes with disks of their own see different ones.
    """
    manifest_digest = None
    with suppress(OSError):
        manifest_digest = zlib.crc32((folder / manifest.MANIFEST_NAME).read_bytes())
    digests = ranks.gather([manifest_digest])
    checksum_shard = slice(digests[: ranks.index].count(manifest_digest), None, digests.count(manifest_digest))
    with ranks.propagate_errors():
        problem = _verify_resumable(folder, checksum_shard)
    return next(filter(None, ranks.gather([problem])), None)


def _verify_resumable(folder: Path, checksum_shard: slice) -> str | None:
    """Like `verify_checkpoint`, but also check that transformers can resume from `trainer_state.json`."""
    if problem := manifest.verify_checkpoint(folder, checksum_shard):
        return problem
    try:  # where no checksum was compared, a damaged file may still be valid JSON
        state = transformers.TrainerState.load_from_json(folder / "trainer_state.json")
    except (OSError, ValueError, TypeError) as error:
        return f"trainer_state.json is damaged ({error})"
    has_position = isinstance(state.global_step, int) and isinstance(state.epoch, int | float)
    if not has_position or "TrainerControl" not in state.stateful_callbacks:
        return "trainer_state.json is damaged"
    return None


# Loading


def read_global_step(folder: Path) -> int:
    """Return the number of optimiser steps that had been taken when the checkpoint was saved."""
    return int(transformers.TrainerState.load_from_json(folder / "trainer_state.json").global_step)


def load_state(checkpoint: Path, pipeline: Pipeline) -> dict[str, Any] | None:
    """Restore the pipeline and its plugins from a checkpoint.

    Returns:
        The `position` that was given to `save_state`. None if TRL's loop, or stock TRL, saved the checkpoint.
    """
    with _report_errors_as_damage(checkpoint):
        decoder = _open_state(checkpoint)
        if decoder is None or "own_loop" in decoder.document:
            return None
        core, saved_plugins = decoder.decode(decoder.document["core"]), decoder.document["plugins"]
        _check_dataset_unchanged(checkpoint, core, saved_plugins, pipeline)
        pipeline.clock.load_state(core)
        pipeline.prompt_sampler.load_state_dict(core["cursor"])
        pipeline.metrics.effects = core["effects"]
        plugin_changes = _describe_plugin_changes(saved_plugins, pipeline)
        for change in plugin_changes:
            pipeline.warn(change)
        for name in pipeline.registry.plugins:
            if name in saved_plugins:
                _load_plugin(pipeline, name, saved_plugins[name], decoder)
        position: dict[str, Any] = core["position"]
    # If the plugins changed, drop the saved batch. It may need a removed plugin, and a new one has not seen it.
    return position | {"block": None} if plugin_changes else position


def load_trl_loop_position(checkpoint: Path, warn: Callable[[str], None]) -> Any:
    """Return the saved state of TRL's loop, or None if that loop did not save the checkpoint.

    TRL's loop runs no plugins, so `warn` is called for each plugin in the checkpoint.
    """
    with _report_errors_as_damage(checkpoint):
        decoder = _open_state(checkpoint)
        if decoder is None:
            return None
        for name in decoder.document.get("plugins", ()):
            warn(_PLUGIN_REMOVED.format(name))
        return decoder.decode(decoder.document.get("own_loop"))


def read_plugin_states(checkpoint: Path) -> list[Any]:
    """Return the state that each plugin saved, whether or not the plugin is installed."""
    with _report_errors_as_damage(checkpoint):
        decoder = _open_state(checkpoint)
        if decoder is None:
            return []
        return [decoder.decode(saved.get("state")) for saved in decoder.document.get("plugins", {}).values()]


def _open_state(checkpoint: Path) -> StateDecoder | None:
    """Open the checkpoint's `trl_ext/` folder, or return None if it has none."""
    if not (checkpoint / STATE_FOLDER).is_dir():
        return None
    decoder = StateDecoder(checkpoint / STATE_FOLDER / "state")
    if decoder.document["format"] > FORMAT:
        raise UsageError(f"{checkpoint} was written by a newer trl-ext. Upgrade trl-ext to resume from it.")
    return decoder


@contextmanager
def _report_errors_as_damage(checkpoint: Path) -> Iterator[None]:
    """Turn an error in reading the state into a `UsageError`. Without checksums, only reading reveals damage."""
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        folder, cause = checkpoint / STATE_FOLDER, f"{type(error).__name__}: {error}"
        raise UsageError(f"{folder} is damaged ({cause}). Resume from an earlier checkpoint.") from error


def _check_dataset_unchanged(
    checkpoint: Path, core: dict[str, Any], saved_plugins: dict[str, Any], pipeline: Pipeline
) -> None:
    """Warn if the training set has changed since the checkpoint.

    Raises:
        UsageError: The prompts or their answers have changed, and a plugin keeps its state by prompt index.
    """
    saved_size = core["cursor"]["size"]
    if saved_size != (pipeline.dataset_size or 0):
        change = f"The training set had {saved_size} prompts in {checkpoint}, and has {pipeline.dataset_size} now"
        prompts_changed = True
    elif columns := changes.find_changed_columns(core.get("rows", {}), pipeline.dataset):
        change = changes.describe_changed_columns(columns)
        prompts_changed = "prompt" in columns or "answer" in columns
    else:
        return
    needs = pipeline.registry.needs
    indexing_plugins = [name for name in saved_plugins if name in needs and needs[name].indexed_data]
    if indexing_plugins and prompts_changed:
        raise UsageError(
            f"{change}, but {indexing_plugins[0]!r} knows prompts by position. Resume with the same dataset, in the "
            "same order, or start a new run from the checkpoint's model."
        )
    pipeline.warn(f"{change}, so the run will differ from an uninterrupted one.")


def _describe_plugin_changes(saved_plugins: dict[str, Any], pipeline: Pipeline) -> list[str]:
    """Return a sentence for each plugin that was added or removed, and for each option that was changed."""
    plugins = pipeline.registry.plugins
    sentences = [_PLUGIN_REMOVED.format(name) for name in saved_plugins if name not in plugins]
    for name, plugin in plugins.items():
        if name in saved_plugins:
            option_changes = changes.describe_option_changes(saved_plugins[name]["options"], plugin)
            sentences += [f"Plugin {name!r} {change}." for change in option_changes]
        else:
            sentences.append(f"Plugin {name!r} is not in the checkpoint, so it starts afresh.")
    return sentences


def _load_plugin(pipeline: Pipeline, name: str, saved: dict[str, Any], decoder: StateDecoder) -> None:
    plugin = pipeline.registry.plugins[name]
    if saved["version"] > plugin.state_version:
        raise UsageError(f"The checkpoint holds state from a newer version of plugin {name!r}. Upgrade the plugin.")
    if "state" in saved and name in pipeline.plugins_with("load_state_dict"):
        decoder.fallback_module = type(plugin).__module__
        decoder.type_changes.clear()
        state = decoder.decode(saved["state"])
        _warn_of_type_changes(pipeline, name, decoder.type_changes)
        pipeline.registry.call(name, "load_state_dict", lambda _: None, state=state, version=saved["version"])
