"""Launches the Triton kernels of a decoding step at the sizes of real models, for `compile_ahead`."""

import torch

from trl_ext.kernels import triton_paged_attention, triton_sampling
from trl_ext.kernels.page_table import PageTable
from trl_ext.kernels.paged_attention import Pages


def attend(heads, key_heads, size, value_size, dtype, window=None, cap=None, sinks=None):
    shapes = (heads, size), (key_heads, size), (key_heads, value_size)
    query, key, value = (torch.empty(16, *shape, dtype=dtype) for shape in shapes)
    table = PageTable(torch.empty(16, 4096, dtype=torch.int32), torch.empty(16, dtype=torch.int32))
    triton_paged_attention.paged_attention(query, key, value, Pages(key, value), table, None, window, cap, sinks)


def draw(width, dtype, *settings):
    triton_sampling.sample_tokens(torch.empty(2, width, dtype=dtype), torch.empty(2, 2), *settings)


def launch_usual_kernels():
    attend(12, 2, 128, 128, torch.bfloat16)
    draw(151_936, torch.bfloat16, torch.empty(2), 0.7, 0, 0.9, 0.0)


def launch_other_variants():
    attend(8, 4, 256, 256, torch.bfloat16, window=512, cap=50.0)
    attend(16, 1, 256, 256, torch.float32)
    attend(64, 8, 64, 64, torch.bfloat16, window=128, sinks=torch.empty(64))
    attend(16, 16, 192, 128, torch.float16)
    attend(4, 2, 6, 10, torch.float32)
    draw(151_936, torch.bfloat16, None, 1.0, 0, 1.0, 0.0)
    draw(262_144, torch.float32, torch.empty(2), 0.7, 1, 0.9, 0.1)
    draw(50_257, torch.float16, None, 1.0, 50, 1.0, 0.0)
    draw(100, torch.float32, None, 1.0, 0, 1.0, 0.1)
