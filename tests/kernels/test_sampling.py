"""Both paths of the draw against a float64 formula: Triton on a GPU if there is one, else in its interpreter."""

import math

import numpy as np
import pytest
import torch

from tests.helpers.kernel_checks import DEVICE, random
from trl_ext.kernels import dispatch
from trl_ext.kernels.sampling import DRAW_BLOCK, sample_tokens

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered:RuntimeWarning")  # from NumPy, in the interpreter

FILTERS = {
    "none": (0, 1.0, 0.0),
    "top-k": (7, 1.0, 0.0),
    "top-p": (0, 0.83, 0.0),
    "min-p": (0, 1.0, 0.06),
    "all": (30, 0.91, 0.02),
}


@pytest.fixture
def twin():
    return pytest.importorskip("trl_ext.kernels.triton_sampling", reason="needs Triton")


@pytest.fixture(params=["torch", "triton"])
def draw(request):
    return sample_tokens.__wrapped__ if request.param == "torch" else request.getfixturevalue("twin").sample_tokens


def uniform(rows, seed=0):
    return torch.rand(rows, 2, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def formula_token(logits, noise, temperature, top_k, top_p, min_p):
    if temperature == 0:
        return logits.argmax()
    weights, order = np.exp((logits - logits.max()) / temperature), logits.argsort(kind="stable")[::-1]
    if 0 < top_k < len(logits):
        weights[logits < logits[order[top_k - 1]]] = 0
    if top_p < 1:
        weights[order[1:][weights[order].cumsum()[:-1] >= top_p * weights.sum()]] = 0
    weights[weights < min_p] = 0
    blocks = np.split(weights, range(DRAW_BLOCK, len(weights), DRAW_BLOCK))
    block = np.searchsorted(np.cumsum([part.sum() for part in blocks]), noise[0] * weights.sum(), side="right")
    return block * DRAW_BLOCK + np.searchsorted(blocks[block].cumsum(), noise[1] * blocks[block].sum(), side="right")


def check(draw, logits, noise, temperatures=None, temperature=1.0, filters=FILTERS["none"]):
    tokens, logps, entropy = (result.cpu() for result in draw(logits, noise, temperatures, temperature, *filters))
    logits = logits.double().cpu()
    by_row = [temperature] * len(logits) if temperatures is None else temperatures.tolist()
    rows = zip(logits.numpy(), noise.tolist(), by_row, strict=True)
    assert tokens.tolist() == [formula_token(*row, *filters) for row in rows]
    wanted = (logits / temperature).log_softmax(dim=1)
    torch.testing.assert_close(logps, wanted.gather(1, tokens[:, None])[:, 0].float(), rtol=2e-5, atol=2e-5)
    torch.testing.assert_close(entropy, torch.special.entr(wanted.exp()).sum(dim=1).float(), rtol=2e-5, atol=2e-5)
    return tokens.tolist()


@pytest.mark.parametrize("filters", FILTERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_filter(draw, filters, dtype):
    check(draw, 2 * random(3, 4500, dtype=dtype), uniform(3), None, 0.8, FILTERS[filters])


@pytest.mark.parametrize("filters", ["none", "all"])
def test_each_row_has_its_own_temperature_and_a_greedy_one_takes_its_first_peak(draw, filters):
    logits = 2 * random(4, 700, dtype=torch.float16)
    logits[1, [300, 310, 650]] = 9
    temperatures = torch.tensor([0.3, 0, 2.5, 1e-4], device=DEVICE)
    assert check(draw, logits, uniform(4), temperatures, 1.2, FILTERS[filters])[1] == 300


def test_all_rows_may_be_greedy(draw):
    check(draw, random(2, 300), uniform(2), torch.zeros(2, device=DEVICE))


@pytest.mark.parametrize(
    ("filters", "ends"),
    [
        ((2, 1.0, 0.0), [3, 599]),  # all ties with the second token
        ((1, 1.0, 0.0), [400, 400]),
        ((0, 0.7, 0.0), [290, 599]),  # the peak has 0.35, and each tie 0.13
        ((0, 0.0, 0.0), [400, 400]),
        ((0, 0.7, 0.5), [400, 400]),
        ((0, 1.0, 1.0), [400, 400]),
        ((600, 1.0, 0.0), [3, 599]),
        ((9, 0.9999999, 0.0), [3, 599]),  # more than there are finite logits
    ],
)
def test_the_lowest_and_the_highest_noise_reach_the_ends_of_what_ties_leave(draw, filters, ends):
    logits = torch.full((2, 600), -math.inf, device=DEVICE)
    logits[:, [3, 280, 290, 520, 599]], logits[:, 400] = 0, 1
    noise = torch.tensor([[0, 0], [1 - 2**-24] * 2], device=DEVICE)
    assert check(draw, logits, noise, filters=filters) == ends


@pytest.mark.parametrize("width", [1, 2, 256, 257])
def test_equal_logits_in_small_vocabularies(draw, width):
    check(draw, torch.full((2, width), -7.0, device=DEVICE), uniform(2), filters=(0, 0.3, 0.0))


def test_logits_far_from_zero(draw):
    logits = random(3, 300) * torch.tensor([[1e30], [1], [1]], device=DEVICE)
    logits[1] += 1000
    logits[2, 5:] = torch.finfo(torch.float32).min
    check(draw, logits, uniform(3), filters=FILTERS["all"])


@pytest.mark.parametrize("filters", ["none", "all"])
def test_logits_that_are_not_finite_show_in_their_own_row(draw, filters):
    logits, noise = random(5, 300), uniform(5)
    logits[0, 299], logits[1, 7], logits[2], logits[3] = math.nan, math.inf, math.nan, -math.inf
    tokens, logps, entropy = draw(logits, noise, None, 1.0, *FILTERS[filters])
    assert ((tokens >= 0) & (tokens < 300)).all()
    assert (logps + entropy).isfinite().tolist() == [False, False, False, False, True]
    assert tokens[4:].tolist() == check(draw, logits[4:], noise[4:], filters=FILTERS[filters])


@pytest.mark.parametrize("filters", ["none", pytest.param("all", marks=pytest.mark.long)])
def test_the_last_position_of_a_real_vocabulary(draw, filters):
    logits = (3 * random(1, 2, 151_936, dtype=torch.bfloat16)).contiguous()
    check(draw, logits[:, 1], uniform(1), filters=FILTERS[filters])


@pytest.mark.usefixtures("forced")
@pytest.mark.filterwarnings("error:The Triton kernel")
def test_the_self_check_passes_and_serves_every_batch_and_setting(twin):
    for rows, filters in ((1, (5, 0.5, 0.1)), (2, FILTERS["all"])):
        logits, temperatures = random(rows, 300, dtype=torch.bfloat16), torch.ones(rows, device=DEVICE)
        check(sample_tokens, logits, uniform(rows), temperatures, rows / 2, filters)
    assert list(dispatch._chosen.values()) == [twin.sample_tokens]


@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize("ignored", ["top-k", "top-p", "min-p"])
def test_a_filter_that_fails_its_self_check_gives_way_to_torch(twin, monkeypatch, ignored):
    def unfiltered(*arguments):
        return sample_tokens.__wrapped__(*arguments[:4], *FILTERS["none"])

    monkeypatch.setattr(twin, "sample_tokens", unfiltered)
    check(sample_tokens, random(2, 900), uniform(2))
    assert list(dispatch._chosen.values()) == [unfiltered]
    with pytest.warns(RuntimeWarning, match="sample_tokens failed its self-check.*its result differs"):
        check(sample_tokens, random(2, 900), uniform(2), filters=FILTERS[ignored])


@pytest.mark.gpu
@pytest.mark.usefixtures("forced", "twin")
@pytest.mark.filterwarnings("error:The Triton kernel")
@pytest.mark.parametrize("filters", ["none", "top-p", "all"])
def test_a_cuda_graph_draws_from_new_logits_and_noise(filters):
    logits, noise = torch.zeros(16, 151_936, dtype=torch.bfloat16, device="cuda"), uniform(16)
    graph, settings = torch.cuda.CUDAGraph(), (None, 0.7, *FILTERS[filters])
    sample_tokens(logits, noise, *settings)
    with torch.cuda.graph(graph):
        results = sample_tokens(logits, noise, *settings)
    for seed in (1, 2):
        logits.copy_(3 * random(*logits.shape, seed=seed))
        check(lambda *_: graph.replay() or results, logits, noise.copy_(uniform(16, seed)), None, 0.7, FILTERS[filters])
