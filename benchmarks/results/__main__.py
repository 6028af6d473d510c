import argparse
import os
import re
from pathlib import Path

from benchmarks.results import claim_runs, controls, defaults, parts
from benchmarks.results.forms import ROOT

PAGE = Path("docs/results.md")
PARTS = {
    "claims": claim_runs.first_round,
    "second-claims": claim_runs.second_round,
    "controls": controls.blocks,
    "tuning": parts.tuning,
    "ground": parts.ground,
    "follow-ups": parts.follow_ups,
    "defaults": defaults.blocks,
    "agent-tuning": parts.agent_tuning,
    "agents": parts.agents,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=f"Regenerate {PAGE}. Finished runs are kept in {ROOT}.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    for name in options.only:
        for block, text in PARTS[name](options.jobs).items():
            before, _, after = re.split(rf"(?s)(<!-- {block} -->.*?<!-- end -->)", PAGE.read_text(encoding="utf-8"))
            PAGE.write_text(f"{before}<!-- {block} -->\n{text}\n<!-- end -->{after}", encoding="utf-8")
