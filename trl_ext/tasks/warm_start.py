"""The proving ground's model: a tiny Llama, taught running sums by a teacher who slips.

The teacher never slips on levels 1 and 2, slips more and more on 3 to 6, and never shows 7 or 8. The model reads no
English: any run of words is one token. So that feedback can reach it all the same, it also learns to try again after
an attempt, and to copy an answer that is stated after one.
"""

import random
import string
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from tqdm.auto import trange

from trl_ext.kernels import pad_rows
from trl_ext.tasks import cache, running_sums

_SUMS_ERROR_RATES = {1: 0.0, 2: 0.0, 3: 0.35, 4: 0.5, 5: 0.6, 6: 0.7}
"""How often the teacher slips when it adds a level's own number.

Each sum has one wrong result of its own. Random slips would let training cure them all at once, by growing confident.
"""
_SUMS_STEPS, _SUMS_LEARNING_RATE = 700, 3e-3
_SUMS_UNKNOWN = "…"
_SUMS_VOCABULARY = [
    "<pad>",
    "<eos>",
    _SUMS_UNKNOWN,
    "=",
    "\\boxed{",
    "}",
    *string.digits,
    *(f"+{d}" for d in string.digits),
]


def running_sums_model_folder() -> Path:
    """The model's folder, built on first use. A change to the task or to this file gives a new one."""
    return cache.get_or_build_model(
        "running-sums",
        (__file__, running_sums.__file__),
        lambda: _train_running_sums_model(running_sums_tokenizer()),
        running_sums_tokenizer,
    )


def running_sums_tokenizer() -> Any:
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({t: i for i, t in enumerate(_SUMS_VOCABULARY)}, _SUMS_UNKNOWN)
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\+?\d|=|\\boxed\{|\}"), "isolated")
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", padding_side="left"
    )


def _train_running_sums_model(tokenizer: Any) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(_SUMS_VOCABULARY),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.06,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},  # short texts need fine positions
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    model, teacher = transformers.LlamaForCausalLM(config), _SumsDemonstrator()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.1)
    for step in trange(_SUMS_STEPS, desc="warm start", leave=False, disable=None):
        optimizer.param_groups[0]["lr"] = _SUMS_LEARNING_RATE * min((step + 1) / 50, 1, (1 - step / _SUMS_STEPS) / 0.3)
        for lesson, count in ((teacher.solve, 48), (teacher.revise, 12)):
            pairs = [tokenizer(list(lesson()))["input_ids"] for _ in range(count)]
            ids = pad_rows([[*prompt, *reply, 1] for prompt, reply in pairs], 0, dtype=torch.int64)
            labels = pad_rows([[-100] * len(prompt) + [*reply, 1] for prompt, reply in pairs], -100, dtype=torch.int64)
            (model(ids, labels=labels).loss * count / 48).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


class _SumsDemonstrator:
    """Each lesson is a prompt and its reply. No prompt is in the training or the held-out split."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._problems = {level: running_sums.problems(level)["warm_start"] for level in running_sums.LEVELS}
        self._errors = {
            (level, digit): self._random.randrange(1, 10) for level in _SUMS_ERROR_RATES for digit in range(10)
        }

    def solve(self) -> tuple[str, str]:
        level = self._random.choice(list(_SUMS_ERROR_RATES))
        terms = self._random.choice(self._problems[level])
        totals = [terms[0]]
        for term in terms[1:]:
            slips = term > 1 and self._random.random() < _SUMS_ERROR_RATES[level]
            totals.append((totals[-1] + term + slips * self._errors[level, totals[-1]]) % 10)
        return running_sums.question(terms), "".join(map(str, totals[1:]))

    def revise(self) -> tuple[str, str]:
        """The stated answers are random digits, so copying them teaches no addition."""
        quoted = ["".join(self._random.choices(string.digits, k=running_sums.LENGTH)) for _ in range(4)]
        quoted = quoted[: self._random.choice([1, 2, 2, 4])]
        if len(quoted) == 1:
            prompt, reply = self.solve()
        else:
            terms = self._random.choice(self._problems[self._random.choice(running_sums.LEVELS)])
            prompt, reply = running_sums.question(terms), quoted[-1]
        return _SUMS_UNKNOWN.join([prompt, *quoted, ""]), reply
