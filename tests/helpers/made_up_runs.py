"""Run folders with chosen results, for the tests of comparisons and of the report."""

from trl_ext.runs import folder, statistics

PROMPTS = 200
COMPLETION = "Let me think about each of the words in turn, and then write them backwards: " + "map_sun_cat_" * 12


def write_run(path, seed, plugins, final, steps=4, finished=True, evaluated=True, **keys):
    """A run whose held-out accuracy rises in a line from 0 to `final`. It has a sampled group at each step."""
    about = {"seed": seed, "finished": finished, "plugins": {name: {} for name in plugins}}
    folder.write_records(path / folder.RUN_FILE, [about | {"recipe": {"plugins": plugins, "max_steps": steps} | keys}])
    metrics, evals, groups = [], [], []
    for step in range(steps + 1):
        metrics.append({"step": step, "generated_tokens": 100 * step, "injected_tokens": 0, "seconds": step})
        if evaluated:
            right = round(PROMPTS * final * step / steps)
            summary = statistics.summarise_accuracy([[prompt < right] for prompt in range(PROMPTS)], [1], {})
            evals.append(summary | {"step": step, "protocol": "same"})
            metrics[-1] |= statistics.evaluation_metrics(summary)
        metrics[-1] |= {f"{name}/count": step for name in plugins}
        rollout = {"fate": "trained", "origin": "policy", "length": 1, "tokens": [COMPLETION], "notes": {}}
        rollout |= {"reward": 1, "correct": True, "advantage_before": 0.5, "advantage": 0.5, "weights": None}
        groups.append({"step": step, "prompt_id": 0, "prompt": f"{path.name} at {step}", "rows": [rollout] * 2})
    for name, records in {folder.METRICS_FILE: metrics, folder.EVALS_FILE: evals, folder.GROUPS_FILE: groups}.items():
        folder.write_records(path / name, records)


def write_runs(root, **finals):
    """For each plugin, a run for each final accuracy, with seeds from 0. `plain` stands for no plugin."""
    for name, values in finals.items():
        for seed, final in enumerate(values):
            write_run(root / f"{name}-{seed}", seed, [] if name == "plain" else [name], final)
