"""A time limit on a call of the user's code, which stays on the calling thread.

Stands between TRL's loop and each tool, so that whatever a tool does costs one episode at most.
"""

import asyncio
import inspect
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial, wraps
from typing import Any, TypeVar
from unittest import mock

from trl import chat_template_utils

from trl_ext.backend.loop import TrlLog
from trl_ext.errors import UsageError
from trl_ext.utils.patching import patch_attributes
from trl_ext.utils.text import escape_control_tokens

T = TypeVar("T")
logger = logging.getLogger("trl_ext")

_SECONDS_BETWEEN_TRIES, _TRIES_BEFORE_WARNING = 1.0, 5


class CallTimedOut(BaseException):
    """Raised within a call that is late. It is no `Exception`, which the call's own retries would catch."""


def can_interrupt() -> bool:
    """Python handles signals on the main thread alone, and Windows cannot send one to a thread."""
    return threading.current_thread() is threading.main_thread() and hasattr(signal, "pthread_kill")


def call_with_timeout(seconds: float, name: str, call: Callable[[], T]) -> T:
    """Return what `call` does. If `can_interrupt`, raise `CallTimedOut` within it once it has taken `seconds`."""
    if not can_interrupt():
        with watch_deadline(seconds, name):
            return call()
    thread, is_running = threading.get_ident(), True

    def interrupt(*_: object) -> None:
        if is_running:
            raise CallTimedOut

    previous = signal.signal(signal.SIGVTALRM, interrupt)  # SIGALRM is left to the call, for time limits of its own
    try:
        with watch_deadline(seconds, name, lambda: signal.pthread_kill(thread, signal.SIGVTALRM)):
            try:
                return call()
            finally:
                is_running = False
    finally:
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_DFL)


@contextmanager
def watch_deadline(seconds: float, name: str, stop: Callable[[], None] = lambda: None) -> Iterator[None]:
    """After `seconds`, call `stop` until the block ends. If it still goes on, say what the run is waiting for."""
    has_ended = threading.Event()

    def watch() -> None:
        tries = 0
        while not has_ended.wait(_SECONDS_BETWEEN_TRIES if tries else seconds):
            stop()
            tries += 1
            if tries == _TRIES_BEFORE_WARNING:
                logger.warning(
                    f"{name} has taken longer than tool_timeout ({seconds:g} s) and cannot be interrupted, so the run "
                    "waits for it. An `async` tool that awaits such work through asyncio.to_thread can be given up."
                )

    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        yield
    finally:
        has_ended.set()
        if watcher.is_alive():
            watcher.join()


Tool = Callable[..., Any]


DEFAULT_TOOL_TIMEOUT = 120.0
_HARMONY_CALL = r"to=functions\.(?P<name>[\w.-]+)(?:[\w\s]|<\|channel\|>|<\|constrain\|>)*<\|message\|>"
"""The header of gpt-oss's call. The recipient may stand before or after the channel, and the format is optional."""


def check_tool_timeout(seconds: Any) -> None:
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if seconds is not None and not (is_number and 0 < seconds <= threading.TIMEOUT_MAX):
        raise UsageError(
            f"tool_timeout is {seconds!r}. Give a number of seconds above 0, or leave it out for {DEFAULT_TOOL_TIMEOUT:g}."
        )


def _accept_every_harmony_call(tokenizer: Any) -> None:
    """TRL's parser for gpt-oss knows only the spelling of the chat template, which the model seldom writes."""
    template = getattr(tokenizer, "response_template", None)
    if template and template == getattr(chat_template_utils, "gptoss_template", None):
        calls = template["fields"]["tool_calls"] | {"open_pattern": _HARMONY_CALL}
        tokenizer.response_template = template | {"fields": template["fields"] | {"tool_calls": calls}}


class ToolGuard:
    """A `timeout` of None stands for the default."""

    def __init__(self, trainer: Any, log: TrlLog, timeout: float | None) -> None:
        self._trainer, self._timeout, self._is_timeout_given = trainer, timeout or DEFAULT_TOOL_TIMEOUT, bool(timeout)
        self._stuck: list[Any] = []
        """The environments of the current episodes in which a call was given up."""
        self._log = log
        pools = trainer._environment_pool.values() if trainer.environment_factories else ()
        self._environment_classes = {type(pool[0]) for pool in pools}
        _accept_every_harmony_call(trainer._tokenizer)

    @contextmanager
    def guard_resets(self) -> Iterator[None]:
        """Within it, an environment's `reset` has the time limit, and what it returns spells no control token."""
        with ExitStack() as patches:
            for kind in self._environment_classes:  # TRL makes further instances as it needs them
                patches.enter_context(
                    mock.patch.object(kind, "reset", self._guarded_reset(inspect.getattr_static(kind, "reset")))
                )
            yield

    def _guarded_reset(self, reset: Any) -> Tool:
        @wraps(reset)
        def guarded(environment: Any, /, *args: Any, **row: Any) -> Any:
            name, call = f"{type(environment).__name__}.reset", partial(reset.__get__(environment), *args, **row)
            try:
                observation = call_with_timeout(self._timeout, name, call)
            except CallTimedOut:
                raise UsageError(
                    f"{name} took longer than tool_timeout ({self._timeout:g} s). If it needs more time, raise that."
                ) from None
            return self._quoted(observation) if isinstance(observation, str | list) else observation

        return guarded

    @contextmanager
    def guard_calls(self) -> Iterator[None]:
        """Within it, TRL's loop calls each tool through this guard."""
        trainer, self._stuck = self._trainer, []
        plain = [{name: partial(self._call, tool) for name, tool in own.items()} for own in trainer._sync_tool_dicts]
        awaited = [{name: partial(self._wait, tool) for name, tool in own.items()} for own in trainer._async_tool_dicts]
        with patch_attributes(trainer, _sync_tool_dicts=plain, _async_tool_dicts=awaited):
            yield

    def as_text(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Tools' messages for the chat template, in which nothing spells a control token. Rewards see the originals."""
        return [
            message
            | {
                "name": self._quoted(self._text(message["name"])),
                "content": self._quoted(self._result(message["content"])),
            }
            for message in messages
        ]

    def _quoted(self, content: str | list[dict[str, Any]]) -> Any:
        """A text, or a message's parts, in which nothing spells a control token."""
        if isinstance(content, list):
            return [part | {"text": self._quoted(part["text"])} if part.get("text") else part for part in content]
        return escape_control_tokens(content.encode(errors="replace").decode(), self._trainer._tokenizer, markup=True)

    def _call(self, tool: Tool, /, **arguments: Any) -> Any:
        call = partial(tool, **arguments)
        with self._as_plain_error(), self._unless_given_up(tool):
            if self._is_timeout_given and not can_interrupt():
                return self._result(self._in_another_thread(call))
            return self._result(call_with_timeout(self._timeout, f"The tool {tool.__name__!r}", call))

    async def _wait(self, tool: Tool, /, **arguments: Any) -> Any:
        watched = watch_deadline(self._timeout, f"The tool {tool.__name__!r}")
        with self._as_plain_error(), self._unless_given_up(tool), watched:
            try:
                async with asyncio.timeout(self._timeout) as limit:
                    return self._result(await tool(**arguments))
            except TimeoutError:
                if limit.expired():
                    raise CallTimedOut from None
                raise

    def _in_another_thread(self, call: Callable[[], Any]) -> Any:
        """Python cannot stop a thread, so a call that is late is left to run."""
        outcome: Future[Any] = Future()

        def work() -> None:
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        thread.join(self._timeout)
        if not outcome.done():
            raise CallTimedOut
        return outcome.result()

    @contextmanager
    def _unless_given_up(self, tool: Tool) -> Iterator[None]:
        """An environment whose call did not finish is in no known state, so it is not used again."""
        owner = getattr(tool, "__self__", None)
        if any(owner is stuck for stuck in self._stuck):
            raise RuntimeError("An earlier call did not finish.")
        try:
            yield
        except CallTimedOut:
            if any(owner is environment for environment in self._trainer.environments or ()):
                self._stuck.append(owner)
                for pool in self._trainer._environment_pool.values():
                    pool[:] = [environment for environment in pool if environment is not owner]
            raise self._late(tool) from None

    def _late(self, tool: Tool) -> TimeoutError:
        self._log.warn_once(
            ("tool_timeout", tool.__name__),
            f"The tool {tool.__name__!r} took longer than tool_timeout ({self._timeout:g} s), so its episode got "
            "an error as the result. The metric tools/failure_frequency includes such calls.",
            on_any_rank=True,
        )
        return TimeoutError(f"No result within {self._timeout:g} seconds.")

    @contextmanager
    def _as_plain_error(self) -> Iterator[None]:
        """TRL shows the model any Exception. Code that a tool runs may also call `exit`, which would end the run."""
        try:
            yield
        except SystemExit as error:
            raise RuntimeError(self._text(f"The tool exited with status {error.code}.")) from None
        except Exception as error:
            raise RuntimeError(self._text(error)) from None

    def _result(self, value: Any) -> Any:
        """TRL takes every list for the parts of a message, and chat templates fail on any other list."""
        if isinstance(value, list) and value and all(map(_is_part, value)):
            return [part | {"text": self._text(part["text"])} if "text" in part else part for part in value]
        return self._text(value)

    def _text(self, value: Any) -> str:
        """Text that a tokenizer accepts. What is cut off here could not have fitted, so TRL still drops the result."""
        return str(value)[: self._most_characters].encode(errors="replace").decode()

    @cached_property
    def _most_characters(self) -> int:
        longest_token = max(map(len, self._trainer._tokenizer.get_vocab()))
        return int(longest_token * (self._trainer.max_completion_length + 1))


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image") and value["type"] in value
