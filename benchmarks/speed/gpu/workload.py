"""A model with random weights, built from a config, and random text for it."""

import random
import string
from dataclasses import dataclass

import peft
import torch
import transformers

from benchmarks.speed.measuring import DEVICE, GPU
from trl_ext.testing import make_trainer

ROLLOUTS = 8


@dataclass(frozen=True)
class Size:
    model: dict
    prompts: int
    """In a timed step."""
    prompt_tokens: int
    new_tokens: int
    micro_batch: int
    kernel_rows: int
    kernel_width: int


def _shape(vocabulary, hidden, intermediate, layers, heads):
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 2,
    }


FULL = Size(_shape(151_936, 1536, 8960, 28, 12), 16, 192, 192, 16, 32, 512)
"""The model has the shape of Qwen2.5-1.5B."""
TINY = Size(_shape(1000, 64, 128, 2, 4), 4, 24, 16, 16, 2, 16)


def base_model(size):
    """In bf16. The weights are the same at every call."""
    torch.manual_seed(0)
    config = transformers.Qwen2Config(
        **size.model, tie_word_embeddings=True, pad_token_id=0, eos_token_id=1, bos_token_id=None
    )
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def build_model(size, dtype, target_modules=None, dropout=0.0):
    """With LoRA. The weights are the same at every call, and in either dtype."""
    model = base_model(size)
    if dtype == torch.float32:
        model.float()
    adapter = peft.LoraConfig(r=8, target_modules=target_modules, lora_dropout=dropout, task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, adapter)
    generator = torch.Generator().manual_seed(0)
    for parameter in trained(model):  # a fresh adapter is half zeros, which would leave the other half no gradient
        parameter.data = (0.02 * torch.randn(parameter.shape, generator=generator)).to(parameter)
    return model


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def texts(count, longest, seed):
    """Of ragged lengths, from a third of `longest` tokens up."""
    draw = random.Random(seed)
    return ["".join(draw.choices(string.ascii_letters, k=draw.randint(longest // 3, longest))) for _ in range(count)]


def build_trainer(size, model, prompts, script=None, **settings):
    """Each step has every prompt."""
    return make_trainer(
        prompts,
        script,
        model=model,
        use_cpu=not GPU,
        bf16=model.dtype == torch.bfloat16,
        num_generations=ROLLOUTS,
        max_completion_length=size.new_tokens,
        per_device_train_batch_size=size.micro_batch,
        gradient_accumulation_steps=len(prompts) * ROLLOUTS // size.micro_batch,
        **settings,
    )
