"""Helpers for calling OpenAI-compatible servers: checking URLs, retrying, and keeping API keys out of messages."""

import os
import random
import re
from collections.abc import Iterable
from typing import Any, Self
from urllib.parse import SplitResult, parse_qsl, urlsplit

from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from trl_ext.utils.redaction import is_secret_name

_SUSPECT_NAME = re.compile(r"auth|cookie|credential|key|passw|secret|signature|token|^code$|^sig$", re.IGNORECASE)
_MAX_WAIT_SECONDS = 120
_RETRY_STATUSES = (408, 409, 429, 500, 502, 503, 504, 529)
_RATE_LIMIT_RETRIES = 5
"""Extra retries after status 429. Rate limits are per minute, so the waits must add up to more than a minute."""


class _RateLimitRetry(Retry):
    """A retry policy that outlasts a rate limit, with jitter so that threads do not all retry at once."""

    def increment(self, method: Any = None, url: Any = None, response: Any = None, *args: Any, **kwargs: Any) -> Self:
        """Count a failed attempt. The first `_RATE_LIMIT_RETRIES` replies with status 429 use up no retry."""
        num_rate_limited = sum(attempt.status == 429 for attempt in self.history)
        gets_extra_retry = response is not None and response.status == 429 and num_rate_limited < _RATE_LIMIT_RETRIES
        if gets_extra_retry and b"insufficient_quota" in response.data:
            raise OSError("status 429, insufficient_quota. The account has no credit left, so waiting cannot help")
        retry = self.new(total=(self.total or 0) + gets_extra_retry)
        return Retry.increment(retry, method, url, response, *args, **kwargs)

    def get_backoff_time(self) -> float:
        """Return the seconds to wait before the next attempt."""
        jitter = random.SystemRandom().uniform(1, 1.25)  # urllib3's own jitter would change the run's random state
        return min(super().get_backoff_time() * jitter, _MAX_WAIT_SECONDS)

    def get_retry_after(self, response: Any) -> float | None:
        """Return the wait that the server asks for, or None if its header is missing or cannot be parsed."""
        try:
            return super().get_retry_after(response)
        except InvalidHeader:  # such as a fraction of a second
            return None


def may_hold_secret(name: str) -> bool:
    """Return whether a header or a query parameter of this name may hold a secret.

    Options are saved with the run, so they must not contain such a value directly. This rule is wider than
    `is_secret_name`. A false match here only makes the user move a value into an environment variable, whereas a false
    match there would erase a saved setting, such as `max_tokens`.
    """
    return is_secret_name(name) or _SUSPECT_NAME.search(name) is not None


def parse_server_url(url: str, key_option: str) -> SplitResult:
    """Split a server's URL into its parts, and check that it contains no API key.

    Args:
        key_option: The option through which a key should be given instead, for the error message.

    Raises:
        ValueError: If the URL is malformed or seems to contain a key. The message does not quote the URL.
    """
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
        raise ValueError(f"It must be like http://localhost:8000/v1, with no key in it; use {key_option} for that")
    for name, value in parse_qsl(parts.query, keep_blank_values=True):
        if may_hold_secret(name) or not value:
            raise ValueError(f"Its query seems to hold a key, which would be saved; use {key_option}")
    return parts


def make_session(url: str, key_variable: str | None, retries: int, backoff: float, connections: int) -> Any:
    """Return a `requests.Session` that retries temporary failures of requests to this server.

    Args:
        key_variable: The environment variable whose value is sent as a bearer token, if any.
        backoff: The factor of the exponential wait between retries, in seconds.
        connections: The size of the connection pool.
    """
    import requests

    retry = _RateLimitRetry(
        total=retries,
        allowed_methods=None,
        status_forcelist=_RETRY_STATUSES,
        backoff_factor=backoff,
        backoff_max=_MAX_WAIT_SECONDS,
        retry_after_max=_MAX_WAIT_SECONDS,
        raise_on_status=False,
    )
    session = requests.Session()
    adapter = requests.adapters.HTTPAdapter(max_retries=retry, pool_maxsize=connections)
    session.mount(f"{urlsplit(url).scheme}://", adapter)
    if key_variable:
        session.headers["Authorization"] = f"Bearer {read_variable(key_variable)}"
    return session


def read_variable(variable: str) -> str:
    """Return an environment variable's value without surrounding whitespace, or "" if it is not set."""
    return os.environ.get(variable, "").strip()


def has_valid_key(variable: str) -> bool:
    """Return whether an environment variable can be sent as an API key: printable ASCII, not empty, with no spaces."""
    return bool(re.fullmatch(r"[!-~]+", read_variable(variable)))


def hide_variable_values(text: str, variables: Iterable[str]) -> str:
    """Return the text with the values of these environment variables replaced by `<key>`."""
    for secret in sorted(filter(None, map(read_variable, variables)), key=len, reverse=True):  # one may hold another
        text = text.replace(secret, "<key>")
    return text
