"""A critic behind an OpenAI-compatible chat endpoint."""

import hashlib
import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, PrivateAttr, field_validator, model_validator

from trl_ext.api.run import Run
from trl_ext.critics.base import CUT_OFF_MESSAGE, Attempt, PromptedCritic, Review
from trl_ext.errors import UsageError
from trl_ext.rewards.reasoning import extract_text
from trl_ext.utils import http

_VARIABLE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")
_FIXED_FIELDS = ("model", "messages", "stream")
_FOR_REASONING_MODELS = "extra_body: {max_tokens: null, temperature: null}"
_FINISHED = ("stop", "eos", "eos_token", "stop_sequence", "end_turn")
"""OpenAI's finish_reason for a complete reply, and other servers' words for it. Any other reply is incomplete."""


class EndpointCritic(PromptedCritic):
    base_url: str
    model: str
    api_key_env: str | None = None
    """The name of the environment variable that holds the key. Without it, no key is sent."""
    temperature: float = Field(0.7, ge=0)
    concurrency: int = Field(8, ge=1, le=1024)
    timeout: float = Field(300, gt=0)
    retries: int = Field(2, ge=0)
    backoff: float = Field(1.0, ge=0)
    cache_size: int = Field(10_000, ge=0)
    headers: dict[str, str] = Field(default_factory=dict)
    """Further HTTP headers. In a value, `${NAME}` stands for that environment variable, which is never saved."""
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    """Further fields of each request. They replace the usual ones, and one that is null is left out."""

    _cache: OrderedDict[bytes, str] = PrivateAttr(default_factory=OrderedDict)

    @field_validator("base_url")
    @classmethod
    def _is_an_address_without_a_key(cls, url: str) -> str:
        parts = http.parse_server_url(url, "api_key_env or headers")
        return parts._replace(path=parts.path.rstrip("/").removesuffix("/chat/completions")).geturl()

    @field_validator("api_key_env")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("It must be the name of an environment variable, such as CRITIC_KEY, and not the key")
        return name

    @model_validator(mode="before")  # the message of a field's own validator may repeat the value
    @classmethod
    def _headers_hold_no_secret(cls, options: Any) -> Any:
        if not isinstance(options, dict) or "headers" not in options:
            return options
        if not isinstance(options["headers"], Mapping):
            raise ValueError("headers must map names to values, as in {api-key: '${CRITIC_KEY}'}")
        return options | {"headers": {name: _header(name, value) for name, value in options["headers"].items()}}

    @field_validator("extra_body")
    @classmethod
    def _leaves_the_request_alone(cls, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if fixed := [name for name in _FIXED_FIELDS if name in fields]:
            raise ValueError(f"The critic decides {fixed[0]!r} itself. Remove it")
        if "api_key" in fields:
            raise ValueError("Its api_key would be saved with the run; use api_key_env or headers")
        return fields

    def check(self, run: Run) -> None:
        if run.dataset is None:  # an offline check, perhaps on another machine
            return
        if self.api_key_env and not http.has_valid_key(self.api_key_env):
            raise UsageError(f"the environment variable {self.api_key_env} does not hold the critic's key. Set it.")
        for header, value in self.headers.items():
            for name in _VARIABLE.findall(value):
                if not re.fullmatch(r"[ -~]+", http.read_variable(name)):
                    raise UsageError(
                        f"the critic's header {header} needs the environment variable {name}. "
                        "Set it to one line of ASCII."
                    )

    def review(self, attempts: Sequence[Attempt], run: Run) -> list[Review]:
        asked = [self._ask(attempt, run) for attempt in attempts]
        return run.once(lambda: self._review(asked))

    def _review(self, asked: Sequence[str]) -> list[Review]:
        keys = {text: hashlib.sha256(text.encode(errors="replace")).digest() for text in asked}
        known: dict[str, Review] = {text: self._cache[key] for text, key in keys.items() if key in self._cache}
        missing, streak = [text for text in keys if text not in known], list[Review]()

        def call(text: str) -> Review:
            if len(streak) >= max(2 * self.concurrency, 16):  # it is down: do not wait out every time-out
                return streak[0]
            review = self._post(session, text)
            streak.append(review) if isinstance(review, RuntimeError) else streak.clear()
            return review

        with self._session() as session, ThreadPoolExecutor(self.concurrency) as pool:
            known |= zip(missing, pool.map(call, missing), strict=True)
        for text, review in known.items():
            if isinstance(review, str) and review.strip():
                self._cache[keys[text]] = review
                self._cache.move_to_end(keys[text])
        while len(self._cache) > self.cache_size:
            self._cache.popitem(last=False)
        return [known[text] for text in asked]

    def _session(self) -> Any:
        session = http.make_session(self.base_url, self.api_key_env, self.retries, self.backoff, self.concurrency)
        for name, value in self.headers.items():
            session.headers[name] = _VARIABLE.sub(lambda match: http.read_variable(match[1]), value)
        return session

    def _post(self, session: Any, text: str) -> Review:
        fields = {
            "model": self.model,
            "messages": [{"role": "user", "content": text}],
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
            **self.extra_body,
        }
        address = urlsplit(self.base_url)
        try:
            response = session.post(
                address._replace(path=f"{address.path}/chat/completions").geturl(),
                json={name: value for name, value in fields.items() if value is not None},
                timeout=self.timeout,
                allow_redirects=False,  # the prompts go to the address that was given, and nowhere else
            )
            if response.status_code != 200:
                return self._refusal(response)
            return self._reply(response.json()["choices"][0])
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            said = self._hidden(str(error), self.headers)
            return RuntimeError(f"{self.base_url} gave no chat completion: {type(error).__name__}: {said}")

    def _reply(self, choice: Mapping[str, Any]) -> Review:
        """Return the text of a complete reply, or a ValueError. A RuntimeError would mean that the server is down."""
        message, reason = choice["message"], str(choice.get("finish_reason", "stop")).lower()
        parts = message["content"] if isinstance(message.get("content"), list) else []
        if refusal := next(filter(None, (part.get("refusal") for part in (message, *parts))), None):
            return ValueError(f"the model refused: {self._hidden(refusal, self.headers)[:200]!r}")
        if reason in ("length", "model_length"):
            return ValueError(f"{CUT_OFF_MESSAGE}, or the server's context")
        if reason not in _FINISHED:
            return ValueError(f"its reply did not finish: the finish_reason is {reason[:40]!r}")
        # A variable that is no secret, such as a team's name, may well be a word of the critique.
        return self._hidden(extract_text(message), filter(http.NAME_OF_A_SECRET.search, self.headers))

    def _refusal(self, response: Any) -> RuntimeError:
        said = " ".join(self._hidden(response.text, self.headers).split())
        message = f"{self.base_url} answered {response.status_code} {said[:200]}"
        if response.status_code == 400 and re.search(r"Unsupported \w+: '(max_tokens|temperature)'", said):
            message += f". For a reasoning model, give the critic `{_FOR_REASONING_MODELS}`"
        return RuntimeError(message)

    def _hidden(self, text: str, headers: Iterable[str]) -> str:
        """The text without the key, and without what these headers take from the environment."""
        variables = [name for header in headers for name in _VARIABLE.findall(self.headers[header])]
        if self.api_key_env:
            variables.append(self.api_key_env)
        return http.hide_variable_values(text, variables)


def _header(name: object, value: object) -> str:
    """A header's value as text. YAML reads `true`, `2` and `2025-01-31` as other things."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise ValueError("The name of a header may hold only letters, digits, dots, hyphens and underscores")
    text = str(value).lower() if isinstance(value, bool) else str(value).strip()
    if value is None or isinstance(value, list | dict) or not re.fullmatch(r"[ -~]*", text):
        raise ValueError(f"The header {name} must be one line of ASCII")
    if "${" in _VARIABLE.sub("", text):
        raise ValueError(f"In the header {name}, write a variable in capitals and braces, as in ${{CRITIC_KEY}}")
    if http.NAME_OF_A_SECRET.search(name) and not _VARIABLE.search(text):
        raise ValueError(
            f"The header {name} seems to hold a secret, which would be saved with the run. "
            f"Put that in an environment variable, and write {name}: '${{CRITIC_KEY}}'"
        )
    return text
