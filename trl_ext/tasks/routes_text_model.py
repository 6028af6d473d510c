"""The models of the task `routes-text`: a tiny Llama that was shown faulty walks, and a teacher that was trained on.

They read no English: any other text is one token.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from tqdm.auto import trange

from trl_ext.kernels import pad_rows
from trl_ext.tasks import cache, routes, routes_text
from trl_ext.tasks.routes import NODES, as_waypoint

_TEXT_INVALID_RATE, _TEXT_RANDOM_RATE = 0.08, 0.3
"""The shares of the moves shown that follow no edge, and that follow any edge. The rest are on a shortest walk."""
_LEVELS_SHOWN = range(1, 7)
_TEXT_STEPS, _TEACHERS_STEPS, _WALKS, _TEXT_LEARNING_RATE = 2000, 600, 48, 4e-3
_TEXT_PAD, _END, _TEXT_UNKNOWN = "<pad>", "<eos>", "…"
_TEXT_IDS = {token: i for i, token in enumerate([_TEXT_PAD, _END, _TEXT_UNKNOWN, *NODES, *map(as_waypoint, NODES)])}
_SOURCES = (__file__, routes.__file__, routes_text.__file__)


def routes_text_model_folder() -> Path:
    return cache.get_or_build_model("routes-text", _SOURCES, _student, routes_text_tokenizer)


def routes_teacher_model_folder() -> Path:
    return cache.get_or_build_model("routes-teacher", _SOURCES, _teacher, routes_text_tokenizer)


def routes_text_tokenizer() -> Any:
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(_TEXT_IDS, _TEXT_UNKNOWN))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\[[A-T]\]|[A-T](?![a-z])"), "isolated")
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=_TEXT_PAD, eos_token=_END, padding_side="left"
    )


def _student() -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(_TEXT_IDS),
        num_hidden_layers=3,
        num_attention_heads=4,
        hidden_size=64,
        intermediate_size=128,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},  # short texts need fine positions
        initializer_range=0.06,
        bos_token_id=None,
        pad_token_id=_TEXT_IDS[_TEXT_PAD],
        eos_token_id=_TEXT_IDS[_END],
    )
    return _train_on_walks(
        transformers.LlamaForCausalLM(config),
        routes_text_demonstrations(_LEVELS_SHOWN, _TEXT_INVALID_RATE),
        _TEXT_STEPS,
    )


def _teacher() -> Any:
    """The student, trained on with walks of every level that never slip."""
    student = transformers.LlamaForCausalLM.from_pretrained(routes_text_model_folder())
    return _train_on_walks(student, routes_text_demonstrations(routes_text.LEVELS, 0), _TEACHERS_STEPS)


def _train_on_walks(model: Any, walks: Iterator[tuple[str, str]], steps: int) -> Any:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.1)
    for step in trange(steps, desc="warm start", leave=False, disable=None):
        optimizer.param_groups[0]["lr"] = _TEXT_LEARNING_RATE * min((step + 1) / 50, 1, (1 - step / steps) / 0.3)
        batch = sorted((_ids_and_labels(*lesson) for lesson in islice(walks, _WALKS)), key=lambda pair: len(pair[0]))
        for part in (batch[: 2 * _WALKS // 3], batch[2 * _WALKS // 3 :]):  # so that less is padding
            ids = pad_rows([ids for ids, _ in part], _TEXT_IDS[_TEXT_PAD], dtype=torch.int64)
            labels = pad_rows([labels for _, labels in part], -100, dtype=torch.int64)
            model(ids, labels=labels, num_items_in_batch=1, use_cache=False).loss.backward()  # a sum over tokens
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def _ids_and_labels(stops: str, walk: str) -> tuple[list[int], list[int]]:
    prompt = [_TEXT_IDS[token] for token in (*map(as_waypoint, stops[1:]), stops[0])]
    reply = [_TEXT_IDS[token] for token in (*walk, _END)]
    return prompt + reply, [-100] * len(prompt) + reply


def routes_text_demonstrations(levels: Sequence[int], slips: float) -> Iterator[tuple[str, str]]:
    """Stops, and a walk that passes them. No prompt is in a split of the task."""
    chance = random.Random(0)
    reserved = {row["start"] + row["waypoints"] for split in routes_text.splits().values() for row in split}
    while True:
        stops = routes.draw_stops(chance.choice(levels), chance)
        if stops in reserved:
            continue
        walk = stops[0]
        for goal in stops[1:]:
            while walk[-1] != goal:
                walk += routes.shown_move(walk[-1], goal, slips, _TEXT_RANDOM_RATE, chance)
        yield stops, walk[1:]
