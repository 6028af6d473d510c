"""Both paths of each kernel against float64 formulas: Triton on a GPU if there is one, else in its interpreter."""

import pytest
import torch
from peft import LoraConfig

from tests.helpers import comparison_cases
from tests.helpers.compile_ahead import compile_ahead
from tests.helpers.kernel_checks import DEVICE, assert_agrees, random
from trl_ext import kernels
from trl_ext.kernels import dispatch, divergence, head
from trl_ext.kernels.head import LogitTransform
from trl_ext.testing import make_trainer, relative_error, weight_update

pytestmark = pytest.mark.self_test

triton_ops = pytest.importorskip("trl_ext.kernels.triton_ops", reason="needs Triton")
PLAIN = LogitTransform(1.0)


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


def log_softmax_head(hidden, weight, targets, bias, curve):
    output = hidden @ weight.T + (0 if bias is None else bias)
    logps = (curve.scale * (curve.cap * (output / curve.cap).tanh() if curve.cap else output)).log_softmax(dim=1)
    return logps[torch.arange(len(targets)), targets], -(logps.exp() * logps).sum(dim=1).detach()


def frozen_head(hidden, weight, targets, bias=None, temperature=1.0):
    bias = None if bias is None else bias.detach()
    return log_softmax_head(hidden, weight.detach(), targets, bias, LogitTransform(1 / temperature))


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
    """Eleven tokens, which are too many to keep all their terms in float32. Some have the same target."""
    weight, bias = (random(*shape, dtype=weight_dtype or dtype, seed=1) for shape in ((70, 4), (70,)))
    return random(11, 4, dtype=dtype), weight, (torch.arange(11, device=DEVICE) % 7 * 32 - 1) % 70, bias


@pytest.mark.parametrize("curve", [PLAIN, LogitTransform(1.3, cap=2.0)], ids=["plain", "capped"])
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
    assert_agrees(trainable_head, log_softmax_head, hidden, weight, targets, None, PLAIN, tolerance=1e-4)


def test_a_tile_of_forbidden_entries_and_a_steeply_rising_peak_are_harmless(trainable_head, tiles_of):
    tiles_of(4, 16)
    hidden, weight, _, bias = small_head()
    bias[:16], bias[40:] = -1e9, bias[40:] + 70
    targets = torch.arange(11, device=DEVICE) * 5 + 16
    assert_agrees(trainable_head, log_softmax_head, hidden, weight, targets, bias, PLAIN, tolerance=1e-4)


def test_hidden_states_wider_than_a_block_are_rescaled_whole(trainable_head, tiles_of):
    tiles_of(4, 8)
    hidden, weight, targets = random(2, 2100), random(20, 2100, seed=1) / 40, torch.tensor([3, 9], device=DEVICE)
    assert_agrees(trainable_head, log_softmax_head, hidden, weight, targets, torch.arange(20.0).to(DEVICE) / 2, PLAIN)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("tokens", "columns"), [(512, 64), (512, 1), (0, 64)])
def test_a_gpu_adds_a_product_unrounded_and_can_overwrite_nans(dtype, tokens, columns):
    a, b = random(tokens, 96, dtype=dtype).contiguous().T, random(tokens, columns, dtype=dtype, seed=1).contiguous()
    total = torch.full((96, columns), torch.nan, device=DEVICE)
    head.add_product(total, a, b, overwrite=True)
    head.add_product(total, a, b)
    expected = 2 * a.double() @ b.double()
    assert (total - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("curve", [PLAIN, LogitTransform(1.3, cap=30.0)], ids=["plain", "capped"])
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_trained_head_in_the_tiles_of_a_gpu(trainable_head, weight_dtype, curve):
    """Two chunks of tokens go through three tiles. Some terms are stored, and the others are recomputed."""
    hidden, weight = random(4500, 1024, dtype=torch.bfloat16), random(36_000, 1024, dtype=weight_dtype, seed=1) / 16
    targets = torch.arange(4500, device=DEVICE) * 17 % 36_000
    arguments = hidden.contiguous(), weight.contiguous(), targets, None, curve
    assert_agrees(trainable_head, log_softmax_head, *arguments, tolerance=2**-6)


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
    own, other = comparison_cases.heads(tokens=2, rows=(triton_ops.BLOCK + 7, triton_ops.BLOCK + 16))
    comparison_cases.assert_agrees(kind, comparison_cases.cast(own, torch.bfloat16), other, tolerance=2**-6)


@pytest.mark.parametrize("kind", ["capped reverse", "own top"])
@pytest.mark.usefixtures("comparing_twins")
def test_a_comparison_in_float32_over_several_blocks(kind):
    sides = comparison_cases.heads(tokens=2, rows=(2 * triton_ops.BLOCK + 7,) * 2)
    comparison_cases.assert_agrees(kind, *(comparison_cases.cast(side, torch.float32) for side in sides))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["forward", "mixed", "other's top"])
@pytest.mark.usefixtures("comparing_twins")
def test_a_comparison_in_the_tiles_of_a_gpu(kind):
    """There are several chunks of tokens, in both passes. The other model is in float32, so its top has no ties."""
    own, other = comparison_cases.heads(tokens=4500, rows=(36_000, 36_000))
    other = other._replace(hidden=other.hidden + random(4500, 6) / 100)
    comparison_cases.assert_agrees(kind, comparison_cases.cast(own, torch.bfloat16), other, tolerance=2**-6)


@pytest.mark.parametrize("kind", ["forward", "reverse", "mixed"])
@pytest.mark.usefixtures("comparing_twins")
def test_a_divergence_of_equal_models_and_of_extreme_logits(kind):
    comparison_cases.assert_equal_models_give_zero(kind)
    comparison_cases.assert_extreme_logits_are_harmless(kind)


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_80_and_sm_90():
    compiled = compile_ahead("tests.helpers.head_launches:launch_every_kernel")
    names = [name for name in vars(triton_ops) if name.endswith("_kernel")]
    assert {(kernel.name, kernel.architecture) for kernel in compiled} == {(n, a) for n in names for a in (80, 90)}


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(
    "fault",
    [
        lambda *_: 1 / 0,
        lambda hidden, *rest: head.trainable_head.__wrapped__(2 * hidden, *rest),
        lambda hidden, *rest: head.trainable_head.__wrapped__(2 * hidden - hidden.detach(), *rest),
    ],
    ids=["error", "value", "gradient"],
)
def test_a_kernel_that_fails_its_self_check_gives_way_to_torch(monkeypatch, fault):
    monkeypatch.setattr(triton_ops, "trainable_head", fault)
    with pytest.warns(RuntimeWarning, match="trainable_head failed its self-check"), torch.inference_mode():
        torch.testing.assert_close(kernels.one_pass_head(*small_head()), frozen_head(*small_head()))


@pytest.mark.usefixtures("forced")
def test_a_compiled_kernel_is_never_given_a_tensor_on_the_cpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    logps, _ = kernels.one_pass_head(torch.ones(1, 3), torch.ones(1, 3), torch.tensor([0]))
    assert logps.tolist() == [0]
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
    assert triton_ops.trainable_head in dispatch._chosen.values()
    monkeypatch.setenv("TRL_EXT_KERNELS", "torch")
    assert relative_error(with_triton, update()) < 1e-4
