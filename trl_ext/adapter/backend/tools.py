"""Stands between TRL's loop and each tool, so that whatever a tool does costs one episode at most."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

from trl_ext.errors import UsageError
from trl_ext.patching import patched
from trl_ext.quoting import quoted

Tool = Callable[..., Any]


def check_timeout(seconds: Any) -> None:
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if seconds is not None and not (is_number and 0 < seconds <= threading.TIMEOUT_MAX):
        raise UsageError(
            f"tool_timeout is {seconds!r}. Give a number of seconds above 0, or leave it out for no limit."
        )


class ToolGuard:
    def __init__(self, trainer: Any, timeout: float | None, warn: Callable[[str], None]) -> None:
        self._trainer, self._timeout, self._warn = trainer, timeout, warn
        self._stuck: list[Any] = []
        """The environments of the current episodes in which a call is still running."""
        self._has_warned = False

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Within it, TRL's loop calls each tool through this guard."""
        trainer, self._stuck = self._trainer, []
        plain = [{name: partial(self._call, tool) for name, tool in own.items()} for own in trainer._sync_tool_dicts]
        awaited = [{name: partial(self._wait, tool) for name, tool in own.items()} for own in trainer._async_tool_dicts]
        with patched(trainer, _sync_tool_dicts=plain, _async_tool_dicts=awaited):
            yield

    def as_text(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Tools' messages for the chat template, in which nothing spells a control token. Rewards see the originals."""

        def safe(value: Any) -> str:
            return quoted(self._text(value), self._trainer._tokenizer, markup=True)

        result = []
        for message in messages:
            if isinstance(message["content"], list):
                parts = message["content"]
                content: Any = [part | {"text": safe(part["text"])} if "text" in part else part for part in parts]
            else:
                content = safe(message["content"])
            result.append(message | {"name": safe(message["name"]), "content": content})
        return result

    def _call(self, tool: Tool, /, **arguments: Any) -> Any:
        with self._as_plain_error():
            if self._timeout is None:
                return self._result(tool(**arguments))
            return self._result(self._within_limit(tool, arguments))

    async def _wait(self, tool: Tool, /, **arguments: Any) -> Any:
        with self._as_plain_error():
            try:
                async with asyncio.timeout(self._timeout) as limit:
                    return self._result(await tool(**arguments))
            except TimeoutError:
                if limit.expired():
                    raise self._late(tool) from None
                raise

    def _within_limit(self, tool: Tool, arguments: dict[str, Any]) -> Any:
        """Python cannot stop a thread, so a call that is late is left to run, and its environment is given up."""
        owner = getattr(tool, "__self__", None)
        if any(owner is stuck for stuck in self._stuck):
            raise RuntimeError("An earlier call has not returned.")
        outcome: Future[Any] = Future()

        def work() -> None:
            try:
                outcome.set_result(tool(**arguments))
            except BaseException as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=work, name=f"tool {tool.__name__}", daemon=True)
        thread.start()
        thread.join(self._timeout)
        if outcome.done():
            return outcome.result()
        if any(owner is environment for environment in self._trainer.environments or ()):
            self._stuck.append(owner)
            for pool in self._trainer._environment_pool.values():
                pool[:] = [environment for environment in pool if environment is not owner]
        raise self._late(tool)

    def _late(self, tool: Tool) -> TimeoutError:
        if not self._has_warned:
            self._has_warned = True
            self._warn(
                f"The tool {tool.__name__!r} took longer than tool_timeout ({self._timeout:g} s), so its episode got "
                "an error as the result. The metric tools/failure_frequency includes such calls."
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
