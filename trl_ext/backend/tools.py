"""Guards the calls that TRL makes to tools and environments, so that a misbehaving tool costs one episode at most.

A call gets a time limit, and cannot end the process. Its result cannot break the chat template, or spell a control
token that would let it pose as another turn of the conversation.
"""

import asyncio
import inspect
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial, wraps
from typing import Any, TypeVar
from unittest import mock

from trl import chat_template_utils

from trl_ext.backend.loop import TrlLog
from trl_ext.errors import UsageError
from trl_ext.utils.patching import patch_attributes
from trl_ext.utils.text import escape_control_tokens
from trl_ext.utils.threads import run_on_thread

T = TypeVar("T")
Tool = Callable[..., Any]
logger = logging.getLogger("trl_ext")

DEFAULT_TOOL_TIMEOUT = 120.0
_SECONDS_BETWEEN_TRIES, _TRIES_BEFORE_WARNING = 1.0, 5
"""How often a call that has timed out is interrupted again, and after how many tries the user is told."""
_HARMONY_CALL = r"to=functions\.(?P<name>[\w.-]+)(?:[\w\s]|<\|channel\|>|<\|constrain\|>)*<\|message\|>"
"""The header of a gpt-oss tool call. The recipient may come before or after the channel, and the format is optional."""


def check_tool_timeout(seconds: Any) -> None:
    """Raise unless `tool_timeout` is None, or a usable number of seconds."""
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if seconds is not None and not (is_number and 0 < seconds <= threading.TIMEOUT_MAX):
        raise UsageError(
            f"tool_timeout is {seconds!r}. Give a number of seconds above 0, or leave it out for "
            f"{DEFAULT_TOOL_TIMEOUT:g}."
        )


class ToolGuard:
    """Wraps one trainer's tools and its environments' `reset`. A `timeout` of None means the default."""

    def __init__(self, trainer: Any, log: TrlLog, timeout: float | None) -> None:
        self._trainer, self._log = trainer, log
        self._timeout, self._is_timeout_given = timeout or DEFAULT_TOOL_TIMEOUT, bool(timeout)
        self._abandoned_environments: list[Any] = []
        """The environments of the current episodes in which a call has timed out."""
        pools = trainer._environment_pool.values() if trainer.environment_factories else ()
        self._environment_classes = {type(pool[0]) for pool in pools}
        _accept_every_harmony_call(trainer._tokenizer)

    @contextmanager
    def guard_resets(self) -> Iterator[None]:
        """Give each environment's `reset` the time limit in the block, and escape control tokens in its result."""
        with ExitStack() as patches:
            for cls in self._environment_classes:  # the class is patched, since TRL makes instances as it needs them
                reset = self._wrap_reset(inspect.getattr_static(cls, "reset"))
                patches.enter_context(mock.patch.object(cls, "reset", reset))
            yield

    def _wrap_reset(self, reset: Any) -> Tool:
        @wraps(reset)
        def guarded_reset(environment: Any, /, *args: Any, **row: Any) -> Any:
            name, call = f"{type(environment).__name__}.reset", partial(reset.__get__(environment), *args, **row)
            try:
                observation = call_with_timeout(self._timeout, name, call)
            except CallTimedOut:
                raise UsageError(
                    f"{name} took longer than tool_timeout ({self._timeout:g} s). If it needs more time, raise "
                    "tool_timeout."
                ) from None
            return self._escape(observation) if isinstance(observation, str | list) else observation

        return guarded_reset

    def guard_calls(self) -> AbstractContextManager[None]:
        """Have TRL's tool loop call each tool through this guard in the block."""
        trainer, self._abandoned_environments = self._trainer, []

        def wrap(tools_by_row: list[dict[str, Tool]], call: Tool) -> list[dict[str, Tool]]:
            return [{name: partial(call, tool) for name, tool in tools.items()} for tools in tools_by_row]

        return patch_attributes(
            trainer,
            _sync_tool_dicts=wrap(trainer._sync_tool_dicts, self._call_tool),
            _async_tool_dicts=wrap(trainer._async_tool_dicts, self._call_async_tool),
        )

    def escape_messages(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return tool messages for the chat template, with control tokens escaped. Rewards see the originals."""
        escaped = []
        for message in messages:
            name, content = self._to_text(message["name"]), self._to_content(message["content"])
            escaped.append(message | {"name": self._escape(name), "content": self._escape(content)})
        return escaped

    # Calling a tool

    def _call_tool(self, tool: Tool, /, **arguments: Any) -> Any:
        call = partial(tool, **arguments)
        with self._convert_errors(), self._handle_timeout(tool):
            # A tool may depend on its thread, so it is moved to another only if the user has asked for a time limit.
            if self._is_timeout_given and not can_interrupt():
                return self._to_content(_call_in_thread(self._timeout, call))
            return self._to_content(call_with_timeout(self._timeout, f"The tool {tool.__name__!r}", call))

    async def _call_async_tool(self, tool: Tool, /, **arguments: Any) -> Any:
        deadline = watch_deadline(self._timeout, f"The tool {tool.__name__!r}")
        with self._convert_errors(), self._handle_timeout(tool), deadline:
            try:
                async with asyncio.timeout(self._timeout) as limit:
                    return self._to_content(await tool(**arguments))
            except TimeoutError:
                if limit.expired():
                    raise CallTimedOut from None
                raise

    @contextmanager
    def _handle_timeout(self, tool: Tool) -> Iterator[None]:
        """Turn a timeout in the block into an error for the episode to read, and stop using the tool's environment.

        An environment whose call did not finish is in an unknown state.
        """
        owner = getattr(tool, "__self__", None)
        if any(owner is environment for environment in self._abandoned_environments):
            raise RuntimeError("An earlier call did not finish.")
        try:
            yield
        except CallTimedOut:
            if any(owner is environment for environment in self._trainer.environments or ()):
                self._abandoned_environments.append(owner)
                for pool in self._trainer._environment_pool.values():
                    pool[:] = [environment for environment in pool if environment is not owner]
            self._log.warn_once(
                ("tool_timeout", tool.__name__),
                f"The tool {tool.__name__!r} took longer than tool_timeout ({self._timeout:g} s), so its episode got "
                "an error as the result. The metric tools/failure_frequency includes such calls.",
                on_any_rank=True,
            )
            raise TimeoutError(f"No result within {self._timeout:g} seconds.") from None

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        """Raise any error of the block as a `RuntimeError` with a safe message, which TRL then shows to the model.

        That includes `SystemExit`: code that a tool runs may call `exit`, which would otherwise end the run.
        """
        try:
            yield
        except SystemExit as error:
            raise RuntimeError(self._to_text(f"The tool exited with status {error.code}.")) from None
        except Exception as error:
            raise RuntimeError(self._to_text(error)) from None

    # Making a result safe

    def _to_content(self, result: Any) -> Any:
        """Return a tool's result as a message's content: a list of text and image parts, or else a text.

        TRL takes every list for such parts, and chat templates fail on any other list.
        """
        if isinstance(result, list) and result and all(map(_is_content_part, result)):
            return [part | {"text": self._to_text(part["text"])} if "text" in part else part for part in result]
        return self._to_text(result)

    def _to_text(self, value: Any) -> str:
        """Return the value as valid Unicode of bounded length. TRL still drops a text that was cut, as too long."""
        return str(value)[: self._max_characters].encode(errors="replace").decode()

    @cached_property
    def _max_characters(self) -> int:
        """A length at which any text has more tokens than a completion may have."""
        longest_token = max(map(len, self._trainer._tokenizer.get_vocab()))
        return int(longest_token * (self._trainer.max_completion_length + 1))

    def _escape(self, content: str | list[dict[str, Any]]) -> Any:
        """Escape the control tokens in a text, or in the text parts of a message."""
        if isinstance(content, list):
            return [part | {"text": self._escape(part["text"])} if part.get("text") else part for part in content]
        return escape_control_tokens(content.encode(errors="replace").decode(), self._trainer._tokenizer, markup=True)


def _is_content_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image") and value["type"] in value


def _accept_every_harmony_call(tokenizer: Any) -> None:
    """Widen TRL's parser for gpt-oss. It knows only the chat template's form of a call, which the model seldom uses."""
    template = getattr(tokenizer, "response_template", None)
    if template and template == chat_template_utils.gptoss_template:
        calls = template["fields"]["tool_calls"] | {"open_pattern": _HARMONY_CALL}
        tokenizer.response_template = template | {"fields": template["fields"] | {"tool_calls": calls}}


# Time limits


class CallTimedOut(BaseException):
    """Raised inside a call that has run out of time. It is no `Exception`, which the call's own retries would catch."""


def can_interrupt() -> bool:
    """Return whether a signal can interrupt this thread. That needs the main thread, and does not work on Windows."""
    return threading.current_thread() is threading.main_thread() and hasattr(signal, "pthread_kill")


def call_with_timeout(seconds: float, name: str, call: Callable[[], T]) -> T:
    """Run `call` on this thread and return its result. `name` says what is called, for a warning.

    Raises:
        CallTimedOut: If the call takes longer than `seconds`, and `can_interrupt()`. Otherwise it is waited for.
    """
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
def watch_deadline(seconds: float, name: str, interrupt: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Once the block has taken `seconds`, call `interrupt` repeatedly from another thread. Warn if that fails."""
    has_ended = threading.Event()

    def watch() -> None:
        tries = 0
        while not has_ended.wait(_SECONDS_BETWEEN_TRIES if tries else seconds):
            interrupt()
            tries += 1
            if tries == _TRIES_BEFORE_WARNING:
                logger.warning(
                    f"{name} has taken longer than tool_timeout ({seconds:g} s) and cannot be interrupted, so the run "
                    "waits for it. To let it time out, make it an `async` tool that runs the slow work with "
                    "asyncio.to_thread."
                )

    watcher = threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        yield
    finally:
        has_ended.set()
        if watcher.is_alive():
            watcher.join()


def _call_in_thread(seconds: float, call: Callable[[], T]) -> T:
    """Run `call` on a new thread. After `seconds`, raise `CallTimedOut` and leave it running: Python cannot stop it."""
    outcome = run_on_thread(call)
    if not wait([outcome], seconds).done:
        raise CallTimedOut
    return outcome.result()
