"""The language-model head alone, forward and backward, with log-probs and entropy."""

from functools import partial
from importlib.util import find_spec

import torch
import transformers
from trl.trainer.utils import add_fused_lm_head

from benchmarks.measuring import DEVICE, DTYPE, GPU, alternate, now, peak_megabytes, reset_peak_memory, table
from trl_ext.kernels import one_pass_head

SHAPES = [(49_152, 576), (151_936, 896)]  # SmolLM2-135M and Qwen2.5-0.5B
ROWS, WIDTH = (32, 512) if GPU else (8, 128)


def sides(vocabulary, size, rows, width):
    """Functions from hidden states to a loss. Every token is scored, so no side is charged for padding."""
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, hidden_size=size, num_hidden_layers=0, num_attention_heads=1
    )
    model = transformers.LlamaForCausalLM(config).to(DEVICE, DTYPE).requires_grad_(False)
    model.model.norm = torch.nn.Identity()
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    weight, targets = model.lm_head.weight, torch.randint(vocabulary, (rows, width), device=DEVICE)
    result = {
        "TRL": lambda h: model(inputs_embeds=h, shift_labels=targets, fused_lm_head=True).log_probs.sum().backward(),
        "trl-ext": lambda h: one_pass_head(h.flatten(0, 1), weight, targets.flatten())[0].sum().backward(),
        "two bare products": lambda h: (h.detach().flatten(0, 1) @ weight.T) @ weight,
    }
    if find_spec("liger_kernel"):
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

        liger = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, compiled=GPU, loss_type="grpo")
        mask, advantages = torch.ones_like(targets), torch.ones(rows, device=DEVICE)
        result["Liger's chunked GRPO loss"] = lambda h: liger(h, weight, targets, mask, advantages)[0].backward()
    return result


def measure(function, shape, _):
    hidden = (3 * torch.randn(shape, device=DEVICE, dtype=DTYPE)).requires_grad_()
    reset_peak_memory()
    megabytes, start = peak_megabytes(), now()
    function(hidden)
    return now() - start, peak_megabytes() - megabytes


def run(options):
    compare(SHAPES, ROWS, WIDTH, options.repeats)


def compare(shapes, rows, width, repeats):
    lines = []
    for vocabulary, size in shapes:
        functions = sides(vocabulary, size, rows, width)
        timed = {name: partial(measure, function, (rows, width, size)) for name, function in functions.items()}
        for name, side in list(timed.items()):
            try:
                side(0)  # a warm-up
            except Exception as error:
                if not name.startswith("Liger"):
                    raise
                print(f"{name} does not run here: {error!r}\n")
                del timed[name]
        results = alternate(timed, repeats)
        for name, (seconds, megabytes) in results.items():
            ratios = results["TRL"][0] / seconds, seconds / results["two bare products"][0]
            lines.append(
                [
                    f"{vocabulary:,} × {size}",
                    name,
                    f"{seconds:.3f}",
                    *(f"{r:.2f}×" for r in ratios),
                    f"{megabytes:,.0f}",
                ]
            )
    table(
        [f"head, {rows * width:,} tokens", "", "seconds", "speed against TRL", "time against the products", "extra MB"],
        lines,
    )
