"""A critic behind an OpenAI-compatible chat endpoint."""

import hashlib
import os
import re
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, PrivateAttr, field_validator

from trl_ext.critics.base import Attempt, PromptedCritic, Review
from trl_ext.engine.run import Run
from trl_ext.errors import UsageError

_LONGEST_WAIT = 120
_WORTH_RETRYING = (408, 409, 429, 500, 502, 503, 504, 529)


class EndpointCritic(PromptedCritic):
    base_url: str
    model: str
    api_key_env: str | None = None
    """The name of the environment variable that holds the key. Without it, no key is sent."""
    temperature: float = Field(0.7, ge=0)
    concurrency: int = Field(8, ge=1, le=1024)
    timeout: float = Field(60, gt=0)
    retries: int = Field(2, ge=0)
    backoff: float = Field(1.0, ge=0)
    cache_size: int = Field(10_000, ge=0)

    _cache: OrderedDict[bytes, str] = PrivateAttr(default_factory=OrderedDict)

    @field_validator("base_url")
    @classmethod
    def _is_a_bare_address(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username or parts.query:
            raise ValueError("It must be like http://localhost:8000/v1, with no key in it; use api_key_env for that")
        return url.rstrip("/").removesuffix("/chat/completions")

    @field_validator("api_key_env")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("It must be the name of an environment variable, such as CRITIC_KEY, and not the key")
        return name

    def check(self, run: Run) -> None:
        if self.api_key_env and run.dataset is not None and not re.fullmatch(r"[!-~]+", self._key()):
            raise UsageError(f"the environment variable {self.api_key_env} does not hold the critic's key. Set it.")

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
            streak.append(review) if isinstance(review, Exception) else streak.clear()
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
        import requests
        from urllib3.util import Retry

        retry = Retry(
            total=self.retries,
            allowed_methods=None,
            status_forcelist=_WORTH_RETRYING,
            backoff_factor=self.backoff,
            backoff_max=_LONGEST_WAIT,
            retry_after_max=_LONGEST_WAIT,
            raise_on_status=False,
        )
        session = requests.Session()
        session.mount(self.base_url, requests.adapters.HTTPAdapter(max_retries=retry, pool_maxsize=self.concurrency))
        return session

    def _post(self, session: Any, text: str) -> Review:
        key = self._key()
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": text}],
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
        }

        def hidden(message: str) -> str:
            return message.replace(key, "<key>") if key else message

        try:
            response = session.post(
                f"{self.base_url}/chat/completions",
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=self.timeout,
                allow_redirects=False,  # the prompts go to the address that was given, and nowhere else
            )
            if response.status_code != 200:
                said = " ".join(hidden(response.text).split())[:200]
                return RuntimeError(f"{self.base_url} answered {response.status_code} {said}")
            return hidden(response.json()["choices"][0]["message"]["content"] or "")
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            return RuntimeError(hidden(f"{self.base_url} gave no chat completion: {type(error).__name__}: {error}"))

    def _key(self) -> str:
        return os.environ.get(self.api_key_env, "").strip() if self.api_key_env else ""
