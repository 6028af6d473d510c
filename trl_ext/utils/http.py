"""What all calls to OpenAI-compatible servers share: addresses without keys, retries, and keys kept out of messages."""

import os
import random
import re
from collections.abc import Iterable
from typing import Any, Self
from urllib.parse import SplitResult, parse_qsl, urlsplit

from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

NAME_OF_A_SECRET = re.compile(r"auth|cookie|credential|key|passw|secret|signature|token|^code$|^sig$", re.IGNORECASE)
"""Of a header or a query's parameter. Options are saved with the run, so none may hold such a value itself."""
_LONGEST_WAIT = 120
_WORTH_RETRYING = (408, 409, 429, 500, 502, 503, 504, 529)
_RATE_LIMIT_RETRIES = 5
"""Further retries after status 429. Limits are set by the minute, so the waits must add up to more than one."""


class _PatientRetry(Retry):
    """Waits out a rate limit, with waits that differ between threads."""

    def increment(self, method: Any = None, url: Any = None, response: Any = None, *args: Any, **kwargs: Any) -> Self:
        spent = sum(attempt.status == 429 for attempt in self.history)
        is_free = response is not None and response.status == 429 and spent < _RATE_LIMIT_RETRIES
        if is_free and b"insufficient_quota" in response.data:
            raise OSError("status 429, insufficient_quota. The account has no credit left, so waiting cannot help")
        retry = self.new(total=(self.total or 0) + is_free)
        return Retry.increment(retry, method, url, response, *args, **kwargs)

    def get_backoff_time(self) -> float:
        jitter = random.SystemRandom().uniform(1, 1.25)  # urllib3's own jitter would draw on the run's random state
        return min(super().get_backoff_time() * jitter, _LONGEST_WAIT)

    def get_retry_after(self, response: Any) -> float | None:
        try:
            return super().get_retry_after(response)
        except InvalidHeader:  # such as a fraction of a second
            return None


def parse_server_url(url: str, home_of_keys: str) -> SplitResult:
    """The parts of a URL that holds no key. The ValueError for any other names `home_of_keys`, and not the URL."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
        raise ValueError(f"It must be like http://localhost:8000/v1, with no key in it; use {home_of_keys} for that")
    for name, value in parse_qsl(parts.query, keep_blank_values=True):
        if NAME_OF_A_SECRET.search(name) or not value:
            raise ValueError(f"Its query seems to hold a key, which would be saved; use {home_of_keys}")
    return parts


def make_session(url: str, key_variable: str | None, retries: int, backoff: float, connections: int) -> Any:
    """A `requests.Session` that sends the key in that environment variable, and retries what may work later."""
    import requests

    retry = _PatientRetry(
        total=retries,
        allowed_methods=None,
        status_forcelist=_WORTH_RETRYING,
        backoff_factor=backoff,
        backoff_max=_LONGEST_WAIT,
        retry_after_max=_LONGEST_WAIT,
        raise_on_status=False,
    )
    result = requests.Session()
    adapter = requests.adapters.HTTPAdapter(max_retries=retry, pool_maxsize=connections)
    result.mount(f"{urlsplit(url).scheme}://", adapter)
    if key_variable:
        result.headers["Authorization"] = f"Bearer {read_variable(key_variable)}"
    return result


def read_variable(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def has_valid_key(variable: str) -> bool:
    """Whether the environment variable holds what can be sent as one."""
    return bool(re.fullmatch(r"[!-~]+", read_variable(variable)))


def hide_variable_values(text: str, variables: Iterable[str]) -> str:
    """The text without the values of these environment variables."""
    for secret in sorted(filter(None, map(read_variable, variables)), key=len, reverse=True):  # one may hold another
        text = text.replace(secret, "<key>")
    return text
