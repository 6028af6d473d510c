"""One tiny model's update and samples with the default fast paths, beside stock TRL's and a plain forward pass."""

import io
from contextlib import redirect_stdout
from dataclasses import dataclass

import torch
import transformers
import trl

from benchmarks.reliability.sweep.models import THRESHOLD, build, settings_of, with_full_attention
from trl_ext.fast.paths import FAST_PATH_NAMES
from trl_ext.fast.sampler import Sampler
from trl_ext.fast.sampling_settings import SamplingSettings
from trl_ext.testing import make_trainer, relative_error, tiny_tokenizer, weight_update
from trl_ext.trainer import get_session

TOLERANCE = 1e-4
# Prompts and rows end on either side of the thresholds. The longest rows are flat, so dead_rows shortens the passes.
ROLLOUTS = {
    "One?": ["y", "no", "yes, it is so", "n"],
    "Is two the next?": ["not at all, as far as I can tell you", "no", "never in a thousand years or more", "nix"],
    "Is two next, or three?": ["yy", "negative, I think", "y, and after it three", "no"],
    "Then, four?": ["nay", "yes indeed, it is", "yes indeed", "yes, I say"],
}
_LATE = 48
"""A length that only the flat group passes."""
_FACTORS = {"short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 4.0, 8.0]}
_SCALINGS = {
    "linear": {},
    "dynamic": {},
    "yarn": {"original_max_position_embeddings": THRESHOLD},
    "llama3": {"original_max_position_embeddings": THRESHOLD, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "longrope": {"original_max_position_embeddings": _LATE} | _FACTORS,
}


@dataclass
class Outcome:
    obstacle: str | None = None
    """Why there is nothing to compare: "not built: ..." or "stock TRL: ..."."""
    fault: str | None = None
    paths: tuple[str, ...] = ()
    update_error: float = 0.0
    sampler_error: float = 0.0
    fp32_error: float | None = None
    """Set if stock TRL's own rounding in fp32 exceeds the tolerance. `update_error` is then that in float64."""


def variants(architecture):
    """The config's settings and the trainer's, by name."""
    settings = settings_of(architecture)
    found = {"default": (settings, {})}
    plain, default = with_full_attention(settings), transformers.AutoConfig.for_model(architecture).get_text_config()
    if plain != settings or getattr(default, "router_aux_loss_coef", 0):
        found["full attention, no router loss"] = (plain, {"router_aux_loss_coef": 0.0})
    if architecture == "reformer":  # it trains only on whole chunks
        found = {"default": (settings, {"pad_to_multiple_of": THRESHOLD})}
    if architecture in ("llama", "gemma3_text", "phimoe"):
        for kind in _SCALINGS:
            found[f"{kind} rope"] = (_scaled(plain, kind), {"router_aux_loss_coef": 0.0})
    return found


def _scaled(settings, kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0} | _SCALINGS[kind]
    if "router_jitter_noise" in settings:  # Phi-MoE's own factors on the cosines
        rope |= {"short_mscale": 1.0, "long_mscale": 1.3, "original_max_position_embeddings": _LATE}
    if "full_attention" in settings["rope_parameters"]:
        rope = settings["rope_parameters"] | {"full_attention": rope}
    return settings | {"rope_parameters": rope, "max_position_embeddings": _LATE if kind == "dynamic" else 192}


def compare(architecture, only=None):
    """An outcome for each variant, or for the only one that is named."""
    try:
        found = variants(architecture)
    except Exception as error:
        return {"default": Outcome(f"not built: {_line(error)}")}
    if only:
        found = {only: found[only]}
    with redirect_stdout(io.StringIO()):
        return {name: _compare(architecture, *variant) for name, variant in found.items()}


def _compare(architecture, settings, training):
    try:
        model = build(architecture, settings)
    except Exception as error:
        return Outcome(f"not built: {_line(error)}")
    try:
        expected = weight_update(_trainer(model, ROLLOUTS, trainer_class=trl.GRPOTrainer, **training))
    except Exception as error:
        return Outcome(f"stock TRL: {_line(error)}")
    if not 0 < expected.norm() < torch.inf:
        return Outcome(f"stock TRL: its update has a norm of {expected.norm()}")
    try:
        trainer = _trainer(build(architecture, settings), ROLLOUTS, **training)
        outcome = Outcome(update_error=relative_error(weight_update(trainer), expected))
        if outcome.update_error >= TOLERANCE:
            exact, ours = (
                weight_update(
                    _trainer(build(architecture, settings).double(), ROLLOUTS, trainer_class=kind, **training)
                )
                for kind in (trl.GRPOTrainer, None)
            )
            if relative_error(expected, exact) > outcome.update_error:
                outcome = Outcome(update_error=relative_error(ours, exact), fp32_error=outcome.update_error)
        # Dictated completions switch the sampler off, so a second trainer says whether it would be on.
        trainer = _trainer(build(architecture, settings), None, **training)
        get_session(trainer).choose_fast_paths()
        outcome.paths = tuple(name for name in FAST_PATH_NAMES if name in trainer.fast_paths)
        if "group_sampler" in outcome.paths:
            outcome.sampler_error = _sampler_error(trainer.model.eval())
    except Exception as error:
        return Outcome(fault=_line(error))
    if not (outcome.update_error < TOLERANCE and outcome.sampler_error < TOLERANCE):
        outcome.fault = f"the update differs by {outcome.update_error:.1e}, the sampler by {outcome.sampler_error:.1e}"
    return outcome


def _trainer(model, script, **settings):
    settings |= {"gradient_accumulation_steps": 2, "max_completion_length": 40, "temperature": 0.8}
    return make_trainer(list(ROLLOUTS), script, model=model, **settings)


@torch.no_grad()
def _sampler_error(model):
    """The recorded log-probs, against a plain forward pass over each row alone."""
    prompts = [tuple(ids) for ids in tiny_tokenizer()(list(ROLLOUTS) * 2)["input_ids"]]
    recorded, expected = [], []
    samples = Sampler(model).sample(prompts, SamplingSettings(32, frozenset(range(1, 128, 40))), key=0)
    for prompt, (ids, record) in zip(prompts, samples, strict=True):
        logits = model(input_ids=torch.tensor([prompt + ids]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        recorded += record.logps
        expected += logits.log_softmax(dim=1)[range(len(ids)), ids].tolist()
    return relative_error(torch.tensor(recorded), torch.tensor(expected))


def _line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
