"""The self-test: before training, compares each fast path with the plain forward pass on the user's own model.

Gradients are compared on a few short inputs. Log-probs and entropy are also compared on single inputs as long as the
run's longest rollout, which cross the same attention windows and length thresholds as the run will. The whole test
costs about as much as training on one micro-batch of such rollouts.
"""

from collections.abc import Callable, Container, Iterator, Sequence, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trl_ext.backend.facade import Backend
from trl_ext.backend.records import Model
from trl_ext.errors import UsageError
from trl_ext.fast.kv_cache import is_hybrid
from trl_ext.fast.packing import RolloutInput
from trl_ext.fast.paths import FastPaths, why_setup_is_unsupported
from trl_ext.fast.routing import find_packing_problem
from trl_ext.models.forward import ForwardRunner
from trl_ext.models.sampler_self_test import find_sampler_problem
from trl_ext.utils.patching import without_dropout

_TEXTS = (
    "One, two, three, four, five, six, seven, eight, nine and ten are the first ten numbers that a child learns.",
    "A river starts in the hills, gathers the brooks on its way, and ends in the sea many days later.",
    "Bread needs flour, water, salt and time; the baker who hurries gets a brick for all his trouble.",
)
_SCORED_TOKENS = 4
"""The most completion tokens in a test input."""
_MAX_TEST_TOKENS = 32_768
_MAX_MEASURED_PROMPTS = 1000
_DEFAULT_LENGTH = 1024
"""Stands in for the length of a prompt or a completion that cannot be known before training."""
Check = Callable[["Checks"], str | None]


def validate_fast_paths(backend: Backend, forward: ForwardRunner, paths: FastPaths) -> FastPaths:
    """Compare each enabled fast path with the plain forward pass, and disable any that fails on any rank.

    Every rank must call this. A sharded model must have been wrapped by now.

    Returns:
        `paths`, with a reason for each path that was disabled.
    """
    setup = backend.trainer_info.setup
    if why_setup_is_unsupported(setup):
        return paths
    checks_by_path: dict[str, list[Check]] = {
        "dead_rows": [Checks.check_padding],
        "shared_prompt": [Checks.check_padding, Checks.check_packing, Checks.check_shared_prompt],
        "one_pass_head": [Checks.check_logit_transform, Checks.check_head],
        "group_sampler": [Checks.check_padding, Checks.check_packing],
    }
    disabled = dict(paths.disabled)
    policy = backend.policy
    model_context = policy.no_grad_model(reference=False) if setup.is_sharded else _randomize_new_adapter(policy.model)
    with without_dropout(policy.model), model_context as model:
        runner = _CheckRunner(backend, forward, model, setup.is_sharded)
        for name, checks in checks_by_path.items():
            if name in paths and (problem := next(filter(None, map(runner.find_problem, checks)), None)):
                disabled[name] = problem
        if "group_sampler" not in disabled and (problem := find_sampler_problem(backend, forward, runner.find_problem)):
            disabled["group_sampler"] = problem
    return replace(paths, disabled=disabled)


def validate_compiled_layers(backend: Backend, forward: ForwardRunner) -> None:
    """Compare the compiled layers with the plain ones, and switch them off if they fail on any rank.

    Every rank must call this, once `shared_prompt` has passed its own test.
    """
    layers, model = forward.compiled_layers, backend.policy.model
    if layers.is_on:
        with without_dropout(model), _randomize_new_adapter(model):
            runner = _CheckRunner(backend, forward, model, is_sharded=False)
            if problem := runner.find_problem(Checks.check_compiled_layers):
                layers.switch_off(problem)


class _CheckRunner:
    """Runs a check on all ranks together. Each check runs only once, however many fast paths depend on it."""

    def __init__(self, backend: Backend, forward: ForwardRunner, model: Model, is_sharded: bool) -> None:
        self._ranks, self._is_sharded = backend.ranks, is_sharded
        args, length = backend.args, _estimate_longest_rollout(backend)
        is_mixed = args.mixed_precision != "no" or args.tf32  # a launcher may have set mixed precision without `bf16`
        is_float32 = not is_mixed and all(p.dtype == torch.float32 for p in backend.policy.model.parameters())
        # In half precision, rounding may route one token to another expert. A real problem shows on every text.
        texts = _TEXTS[:1] if is_float32 else _TEXTS
        self._checks_by_text = [Checks(backend, forward, model, text, length, is_float32, is_sharded) for text in texts]
        self.find_problem = cache(self._find_problem)

    def _find_problem(self, check: Check) -> str | None:
        """Return None if the check passes on all ranks for some text. Otherwise describe what went wrong."""
        problems = []
        for checks in self._checks_by_text:
            problems = [problem for problem in self._ranks.gather([self._run_on_this_rank(check, checks)]) if problem]
            if not problems:
                return None
        return problems[0]

    def _run_on_this_rank(self, check: Check, checks: "Checks") -> str | None:
        try:
            difference = check(checks)
        except Exception as error:  # an unknown architecture may raise anything
            cause = f"{type(error).__name__}: " + str(error).partition("\n")[0]
            if self._is_sharded and not isinstance(error, NotImplementedError):
                raise UsageError(
                    f"The self-test of the fast paths failed on this model ({cause}). Sharded weights cannot be "
                    "trusted after a failed pass. Set `fast: false`, or switch off shared_prompt and one_pass_head."
                ) from error
            return f"the self-test on this model failed ({cause})"
        return difference and f"in the self-test on this model {difference}"


class Checks:
    """The checks, on inputs that are made from one text.

    Each `check_` method returns a description of what differs, or None. It runs all its passes whatever it finds, so
    that the ranks stay in step.

    Args:
        length: The number of tokens in the long input.
        is_float32: Whether all arithmetic is in float32, which allows tight tolerances.
    """

    def __init__(
        self,
        backend: Backend,
        forward: ForwardRunner,
        model: Model,
        text: str,
        length: int,
        is_float32: bool,
        is_sharded: bool,
    ) -> None:
        self.backend, self._forward, self._policy, self._model = backend, forward, backend.policy, model
        self._length, self._is_float32, self._is_sharded = length, is_float32, is_sharded
        text_ids = tuple(backend.generation.tokenizer(text, add_special_tokens=False)["input_ids"]) or (0,)
        self._ids = ids = text_ids * (max(length, 16) // len(text_ids) + 1)
        self.short_inputs = [  # two that share a prompt, and one with left padding
            RolloutInput(ids[:6], ids[6:10]),
            RolloutInput(ids[:6], ids[12:14]),
            RolloutInput(ids[9:13], ids[13:16], left_pad=2),
        ]
        self.long_input = RolloutInput(ids[: length - _SCORED_TOKENS], ids[length - _SCORED_TOKENS : length])
        self._plain_result = cache(lambda: self._run_short_inputs(()))

    def check_padding(self) -> str | None:
        """Check that the result for an input does not depend on how much padding follows it."""
        middle, differences = self._length // 2, []
        medium_input = RolloutInput(self._ids[:middle], self._ids[middle : middle + _SCORED_TOKENS])
        for item in (self.short_inputs[0], medium_input):
            padded = self.run_no_grad([item], (), width=max(self._length - len(item.prompt_ids), _SCORED_TOKENS))
            differences.append(self.compare(padded, self.run_no_grad([item], ()), "with the length of the batch"))
        return differences[0] or differences[1]

    def check_packing(self) -> str | None:
        """Check that the model can run on a packed sequence as long as a micro-batch."""
        length = min(self._length * self.backend.args.per_device_train_batch_size, _MAX_TEST_TOKENS)
        tolerance = None if is_hybrid(self._policy.model.config) else 1e-4 if self._is_float32 else 0.03
        ids = torch.tensor(self._ids[:8], device=self.backend.device)
        with self._policy.autocast():
            return find_packing_problem(self._model, self._policy.model, ids, length, tolerance)

    def check_shared_prompt(self) -> str | None:
        """Check that packed passes give the same results as padded ones."""
        long_inputs = [self.long_input]
        short = self.compare(self._run_short_inputs(["shared_prompt"]), self._plain_result())
        long = self.compare(self.run_no_grad(long_inputs, ["shared_prompt"]), self.run_no_grad(long_inputs, ()))
        return short or long

    def check_compiled_layers(self) -> str | None:
        """Check that packed passes give the same results with compiled layers, and every gradient of the first layer.

        The compiled layers run as they will in training, so that the run goes on with the very graphs that were tested.
        """
        paths, compiler = ["shared_prompt"], self._forward.compiled_layers.compiler_for(self._model)
        weights = compiler.first_trained_weights()

        def run() -> list[list[Tensor]]:
            return [self._run_short_inputs(paths, weights), self.run_no_grad([self.long_input], paths)]

        expected = run()
        mode = nullcontext() if self._has_dropout() else _training_mode(self._model)
        with mode, compiler.use(always_checkpoint=self.backend.args.activation_checkpointing):
            actual = run()
        if compiler.problem:
            return f"compiling failed ({compiler.problem})"
        return next(filter(None, map(self.compare, actual, expected)), None)

    def _has_dropout(self) -> bool:
        """Return whether the model's results change in training mode."""
        device = self.backend.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device]), _training_mode(self._model):
            in_training = self.run_no_grad(self.short_inputs, ())
        return not torch.equal(in_training[0], self.run_no_grad(self.short_inputs, ())[0])

    def check_logit_transform(self) -> None:
        """Raise `NotImplementedError` unless the model scales and caps its logits as the head's kernel does."""
        self._forward.head.check_logit_transform(self._model, self._ids[:_SCORED_TOKENS])

    def check_head(self) -> str | None:
        """Check that the head's kernel gives the same results as TRL's head."""
        return self.compare(self._run_short_inputs(["one_pass_head"]), self._plain_result())

    def compare(self, actual: list[Tensor], expected: list[Tensor], how: str = "from the plain path's") -> str | None:
        """Compare log-probs, entropy and any gradient, and describe the first that differs. `how` ends that phrase."""
        # In half precision, the order of summation alone causes differences this large.
        tolerances = (1e-4, 1e-4, 1e-3) if self._is_float32 else (0.05, 0.05, 0.3)
        names = ("log-probs", "entropy", "gradient")
        for name, tolerance, a, b in zip(names, tolerances, actual, expected, strict=False):
            # A confident model's log-probs are near 0, but their rounding errors are not. So each counts as at least 1.
            scale = b.norm() if name == "gradient" else b.abs().clamp(min=1).norm()
            if not (a - b).norm() <= tolerance * scale:
                return f"its {name} differed {how}"
        return None

    @torch.no_grad()
    def run_no_grad(
        self, inputs: list[RolloutInput], paths: Container[str], width: int = _SCORED_TOKENS
    ) -> list[Tensor]:
        """Return the log-probs and the entropy from a pass with these fast paths."""
        logps, entropy, _ = self._forward.run(self._model, inputs, width, paths)
        return [logps[:, :_SCORED_TOKENS], entropy[:, :_SCORED_TOKENS]]

    def _run_short_inputs(self, paths: Container[str], weights: Sequence[Tensor] = ()) -> list[Tensor]:
        """Return the log-probs, the entropy and a gradient from a pass on the short inputs.

        The gradient is by default that of the first trainable weight, so it has come back through every later layer.
        """
        if self._is_sharded:  # no gradient, since FSDP and DeepSpeed would add it to that of the first step
            return self.run_no_grad(self.short_inputs, paths)
        logps, entropy, _ = self._forward.run(self._model, self.short_inputs, _SCORED_TOKENS, paths)
        # The decoder's weights come first, since a vision tower's get no gradient from text.
        all_weights = (*self._model.get_decoder().parameters(), *self._model.parameters())
        weights = weights or [next(weight for weight in all_weights if weight.requires_grad)]
        upstream = torch.arange(logps.numel(), device=logps.device).view_as(logps).cos()
        # In evaluation mode, the plain layers ignore gradient checkpointing. The compiled ones are never reentrant.
        gradients = torch.autograd.grad(logps, weights, upstream)
        return [logps.detach(), entropy.detach(), torch.cat([gradient.flatten() for gradient in gradients]).float()]


def _estimate_longest_rollout(backend: Backend) -> int:
    """Estimate the most tokens in a prompt and its completion in this run, limited to the model's context."""
    length = _estimate_longest_prompt(backend) + (backend.args.max_completion_length or _DEFAULT_LENGTH)
    context = getattr(backend.policy.model.config.get_text_config(), "max_position_embeddings", None) or 0
    # On a GPU, indexing past a table of position embeddings ends the process. RoBERTa's positions start at 2.
    if context > 0:
        length = min(length, context - 2 - (backend.args.pad_to_multiple_of or 0))
    return max(min(length, _MAX_TEST_TOKENS), 2 * _SCORED_TOKENS)


def _estimate_longest_prompt(backend: Backend) -> int:
    """Estimate the longest prompt's tokens, from prompts at even intervals in the dataset.

    Half as much again is added, for the chat template and for the prompts that were not measured.
    """
    dataset = backend.trainer_info.train_dataset
    if not isinstance(dataset, Sized):  # reading a stream could use it up
        return _DEFAULT_LENGTH
    indices = range(0, len(dataset), len(dataset) // _MAX_MEASURED_PROMPTS + 1)
    longest = max((str(backend.trainer_info.train_dataset[i].get("prompt", "")) for i in indices), key=len, default="")
    return len(backend.generation.tokenizer(longest, add_special_tokens=False, verbose=False)["input_ids"]) * 3 // 2


@contextmanager
def _randomize_new_adapter(model: Any) -> Iterator[Model]:
    """Give all-zero LoRA weights random values during the block. Zeros would hide a fast path that ignores LoRA."""
    zeros = {p: p.data for name, p in model.named_parameters() if "lora_" in name and p.requires_grad and not p.any()}
    generator = torch.Generator().manual_seed(0)
    for parameter, data in zeros.items():
        parameter.data = (0.02 * torch.randn(data.shape, generator=generator)).to(data)
    try:
        yield model
    finally:
        for parameter, data in zeros.items():
            parameter.data = data


@contextmanager
def _training_mode(model: Any) -> Iterator[None]:
    """Within `without_dropout`, put the model's modules back in training mode during the block."""
    with without_dropout(model):  # restores the modes afterwards
        model.train()
        yield
