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

    Its state is in tensors that keep their place, so that it also works within a captured decoding step.

    Args:
        lengths: For each turn, the tokens of each row, at least 3. A sampler may deal a turn's lengths in any order.
    """

    def __init__(self, model, tokenizer, lengths):
        self.prefilled = self.decoded = 0
        """Positions that went through the model in generation. A captured step's are not counted."""
        size, longest = len(model.get_output_embeddings().weight), max(map(max, lengths))
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        words = torch.tensor([token for token, text in enumerate(texts) if text.strip().isalpha()])
        # How many tokens follow each in its turn. The others are never drawn, and one of them ends each prompt.
        following = torch.full((size,), -1)
        following[words] = 2 + torch.arange(len(words)) % (longest - 2)
        following[tokenizer.convert_tokens_to_ids(CALL)], following[tokenizer.eos_token_id] = 1, 0
        self._following, self._lengths, self._is_on = following, torch.tensor(lengths), False
        self._penalty, self._turn, self._has_called = torch.tensor(0.0), torch.tensor([0]), torch.tensor([False])
        model.get_input_embeddings().register_forward_pre_hook(self._note_ids)
        model.get_output_embeddings().register_forward_hook(self._mask_logits)

    def on_step_begin(self, *_, **__):
        """Not before, since the fast paths are first tried on the model as it is."""
        self._is_on = True
        self._penalty.fill_(-torch.inf)
        self._turn.zero_()
        self._has_called.zero_()

    def _note_ids(self, module, inputs):
        self._ids = inputs[0]
        if self._following.device != self._ids.device:
            for name in ("_following", "_lengths", "_penalty", "_turn", "_has_called"):
                setattr(self, name, getattr(self, name).to(self._ids.device))

    def _mask_logits(self, module, inputs, logits):
        if torch.is_grad_enabled() or logits.shape[1:] != (1, len(self._following)):
            return logits
        if self._ids.shape[1] == 1:
            self.decoded += self._is_on * len(self._ids)
        else:  # the first prefill after a call starts the next turn
            self.prefilled += self._is_on * self._ids.numel()
            self._turn.add_(self._has_called).clamp_(max=len(self._lengths) - 1)
            self._has_called.zero_()
        following = self._following[self._ids[:, -1]]
        if self._ids.shape[1] == 1:
            self._has_called |= (following == 1).any()
        rows = torch.arange(len(logits), device=logits.device) % self._lengths.shape[1]
        # A row that has finished draws the end token again.
        to_come = torch.where(following < 0, self._lengths[self._turn, rows], following.clamp(min=1))
        return logits.add_(torch.where(self._following == to_come[:, None, None] - 1, 0, self._penalty))
