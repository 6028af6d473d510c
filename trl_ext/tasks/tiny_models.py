"""The tasks' models: tiny Llamas that are warm-started on first use, and then cached on disk.

A warm start is supervised training on demonstrations that contain mistakes, so that RL has something left to improve.
No demonstration uses a prompt from a task's training or test split. The models know no English: any text outside their
small vocabularies becomes one unknown token.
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
from torch import Tensor
from tqdm.auto import trange

from trl_ext.kernels import pad_rows
from trl_ext.tasks import routes, routes_text, running_sums
from trl_ext.tasks.routes import ARRIVED, END_OF_TURN, LOST, NODES, as_move, as_waypoint

_PAD, _UNKNOWN = "<pad>", "…"
_SPECIAL_TOKENS = (_PAD, END_OF_TURN, _UNKNOWN)
"""Every vocabulary starts with these."""
_PAD_ID, _EOS_ID = 0, 1
_IGNORE_INDEX = -100
_BATCH_SIZE = 48

_Example = tuple[list[int], list[int]]
"""A demonstration's token ids, and their labels."""


def get_or_build_model(
    name: str, sources: Sequence[str], build_model: Callable[[], Any], build_tokenizer: Callable[[], Any]
) -> Path:
    """Return the folder of a cached model, and build the model first if it is not in the cache.

    Args:
        sources: The source files that determine the model. A change to any of them gives a new folder.
    """
    digest = hashlib.sha256(b"".join(Path(file).read_bytes() for file in sources)).hexdigest()
    cache_dir = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trl-ext")
    cache_dir.mkdir(parents=True, exist_ok=True)
    path = cache_dir / f"{name}-{digest[:12]}"
    with FileLock(f"{path}.lock"):
        if not path.is_dir():
            with tempfile.TemporaryDirectory(dir=cache_dir) as scratch, torch.random.fork_rng(devices=[]):
                draft = Path(scratch, "model")
                build_model().save_pretrained(draft)
                build_tokenizer().save_pretrained(draft)
                draft.rename(path)
    return path


def _make_vocabulary(*tokens: str) -> dict[str, int]:
    """Return the ids of the special tokens, followed by these tokens."""
    return {token: i for i, token in enumerate((*_SPECIAL_TOKENS, *tokens))}


def _make_tokenizer(vocabulary: dict[str, int], token_pattern: str) -> Any:
    """Return a tokenizer in which each match of the pattern is one token, and so is any text between matches."""
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, _UNKNOWN))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(token_pattern), "isolated")
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=_PAD, eos_token=END_OF_TURN, padding_side="left"
    )


def _make_llama(vocab_size: int, num_layers: int) -> Any:
    """Seed torch's global generator, and return an untrained tiny Llama."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        num_hidden_layers=num_layers,
        num_attention_heads=4,
        hidden_size=64,
        intermediate_size=128,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},  # a low base tells nearby positions apart
        initializer_range=0.06,
        bos_token_id=None,
        pad_token_id=_PAD_ID,
        eos_token_id=_EOS_ID,
    )
    return transformers.LlamaForCausalLM(config)


def _warm_start(model: Any, compute_losses: Callable[[], Iterator[Tensor]], steps: int, learning_rate: float) -> Any:
    """Train the model with AdamW, and return it. Each step adds up the gradients of what `compute_losses` yields.

    The learning rate warms up for 50 steps, and decays linearly over the last 30% of the steps.
    """
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.1)
    for step in trange(steps, desc="warm start", leave=False, disable=None):
        optimizer.param_groups[0]["lr"] = learning_rate * min((step + 1) / 50, 1, (1 - step / steps) / 0.3)
        for loss in compute_losses():
            torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def _make_example(prompt_ids: list[int], reply_ids: list[int]) -> _Example:
    """Join a prompt and its reply, and append the end token. Only the reply and the end token are trained on."""
    return [*prompt_ids, *reply_ids, _EOS_ID], [_IGNORE_INDEX] * len(prompt_ids) + [*reply_ids, _EOS_ID]


def _compute_loss(model: Any, examples: Sequence[_Example], **loss_options: Any) -> Tensor:
    """Return the language-modelling loss of the examples, padded into one batch."""
    ids = pad_rows([ids for ids, _ in examples], _PAD_ID, dtype=torch.int64)
    labels = pad_rows([labels for _, labels in examples], _IGNORE_INDEX, dtype=torch.int64)
    loss: Tensor = model(ids, labels=labels, use_cache=False, **loss_options).loss
    return loss


# The model of `running-sums`

_SUMS_VOCABULARY = _make_vocabulary("=", "\\boxed{", "}", *string.digits, *(f"+{digit}" for digit in string.digits))
_SUMS_ERROR_RATES = {1: 0.0, 2: 0.0, 3: 0.35, 4: 0.5, 5: 0.6, 6: 0.7}
"""For each level, how often a demonstration gets the addition of that level's number wrong.

Levels 7 and 8 are never demonstrated. Each sum has one fixed wrong result. If the errors were random, RL could remove
them all at once, just by making the model more confident.
"""
_SUMS_STEPS, _SUMS_LEARNING_RATE = 700, 3e-3
_REVISIONS_PER_BATCH = 12


def running_sums_model_folder() -> Path:
    """Return the folder of `task:running-sums`.

    So that feedback can reach a model that knows no English, it also learns to try again after an attempt, and to copy
    an answer that is stated after an attempt.
    """
    sources = (__file__, running_sums.__file__)
    return get_or_build_model("running-sums", sources, _train_running_sums_model, running_sums_tokenizer)


def running_sums_tokenizer() -> Any:
    """Return the tokenizer of `task:running-sums`."""
    return _make_tokenizer(_SUMS_VOCABULARY, r"\+?\d|=|\\boxed\{|\}")


def _train_running_sums_model() -> Any:
    """Train a new model on solutions and revisions of running sums."""
    model = _make_llama(len(_SUMS_VOCABULARY), num_layers=2)
    tokenizer, demonstrator = running_sums_tokenizer(), _SumsDemonstrator()

    def compute_losses() -> Iterator[Tensor]:
        for demonstrate, count in ((demonstrator.solve, _BATCH_SIZE), (demonstrator.revise, _REVISIONS_PER_BATCH)):
            examples = [_make_example(*tokenizer(list(demonstrate()))["input_ids"]) for _ in range(count)]
            yield _compute_loss(model, examples) * count / _BATCH_SIZE

    return _warm_start(model, compute_losses, _SUMS_STEPS, _SUMS_LEARNING_RATE)


class _SumsDemonstrator:
    """Writes the demonstrations for running sums. Each is a prompt and its reply."""

    def __init__(self) -> None:
        self._rng = random.Random(0)
        self._problems = {level: running_sums.problems(level)["warm_start"] for level in running_sums.LEVELS}
        self._errors = {
            (level, digit): self._rng.randrange(1, 10) for level in _SUMS_ERROR_RATES for digit in range(10)
        }

    def solve(self) -> tuple[str, str]:
        """Return a question and an answer, with errors at the rate of its level."""
        level = self._rng.choice(list(_SUMS_ERROR_RATES))
        terms = self._rng.choice(self._problems[level])
        totals = [terms[0]]
        for term in terms[1:]:
            is_wrong = term > 1 and self._rng.random() < _SUMS_ERROR_RATES[level]
            totals.append((totals[-1] + term + is_wrong * self._errors[level, totals[-1]]) % 10)
        return running_sums.question(terms), "".join(map(str, totals[1:]))

    def revise(self) -> tuple[str, str]:
        """Return a question followed by one or more quoted answers, and the reply.

        After a single quoted answer, the reply is a new attempt. After several, it copies the last. The quoted answers
        are random digits, so copying them teaches no addition.
        """
        quoted = ["".join(self._rng.choices(string.digits, k=running_sums.LENGTH)) for _ in range(4)]
        quoted = quoted[: self._rng.choice([1, 2, 2, 4])]
        if len(quoted) == 1:
            prompt, reply = self.solve()
        else:
            terms = self._rng.choice(self._problems[self._rng.choice(running_sums.LEVELS)])
            prompt, reply = running_sums.question(terms), quoted[-1]
        return _UNKNOWN.join([prompt, *quoted, ""]), reply


# The model of `routes`

_INVALID_MOVE_RATE, _RANDOM_MOVE_RATE = 0.08, 0.3
"""How often a demonstrated move follows no edge, and a random edge. The other moves are on a shortest walk."""
_ROUTES_STEPS, _ROUTES_LEARNING_RATE = 600, 6e-3
_ROUTES_VOCABULARY = _make_vocabulary(ARRIVED, LOST, *NODES, *map(as_waypoint, NODES), *map(as_move, NODES))

# TRL accepts a template only if it can show any call, so calls of tools other than `move` are spelt out.
_ROUTES_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "{% if call.function.name == 'move' %}→{{ call.function.arguments.to }}{% else %}{{ call.function }}{% endif %}"
    "{% endfor %}{% if message.role != 'tool' %}<eos>{% endif %}{% endfor %}"
)
_ROUTES_RESPONSE_TEMPLATE = {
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
    """Return the folder of `task:routes`."""
    return get_or_build_model("routes", (__file__, routes.__file__), _train_routes_model, routes_tokenizer)


def routes_tokenizer() -> Any:
    """Return the tokenizer of `task:routes`.

    Generation may process the whole context again in every turn, so the chat template is as short as possible. A move
    is one token and `<eos>`, and its result is one token.
    """
    tokenizer = _make_tokenizer(_ROUTES_VOCABULARY, r"\[(?:[A-T]|arrived|lost)\]|→?[A-T](?![a-z])")
    tokenizer.chat_template, tokenizer.response_template = _ROUTES_CHAT_TEMPLATE, _ROUTES_RESPONSE_TEMPLATE
    return tokenizer


def routes_demonstrations() -> Iterator[list[tuple[str, bool]]]:
    """Yield episodes without end. Each is a list of (token, whether it belongs to the agent's turn)."""
    rng = random.Random(0)
    reserved = {stops for level in routes.LEVELS for split in routes.problems(level).values() for stops in split}
    while True:
        stops = routes.draw_stops(rng.choice(routes.LEVELS), rng)
        if stops not in reserved:
            yield _demonstrate_episode(stops, rng)


def _demonstrate_episode(stops: str, rng: random.Random) -> list[tuple[str, bool]]:
    """Roll out one episode in the environment, with the demonstrator's imperfect moves."""
    environment = routes.Routes()
    environment.reset(start=stops[0], waypoints=stops[1:])
    episode = [(token, False) for token in (stops[0], *map(as_waypoint, stops[1:]), END_OF_TURN)]
    node, result = stops[0], as_waypoint(stops[1])
    while result not in (ARRIVED, LOST):
        node = routes.shown_move(node, result.strip("[]"), _INVALID_MOVE_RATE, _RANDOM_MOVE_RATE, rng)
        result = environment.move(node)
        episode += [(as_move(node), True), (END_OF_TURN, True), (result, False)]
    return [*episode, (END_OF_TURN, True)]


def _encode_episode(episode: list[tuple[str, bool]]) -> _Example:
    """Return an episode as an example in which only the agent's turns are trained on."""
    ids = [_ROUTES_VOCABULARY[token] for token, _ in episode]
    return ids, [_ROUTES_VOCABULARY[token] if is_agents else _IGNORE_INDEX for token, is_agents in episode]


def _train_routes_model() -> Any:
    """Train a new model on demonstrated episodes."""
    model = _make_llama(len(_ROUTES_VOCABULARY), num_layers=2)
    return _train_on_walks(model, map(_encode_episode, routes_demonstrations()), _ROUTES_STEPS, _ROUTES_LEARNING_RATE)


def _train_on_walks(model: Any, examples: Iterator[_Example], steps: int, learning_rate: float) -> Any:
    """Warm-start a model on walks, whose lengths vary widely. The loss is summed over tokens."""

    def compute_losses() -> Iterator[Tensor]:
        batch = sorted(islice(examples, _BATCH_SIZE), key=lambda example: len(example[0]))
        num_short = 2 * _BATCH_SIZE // 3
        for micro_batch in (batch[:num_short], batch[num_short:]):  # short and long walks apart, to save padding
            yield _compute_loss(model, micro_batch, num_items_in_batch=1)

    return _warm_start(model, compute_losses, steps, learning_rate)


# The student and the teacher of `routes-text`

_STUDENT_LEVELS = range(1, 7)
_STUDENT_STEPS, _TEACHER_STEPS, _TEXT_LEARNING_RATE = 2000, 600, 4e-3
_TEXT_VOCABULARY = _make_vocabulary(*NODES, *map(as_waypoint, NODES))
_TEXT_SOURCES = (__file__, routes.__file__, routes_text.__file__)


def routes_text_model_folder() -> Path:
    """Return the folder of `task:routes-text`, the student."""
    return get_or_build_model("routes-text", _TEXT_SOURCES, _train_student, routes_text_tokenizer)


def routes_teacher_model_folder() -> Path:
    """Return the folder of `task:routes-teacher`, a stronger model to distil from."""
    return get_or_build_model("routes-teacher", _TEXT_SOURCES, _train_teacher, routes_text_tokenizer)


def routes_text_tokenizer() -> Any:
    """Return the tokenizer of `task:routes-text` and `task:routes-teacher`."""
    return _make_tokenizer(_TEXT_VOCABULARY, r"\[[A-T]\]|[A-T](?![a-z])")


def routes_text_demonstrations(levels: Sequence[int], invalid_rate: float) -> Iterator[tuple[str, str]]:
    """Yield (stops, a walk that visits them) without end. A move follows no edge with probability `invalid_rate`."""
    rng = random.Random(0)
    reserved = {row["start"] + row["waypoints"] for split in routes_text.splits().values() for row in split}
    while True:
        stops = routes.draw_stops(rng.choice(levels), rng)
        if stops in reserved:
            continue
        walk = stops[0]
        for goal in stops[1:]:
            while walk[-1] != goal:
                walk += routes.shown_move(walk[-1], goal, invalid_rate, _RANDOM_MOVE_RATE, rng)
        yield stops, walk[1:]


def _encode_walks(levels: Sequence[int], invalid_rate: float) -> Iterator[_Example]:
    """Yield `routes_text_demonstrations` as examples."""
    for stops, walk in routes_text_demonstrations(levels, invalid_rate):
        prompt = (*map(as_waypoint, stops[1:]), stops[0])
        yield _make_example([_TEXT_VOCABULARY[token] for token in prompt], [_TEXT_VOCABULARY[node] for node in walk])


def _train_student() -> Any:
    """Train a new model on walks of the lower levels, some of whose moves are invalid."""
    model = _make_llama(len(_TEXT_VOCABULARY), num_layers=3)
    examples = _encode_walks(_STUDENT_LEVELS, _INVALID_MOVE_RATE)
    return _train_on_walks(model, examples, _STUDENT_STEPS, _TEXT_LEARNING_RATE)


def _train_teacher() -> Any:
    """Train the student further, on walks of every level with no invalid moves."""
    student = transformers.LlamaForCausalLM.from_pretrained(routes_text_model_folder())
    return _train_on_walks(student, _encode_walks(routes_text.LEVELS, 0), _TEACHER_STEPS, _TEXT_LEARNING_RATE)
