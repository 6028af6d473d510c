"""The model of the task `routes`: a tiny Llama, taught to walk by a teacher who slips and wanders.

Every turn reads its whole context again, so the chat template is as short as can be: a move is one token and `<eos>`,
and its result is one token. The model reads no English: any other text is one token.
"""

import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from tqdm.auto import trange

from trl_ext.kernels import pad_rows
from trl_ext.tasks import cache, routes
from trl_ext.tasks.routes import ARRIVED, END_OF_TURN, LOST, NODES, as_move, as_waypoint

_ROUTES_INVALID_RATE, _ROUTES_RANDOM_RATE = 0.08, 0.3
"""The shares of the teacher's moves that follow no edge, and that follow any edge. The rest are on a shortest walk."""
_ROUTES_STEPS, _EPISODES, _ROUTES_LEARNING_RATE = 600, 48, 6e-3
_ROUTES_PAD, _ROUTES_UNKNOWN = "<pad>", "…"
_ROUTES_VOCABULARY = [
    _ROUTES_PAD,
    END_OF_TURN,
    _ROUTES_UNKNOWN,
    ARRIVED,
    LOST,
    *NODES,
    *map(as_waypoint, NODES),
    *map(as_move, NODES),
]
_ROUTES_IDS = {token: i for i, token in enumerate(_ROUTES_VOCABULARY)}

# TRL accepts a template only if it can show any call, so other tools than `move` are spelt out.
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "{% if call.function.name == 'move' %}→{{ call.function.arguments.to }}{% else %}{{ call.function }}{% endif %}"
    "{% endfor %}{% if message.role != 'tool' %}<eos>{% endif %}{% endfor %}"
)
_RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor_pattern": r"\Z",  # the chat template writes no part of a reply
    "fields": {
        "tool_calls": {
            "open": "→",
            "close": END_OF_TURN,  # so a turn has one call at most, and `→B→C` names no node
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "move", "arguments": {"to": "{content}"}}},
        },
        "content": {"close": END_OF_TURN},
    },
}


def routes_model_folder() -> Path:
    """The model's folder, built on first use. A change to the task or to this file gives a new one."""
    return cache.get_or_build_model("routes", (__file__, routes.__file__), _train_routes_model, routes_tokenizer)


def routes_tokenizer() -> Any:
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(_ROUTES_IDS, _ROUTES_UNKNOWN))
    known = tokenizers.Regex(r"\[(?:[A-T]|arrived|lost)\]|→?[A-T](?![a-z])")
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(known, "isolated")
    core.decoder = tokenizers.decoders.Fuse()
    result: Any = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=_ROUTES_PAD, eos_token=END_OF_TURN, padding_side="left"
    )
    result.chat_template, result.response_template = _CHAT_TEMPLATE, _RESPONSE_TEMPLATE
    return result


def _new_routes_model() -> Any:
    config = transformers.LlamaConfig(
        vocab_size=len(_ROUTES_VOCABULARY),
        num_hidden_layers=2,
        num_attention_heads=4,
        hidden_size=64,
        intermediate_size=128,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},  # short texts need fine positions
        initializer_range=0.06,
        bos_token_id=None,
        pad_token_id=_ROUTES_IDS[_ROUTES_PAD],
        eos_token_id=_ROUTES_IDS[END_OF_TURN],
    )
    return transformers.LlamaForCausalLM(config)


def _train_routes_model() -> Any:
    torch.manual_seed(0)
    model, episodes = _new_routes_model(), routes_demonstrations()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.1)
    for step in trange(_ROUTES_STEPS, desc="warm start", leave=False, disable=None):
        optimizer.param_groups[0]["lr"] = _ROUTES_LEARNING_RATE * min(
            (step + 1) / 50, 1, (1 - step / _ROUTES_STEPS) / 0.3
        )
        batch = sorted(islice(episodes, _EPISODES), key=len)
        for part in (batch[: 2 * _EPISODES // 3], batch[2 * _EPISODES // 3 :]):  # so that less is padding
            ids = pad_rows(
                [[_ROUTES_IDS[token] for token, _ in episode] for episode in part],
                _ROUTES_IDS[_ROUTES_PAD],
                dtype=torch.int64,
            )
            taught = pad_rows([[is_own for _, is_own in episode] for episode in part], 0, dtype=torch.bool)
            model(ids, labels=ids.where(taught, -100), num_items_in_batch=1).loss.backward()  # a sum over tokens
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def routes_demonstrations() -> Iterator[list[tuple[str, bool]]]:
    """The teacher's episodes: each token, and whether the teacher wrote it. No prompt is in a split of the task."""
    chance = random.Random(0)
    reserved = {stops for level in routes.LEVELS for split in routes.problems(level).values() for stops in split}
    while True:
        stops = routes.draw_stops(chance.choice(routes.LEVELS), chance)
        if stops not in reserved:
            yield _demonstrate_episode(stops, chance)


def _demonstrate_episode(stops: str, chance: random.Random) -> list[tuple[str, bool]]:
    environment = routes.Routes()
    environment.reset(start=stops[0], waypoints=stops[1:])
    episode = [(token, False) for token in (stops[0], *map(as_waypoint, stops[1:]), END_OF_TURN)]
    node, result = stops[0], as_waypoint(stops[1])
    while result not in (ARRIVED, LOST):
        node = routes.shown_move(node, result.strip("[]"), _ROUTES_INVALID_RATE, _ROUTES_RANDOM_RATE, chance)
        result = environment.move(node)
        episode += [(as_move(node), True), (END_OF_TURN, True), (result, False)]
    return [*episode, (END_OF_TURN, True)]
