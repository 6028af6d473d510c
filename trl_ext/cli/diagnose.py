"""`trl-ext diagnose`"""

import json
from argparse import Namespace
from pathlib import Path

from trl_ext import diagnosis
from trl_ext.analysis.folder import to_json_safe
from trl_ext.diagnosis.case import reward_names
from trl_ext.errors import UsageError
from trl_ext.terminal import sanitise_text

_BASIC_METRICS = ("reward", "reward_std", "completions/mean_length")
_PROBLEM_SHOWN_BY_METRIC = {
    "grad_norm": "a broken gradient",
    "completions/clipped_ratio": "truncation",
    "entropy": "entropy collapse",
}


def run_diagnose(options: Namespace) -> None:
    case, source = diagnosis.open_run(Path(options.run).expanduser())
    entries = diagnosis.diagnose(case, source)
    missing = [name for name in _BASIC_METRICS if name not in case.series]
    missing += [] if reward_names(case.series) else ["rewards/NAME/mean"]
    if missing and not entries and not case.metadata:
        raise UsageError(
            f"{source} cannot be diagnosed: it has no {' or '.join(missing)}, by any name that TRL, Unsloth or "
            f"ms-swift uses. It logs {', '.join(sorted(case.series))}."
        )
    if options.json:
        print(json.dumps(to_json_safe(entries), indent=2))
        return
    grave = sum(entry["grave"] for entry in entries)
    found = f"{len(entries)} finding{'s' * (len(entries) > 1)}, {grave} grave" if entries else "no findings"
    if not entries and case.trend("reward") is None:
        found = "too little has been logged to judge it (10 steps and 3 logs are needed)"
    print(sanitise_text(f"{source}, at step {case.step}: {found}."))
    for entry in entries:
        print(f"\n{diagnosis.format_finding(entry)}")
    unseen = [f"{problem} (no {name})" for name, problem in _PROBLEM_SHOWN_BY_METRIC.items() if name not in case.series]
    unseen += [f"what {name} would show" for name in missing]
    if not any(name.startswith(("held_out/", "eval_reward")) for name in case.series):
        unseen.append("overfitting (no held-out scores)")
    if unseen:
        print(f"\nNot checked, for lack of metrics: {'; '.join(unseen)}.")
