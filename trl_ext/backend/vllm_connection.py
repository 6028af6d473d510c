"""The HTTP connection to a vLLM server: it reports a server that has died or hangs, and its requests can be abandoned.

A generation may take any time, so a plain timeout cannot tell a busy server from one that hangs. A busy server's count
of generated tokens keeps growing.
"""

import re
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from trl_ext.errors import ServerError
from trl_ext.utils.threads import run_on_thread

MAX_CONNECTIONS = 256
_TOKEN_COUNTERS = re.compile(r"^vllm:(?:generation|prompt)_tokens_total.*$", re.MULTILINE)


class ServerConnection(HTTPAdapter):  # type: ignore[misc]
    """Sends the requests of TRL's client, with TRL's retries, and raises `ServerError` if they fail.

    Args:
        patience: The seconds after which a server that shows no progress counts as hung. None means never.
    """

    def __init__(self, client: Any, patience: float | None) -> None:
        retries = client.session.get_adapter(client.base_url).max_retries
        super().__init__(max_retries=retries, pool_maxsize=MAX_CONNECTIONS)
        self._url, self._patience = client.base_url, patience
        self._abandoned: Future[None] = Future()
        self._num_replies = 0
        client.session.mount(client.base_url, self)

    @contextmanager
    def abandon_requests(self) -> Iterator[None]:
        """Within the block, make every request fail at once, including those that are waiting for their replies."""
        self._abandoned.set_result(None)
        try:
            yield
        finally:
            self._abandoned = Future()

    def send(self, *args: Any, **kwargs: Any) -> requests.Response:
        abandoned, progress = self._abandoned, None
        if abandoned.done():
            raise ServerError("The request was abandoned.")
        reply = run_on_thread(lambda: self._send_and_read(*args, **kwargs))
        futures: list[Future[Any]] = [reply, abandoned]
        while not wait(futures, self._patience and self._patience / 2, FIRST_COMPLETED).done:
            earlier, progress = progress, (self._read_token_counters(), self._num_replies)
            if progress == earlier and not reply.done():
                raise ServerError(
                    f"The vLLM server at {self._url} hangs: for {self._patience:g} seconds it has neither replied nor "
                    "reported new tokens. Restart it. If it was only slow, raise vllm_server_timeout, and start it "
                    "without --disable-log-stats."
                )
        if not reply.done():
            raise ServerError("The request was abandoned.")
        try:
            return reply.result()
        except requests.RequestException as error:
            raise ServerError(
                f"The vLLM server at {self._url} has stopped working ({type(error).__name__}). See its log, and "
                "restart it."
            ) from error

    def _send_and_read(self, *args: Any, **kwargs: Any) -> requests.Response:
        response = super().send(*args, **kwargs)
        _ = response.content
        self._num_replies += 1
        return response

    def _read_token_counters(self) -> list[str]:
        """Return the lines of the server's metrics that count tokens. There are none if it does not answer."""
        try:
            return _TOKEN_COUNTERS.findall(requests.get(f"{self._url}/metrics", timeout=self._patience).text)
        except requests.RequestException:
            return []
