"""`trl-ext eval`"""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout

from trl_ext.recipe import reading


def run_eval(options: Namespace) -> None:
    values = reading.read_recipe_for_model(options.model, options.recipe, options.overrides)
    reading.apply_env(values)
    from trl_ext.analysis import folder
    from trl_ext.jobs import evaluation, inference  # TRL takes seconds to import, so the input's faults come first

    with redirect_stdout(sys.stderr), inference.load_for_sampling(values, held_out=True) as (job, session):
        assert job.evaluation is not None
        summary = job.evaluation(session)
    if len(job.reward_weights) > 1:
        print(job.describe_correctness(), file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps({"format": folder.RECORD_FORMAT} | summary, indent=2))
        return
    evaluation.print_summary(summary)
    print(f"95% intervals. Samples of each prompt: {summary['samples']}, at temperature {summary['temperature']:g}.")
    if summary["unscorable"]:
        print(f"{summary['unscorable']} prompts have no reference answer, and are left out.")
