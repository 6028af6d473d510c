"""Attention over packed rows, by each kernel, against a plain formula on each row alone."""

import random
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from transformers import LlamaConfig, modeling_flash_attention_utils

from trl_ext.fast import attention
from trl_ext.fast.attention import AttentionOptions, Segments
from trl_ext.fast.packing import PackedSequence, RolloutInput

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMS = {
    "causal": AttentionOptions(),
    "window": AttentionOptions(scale=0.2, window=70),
    "small window": AttentionOptions(window=3),
    "cap": AttentionOptions(cap=1.5, window=70),
    "sinks": AttentionOptions(sinks=torch.tensor([0.5, -1.0, 3.0, 0.0], device=DEVICE)),
}


def formula(query, key, value, scale=None, window=None, cap=None, sinks=None):
    """`(tokens, heads, D)` each. The queries are those of the last keys."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[2] ** -0.5)
    if cap:
        scores = cap * torch.tanh(scores / cap)
    seen = torch.ones_like(scores[0]).tril(len(key) - len(query))
    if window:
        seen = seen.triu(len(key) - len(query) - window + 1)
    weights = scores.exp() * seen
    total = weights.sum(dim=2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def errors(form, dtype=torch.float64, layer=None, loaded_with="sdpa"):
    """Of the output and of the three gradients, on rows that span several blocks, branch twice, and repeat."""
    draw = random.Random(0)
    prompt, opening, rest = (tuple(draw.choices(range(100), k=k)) for k in (90, 20, 150))
    rows = [
        RolloutInput(prompt, opening + rest),
        RolloutInput(prompt, (*opening, 100, 101)),
        RolloutInput(prompt, rest),
        RolloutInput(prompt, rest),
    ]
    rows += [RolloutInput(prompt[:5], (102,)), RolloutInput((103,), (104, 105))]
    packing, generator = PackedSequence(rows, DEVICE), torch.Generator().manual_seed(0)
    *states, upstream = (torch.randn(packing.ids.numel(), heads, 16, generator=generator) for heads in (4, 2, 2, 4))
    states, upstream = [x.to(DEVICE, dtype).requires_grad_() for x in states], upstream.to(DEVICE)

    actual = packing.attend(layer, *(x.transpose(0, 1)[None] for x in states), form, loaded_with)
    expected = torch.zeros_like(actual, dtype=torch.float64)
    for row, spread in zip(rows, packing.unpack_index, strict=True):
        places = spread[: row.size]
        alone = formula(*(x.double()[places] for x in states), form.scale, form.window, form.cap, form.sinks)
        expected = expected.index_put((places,), alone)
    results = [(output, *torch.autograd.grad((output * upstream).sum(), states)) for output in (actual, expected)]
    return [((a - b).double().norm() / b.double().norm()).item() for a, b in zip(*results, strict=True)]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)], ids=["fp32", "bf16"])
def test_packed_attention_is_each_rows_own(form, dtype, limit, recwarn):
    """On a GPU, bf16 runs the variable-length kernel."""
    assert max(errors(form, dtype)) < limit
    assert not [warning for warning in recwarn if "self-check" in str(warning.message)]


def variable_length(query, key, value, query_edges, key_edges, **form):
    assert query_edges.dtype == key_edges.dtype == torch.int32
    runs = zip(pairwise(query_edges.tolist()), pairwise(key_edges.tolist()), strict=True)
    return torch.cat([formula(query[a:b], key[c:d], value[c:d], **form) for (a, b), (c, d) in runs])


@pytest.fixture
def torch_flash(monkeypatch):
    """Stands in for the GPU's operator, by its documented meaning. `slip` makes its window too wide."""
    kernel = SimpleNamespace(calls=0, slip=0)

    def operator(query, key, value, query_edges, key_edges, most_queries, most_keys, *, is_causal, scale, **more):
        assert (most_queries, most_keys, is_causal) == (query_edges.diff().max(), key_edges.diff().max(), True)
        kernel.calls += 1
        window = more["window_size_left"] + 1 + kernel.slip if "window_size_left" in more else None
        return (variable_length(query, key, value, query_edges, key_edges, scale=scale, window=window),)

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", operator, raising=False)
    monkeypatch.setattr(attention, "_torch_flash_fits", lambda *_: True)
    attention._torch_flash_is_right.cache_clear()
    yield kernel
    attention._torch_flash_is_right.cache_clear()


@pytest.mark.parametrize(("name", "calls"), [("causal", 3), ("window", 3), ("cap", 0), ("sinks", 0)])
def test_torchs_flash_attention_takes_a_layer_in_one_call(name, calls, torch_flash):
    assert max(errors(FORMS[name])) < 1e-6
    assert torch_flash.calls == calls  # two are the self-check's


def test_a_wrong_flash_attention_gives_way(torch_flash):
    torch_flash.slip = 1
    with pytest.warns(RuntimeWarning, match="failed its self-check"):
        assert max(errors(FORMS["small window"])) < 1e-6


@pytest.mark.parametrize("name", ["causal", "window"])
def test_torchs_real_operator_accepts_the_call_and_has_a_gradient(name):
    shapes = (14, 4, 16), (26, 2, 16), (26, 2, 16)
    states = [torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    output = attention._torch_flash(*states, Segments([9, 4, 1], [9, 10, 7], "meta"), FORMS[name])
    assert output.shape == shapes[0]
    assert output.requires_grad


@pytest.mark.parametrize("name", ["causal", "window", "cap"])
def test_a_model_keeps_the_flash_attention_that_it_was_loaded_with(name, monkeypatch):
    """Through transformers' own wrapper, down to a stand-in for the library's function."""
    utils, asked = modeling_flash_attention_utils, []

    def library(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0,
    ):  # fmt: skip
        assert causal
        form = {"scale": softmax_scale, "window": window_size[0] + 1, "cap": softcap}
        return variable_length(q, k, v, cu_seqlens_q, cu_seqlens_k, **form)

    def lazy_imports(implementation, *_, **__):
        asked.append(implementation)
        return library, library, None, None, None

    for cached in [
        key for key in vars(utils) if key.startswith(("_loaded_", "_flash_", "_pad_", "_unpad_", "_process_"))
    ]:
        monkeypatch.setattr(utils, cached, getattr(utils, cached))  # so that it is put back
    monkeypatch.setattr(utils, "_lazy_imports", lazy_imports)
    layer = SimpleNamespace(config=LlamaConfig(attn_implementation="trl_ext"))
    assert max(errors(FORMS[name], layer=layer, loaded_with="flash_attention_3")) < 1e-6
    assert asked == ["flash_attention_3"]
