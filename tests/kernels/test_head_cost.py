"""What the head's kernels ask of a GPU at a real model's size: products, launches, bytes, memory, and never a wait."""

from functools import partial

import pytest
import torch
from trl.kernels import chunked_divergence, chunked_logprob

from benchmarks.speed import divergence as benchmark
from tests.helpers.comparison_cases import cast

head_cost = pytest.importorskip("benchmarks.work.head_cost", reason="needs Triton")
F32, BF16 = torch.float32, torch.bfloat16
long = partial(pytest.param, marks=pytest.mark.long)


def test_the_counter_sees_launches_bytes_and_waits():
    x = torch.empty(8, 4, device="meta")
    cost = head_cost.count(lambda: torch.empty_like(x).copy_(x).T @ x)
    assert cost.launches == [("copy_", 2 * 128, 0), ("mm", 2 * 128 + 64, 4 * 8 * 4)]
    with pytest.raises(RuntimeError, match="meta tensors"):
        head_cost.count(lambda: x.sum().item())


@pytest.mark.parametrize(
    ("kind", "tokens", "is_trained", "products", "launches", "bytes_over_bare"),
    [
        ("head", 16_384, False, 2, 170, 2.6),
        ("head", 4096, True, 3, 120, 2.2),
        ("head", 16_384, True, 3.75, 440, 3.4),
        ("forward KL", 1024, False, 3, 25, 2.3),
        ("forward KL", 1024, True, 4, 90, 2.3),
        ("top 100", 1024, False, 3, 135, 2.5),
        ("top 100", 1024, True, 4, 210, 2.5),
    ],
)
def test_the_work_in_bf16(kind, tokens, is_trained, products, launches, bytes_over_bare):
    ours, bare = head_cost.count_case(kind, tokens, is_trained)
    assert bare.multiplications <= ours.multiplications <= products * tokens * head_cost.VOCABULARY * head_cost.SIZE
    assert len(ours.launches) <= launches
    assert ours.bytes <= bytes_over_bare * bare.bytes


@pytest.fixture
def trl_as_on_a_gpu(monkeypatch):
    for module in (chunked_divergence, chunked_logprob):
        monkeypatch.setattr(module, "_use_triton", lambda device: True)
        monkeypatch.setattr(module, "_MM_OUT_DTYPE_DEVICES", ("meta",))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *device: False)  # it refuses the meta device


def trls_head(own):
    targets = own.hidden.new_empty(len(own.hidden), dtype=torch.int64)
    logps = chunked_logprob.ChunkedLogProbFunction.apply(own.hidden, own.weight, None, targets, 1.0, 32_768)[0]
    torch.autograd.grad(logps.sum(), [part for part in own[:2] if part.requires_grad])


@pytest.mark.parametrize("kind", ["head", "forward KL"])
@pytest.mark.parametrize("is_trained", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize(
    ("tokens", "size"), [(512, 1536), (8192, 1536), long(1024, 896), long(4096, 896), long(16_384, 3584)]
)
@pytest.mark.usefixtures("trl_as_on_a_gpu")
def test_the_peak_memory_is_within_trls(kind, is_trained, tokens, size):
    own, other = benchmark.make_heads(tokens, head_cost.VOCABULARY, size, is_trained, "meta", BF16)
    trls = head_cost.count(partial(trls_head, own) if kind == "head" else partial(benchmark.trls, kind, own, other))
    assert head_cost.count_case(kind, tokens, is_trained, size)[0].peak_bytes <= trls.peak_bytes


@pytest.mark.parametrize(
    ("kind", "size", "dtypes", "trained", "products"),
    [
        ("JSD", 896, [BF16], ["hidden", "weight"], 4.25),
        ("top 100", 896, [BF16], ["hidden", "weight"], 4.125),
        ("capped forward KL", 4096, [BF16, F32], ["hidden"], 3),
        ("top 100", 4096, [BF16], ["hidden"], 3),
        ("reverse KL", 4096, [BF16, F32], ["hidden", "weight"], 4),
        ("JSD", 896, [F32], ["hidden", "weight"], 4.25),
    ],
    ids=str,
)
@pytest.mark.usefixtures("trl_as_on_a_gpu")
def test_a_comparison_at_other_sizes_and_dtypes(kind, size, dtypes, trained, products):
    """TRL's memory is that of its chunked divergence, which takes less than its top-k."""
    own, other = benchmark.make_heads(1024, head_cost.VOCABULARY, size, False, device="meta")
    pair = cast(own, *dtypes, trained=trained), cast(other, *dtypes, trained=())
    ours = head_cost.count(partial(benchmark.ours, kind, *pair))
    assert ours.multiplications <= products * 1024 * own.weight.numel()
    assert ours.peak_bytes <= head_cost.count(partial(benchmark.trls, "JSD", *pair)).peak_bytes
