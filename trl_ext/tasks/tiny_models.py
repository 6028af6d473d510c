"""Keeps the tasks' models, which are built on first use.

The proving ground's model: a tiny Llama, taught running sums by a teacher who slips.

The teacher never slips on levels 1 and 2, slips more and more on 3 to 6, and never shows 7 or 8. The model reads no
English: any run of words is one token. So that feedback can reach it all the same, it also learns to try again after
an attempt, and to copy an answer that is stated after one.

The model of the task `routes`: a tiny Llama, taught to walk by a teacher who slips and wanders.

Every turn reads its whole context again, so the chat template is as short as can be: a move is one token and `<eos>`,
and its result is one token. The model reads no English: any other text is one token.

The models of the task `routes-text`: a tiny Llama that was shown faulty walks, and a teacher that was trained on.

They read no English: any other text is one token.
"""

import hashlib
import os
import random
import string
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from filelock import FileLock
from tqdm.auto import trange

from trl_ext.kernels import pad_rows
from trl_ext.tasks import routes, routes_text, running_sums
from trl_ext.tasks.routes import ARRIVED, END_OF_TURN, LOST, NODES, as_move, as_waypoint


def get_or_build_model(
    name: str, sources: Sequence[str], model: Callable[[], Any], tokenizer: Callable[[], Any]
) -> Path:
    """The model's folder. A change to one of the `sources` files gives a new one."""
    digest = hashlib.sha256(b"".join(Path(file).read_bytes() for file in sources)).hexdigest()
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trl-ext")
    home.mkdir(parents=True, exist_ok=True)
    path = home / f"{name}-{digest[:12]}"
    with FileLock(f"{path}.lock"):
        if not path.is_dir():
            with tempfile.TemporaryDirectory(dir=home) as scratch, torch.random.fork_rng(devices=[]):
                draft = Path(scratch, "model")
                model().save_pretrained(draft)
                tokenizer().save_pretrained(draft)
                draft.rename(path)
    return path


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
    return get_or_build_model(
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
    return get_or_build_model("routes", (__file__, routes.__file__), _train_routes_model, routes_tokenizer)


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


_TEXT_INVALID_RATE, _TEXT_RANDOM_RATE = 0.08, 0.3
"""The shares of the moves shown that follow no edge, and that follow any edge. The rest are on a shortest walk."""
_LEVELS_SHOWN = range(1, 7)
_TEXT_STEPS, _TEACHERS_STEPS, _WALKS, _TEXT_LEARNING_RATE = 2000, 600, 48, 4e-3
_TEXT_PAD, _END, _TEXT_UNKNOWN = "<pad>", "<eos>", "…"
_TEXT_IDS = {token: i for i, token in enumerate([_TEXT_PAD, _END, _TEXT_UNKNOWN, *NODES, *map(as_waypoint, NODES)])}
_SOURCES = (__file__, routes.__file__, routes_text.__file__)


def routes_text_model_folder() -> Path:
    return get_or_build_model("routes-text", _SOURCES, _student, routes_text_tokenizer)


def routes_teacher_model_folder() -> Path:
    return get_or_build_model("routes-teacher", _SOURCES, _teacher, routes_text_tokenizer)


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
