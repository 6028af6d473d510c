"""Seeded, simulated logs of GRPO runs, as TRL writes them."""

import numpy as np

SIZE = 8


def history(accuracy, steps=200, groups=4, every=1, seed=0, name="accuracy", others=None, **metrics):
    """Return the `log_history` of a run whose prompts differ in difficulty.

    `accuracy` and each of `metrics` is a number or a function of the step, and `__` in a name stands for `/`.
    `others` maps each further reward's name to a function from the step to its mean and standard deviation.
    """
    rng, records = np.random.default_rng(seed), []
    usual = {"completions__mean_length": 200, "completions__clipped_ratio": 0, "entropy": 0.5, "learning_rate": 3e-6}
    for step in range(1, steps + 1):
        mean = accuracy(step) if callable(accuracy) else accuracy
        chances = rng.beta(3 * mean, 3 * (1 - mean), (groups, 1)) if 0 < mean < 1 else mean
        scores = {name: 1.0 * (rng.random((groups, SIZE)) < chances)}
        scores |= {other: rng.normal(*moments(step), (groups, SIZE)) for other, moments in (others or {}).items()}
        total = sum(scores.values())
        flat = np.ptp(total, axis=1) == 0
        record = {"reward": total.mean(), "reward_std": total.std(ddof=1), "frac_reward_zero_std": flat.mean()}
        record["grad_norm"] = 0.0 if flat.all() else 0.4
        for reward, values in scores.items():
            record |= {f"rewards/{reward}/mean": values.mean(), f"rewards/{reward}/std": values.std(ddof=1)}
        for key, value in (usual | metrics).items():
            record[key.replace("__", "/")] = value(step) if callable(value) else value
        records.append(record)
    return [_logged(records[step - every : step], step) for step in range(every, steps + 1, every)]


def _logged(records, step):
    """TRL averages its metrics over the steps since the last log, and transformers adds the last step's norm."""
    means = {name: float(np.mean([record[name] for record in records])) for name in records[0]}
    return means | {"grad_norm": records[-1]["grad_norm"], "step": step}


def change(step, before, after):
    """Return a function that is `before` up to that step, and then `after`."""
    return lambda now: before if now <= step else after


def ramp(first, last, steps=200):
    return lambda now: first + (last - first) * min(now / steps, 1)


def with_early_names(records, **renamed):
    """Return the records as TRL 0.14 names them: a bare mean for each reward, and few other metrics."""
    names = {name: name for name in ("step", "reward", "reward_std", "grad_norm", "learning_rate", "kl")}
    names |= {name: name.removesuffix("/mean") for name in records[0] if name[:8] == "rewards/" and name[-4:] == "mean"}
    names |= {"completions/mean_length": "completion_length"} | {now: then for then, now in renamed.items()}
    return [{names[name]: value for name, value in record.items() if name in names} for record in records]
