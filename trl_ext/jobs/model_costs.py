"""What each of a plugin's other models costs, in words, for `trl-ext check`."""

import copy
from typing import Any

import torch
import transformers

from trl_ext.api.plugin_models import AuxiliaryModel, Frozen, MovingAverage
from trl_ext.jobs import model_checks
from trl_ext.jobs.job import Job
from trl_ext.preflight.teachers import TeacherInfo


def _describe_auxiliary_models(job: Job) -> list[str]:
    """One for each model of each plugin. A frozen model that several name is paid for once."""
    result: list[str] = []
    owners: dict[Frozen, str] = {}
    for plugin, needs in job.pipeline.registry.needs.items():
        for name, model in (needs.models or {}).items():
            owner = owners.setdefault(model, f"{plugin}'s {name}") if isinstance(model, Frozen) else None
            is_shared = owner not in (None, f"{plugin}'s {name}")
            result.append(
                f"{plugin}'s {name}: {f'the same as {owner}' if is_shared else _describe_model_cost(model, job)}"
            )
    return result


def _describe_model_cost(model: AuxiliaryModel, job: Job) -> str:
    is_adapted = model_checks.trains_adapter(job.model_args)
    weights = "the adapter" if is_adapted else f"the policy{_describe_size(job.policy and job.policy.config)}"
    if isinstance(model, MovingAverage):
        return f"a moving average, which is a float32 copy of {weights}, in memory and in each checkpoint"
    if not isinstance(model, Frozen):
        return f"a snapshot, which is a copy of {weights}, in memory and in each checkpoint"
    if model.source is None:
        memory = "no second model under LoRA" if is_adapted else f"a copy of {weights}"
        return f"the reference model, which takes {memory}"
    found = job.teachers.get(model.source, TeacherInfo())
    if model.is_served:
        limit = f", for rows of fewer than {found.context:,} tokens" if found.context else ""
        return f"the server at {model.source}, which takes no memory here{limit}"
    return f"{model.source}{_describe_size(found.config)}, frozen, in memory beside the policy"


def _describe_size(config: Any) -> str:
    """The size of the model with this configuration, if that can be told."""
    architecture = getattr(transformers, (getattr(config, "architectures", None) or [""])[0], None)
    if architecture is None:
        return ""
    with torch.device("meta"):
        count = architecture(copy.deepcopy(config)).num_parameters()
    return f" ({count:,} parameters, {2 * count / 1e9:.3g} GB in 16 bits)"
