"""A client for a frozen teacher that runs behind `vllm serve`.

To get the log-probs of a rollout, it sends the prompt and the completion together as one prompt, and asks for
`prompt_logprobs`.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

from trl_ext.errors import UsageError
from trl_ext.fast.packing import RolloutInput
from trl_ext.utils import http

API_KEY_VARIABLE = "TRL_EXT_TEACHER_KEY"
"""The environment variable that holds the server's API key. If it is not set, no key is sent."""
VLLM_MINUS_INFINITY = -9999.0
"""What a vLLM server sends for a log-prob of −inf, which JSON cannot express."""
_TIMEOUT = 10, 300
"""Seconds to connect, and to wait for a reply. With all retries, that stays within the 30 minutes that ranks wait."""
_RETRIES, _BACKOFF = 3, 1.0
_CONCURRENT_REQUESTS = 8
_MAX_PROMPTS, _MAX_TOKENS = 32, 16_384
"""The limits of one request. A single sequence with more tokens is sent alone."""


class ServerError(UsageError):
    """The server was reached, but its reply was an error or could not be used."""


class ServedModelInfo(NamedTuple):
    """A model as the server lists it."""

    name: str
    max_length: int | None
    """The most tokens in a prompt and its completion together."""


class ServedModel:
    """A model on a vLLM server. Any one rank may call its methods.

    Args:
        url: The server's address, with or without `/v1`. If the server has several models, as it does with LoRA
            adapters, `#name` at the end chooses one.
    """

    def __init__(self, url: str) -> None:
        try:
            parts = http.parse_server_url(url, f"the environment variable {API_KEY_VARIABLE}")
        except ValueError as error:
            raise UsageError(f"The teacher's URL cannot be used. {error}.") from None
        root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        self._base_url, self._chosen_name = parts._replace(path=root, fragment=""), parts.fragment
        self._label = f"The teacher at {url}"

    def compute_logps(self, inputs: Sequence[RolloutInput]) -> list[list[float]]:
        """Return the log-prob of each token of each input's completion, at temperature 1.

        In an episode whose turns had prompts of their own, the tokens outside the turns get 0.
        """
        turns = [(i, start, sequence) for i, item in enumerate(inputs) for start, sequence in item.sequences()]
        sequences = [sequence for _, _, sequence in turns]
        for sequence in sequences:
            self._check_sequence(sequence)
        with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
            replies = list(pool.map(self._request_logps, _split_into_requests(sequences)))
        results = [[0.0] * len(item.completion_ids) for item in inputs]
        for (i, start, _), logps in zip(turns, (logps for reply in replies for logps in reply), strict=True):
            results[i][start : start + len(logps)] = logps
        return results

    @cached_property
    def info(self) -> ServedModelInfo:
        """The model's name and maximum length. The server is asked on first use."""
        reply = self._send("/v1/models")
        try:
            models = {model["id"]: model for model in reply["data"]}
            name = self._chosen_name or next(iter(models))
        except (LookupError, TypeError, StopIteration):
            raise ServerError(f"{self._label} lists no model. Give the URL of `vllm serve`.") from None
        is_ambiguous = not self._chosen_name and len({model.get("root") for model in models.values()}) > 1
        if name not in models or is_ambiguous:
            raise ServerError(
                f"{self._label} has the models {', '.join(models)}. End its URL with #NAME to choose one of them."
            )
        base_model = models.get(models[name].get("parent"), models[name])  # an adapter has no length of its own
        return ServedModelInfo(name, base_model.get("max_model_len"))

    def decode(self, ids: Sequence[int]) -> str:
        """Decode the ids with the server's tokenizer, keeping special tokens."""
        return str(self._post("/detokenize", "prompt", tokens=list(ids)))

    def tokenize(self, messages: list[dict[str, str]]) -> list[int]:
        """Tokenise a finished conversation with the server's chat template."""
        return list(self._post("/tokenize", "tokens", messages=messages, add_generation_prompt=False))

    def _check_sequence(self, sequence: RolloutInput) -> None:
        """Refuse a sequence that the server cannot score."""
        if sequence.images:
            raise UsageError(
                f"{self._label} is sent only token ids, so it cannot see images. "
                "Give the model's folder instead of a URL."
            )
        length, max_length = len(sequence.prompt_ids) + len(sequence.completion_ids), self.info.max_length
        if max_length and length >= max_length:
            raise UsageError(
                f"{self._label} cannot score a rollout of {length:,} tokens: its maximum length is {max_length:,}, "
                "and it needs room to generate one token. Raise its --max-model-len, or lower max_completion_length."
            )

    def _request_logps(self, sequences: Sequence[RolloutInput]) -> list[list[float]]:
        """Get the completions' log-probs in one request."""
        prompts = [[*sequence.prompt_ids, *sequence.completion_ids] for sequence in sequences]
        # With a `prompt_logprobs` of 0, each position lists only the token that is actually there.
        settings = {"max_tokens": 1, "temperature": 1.0, "prompt_logprobs": 0, "add_special_tokens": False}
        choices = self._post("/v1/completions", "choices", prompt=prompts, **settings)
        try:
            pairs = zip(sequences, sorted(choices, key=lambda choice: choice["index"]), strict=True)
            return [_parse_logps(sequence, choice["prompt_logprobs"]) for sequence, choice in pairs]
        except (LookupError, TypeError, ValueError) as error:
            raise ServerError(
                f"{self._label} did not give a finite log-prob for each token ({type(error).__name__}: {error}). "
                "The server must be `vllm serve`, which supports prompt_logprobs."
            ) from None

    def _post(self, path: str, field: str, **body: Any) -> Any:
        """Post a request for this model, and return one field of the reply."""
        reply = self._send(path, {"model": self.info.name, **body})
        if not isinstance(reply, dict) or field not in reply:
            raise ServerError(f"{self._label} answered {path} without {field!r}. Give the URL of `vllm serve`.")
        return reply[field]

    def _send(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Send a request, which is a GET if it has no body, and return the reply's JSON. Errors never show the key."""
        url = self._base_url._replace(path=self._base_url.path + path).geturl()
        has_key = bool(http.read_variable(API_KEY_VARIABLE))
        if has_key and not http.has_valid_key(API_KEY_VARIABLE):
            raise UsageError(f"The environment variable {API_KEY_VARIABLE} must hold a key: one word of ASCII.")
        try:
            with http.make_session(url, API_KEY_VARIABLE if has_key else None, _RETRIES, _BACKOFF, 1) as session:
                method = "GET" if body is None else "POST"
                response = session.request(method, url, json=body, timeout=_TIMEOUT, allow_redirects=False)
        except OSError as error:
            cause = http.hide_variable_values(f"{type(error).__name__}: {error}", [API_KEY_VARIABLE])
            raise UsageError(f"{self._label} does not answer. Start `vllm serve`, or check the URL. {cause}") from None
        if response.status_code != 200:
            excerpt = " ".join(http.hide_variable_values(response.text, [API_KEY_VARIABLE]).split())[:300]
            needs_key = response.status_code in (401, 403)
            fix = f" Set the environment variable {API_KEY_VARIABLE} to its key." if needs_key else ""
            raise ServerError(f"{self._label} answered {path} with {response.status_code} {excerpt}{fix}")
        try:
            return response.json()
        except ValueError:
            raise ServerError(f"{self._label} did not answer {path} in JSON. Give the URL of `vllm serve`.") from None


def _split_into_requests(sequences: Sequence[RolloutInput]) -> Iterator[list[RolloutInput]]:
    """Split the sequences, in order, into requests that keep to the limits."""
    request: list[RolloutInput] = []
    for sequence in sequences:
        if len(request) == _MAX_PROMPTS or (request and sum(item.size for item in (*request, sequence)) > _MAX_TOKENS):
            yield request
            request = []
        request.append(sequence)
    if request:
        yield request


def _parse_logps(sequence: RolloutInput, prompt_logprobs: Sequence[Any]) -> list[float]:
    """Pick the completion's log-probs out of a reply, which has a dict by token id for each position in the sequence.

    Raises:
        ValueError: A value cannot be the log-prob of a token.
    """
    entries = zip(sequence.completion_ids, prompt_logprobs[len(sequence.prompt_ids) :], strict=True)
    logps = [float(entry[str(token)]["logprob"]) for token, entry in entries]
    if not all(logp > VLLM_MINUS_INFINITY for logp in logps):
        raise ValueError("one is -inf or NaN")
    if any(logp > 0 for logp in logps):
        raise ValueError("one is above 0, as happens with a --logprobs-mode that gives logits")
    return logps
