"""Imported by vLLM's worker in `test_real_vllm.py`, so that it can take new weights without a GPU."""

import torch
from safetensors.torch import load_file
from vllm.model_executor.layers import utils
from vllm.v1.sample.ops import topk_topp_sampler


def multiply_plainly(layer, remove_weight):
    """On a CPU vLLM would pack each matrix for oneDNN, after which nothing can update it, TRL included."""
    layer.cpu_linear = torch.nn.functional.linear


utils.dispatch_cpu_unquantized_gemm = multiply_plainly
topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run that one kernel, so vLLM's PyTorch version does


class Extension:
    def read_weights(self, path):
        self.model_runner.model.load_weights(load_file(path).items())
