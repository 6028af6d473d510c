"""Both paths of each kernel against float64 formulas: Triton on a GPU if there is one, else in its interpreter."""

import math
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from peft import LoraConfig

from tests.helpers import comparison_cases
from trl_ext import kernels
from trl_ext.kernels import dispatch, divergence, head
from trl_ext.kernels.head import LogitTransform
from trl_ext.testing import make_trainer, relative_error, weight_update

pytestmark = pytest.mark.self_test

triton_ops = pytest.importorskip("trl_ext.kernels.triton_ops", reason="needs Triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def loops_in_an_old_interpreter(monkeypatch):
    """Triton 3.6's interpreter takes a loop's bound from an array of one element, which newer NumPy refuses."""
    if DEVICE == "cuda" or not version("triton").startswith("3.6."):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_index)


@pytest.fixture(params=["torch", "triton"])
def ops(request, monkeypatch):
    monkeypatch.setenv("TRL_EXT_KERNELS", "torch")
    return kernels if request.param == "torch" else triton_ops


@pytest.fixture
def trainable_head(ops, monkeypatch):
    """By either path. `kernels.one_pass_head` then takes the same one."""
    if ops is triton_ops:
        monkeypatch.setattr(head, "trainable_head", triton_ops.trainable_head)
    return head.trainable_head


@pytest.fixture
def tiles_of(monkeypatch):
    return lambda *shape: monkeypatch.setattr(head, "TILES", dict.fromkeys(head.TILES, shape))


def random(*shape, dtype=torch.float32, seed=0):
    """Never contiguous, if it has two dimensions."""
    values = torch.randn(*reversed(shape), 2, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)
    return values[..., 0].permute(*reversed(range(len(shape))))


def row_mean(values, mask):
    return torch.stack([row[keep].sum() / max(int(keep.sum()), 1) for row, keep in zip(values, mask, strict=True)])


def covariance(x, y, mask):
    return torch.zeros_like(x).masked_scatter(mask, (x[mask] - x[mask].mean()) * (y[mask] - y[mask].mean()))


def weighted_sum(values, weights, mask):
    return (values[mask] * weights.detach().expand_as(mask)[mask]).sum()


def surrogate(log_ratio, advantages, weights, mask, lower=0.0, upper=math.inf):
    ratio, advantages = log_ratio[mask].exp(), advantages.detach().expand_as(mask)[mask]
    losses = -torch.minimum(ratio * advantages, ratio.clamp(lower, upper) * advantages)
    return (losses * weights.detach().expand_as(mask)[mask]).sum()


def log_softmax_head(hidden, weight, targets, bias, curve):
    output = hidden @ weight.T + (0 if bias is None else bias)
    logps = (curve.scale * (curve.cap * (output / curve.cap).tanh() if curve.cap else output)).log_softmax(dim=1)
    return logps[torch.arange(len(targets)), targets], -(logps.exp() * logps).sum(dim=1).detach()


def frozen_head(hidden, weight, targets, bias=None, temperature=1.0):
    bias = None if bias is None else bias.detach()
    return log_softmax_head(hidden, weight.detach(), targets, bias, LogitTransform(1 / temperature))


def assert_agrees(kernel, formula, *arguments, tolerance=2e-5, gradient_tolerance=None):
    """In the outputs, and in the gradient of every argument for which the formula has one."""

    def run(function, dtype):
        floats = [isinstance(a, torch.Tensor) and a.is_floating_point() for a in arguments]
        inputs = [
            a.detach().to(dtype or a.dtype).requires_grad_() if f else a for a, f in zip(arguments, floats, strict=True)
        ]
        outputs = function(*inputs)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
        (outputs[0] * random(*outputs[0].shape or (1,), seed=9)).sum().backward()
        return outputs, [a.grad for a, f in zip(inputs, floats, strict=True) if f]

    (outputs, gradients), (wanted, wanted_gradients) = run(kernel, None), run(formula, torch.float64)
    assert [g is None for g in gradients] == [g is None for g in wanted_gradients]
    pairs = [(a, b, tolerance) for a, b in zip(outputs, wanted, strict=True)]
    pairs += [
        (a, b, gradient_tolerance or tolerance)
        for a, b in zip(gradients, wanted_gradients, strict=True)
        if b is not None
    ]
    for actual, expected, limit in pairs:
        assert (actual.double() - expected).norm() <= limit * expected.norm()


@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (5, 1031)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_token_kernels(ops, shape, dtype):
    mask = random(*shape, seed=1) > -0.5
    mask[0, 0], mask[1:2] = True, False  # a row without tokens
    x, y = (random(*shape, dtype=dtype, seed=seed) + 0.3 for seed in (2, 3))
    x[~mask], y[~mask] = math.nan, math.inf
    column = random(shape[0], 1, dtype=dtype, seed=4)
    limits = {
        "gradient_tolerance": 2**-8 if dtype == torch.bfloat16 else None
    }  # a gradient is rounded to its input's type
    assert_agrees(ops.masked_row_mean, row_mean, x, mask, **limits)
    assert_agrees(ops.token_covariance, covariance, x, y, mask, **limits)
    for weights in (y.abs(), column.abs()):
        assert_agrees(ops.weighted_sum, weighted_sum, x, weights, mask, **limits)
    for advantages, bounds in ((y, (0.8, 1.28)), (column, (0.8, 1.28)), (y, ())):
        assert_agrees(ops.clipped_surrogate, surrogate, x / 2, advantages, y.abs(), mask, *bounds, **limits)


def test_a_huge_ratio_that_is_clipped_has_no_gradient(ops):
    log_ratio = torch.tensor([[200.0, 200.0, -200.0]], device=DEVICE, requires_grad=True)
    advantages, ones = torch.tensor([[1.0, 0.0, -1.0]], device=DEVICE), torch.ones(1, 3, device=DEVICE)
    loss = ops.clipped_surrogate(log_ratio, advantages, ones, ones.bool(), 0.5, 2.0)
    loss.backward()
    assert (loss.item(), log_ratio.grad.tolist()) == (pytest.approx(-1.5), [[0, 0, 0]])


@pytest.mark.parametrize(("tokens", "vocabulary", "tiles"), [(1, 2, (4, 8)), (7, 301, (3, 64)), (2, 49_153, None)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.usefixtures("trainable_head")
def test_the_head(tiles_of, tokens, vocabulary, tiles, dtype):
    if tiles:
        tiles_of(*tiles)
    hidden, weight = random(tokens, 19, dtype=dtype), random(vocabulary, 19, dtype=dtype, seed=1) / 3
    targets = (torch.arange(tokens, device=DEVICE) * 64 - 1) % vocabulary  # the last column, and tiles' edges
    tolerance = 2e-5 if dtype == torch.float32 else 2**-6  # bf16 logits, as in any bf16 head
    for more in ((), (random(vocabulary, dtype=dtype, seed=2), 0.6)):
        assert_agrees(kernels.one_pass_head, frozen_head, hidden, weight, targets, *more, tolerance=tolerance)


def small_head(dtype=torch.float32, weight_dtype=None):
    """Eleven tokens, of which four keep their terms in float32, and eight in bf16. Some have the same target."""
    weight, bias = (random(*shape, dtype=weight_dtype or dtype, seed=1) for shape in ((70, 4), (70,)))
    return random(11, 4, dtype=dtype), weight, (torch.arange(11, device=DEVICE) % 7 * 32 - 1) % 70, bias


@pytest.mark.parametrize("curve", [LogitTransform(1.0), LogitTransform(1.3, cap=2.0)], ids=["plain", "capped"])
@pytest.mark.parametrize(
    "dtypes", [[torch.float32], [torch.bfloat16], [torch.bfloat16, torch.float32]], ids=["fp32", "bf16", "mixed"]
)
def test_a_trained_head(trainable_head, tiles_of, curve, dtypes):
    tiles_of(3, 32)
    tolerance = 2e-5 if dtypes[0] == torch.float32 else 2**-6
    assert_agrees(trainable_head, log_softmax_head, *small_head(*dtypes), curve, tolerance=tolerance)


@pytest.mark.parametrize("trained", ["hidden", "weight", "bias"])
def test_any_part_of_a_capped_head_can_be_trained_alone(trainable_head, tiles_of, trained):
    def with_the_rest_frozen(function):
        def call(hidden, weight, targets, bias):
            parts = {"hidden": hidden, "weight": weight, "bias": bias}
            hidden, weight, bias = (part if name == trained else part.detach() for name, part in parts.items())
            return function(hidden, weight, targets, bias, LogitTransform(0.7, cap=1.5))

        return call

    tiles_of(8, 64)
    assert_agrees(with_the_rest_frozen(trainable_head), with_the_rest_frozen(log_softmax_head), *small_head())


def test_a_cap_holds_for_outputs_far_beyond_it(trainable_head):
    hidden, weight, targets, bias = small_head()
    bias[:2] = torch.tensor([1e6, -1e6])
    assert_agrees(trainable_head, log_softmax_head, hidden, weight, targets, bias, LogitTransform(1.0, cap=3.0))


def test_the_head_keeps_the_gradient_of_a_token_that_is_all_but_certain(trainable_head):
    weight = random(50, 16, seed=1)
    targets = torch.tensor([0, 2], device=DEVICE)
    hidden = 2.5 * weight[targets]
    assert (frozen_head(hidden.double(), weight.double(), targets)[0] > -1e-5).all()
    assert_agrees(trainable_head, log_softmax_head, hidden, weight, targets, None, LogitTransform(1.0), tolerance=1e-4)


@pytest.fixture
def comparing_twins(monkeypatch):
    for name in ("head_divergence", "head_top_k"):
        monkeypatch.setattr(divergence, name, getattr(triton_ops, name))


@pytest.mark.parametrize("kind", comparison_cases.KINDS)
@pytest.mark.usefixtures("comparing_twins")
def test_a_comparison_of_two_heads(kind, monkeypatch):
    comparison_cases.cut_finely(monkeypatch)
    sides = comparison_cases.heads(tokens=5, soft_caps=(None, 3.0) if "capped" in kind else (2.0, None))
    comparison_cases.assert_agrees(kind, *(comparison_cases.cast(side, torch.float32) for side in sides))


@pytest.mark.parametrize("kind", ["mixed", "other's top"])
@pytest.mark.usefixtures("comparing_twins")
def test_a_comparison_in_bf16_over_several_blocks(kind):
    own, other = comparison_cases.heads(tokens=2, rows=(1031, 1040))
    comparison_cases.assert_agrees(kind, comparison_cases.cast(own, torch.bfloat16), other, tolerance=2**-6)


@pytest.mark.parametrize("kind", ["forward", "reverse", "mixed"])
@pytest.mark.usefixtures("comparing_twins")
def test_a_divergence_of_equal_models_and_of_extreme_logits(kind):
    comparison_cases.assert_equal_models_give_zero(kind)
    comparison_cases.assert_extreme_logits_are_harmless(kind)


def test_offsets_beyond_32_bits():
    storage = torch.empty(2**31 + 8, dtype=torch.bfloat16, device=DEVICE)
    values = storage.as_strided((3, 5), (2**30, 1)).copy_(random(3, 5))
    for x in (values, values.T):
        mask = torch.ones(x.shape, dtype=torch.bool, device=DEVICE)
        torch.testing.assert_close(triton_ops.masked_row_mean(x, mask), x.float().mean(dim=1))
    mask, expected = torch.ones(3, 5, dtype=torch.bool, device=DEVICE), values.float()
    torch.testing.assert_close(
        triton_ops.token_covariance(values, expected, mask), covariance(expected, expected, mask)
    )
    torch.testing.assert_close(
        triton_ops.clipped_surrogate(values, expected, expected, mask), surrogate(*[expected] * 3, mask)
    )


def test_every_kernel_compiles_for_sm_80_and_sm_90(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"} | {"TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).parents[1] / "helpers" / "compile_ahead.py"
    output = subprocess.run(
        [sys.executable, script], env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    names = [name for name in vars(triton_ops) if name.endswith("_kernel")]
    assert {tuple(line.split()[:2]) for line in output.splitlines()} == {(n, a) for n in names for a in ("80", "90")}


@pytest.fixture
def forced(monkeypatch):
    monkeypatch.setenv("TRL_EXT_KERNELS", "triton")
    monkeypatch.setattr(dispatch, "_chosen", {})


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(
    "fault", [lambda v, m: 1 / 0, lambda v, m: v.mean(1), lambda v, m: row_mean(v, m).detach() + 0 * v.sum()]
)
def test_a_kernel_that_fails_its_self_check_gives_way_to_torch(monkeypatch, fault):
    monkeypatch.setattr(triton_ops, "masked_row_mean", fault)
    values, mask = random(2, 3), random(2, 3, seed=1) > 0
    with pytest.warns(RuntimeWarning, match="masked_row_mean failed its self-check"), torch.inference_mode():
        torch.testing.assert_close(kernels.masked_row_mean(values, mask), row_mean(values, mask))


@pytest.mark.usefixtures("forced")
def test_a_compiled_kernel_is_never_given_a_tensor_on_the_cpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert kernels.masked_row_mean(torch.ones(1, 3), torch.ones(1, 3, dtype=torch.bool)).tolist() == [1]
    assert not dispatch._chosen


@pytest.mark.usefixtures("forced")
def test_the_self_check_covers_the_gradient_of_a_trained_head(monkeypatch):
    def faulty(hidden, weight, *rest):
        return head.trainable_head.__wrapped__(hidden, 2 * weight - weight.detach(), *rest)

    monkeypatch.setattr(triton_ops, "trainable_head", faulty)
    with pytest.warns(RuntimeWarning, match="trainable_head failed its self-check.*its result differs"):
        kernels.one_pass_head(*small_head())


@pytest.mark.usefixtures("forced")
@pytest.mark.filterwarnings("error:The Triton kernel")
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.long)], ids=str)
def test_the_comparisons_pass_their_self_check(dtype):
    sides = [comparison_cases.cast(side, dtype) for side in comparison_cases.heads(tokens=1)]
    for kind in ("reverse", "own top"):
        comparison_cases.by_kernel(kind, *sides)
    assert list(dispatch._chosen.values()) == [triton_ops.head_divergence, triton_ops.head_top_k]


@pytest.mark.usefixtures("forced")
@pytest.mark.filterwarnings("error:The Triton kernel")
def test_the_trainer_calls_the_triton_kernels_and_gets_the_same_update(monkeypatch):
    def update():
        plugins = [
            {"critique": {"template": "{critique}"}},
            "edge-advantage",
            {"clip-cov": {"lower": 0.1, "ratio": 0.2}},
        ]
        lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        script = lambda prompt, sample, _: ["no", "yes", "nah", "y"][sample]  # noqa: E731
        return weight_update(
            make_trainer(["a", "bb"], script, plugins=plugins, peft_config=lora, beta=0.1, use_cpu=DEVICE == "cpu")
        )

    with_triton = update()
    twins = {name for (name, _, _), chosen in dispatch._chosen.items() if chosen is getattr(triton_ops, name)}
    assert twins >= {"clipped_surrogate", "trainable_head", "token_covariance", "weighted_sum"}
    monkeypatch.setenv("TRL_EXT_KERNELS", "torch")
    assert relative_error(with_triton, update()) < 1e-4
