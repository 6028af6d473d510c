"""Compares two expressions with math-verify, in a child process that dies if it takes too long.

math-verify's own time limit rests on signals. They work only on the main thread, and cannot interrupt one huge power.
"""

import atexit
import contextlib
import faulthandler
import functools
import json
import os
import subprocess
import sys
import threading
from typing import Any

SECONDS = 3.0
"""An answer that takes longer than this to compare is wrong."""


class _Worker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def ask(self, gold: str, given: str) -> bool:
        with self._lock:
            process = self._process = self._process or self._start()
            assert process.stdin
            assert process.stdout
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([gold, given]), file=process.stdin, flush=True)
            reply = process.stdout.readline()
            if not reply:
                self._stop()
            return reply == "True\n"

    def _start(self) -> "subprocess.Popen[str]":
        # -P keeps this folder off the import path. The worker needs nothing from trl_ext.
        pipe = subprocess.PIPE
        # In a session of its own, or a Ctrl-C would kill it and spoil the scores of the step that is then saved.
        command = [sys.executable, "-P", __file__]
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        assert process.stdout
        if process.stdout.readline() != "ready\n":
            raise RuntimeError("math_answer could not start math-verify; see the error above, and reinstall it")
        return process

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            with contextlib.suppress(BrokenPipeError):
                self._process.communicate()
            self._process = None


_worker = _Worker()


@functools.lru_cache(maxsize=4096)
def equivalent(gold: str, given: str) -> bool:
    return _worker.ask(gold, given)


def _serve() -> None:
    import logging
    import signal
    from dataclasses import replace

    from math_verify import LatexExtractionConfig, parse, verify

    # Units are gone by now. math-verify would take the end of `2ab` or `x + 2h` for one.
    latex = LatexExtractionConfig()
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=False))

    def compare(gold: str, given: str) -> bool:
        # Boxed, so that each is read as one whole expression, with or without dollar signs.
        parsed = [parse(f"\\boxed{{{text}}}", [latex], parsing_timeout=None) for text in (gold, given)]
        return bool(verify(*parsed, timeout_seconds=None)) and not tiny_but_different(parsed[0][0], parsed[1][0])

    def tiny_but_different(a: Any, b: Any) -> bool:
        """math-verify's tolerance is absolute, so it takes 1/2^99 for 1/2^98."""
        if not (getattr(a, "is_number", False) and getattr(b, "is_number", False)):
            return False
        try:
            a, b = abs(a.evalf()), abs(b.evalf())
            return bool(max(a, b) < 1e-3 and abs(a - b) > 1e-3 * max(a, b))
        except TypeError:  # no order, as for NaN
            return False

    logging.disable(logging.CRITICAL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's; this process ends with its input
    compare("\\frac{1}{2}", "x+0.5")  # the first call loads the parser, which must not count against an answer
    print("ready", flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            faulthandler.dump_traceback_later(SECONDS, exit=True, file=nowhere)  # a thread that needs no interpreter
            result = compare(*json.loads(line))
            faulthandler.cancel_dump_traceback_later()
            print(result, flush=True)


if __name__ == "__main__":
    _serve()
