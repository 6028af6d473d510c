"""A frozen model behind `vllm serve`, which gives the log-probs of given tokens as those of a prompt."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

from trl_ext.errors import UsageError
from trl_ext.fast.packing import RolloutInput
from trl_ext.utils import http

API_KEY_VARIABLE = "TRL_EXT_TEACHER_KEY"
"""The environment variable that holds the server's key. Without it, no key is sent."""
VLLM_MINUS_INFINITY = -9999.0
"""What a server sends for a log-prob of −inf, which JSON lacks."""
_TIMEOUT = 10, 300
"""Seconds to connect, and to wait for a reply. With the retries, that stays within the 30 minutes that ranks wait."""
_RETRIES, _BACKOFF = 3, 1.0
_CONNECTIONS = 8
_MOST_PROMPTS, _MOST_TOKENS = 32, 16_384
"""In one request, unless a single row is longer."""


class ServerError(UsageError):
    """The server was reached, and did not do what was asked."""


class ServedModelInfo(NamedTuple):
    name: str
    max_length: int | None
    """The most tokens of a prompt and its completion together."""


class ServedModel:
    """`url` may end in /v1. If the server has several models, as with adapters, `#name` after it chooses one."""

    def __init__(self, url: str) -> None:
        try:
            parts = http.parse_server_url(url, f"the environment variable {API_KEY_VARIABLE}")
        except ValueError as error:
            raise UsageError(f"The teacher's URL cannot be used. {error}.") from None
        root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        self._address, self._wanted = parts._replace(path=root, fragment=""), parts.fragment
        self._name = f"The teacher at {url}"

    def compute_logps(self, rows: Sequence[RolloutInput]) -> list[list[float]]:
        """The log-prob of each token of each row's completion, at temperature 1. Any one rank may call it.

        In an episode whose turns had prompts of their own, tokens outside the turns get 0.
        """
        pieces = [(i, start, piece) for i, row in enumerate(rows) for start, piece in row.sequences()]
        for _, _, piece in pieces:
            self._check(piece)
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            replies = list(pool.map(self._read, _requests([piece for _, _, piece in pieces])))
        results = [[0.0] * len(row.completion_ids) for row in rows]
        for (i, start, _), logps in zip(pieces, (logps for reply in replies for logps in reply), strict=True):
            results[i][start : start + len(logps)] = logps
        return results

    @cached_property
    def info(self) -> ServedModelInfo:
        """The model, as the server lists it."""
        listed = self._call("/v1/models")
        try:
            cards = {card["id"]: card for card in listed["data"]}
            name = self._wanted or next(iter(cards))
        except (LookupError, TypeError, StopIteration):
            raise ServerError(f"{self._name} lists no model. Give the URL of `vllm serve`.") from None
        is_ambiguous = not self._wanted and len({card.get("root") for card in cards.values()}) > 1
        if name not in cards or is_ambiguous:
            raise ServerError(
                f"{self._name} has the models {', '.join(cards)}. End its URL with #NAME, for one of them."
            )
        base = cards.get(cards[name].get("parent"), cards[name])  # an adapter has no length of its own
        return ServedModelInfo(name, base.get("max_model_len"))

    def decode(self, ids: Sequence[int]) -> str:
        """The text that the server's tokenizer makes of these ids, special tokens and all."""
        return str(self._ask("/detokenize", "prompt", tokens=list(ids)))

    def tokenize(self, messages: list[dict[str, str]]) -> list[int]:
        """A finished chat, under the server's template."""
        return list(self._ask("/tokenize", "tokens", messages=messages, add_generation_prompt=False))

    def _check(self, piece: RolloutInput) -> None:
        if piece.images:
            raise UsageError(f"{self._name} is sent only token ids, so it cannot see images. Name the model's folder.")
        length, context = len(piece.prompt_ids) + len(piece.completion_ids), self.info.max_length
        if context and length >= context:  # the server must have room to write one token
            raise UsageError(
                f"{self._name} cannot read a row of {length:,} tokens: its maximum length is {context:,}, of which it "
                "needs one for itself. Raise its --max-model-len, or lower max_completion_length."
            )

    def _read(self, pieces: Sequence[RolloutInput]) -> list[list[float]]:
        """One request. With `prompt_logprobs` of 0, each position lists only the token that stands there."""
        prompts = [[*piece.prompt_ids, *piece.completion_ids] for piece in pieces]
        settings = {"max_tokens": 1, "temperature": 1.0, "prompt_logprobs": 0, "add_special_tokens": False}
        choices = self._ask("/v1/completions", "choices", prompt=prompts, **settings)
        try:
            ordered = sorted(choices, key=lambda choice: choice["index"])
            return [_logps(piece, choice["prompt_logprobs"]) for piece, choice in zip(pieces, ordered, strict=True)]
        except (LookupError, TypeError, ValueError) as error:
            raise ServerError(
                f"{self._name} did not give a finite log-prob for each token ({type(error).__name__}: {error}). "
                "It must be `vllm serve`, whose completions have prompt_logprobs."
            ) from None

    def _ask(self, path: str, field: str, **body: Any) -> Any:
        reply = self._call(path, {"model": self.info.name, **body})
        if not isinstance(reply, dict) or field not in reply:
            raise ServerError(f"{self._name} answered {path} without {field!r}. Give the URL of `vllm serve`.")
        return reply[field]

    def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        url, has_key = (
            self._address._replace(path=self._address.path + path).geturl(),
            bool(http.read_variable(API_KEY_VARIABLE)),
        )
        if has_key and not http.has_valid_key(API_KEY_VARIABLE):
            raise UsageError(f"The environment variable {API_KEY_VARIABLE} must hold a key: one word of ASCII.")
        try:
            with http.make_session(url, API_KEY_VARIABLE if has_key else None, _RETRIES, _BACKOFF, 1) as session:
                method = "GET" if body is None else "POST"
                response = session.request(method, url, json=body, timeout=_TIMEOUT, allow_redirects=False)
        except OSError as error:
            said = http.hide_variable_values(f"{type(error).__name__}: {error}", [API_KEY_VARIABLE])
            raise UsageError(f"{self._name} does not answer. Start `vllm serve`, or check the URL. {said}") from None
        if response.status_code != 200:
            said = " ".join(http.hide_variable_values(response.text, [API_KEY_VARIABLE]).split())[:300]
            cure = (
                f" Set the environment variable {API_KEY_VARIABLE} to its key."
                if response.status_code in (401, 403)
                else ""
            )
            raise ServerError(f"{self._name} answered {path} with {response.status_code} {said}{cure}")
        try:
            return response.json()
        except ValueError:
            raise ServerError(f"{self._name} did not answer {path} in JSON. Give the URL of `vllm serve`.") from None


def _requests(pieces: Sequence[RolloutInput]) -> Iterator[list[RolloutInput]]:
    """The pieces in order, cut into requests. Several go side by side, and the server batches them."""
    request: list[RolloutInput] = []
    for piece in pieces:
        if len(request) == _MOST_PROMPTS or (request and sum(row.size for row in (*request, piece)) > _MOST_TOKENS):
            yield request
            request = []
        request.append(piece)
    if request:
        yield request


def _logps(piece: RolloutInput, positions: Sequence[Any]) -> list[float]:
    """`positions` has an entry for each token of the prompt and the completion, keyed by token id."""
    own = zip(piece.completion_ids, positions[len(piece.prompt_ids) :], strict=True)
    logps = [float(position[str(token)]["logprob"]) for token, position in own]
    if not all(logp > VLLM_MINUS_INFINITY for logp in logps):
        raise ValueError("one is -inf or NaN")
    if any(logp > 0 for logp in logps):
        raise ValueError("one is above 0, as under a --logprobs-mode that gives logits")
    return logps
