"""`trl-ext collect`"""

from argparse import Namespace
from pathlib import Path

from trl_ext.engine.locking import hold_lock
from trl_ext.errors import UsageError
from trl_ext.experiment.fingerprint import compute_fingerprint
from trl_ext.jobs.progress import ProgressFile
from trl_ext.recipe import reading


def run_collect(options: Namespace) -> None:
    path = Path(options.output).expanduser()
    if path.suffix != ".jsonl":
        raise UsageError(f"The result is JSON Lines, but --output is {path}. Give it a name that ends in .jsonl.")
    if path.exists():
        raise UsageError(f"{path} exists already. Move it, or choose another --output.")
    if not 1 <= options.min_correct <= options.samples or (options.keep is not None and options.keep < 1):
        raise UsageError("--min_correct must be from 1 to --samples, and --keep at least 1.")
    most_correct = options.samples if options.max_correct is None else options.max_correct
    if most_correct < options.min_correct:
        raise UsageError(f"--max_correct must be at least --min_correct ({options.min_correct}), or nothing is kept.")
    if options.column in ("prompt", "answer"):
        raise UsageError(f"--column {options.column} would overwrite what the rewards read. Choose another.")
    values = reading.read_recipe_for_model(options.model, options.recipe, options.overrides)
    reading.apply_env(values)
    from trl_ext.jobs import collecting, inference  # TRL takes seconds to import, so the input's faults come first

    refusal = f"Another trl-ext collect is writing {path}. Wait, or choose another --output."
    with hold_lock(path.with_suffix(".progress.lock"), refusal):
        progress = ProgressFile(path, [compute_fingerprint(values), str(values.get("seed")), options.samples])
        with inference.load_for_sampling(values, held_out=False) as (job, session):
            if len(job.reward_weights) > 1:
                print(job.describe_correctness(), flush=True)
            found = collecting.collect_solutions(job, session, options.samples, progress)
        wanted = range(options.min_correct, most_correct + 1)
        kept = [list(dict.fromkeys(texts))[: options.keep] if len(texts) in wanted else [] for texts in found]
        pairs = zip(job.train_set, kept, strict=True)
        progress.finish({**row, options.column: texts} for row, texts in pairs if texts or not options.drop_unsolved)
    print(f"Wrote {path}: {sum(map(len, kept)):,} solutions, for {sum(map(bool, kept)):,} of {len(kept):,} prompts.")
