"""Both paths of paged attention against a float64 formula: Triton on a GPU if there is one, else in its interpreter."""

import math

import pytest
import torch

from tests.helpers.kernel_checks import DEVICE, random
from trl_ext.kernels import dispatch, page_table
from trl_ext.kernels.page_table import PageTable
from trl_ext.kernels.paged_attention import Pages, paged_attention

pytestmark = pytest.mark.usefixtures("bf16_products")

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}


@pytest.fixture
def twin():
    return pytest.importorskip("trl_ext.kernels.triton_paged_attention", reason="needs Triton")


@pytest.fixture(params=["torch", "triton"])
def attend(request):
    return paged_attention.__wrapped__ if request.param == "torch" else request.getfixturevalue("twin").paged_attention


class Step:
    """Rows in scattered pages. Each shares its first `shared` pages with the row before, and unused pages hold NaN."""

    def __init__(self, lengths, shared=(), heads=(6, 2), sizes=(16, 16), dtype=torch.float32, device=DEVICE):
        rows, num_pages = len(lengths), sum(lengths) + 9
        shapes = (heads[0], sizes[0]), (heads[1], sizes[0]), (heads[1], sizes[1])
        self.operands = [random(rows, *shape, dtype=dtype, seed=i).to(device) for i, shape in enumerate(shapes)]
        free = (torch.randperm(num_pages - 2, generator=torch.Generator().manual_seed(0)) + 2).tolist()
        self.rows = []
        for length, count in zip(lengths, shared or [0] * rows, strict=True):
            self.rows.append((self.rows[-1][:count] if count else []) + [free.pop() for _ in range(length - count)])
        stale = [1, 10**9] * (max(lengths) + 3)  # an unused page, and one outside the pool
        padded = [(row + stale)[: max(lengths) + 3] for row in self.rows]
        self.table = torch.tensor(padded, dtype=torch.int32, device=device)[:, :-1]
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self.pages = Pages(*self.operands[1:])
        self.pages.resize(num_pages)
        filled = sorted({page for row in self.rows for page in row[:-1]})
        self.pages.pool.fill_(math.nan)[filled] = random(len(filled), heads[1], sum(sizes), dtype=dtype, seed=3).to(
            device
        )

    def run(self, attend, scale=None, window=None, cap=None, sinks=None):
        return attend(*self.operands, self.pages, PageTable(self.table, self.lengths), scale, window, cap, sinks)

    def formula(self, scale=None, window=None, cap=None, sinks=None):
        """The output, and the pool afterwards."""
        pool = self.pages.pool.to("cpu", torch.float64)
        query, key, value = (operand.to(self.pages.pool.dtype).to(pool) for operand in self.operands)
        (_, heads, size), output = query.shape, pool.new_zeros(*query.shape[:2], value.shape[2])
        for row, numbers in enumerate(self.rows):
            if numbers:
                pool[numbers[-1]] = torch.cat([key[row], value[row]], dim=1)
                states = pool[numbers[-(window or len(numbers)) :]].repeat_interleave(heads // key.shape[1], dim=1)
                scores = (states[..., :size] * query[row]).sum(dim=2) * (scale or size**-0.5)
                weights = (cap * (scores / cap).tanh() if cap else scores).exp()
                total = weights.sum(dim=0) + (0 if sinks is None else sinks.to(pool).exp())
                output[row] = ((weights / total)[..., None] * states[..., size:]).sum(dim=0)
        return output, pool

    def check(self, attend, **options):
        (wanted, pool), dtype = self.formula(**options), self.pages.pool.dtype
        output = self.run(attend, **options)
        assert (output.shape, output.dtype) == (wanted.shape, dtype)
        assert ((output.to(wanted) - wanted).norm(dim=2) <= TOLERANCES[dtype] * wanted.norm(dim=2)).all()
        torch.testing.assert_close(self.pages.pool[1:].to(pool), pool[1:], rtol=0, atol=0, equal_nan=True)
        assert not self.pages.arrivals.any()
        return output


def make_options(names, heads=6, device=DEVICE):
    options = {"scale": 0.4, "window": 65, "cap": 1.5, "sinks": 2 * random(heads, seed=4).to(device)}
    return {name: options[name] for name in names.split()}


@pytest.mark.parametrize("names", ["", "window", "scale cap", "sinks", "window cap sinks"])
def test_rows_of_any_length_with_each_option(attend, names):
    Step([0, 1, 64, 65, 0, 66, 130], shared=[0, 0, 0, 40, 0, 0, 65]).check(attend, **make_options(names))


def test_a_window_of_one_token_and_one_longer_than_the_table(attend):
    for window in (1, 1000):
        Step([0, 1, 9]).check(attend, window=window)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize(("heads", "sizes"), [((1, 1), (5, 3)), ((18, 1), (24, 40)), ((3, 3), (256, 256))])
def test_heads_of_any_size_in_each_dtype(attend, heads, sizes, dtype):
    Step([35, 2], heads=heads, sizes=sizes, dtype=dtype).check(attend)


def test_queries_and_keys_may_be_wider_than_the_values(attend):
    step = Step([20, 3], dtype=torch.bfloat16)
    step.operands[:2] = [operand.float() for operand in step.operands[:2]]
    step.check(attend)


@pytest.mark.parametrize("options", [{}, {"window": 200, "sinks": torch.tensor([5.0, -1, 3], device=DEVICE)}])
def test_long_rows_are_split_among_programs(twin, monkeypatch, options):
    """The longest row has more splits than are merged at a time, and the others leave some programs without work."""
    monkeypatch.setattr(twin, "MIN_SPLIT_TOKENS", 64)
    step = Step([704, 0, 129, 5], heads=(3, 1))
    step.operands[0] = 4 * step.operands[0]  # so that the splits have quite different peaks
    step.check(twin.paged_attention, **options)


def test_the_pool_can_move_between_calls(attend):
    step = Step([9, 4])
    old = step.pages.pool.detach()
    step.pages.resize(2 * len(old))
    old.fill_(math.nan)
    step.check(attend)


def test_a_page_beyond_32_bit_offsets(attend):
    step = Step([1], heads=(1, 1), dtype=torch.float16)
    last = 2**31 // 32 + 5
    step.pages.resize(last + 1)  # a CPU maps only the memory that is touched
    step.table[0, 0] = last
    assert torch.equal(step.run(attend), step.operands[2])
    assert torch.equal(step.pages.pool[last], torch.cat(step.operands[1:], dim=2)[0])


@pytest.mark.parametrize("names", ["", "window", "scale cap sinks"])
def test_a_cpu_reads_shared_pages_once_for_a_team_of_rows(monkeypatch, names):
    monkeypatch.setattr(page_table, "_MIN_TEAM_BYTES", 0)
    monkeypatch.setattr(page_table, "_CPU_BYTES_PER_THREAD", 60_000)
    lengths = [93, 93, 93, 93, 93, 93, 0, 71, 74, 72, 88, 88, 88, 88, 1]
    step = Step(lengths, shared=[0, 90, 90, 90, 90, 90, 0, 0, 70, 68, 0, 87, 87, 87, 0], device="cpu")
    options = make_options(names, device="cpu")
    plan = PageTable(step.table, step.lengths).plan(options.get("window"), 3, step.pages.pool)
    assert plan.members[:3].tolist() == [[0, 1, 2, 3], [4, 5, 5, 5], [6, 6, 6, 6]]
    step.check(paged_attention.__wrapped__, **options)


def test_layers_with_different_windows_share_a_table():
    step = Step([30, 5])
    table = PageTable(step.table, step.lengths)
    for window in (None, 7, None):
        output = paged_attention.__wrapped__(*step.operands, step.pages, table, None, window, None, None)
        torch.testing.assert_close(output.cpu(), step.formula(window=window)[0].float())


@pytest.mark.usefixtures("forced")
@pytest.mark.filterwarnings("error:The Triton kernel")
@pytest.mark.parametrize(("dtype", "names"), [(torch.float32, ""), (torch.bfloat16, "window cap sinks")])
def test_the_self_check_passes_and_serves_every_batch(twin, dtype, names):
    for lengths in ([3], [70, 0, 2]):
        step = Step(lengths, heads=(2, 1), dtype=dtype)
        with torch.inference_mode():
            step.check(paged_attention, **make_options(names, heads=2))
    assert list(dispatch._chosen.values()) == [twin.paged_attention]


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("fault", ["window", "cap", "sinks", "store"])
def test_a_variant_that_fails_its_self_check_gives_way_to_torch(twin, monkeypatch, fault):
    def faulty(query, key, value, pages, table, scale, window, cap, sinks):
        options, before = {"window": window, "cap": cap, "sinks": sinks}, pages.pool.clone()
        options = {name: None if name == fault else option for name, option in options.items()}
        output = paged_attention.__wrapped__(query, key, value, pages, table, scale, **options)
        if fault == "store" and window:
            pages.pool.copy_(before)
        return output

    monkeypatch.setattr(twin, "paged_attention", faulty)
    Step([70]).check(paged_attention)
    assert list(dispatch._chosen.values()) == [faulty]
    with pytest.warns(RuntimeWarning, match="paged_attention failed its self-check.*its result differs"):
        Step([70]).check(paged_attention, **make_options("window cap sinks"))


@pytest.mark.usefixtures("forced")
def test_the_self_check_never_runs_during_a_capture(monkeypatch):
    monkeypatch.setattr(dispatch, "is_capturing", lambda tensor: True)
    with pytest.raises(RuntimeError, match="must run once before it is captured"):
        Step([3]).run(paged_attention)
    assert not dispatch._chosen


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "sizes", "names"),
    [((12, 2), (128, 128), ""), ((8, 4), (256, 256), "window cap"), ((64, 8), (64, 64), "sinks")],
)
def test_the_splits_of_real_heads_always_merge_to_the_same_bits(twin, heads, sizes, names):
    step = Step([4500, 0, 1, *range(200, 1500, 100)], heads=heads, sizes=sizes, dtype=torch.bfloat16)
    options = make_options(names, heads[0])
    first = step.check(twin.paged_attention, **options)
    for repeat in range(100):  # another query in between leaves other partial results in the same memory
        step.operands[0].neg_()
        output = step.run(twin.paged_attention, **options)
        assert torch.equal(output, first) == (repeat % 2 == 1)


@pytest.mark.gpu
@pytest.mark.usefixtures("forced", "twin")
def test_a_cuda_graph_follows_the_pool_and_the_lengths():
    step, graph = Step([900, 5, 600], dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    step.run(paged_attention)
    with torch.cuda.graph(graph):
        output = step.run(paged_attention)
    old = step.pages.pool.detach()
    step.pages.resize(0)
    step.pages.resize(2 * len(old))
    step.pages.pool[: len(old)] = old
    old.fill_(math.nan)
    step.rows = [step.rows[0][:550], [], step.rows[2][:30]]
    step.lengths.copy_(torch.tensor([550, 0, 30]))
    step.check(lambda *_: graph.replay() or output)
