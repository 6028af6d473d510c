"""A tiny character-level model and tokenizer, and a way for a test to dictate the model's completions."""

import string
from collections import Counter
from collections.abc import Callable
from typing import Any

import tokenizers
import torch
import transformers
from accelerate.utils import gather_object

from trl_ext.kernels import pad_rows

Script = Callable[[str, int, int], str]
"""Returns a completion, given the prompt, the sample's number in this call, and how many earlier calls had the prompt.
"""

_VOCABULARY = ["<pad>", "<eos>", "<unk>", *string.printable]
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def tiny_tokenizer() -> Any:
    """Return a tokenizer with one token for each printable ASCII character, and a chat template."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(_VOCABULARY)}, [], unk_token="<unk>"))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        padding_side="left",
        chat_template=_CHAT_TEMPLATE,
    )


def tiny_model(architecture: str = "llama", **config: Any) -> Any:
    """Return a two-layer fp32 model for `tiny_tokenizer`, with the same weights on every call.

    The weights are large enough for tokens to differ in probability. `architecture` is a transformers model type, and
    `config` overrides the values of its config.
    """
    settings = {
        "vocab_size": len(_VOCABULARY),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": None,
    }
    if architecture == "gpt2":
        settings |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        settings |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(architecture, **(settings | config))
        return transformers.AutoModelForCausalLM.from_config(config)


def scripted(model: Any, script: Script) -> Any:
    """Make `model.generate` return the completions that `script` dictates, and return the model.

    `script` is called with the prompt, the sample's number within this call of `generate`, and the number of earlier
    calls that had this prompt. The result is the same on any number of ranks. Completions are truncated at the length
    limit.
    """
    tokenizer, visits = tiny_tokenizer(), Counter[str]()

    def generate(input_ids: torch.Tensor, generation_config: Any, **_: Any) -> torch.Tensor:
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        local_prompts = [(rank, prompt) for prompt in tokenizer.batch_decode(input_ids, skip_special_tokens=True)]
        seen, completions = Counter[str](), []
        for owner, prompt in gather_object(local_prompts):
            if owner == rank:
                ids = tokenizer(script(prompt, seen[prompt], visits[prompt]))["input_ids"]
                completions.append([*ids, tokenizer.eos_token_id][: generation_config.max_new_tokens])
            seen[prompt] += 1
        visits.update(seen.keys())
        return torch.cat([input_ids, pad_rows(completions, dtype=torch.int64, device=input_ids.device)], dim=1)

    model.generate = generate
    return model
