"""The sizes of the workloads, models with random weights, and random text for them."""

import random
import string
from dataclasses import dataclass, replace

import peft
import torch
import transformers
import trl

from benchmarks.speed.measuring import DEVICE
from benchmarks.speed.workload import ROLLOUTS, build_trainer
from trl_ext.testing import tiny_tokenizer

LORA = {"r": 16, "target_modules": "all-linear"}
DEFAULT_LORA = {"r": 8, "lora_dropout": trl.ModelConfig.lora_dropout}


@dataclass(frozen=True)
class Size:
    model: dict
    large_model: dict
    prompts: int
    """In a timed step."""
    prompt_tokens: int
    new_tokens: int
    long_prompt_tokens: int
    long_new_tokens: int
    kernel_rows: int
    kernel_width: int
    micro_batch: int = 16
    checkpointing: bool = False

    def with_long_rows(self):
        lengths = {"prompt_tokens": self.long_prompt_tokens, "new_tokens": self.long_new_tokens}
        return replace(self, **lengths, micro_batch=ROLLOUTS, checkpointing=True)

    def with_large_model(self):
        return replace(self, model=self.large_model)


def _shape(vocabulary, hidden, intermediate, layers, heads, key_heads, is_tied):
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "tie_word_embeddings": is_tied,
    }


_SMALL, _LARGE = _shape(151_936, 1536, 8960, 28, 12, 2, True), _shape(152_064, 3584, 18_944, 28, 28, 4, False)
FULL = Size(
    _SMALL,
    _LARGE,
    prompts=16,
    prompt_tokens=192,
    new_tokens=192,
    long_prompt_tokens=256,
    long_new_tokens=2048,
    kernel_rows=32,
    kernel_width=512,
)
"""The models have the shapes of Qwen2.5-1.5B and Qwen2.5-7B."""
TINY = Size(_shape(1000, 64, 128, 2, 4, 2, True), _shape(1000, 64, 128, 2, 4, 2, False), 4, 24, 16, 24, 32, 2, 16)


def build_model(size, adapter=None, dtype=torch.bfloat16):
    """With LoRA if `adapter` has its settings. The weights are the same at every call, and in either dtype."""
    torch.manual_seed(0)
    config = transformers.Qwen2Config(**size.model, pad_token_id=0, eos_token_id=1, bos_token_id=None)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if dtype == torch.float32:
        model.float()
    if adapter is None:
        return model
    model = peft.get_peft_model(model, peft.LoraConfig(**adapter, task_type="CAUSAL_LM"))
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


def trainer_for(size, trainer_class, model, prompts, **settings):
    """Both sides take the prompts in one order. No gradient is clipped, which would hide an error in its scale."""
    return build_trainer(
        trainer_class,
        model,
        [{"prompt": prompt, "flat": False} for prompt in prompts],
        size.micro_batch,
        size.new_tokens,
        processing_class=tiny_tokenizer(),
        bf16=model.dtype == torch.bfloat16,
        activation_checkpointing=size.checkpointing,
        shuffle_dataset=False,
        max_grad_norm=0.0,
        **settings,
    )
