"""The tiny model with a chat template and control tokens of a test's choice."""

import tokenizers

from trl_ext.testing import tiny_model, tiny_tokenizer

CHAT = [{"role": "user", "content": "a"}]


def with_template(template, control, stops):
    """The tiny model and tokenizer with these control tokens, of which the model stops at `stops`."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": list(control)})
    tokenizer.add_tokens([tokenizers.AddedToken(tag, special=False) for tag in ("<think>", "</think>")])
    tokenizer.chat_template, tokenizer.bos_token = template, "<unk>"
    model = tiny_model(vocab_size=len(tokenizer))
    model.generation_config.eos_token_id = [1, *tokenizer.convert_tokens_to_ids(list(stops))]
    return {"model": model, "processing_class": tokenizer}
