"""The kernels that compare two heads: against plain formulas and TRL's, on a sharded head, and in counted work."""

from contextlib import contextmanager

import pytest
import torch

from benchmarks.speed import divergence as benchmark
from benchmarks.work.head_work import Work
from tests.helpers import comparison_cases as cases
from tests.helpers.comparison_cases import FORMULAS, KINDS, PARTS, TOPS, assert_agrees, by_kernel, cast, heads
from trl_ext.kernels import divergence_tiles
from trl_ext.kernels.divergence import HeadInputs, compute_divergence, compute_top_k_logps
from trl_ext.kernels.head import LogitTransform

ONE_OF_EACH = ["capped mixed", "own top"]
F64, F32, BF16 = torch.float64, torch.float32, torch.bfloat16


@pytest.fixture(autouse=True)
def torch_path(monkeypatch):
    monkeypatch.setenv("TRL_EXT_KERNELS", "torch")


@pytest.fixture
def finely_cut(monkeypatch):
    cases.cut_finely(monkeypatch)
    monkeypatch.setattr(divergence_tiles, "BLOCK_ENTRIES", dict.fromkeys(divergence_tiles.BLOCK_ENTRIES, 150))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [{}, {"rows": (70, 75), "soft_caps": (2.0, 3.0)}], ids=["plain", "soft-capped"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 2e-5), (F64, 1e-12)], ids=["fp32", "fp64"])
@pytest.mark.usefixtures("finely_cut")
def test_results_and_gradients_are_those_of_the_formula(kind, shape, dtype, tolerance):
    assert_agrees(kind, *(cast(side, dtype) for side in heads(**shape)), tolerance)


@pytest.mark.parametrize("kind", ONE_OF_EACH)
@pytest.mark.parametrize(
    ("own_dtypes", "other_dtypes"),
    [([BF16], [BF16]), ([BF16, F32], [F32]), ([F32, BF16], [BF16, F32]), ([torch.float16], [F64])],
    ids=str,
)
@pytest.mark.usefixtures("finely_cut")
def test_each_side_has_its_own_dtypes(kind, own_dtypes, other_dtypes):
    own, other = heads(tokens=11)
    own, other = cast(own, *own_dtypes), cast(other, *other_dtypes)
    assert_agrees(kind, own, other, tolerance=2**-6)
    assert {result.dtype for result in by_kernel(kind, own, other)} == {F32}


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_autocast_changes_nothing(kind):
    own, other = (cast(side, F32) for side in heads())
    with torch.autocast(cases.DEVICE, BF16):
        actual = cases.with_gradients(by_kernel(kind, own, other), own)
    assert all(map(torch.equal, actual, cases.with_gradients(by_kernel(kind, own, other), own)))


@pytest.mark.parametrize("kind", ONE_OF_EACH)
@pytest.mark.parametrize("trained", PARTS)
@pytest.mark.usefixtures("finely_cut")
def test_any_part_can_be_trained_alone_and_the_other_model_never_is(kind, trained):
    own, other = heads()
    own, other = cast(own, F32, trained=[trained]), cast(other, F32)
    assert_agrees(kind, own, other)
    by_kernel(kind, own, other)[0].sum().backward()
    assert (other.hidden.grad, other.weight.grad) == (None, None)


@pytest.mark.parametrize(
    ("mix", "cap", "value", "gradient"),
    [
        (0, None, 0.3734, [0.4, -0.4, 0]),
        (0, 0.05, -0.1697, [-0.02, 0.09, -0.07]),
        (0.5, None, 0.0935, None),
        (1, None, 0.4050, None),
    ],
)
def test_worked_values(mix, cap, value, gradient):
    logits = torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.7, 0.1]]).log().requires_grad_()
    result = compute_divergence(
        *(HeadInputs(row[None], torch.eye(3), None, LogitTransform(1.0)) for row in logits), mix, cap
    )
    result.backward()
    assert result.item() == pytest.approx(value, abs=1e-4)
    if gradient:
        assert logits.grad[0].tolist() == pytest.approx(gradient, abs=1e-6)


@pytest.mark.parametrize("kind", FORMULAS)
def test_equal_models_give_zero(kind):
    cases.assert_equal_models_give_zero(kind)


@pytest.mark.parametrize("kind", KINDS)
def test_extreme_logits(kind):
    cases.assert_extreme_logits_are_harmless(kind)


def test_a_top_k_larger_than_the_vocabulary_is_all_of_it():
    for logps in compute_top_k_logps(*heads(), 100, rank_by_other=True):
        assert logps.shape == (7, 70)
        assert logps.exp().sum(dim=1).tolist() == pytest.approx([1] * 7)


@pytest.mark.usefixtures("finely_cut")
def test_in_bf16_a_top_token_that_is_all_but_certain_keeps_its_gradient():
    own, other = heads()
    own.bias[3] = 16
    own = cast(own, BF16)
    logps = [compare("own top", own, other)[0][:, 0] for compare in (by_kernel, cases.by_formula)]
    assert logps[1].min() > -0.01
    for ours, plain in zip(*(torch.autograd.grad(top.sum(), own[:3]) for top in logps), strict=True):
        assert (ours - plain).norm() < 2**-6 * plain.norm()


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_a_second_backward_pass_gives_the_gradient_again(kind):
    own, other = (cast(side, F32) for side in heads())
    total = by_kernel(kind, own, other)[0].sum()
    first, second = (torch.autograd.grad(total, own[:3], retain_graph=True) for _ in range(2))
    assert first[1].data_ptr() != second[1].data_ptr()
    torch.testing.assert_close(second, first)


@pytest.mark.parametrize("kind", ONE_OF_EACH)
@pytest.mark.parametrize("trained", [["hidden"], PARTS], ids=["frozen", "trained"])
@pytest.mark.parametrize(("tokens", "upstream"), [(0, 1), (1, 1), (7, 1), (7, 0)])
def test_a_sharded_head_is_gathered_equally_often_whatever_the_tokens(kind, trained, tokens, upstream):
    own, other = heads(tokens)
    own, gathered = cast(own, F32, trained=trained), []
    parts = [part for part in own[:3] if part.requires_grad]
    expected = torch.autograd.grad(upstream * cases.by_formula(kind, own, other)[0].sum(), parts)
    whole = own.weight.data.clone(), own.bias.data.clone()

    def give_back():
        own.weight.data.fill_(torch.nan)
        own.bias.data.fill_(torch.nan)

    @contextmanager
    def gathering(weight, bias):
        gathered.append(weight is own.weight and bias is own.bias)
        weight.data, bias.data = (part.clone() for part in whole)
        yield
        give_back()

    total = upstream * by_kernel(kind, own, other, gathering)[0].sum()
    give_back()
    torch.testing.assert_close(torch.autograd.grad(total, parts), expected)
    assert gathered == ([True] if kind in TOPS or "weight" in trained else [])


@pytest.mark.parametrize("mix", [0.0, 0.3, 1.0])
def test_a_divergence_is_that_of_trl(mix):
    trls = pytest.importorskip("trl.kernels.chunked_divergence").ChunkedDivergenceFunction
    own, other = heads(rows=(70, 70), soft_caps=(2.0, None))
    own = cast(own, F32)
    temperature = 1 / own.transform.scale
    settings = temperature, 1.0, own.transform.cap, other.transform.scale * temperature
    expected = cases.with_gradients(trls.apply(*own[:3], *other[:3], mix, *settings)[:1], own)
    torch.testing.assert_close(cases.with_gradients([compute_divergence(own, other, mix, None)], own), expected)


def test_a_top_k_gives_the_gradient_of_trls_sdpo_loss():
    torch.manual_seed(0)
    pair = benchmark.make_heads(6, 300, 4, is_trained=True, dtype=F64)
    torch.testing.assert_close(benchmark.ours(benchmark.TOP_K, *pair), benchmark.trls(benchmark.TOP_K, *pair))


@pytest.mark.parametrize("kind", ONE_OF_EACH)
def test_without_a_gradient_there_are_two_products_and_no_memory_for_one(kind):
    own, other = benchmark.make_heads(2, 1000, 64, is_trained=True, dtype=F32)
    with torch.no_grad(), Work() as work:
        by_kernel(kind, own, other)
    assert work.multiplications == 2 * 2 * own.weight.numel()
    assert work.peak_bytes < own.weight.nbytes


@pytest.mark.parametrize("width", [320, 333, 1000])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_top_k_is_found_wherever_its_entries_lie(width, dtype):
    """The columns are dealt into groups. The best lie in one group, in neighbouring groups, or in those left over."""
    values = cases.random(5, width, seed=0).to(dtype).contiguous()
    values[0, :: width // 32][:5] += 20
    values[1, :5] += 20
    values[2, -5:] += 20
    values[3] = 1
    ids = divergence_tiles.find_top_k(values, 5)
    assert torch.equal(values.gather(1, ids), values.sort(dim=1, descending=True).values[:, :5])
    assert all(len(set(row)) == 5 for row in ids.tolist())
