"""Compare two expressions with math-verify, in a child process that exits if a comparison takes too long.

math-verify's own time limit uses signals, which work only on the main thread and cannot interrupt one huge power. The
child process runs this file as a script.
"""

import atexit
import contextlib
import faulthandler
import functools
import json
import os
import re
import subprocess
import sys
import threading
from itertools import accumulate

TIME_LIMIT_SECONDS = 3.0
"""An answer that takes longer than this to compare counts as wrong."""
_COMMAND = re.compile(
    r"\\(?:frac|sqrt|binom|cdot|times|div|pm|infty|cup|[lgn]eq?|[lg]t|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp"
    r"|[lr](?:floor|ceil)|pi|alpha|beta|gamma|delta|(?:var)?epsilon|theta|lambda|mu|nu|rho|sigma|tau|phi|omega|hbar"
    r"|(?:begin|end)\{[pb]matrix\}|[\\{}])"
)
_NOT_MATHS = re.compile(
    r"[^][a-zA-Z0-9 (){}+*/^_=<>!|&,.-]|\.(?!\d)|\.\d+\.|\|[_^]|=[^,]*="  # other signs, and chains of equations
    r"|[a-zA-Z]{4}|[A-Z][a-z]{2}|^(?=.*[aeiouA-Z])[a-zA-Z ]{2,}$|^\d*[A-Z]{2,}$"  # words, and hexadecimal numbers
    r"|[\d)]_|\d \.?\d|[a-zA-Z] ?\d|(?<![\d.])0[\dx]|\d-[a-z]{3}-\d"  # bases, codes and dates
)


class _Worker:
    """The child process. It starts on first use, and again after it has exited."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def ask(self, reference: str, given: str) -> bool:
        """Return whether the two expressions are equal. The result is False if the child exits, as on a time-out."""
        with self._lock:
            process = self._process = self._process or self._start()
            assert process.stdin
            assert process.stdout
            with contextlib.suppress(BrokenPipeError):
                print(json.dumps([reference, given]), file=process.stdin, flush=True)
            reply = process.stdout.readline()
            if not reply:
                self._stop()
            return reply == "True\n"

    def _start(self) -> "subprocess.Popen[str]":
        # -P keeps this folder off the import path. The worker needs nothing from trl_ext.
        command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
        # A new session keeps Ctrl-C from killing the worker, which would spoil the scores of the last saved step.
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        assert process.stdout
        if process.stdout.readline() != "ready\n":
            raise RuntimeError("math_answer could not start math-verify. See the error above, and reinstall it.")
        return process

    def _stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            with contextlib.suppress(BrokenPipeError):
                self._process.communicate()
            self._process = None


_worker = _Worker()


@functools.lru_cache(maxsize=4096)
def equivalent(reference: str, given: str) -> bool:
    """Return whether both texts are plain mathematical expressions, and are exactly equal."""
    if not re.search(r"[a-zA-Z^!]|^(?!.*\d ?-).*,", reference) or not (
        _is_expression(reference) and _is_expression(given)
    ):
        return False  # a reference such as 2024-01-02 or 3-5 is a date or a range, and not a subtraction
    if _structure(reference) != _structure(given) and not (re.search(r"[<>]|\\[lg]e", reference) and "," in given):
        return False  # the structures must match, except that an inequality may be given as an interval
    return _worker.ask(*(re.sub(r"(\d*)\.(\d+)", _as_fraction, text) for text in (reference, given)))


def _is_expression(text: str) -> bool:
    """Return whether math-verify can read the text reliably. It takes `10_2` for 10, and a word for a product."""
    text = _COMMAND.sub("*", text)
    depths = [0, *accumulate({"{": 1, "}": -1}.get(character, 0) for character in text)]
    return not _NOT_MATHS.search(text) and min(depths) == depths[-1] == 0


def _structure(text: str) -> tuple[object, ...]:
    """Return what math-verify ignores: the number of items, their brackets, capitals, and having several unknowns."""
    unknowns = set(re.findall(r"(?:^|, ?)([a-z]) ?=", text))
    brackets = text[0] + text[-1] if re.fullmatch(r"(?!.*\\cup)[(\[].*,.*[)\]]", text) else ""
    return text.count(",") + text.count("\\pm"), brackets, set(re.findall("[A-Z]", text)), len(unknowns) > 1


def _as_fraction(decimal: re.Match[str]) -> str:
    """Rewrite a decimal as an exact fraction, because math-verify would round it."""
    return f"(\\frac{{{int(decimal[1] + decimal[2])}}}{{{10 ** len(decimal[2])}}})"


def _serve() -> None:
    """Run the child process: read one JSON pair of expressions per line, and print whether they are equal."""
    import logging
    import signal
    from dataclasses import replace

    from math_verify import LatexExtractionConfig, parse, verify

    # Units have been removed already. math-verify would mistake the end of `2ab` or `x + 2h` for a unit.
    latex = LatexExtractionConfig()
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=False))

    def compare(reference: str, given: str) -> bool:
        # Boxed, so that each is read as one whole expression, or not at all.
        texts = [f"\\boxed{{{text}}}" for text in (reference, given)]
        parsed = [parse(text, [latex], "no_fallback", "first_match", parsing_timeout=None) for text in texts]
        # The tolerance is absolute, and by default takes 1/2^99 for 1/2^98.
        if not verify(*parsed, numeric_precision=400, timeout_seconds=None):
            return False
        (first, *_), (second, *_) = parsed
        if not all(hasattr(side, "rel_op") and side.rhs.is_commutative for side in (first, second)):
            return True
        # math-verify takes any two equations without real solutions for the same.
        return bool(first.free_symbols and ((first.lhs - first.rhs) / (second.lhs - second.rhs)).simplify().is_number)

    logging.disable(logging.CRITICAL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's; this process ends with its input
    compare("\\frac{1}{2}", "x+0.5")  # the first call loads the parser, which must not count against an answer
    print("ready", flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            # faulthandler's timer thread does not need the GIL, so it can end even a computation that never yields.
            faulthandler.dump_traceback_later(TIME_LIMIT_SECONDS, exit=True, file=nowhere)
            result = compare(*json.loads(line))
            faulthandler.cancel_dump_traceback_later()
            print(result, flush=True)


if __name__ == "__main__":
    _serve()
