"""The language-model head alone, forward and backward, with log-probs and entropy: frozen, trained and soft-capped."""

from functools import partial
from importlib.util import find_spec
from itertools import product

import torch
import transformers
from trl.trainer.utils import add_fused_lm_head

from benchmarks.speed.measuring import DEVICE, DTYPE, GPU, alternate, now, peak_megabytes, reset_peak_memory, table
from benchmarks.work.head_work import Work
from trl_ext.kernels.head import LogitTransform, trainable_head

SHAPES = [(49_152, 576), (151_936, 896)]  # SmolLM2-135M and Qwen2.5-0.5B
ROWS, WIDTH = (32, 512) if GPU else (8, 128)
KINDS = ("frozen", "trained", "soft-capped")
"""The soft-capped head is frozen, and has Gemma 2's cap."""
BARE = "bare products"


def sides(vocabulary, size, rows, width, kind, device=DEVICE, dtype=DTYPE):
    """Functions from hidden states to their gradient. Every token is scored, so no side is charged for padding."""
    cap, is_trained = 30.0 if kind == "soft-capped" else None, kind == "trained"
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, hidden_size=size, num_hidden_layers=0, num_attention_heads=1, final_logit_softcapping=cap
    )
    with torch.device(device):
        model = transformers.LlamaForCausalLM(config).to(dtype).requires_grad_(False)
    model.model.norm = torch.nn.Identity()
    add_fused_lm_head(model, outputs=("log_probs", "entropy"))
    weight = model.lm_head.weight.requires_grad_(is_trained)
    targets = torch.randint(vocabulary, (rows, width), device=device)

    def with_gradient(loss_of):
        return lambda h: torch.autograd.grad(loss_of(h).sum(), [h, weight] if is_trained else [h])

    @torch.no_grad()
    def fewest_products(h):
        logits = h.flatten(0, 1) @ weight.T
        return logits @ weight, logits.T @ h.flatten(0, 1) if is_trained else None

    curve = LogitTransform(1.0, cap)
    result = {
        "TRL": with_gradient(lambda h: model(inputs_embeds=h, shift_labels=targets, fused_lm_head=True).log_probs),
        "trl-ext": with_gradient(lambda h: trainable_head(h.flatten(0, 1), weight, targets.flatten(), None, curve)[0]),
        BARE: fewest_products,
    }
    if find_spec("liger_kernel") and cap is None:
        from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

        liger = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, compiled=GPU, loss_type="grpo")
        mask, advantages = torch.ones_like(targets), torch.ones(rows, device=device)
        result["Liger's chunked GRPO loss"] = with_gradient(lambda h: liger(h, weight, targets, mask, advantages)[0])
    return result


def count(function, hidden):
    with Work() as work:
        function(hidden.requires_grad_())
    return work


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
    for (vocabulary, size), kind in product(shapes, KINDS):
        functions, shape = sides(vocabulary, size, rows, width, kind), (rows, width, size)
        products = _warm_up(functions, shape, vocabulary)
        results = alternate({name: partial(measure, functions[name], shape) for name in products}, repeats)
        for name, (seconds, megabytes) in results.items():
            ratios = (f"{ratio:.2f}×" for ratio in (results["TRL"][0] / seconds, seconds / results[BARE][0]))
            figures = products[name], f"{seconds:.3f}", *ratios, f"{megabytes:,.0f}"
            lines.append([f"{vocabulary:,} × {size}, {kind}", name, *figures])
    figures = "products", "seconds", "speed against TRL", "time against the bare products", "extra MB"
    table([f"head, {rows * width:,} tokens", "", *figures], lines)


def _warm_up(functions, shape, vocabulary):
    """For each side that runs, its products with the whole weight. Liger may compile its own, so they go uncounted."""
    products = {}
    for name, function in functions.items():
        hidden = torch.randn(shape, device=DEVICE, dtype=DTYPE, requires_grad=True)
        if not name.startswith("Liger"):
            if GPU:
                function(hidden)  # Triton's self-check has products of its own
            products[name] = f"{count(function, hidden).multiplications / (hidden.numel() * vocabulary):.2f}"
            continue
        try:
            function(hidden)
            products[name] = ""
        except Exception as error:
            print(f"{name} does not run here: {error!r}\n")
    return products
