"""Episodes of dictated lengths, which `generate` and the group sampler both have to sample token by token."""

import torch
import transformers

from trl_ext.testing import call
from trl_ext.testing.agents import agent_tokenizer

CALL = call("look")


def with_tool_calls(tokenizer):
    """Give a tokenizer the test kit's chat template for tools, and one token that calls `look`."""
    kit = agent_tokenizer()
    tokenizer.chat_template = kit.chat_template.replace("<eos>", tokenizer.eos_token)
    content = {"close": tokenizer.eos_token, "content": "text"}
    tokenizer.response_template = kit.response_template | {
        "start_anchor": f"{tokenizer.eos_token}a:",
        "fields": kit.response_template["fields"] | {"content": content},
    }
    tokenizer.add_tokens([CALL])
    return tokenizer


class Dictation(transformers.TrainerCallback):
    """Masks the head's logits while a step generates, so that each turn is words, a call of `look`, and the end token.

    The vocabulary's words are dealt into classes. A word of class n must be followed by one of class n − 1, and class
    0 is the call. So the first word of a turn fixes its length, and the model is still free to choose among words.

    Args:
        lengths: For each turn, the tokens of each row, at least 3. A sampler may deal a turn's lengths in any order.
    """

    def __init__(self, model, tokenizer, lengths):
        self._lengths, self._turn, self._is_on = lengths, 0, False
        self.prefilled = self.decoded = 0
        """Positions that went through the model in generation."""
        size, longest = len(model.get_output_embeddings().weight), max(map(max, lengths))
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        words = torch.tensor([token for token, text in enumerate(texts) if text.strip().isalpha()])
        # How many tokens follow each in its turn. The others are never drawn.
        following = torch.full((size,), -1)
        following[words] = 2 + torch.arange(len(words)) % (longest - 2)
        following[tokenizer.convert_tokens_to_ids(CALL)], following[tokenizer.eos_token_id] = 1, 0
        self._following = following
        self._masks = torch.where(following == torch.arange(longest)[:, None], 0.0, -torch.inf)
        model.get_input_embeddings().register_forward_pre_hook(self._note_ids)
        model.get_output_embeddings().register_forward_hook(self._mask_logits)

    def on_step_begin(self, args, *_, **__):
        """Not before, since the fast paths are first tried on the model as it is."""
        self._turn, self._is_on = 0, True
        self._following, self._masks = self._following.to(args.device), self._masks.to(args.device)

    def _note_ids(self, module, inputs):
        self._ids = inputs[0].flatten()

    def _mask_logits(self, module, inputs, logits):
        if not self._is_on or torch.is_grad_enabled():
            return logits
        rows = logits.shape[:-1].numel()
        if len(self._ids) == rows:
            self.decoded += rows
            to_come = self._following[self._ids].clamp(min=1)  # a row that has finished draws the end token again
        else:
            self.prefilled += len(self._ids)
            to_come = torch.tensor(self._lengths[self._turn][:rows], device=logits.device)
            self._turn += 1
        return logits.add_(self._masks[to_come - 1].view_as(logits))
