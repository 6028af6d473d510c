"""The targets, the file in which stages record their results, and the table that is made from both."""

import json
from collections import defaultdict
from typing import NamedTuple

PASSED = "passed"


class Target(NamedTuple):
    stage: str
    measure: str
    limit: float
    unit: str = "×"
    is_minimum: bool = False


TARGETS = {
    "step": Target("step", "a step of up to 192 tokens, speed against TRL", 10, is_minimum=True),
    "long-step": Target(
        "long-step", "a step of up to 2,048 tokens with EDGE and Clip-Cov, against TRL without", 12, is_minimum=True
    ),
    "token": Target("token", "a token of 128 rows, 1.5B", 2.0, " ms"),
    "token-lora": Target("token-lora", "the same with LoRA", 2.5, " ms"),
    "deep token": Target("token", "a token after 4,096, 1.5B, over its floor", 1.25),
    "token-7b": Target("token-7b", "a token of 128 rows, 7B with LoRA, over its floor", 1.5),
    "update-lora": Target("update-lora", "the update, 1.5B with LoRA, speed against TRL", 2.5, is_minimum=True),
    "update-lora memory": Target("update-lora", "its peak memory over TRL's", 1),
    "update-all": Target("update-all", "the update, all weights of 1.5B, speed against TRL", 1.8, is_minimum=True),
    "update-all memory": Target("update-all", "its peak memory over TRL's", 1),
    "update-7b": Target("update-7b", "the update, 7B with LoRA, speed against TRL", 2, is_minimum=True),
    "update-7b memory": Target("update-7b", "its peak memory over TRL's", 1),
    "head": Target("kernels", "the trained head over its bare products", 1.3),
    "kernels": Target("kernels", "the worst kernel's time over its torch path's or TRL's", 1),
    "first start": Target("step", "compiling, capturing and the self-test, with empty caches", 60, " s"),
    "later start": Target("restart", "the same in a later run", 15, " s"),
}


class Report:
    """Appends a stage's results to a file of JSON Lines, one at a time, so that they outlast a crash."""

    def __init__(self, path, stage):
        self.path, self.stage = path, stage

    def start(self, is_rehearsal):
        """Whatever the file already holds of this stage stops counting."""
        self._write("start", "a rehearsal" if is_rehearsal else "")

    def figure(self, target, value, basis):
        """Record the figure for one of `TARGETS`, and in a few words what it was made from."""
        self._write("figure", basis, target=target, value=float(value))

    def note(self, text):
        """Record a line to be shown with the table."""
        self._write("note", text)

    def fallback(self, text):
        """Record that trl-ext ran slower code than it should. The stage's verdicts then say so."""
        self._write("fallback", text)

    def machine(self, text):
        self._write("machine", text)

    def check(self, name, error, limit):
        """Record an error in a result. Beyond its limit, the stage meets no target."""
        self._write("note" if error <= limit else "wrong", f"{name}: {error:.2g}, where {limit:.2g} is allowed")

    def wrong(self, text):
        self._write("wrong", text)

    def end(self, outcome):
        """Record `PASSED`, or why the stage stopped. The first such record counts."""
        self._write("end", outcome)

    def _write(self, kind, text="", **fields):
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"stage": self.stage, "kind": kind, "text": text, **fields}) + "\n")
        print(f"[{self.stage}] {kind}:", *fields.values(), text, flush=True)


def read(path):
    """For each stage, the records of its latest run, by their kind."""
    stages = {}
    for record in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        if record["kind"] == "start":
            stages.pop(record["stage"], None)
        stages.setdefault(record["stage"], defaultdict(list))[record["kind"]].append(record)
    return stages


def find_fault(records):
    """What went wrong in a stage, or None."""
    if records["wrong"]:
        return f"a wrong result ({records['wrong'][0]['text']})"
    outcome = records["end"][0]["text"] if records["end"] else "it never ended"
    return None if outcome == PASSED else outcome


def render(stages):
    """Markdown: each stage's notes, and then the table, which is last so that the end of the output shows it."""
    lines = []
    for name, records in stages.items():
        lines += [f"**{name}**: {find_fault(records) or PASSED}", ""]
        texts = dict.fromkeys(record["text"] for kind in ("wrong", "fallback", "note") for record in records[kind])
        lines += [f"- {text}" for text in texts] + [""] * bool(texts)
    if any(records["start"][0]["text"] for records in stages.values()):
        lines += ["**A REHEARSAL on the CPU, at a tiny size. Its figures and verdicts mean nothing.**", ""]
    for machine in dict.fromkeys(record["text"] for records in stages.values() for record in records["machine"]):
        lines += [machine, ""]
    figures = {record["target"]: record for records in stages.values() for record in records["figure"]}
    rows = [["measure", "figure", "target", "verdict", "from"], ["---"] * 5]
    rows += [_row(target, figures.get(key), stages) for key, target in TARGETS.items()]
    return "\n".join(lines + ["| " + " | ".join(cell.replace("|", "/") for cell in row) + " |" for row in rows]) + "\n"


def _row(target, figure, stages):
    wanted = f"{'≥' if target.is_minimum else '≤'} {target.limit}{target.unit}"
    if figure is None:
        cause = (find_fault(stages[target.stage]) or "it gave no figure") if target.stage in stages else "not asked for"
        return [target.measure, "", wanted, f"not run (`{target.stage}`: {cause})", ""]
    value, records = figure["value"], stages[figure["stage"]]
    is_met = value >= target.limit if target.is_minimum else 0 < value <= target.limit
    verdict = "met" if is_met and not records["wrong"] else "missed"
    if fault := find_fault(records):
        verdict += f", with {fault}" if records["wrong"] else f", but the stage did not finish: {fault}"
    if records["fallback"]:
        verdict += f"; FELL BACK: {records['fallback'][0]['text'][:100]}"
    return [target.measure, f"{value:.3f}{target.unit}", wanted, verdict, figure["text"]]
