"""What is run, on which seeds, and what each plugin is expected to do. Only `FOLLOW_UPS` rests on the results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from benchmarks.results import forms
from benchmarks.results.critics import CRITICS
from trl_ext.runs.folder import RunFolder

SEEDS, TUNING_SEEDS, OTHER_SEEDS = range(1, 7), range(101, 104), range(201, 207)

BASELINES = [
    {"learning_rate": rate, "lr_scheduler_type": schedule}
    for schedule in ("constant", "linear")
    for rate in (5e-4, 1e-3, 1.5e-3, 2e-3, 3e-3, 4e-3)
] + [
    {"learning_rate": rate, "lr_scheduler_type": schedule, "warmup_steps": 6}
    for schedule in ("constant_with_warmup", "cosine")
    for rate in (2e-3, 3e-3)
]
_EAGER_REPLAY = {"replay": {"min_cache_to_replay": 8, "replay_strategy": "max_variance_k"}}
_PATIENT_VADE = {"vade": {"decay_selected": 0.9}}
COMBINATIONS = [
    ["vade", "edge-advantage"],
    ["vade", "critique"],
    ["vade", _EAGER_REPLAY],
    ["vade", "dynamic-sampling"],
    ["critique", _EAGER_REPLAY],
    ["critique", "edge-advantage"],
    ["vade", "critique", "edge-advantage"],
    ["vade", "critique", _EAGER_REPLAY],
    [_PATIENT_VADE, "edge-advantage"],
    [_PATIENT_VADE, "clip-cov"],
    [_PATIENT_VADE, "critique"],
    ["edge-advantage", "clip-cov"],
    *(["ahpo", other] for other in ("edge-advantage", "history-resampling", "luffy", "rlep")),
]


@dataclass(frozen=True)
class Measure:
    words: str
    of: Callable[[RunFolder], float]
    rises: bool
    at_first: Callable[[RunFolder], float] | None = None
    """If plain GRPO has no such measure: the run's own early value, which stands in for plain GRPO's."""


def _mean(metric: str, share: float = 1.0) -> Callable[[RunFolder], float]:
    """Over the last `share` of the run."""
    return lambda run: fmean(v for step, v in run.series[metric].items() if step > (1 - share) * run.metadata["steps"])


def _early(metric: str) -> Callable[[RunFolder], float]:
    """Over the first quarter of the run."""
    return lambda run: fmean(list(run.series[metric].values())[: run.metadata["steps"] // 4])


def _rising(words: str, metric: str) -> Measure:
    """Of a metric that plain GRPO does not have."""
    words += ", from the first quarter to the last"
    return Measure(words, _mean(metric, 0.25), rises=True, at_first=_early(metric))


def _distinct_advantages(run: RunFolder) -> float:
    counts = [len({round(row["advantage"], 6) for row in g["rows"] if row["fate"] == "trained"}) for g in run.groups]
    return fmean(count for count in counts if count > 1)


def _unsolved_levels(run: RunFolder) -> float:
    return fmean(run.evals[-1]["by"]["level"][level]["pass@1"]["mean"] for level in ("7", "8"))


ENTROPY = Measure("entropy in the last quarter", _mean("entropy", 0.25), rises=True)
FLAT_DRAWN = Measure("zero-variance share of the sampled groups", _mean("frac_reward_zero_std"), rises=False)
FLAT_TRAINED = Measure("zero-variance share of the trained groups", _mean("flat_trained"), rises=False)
LIVE_ROWS = Measure("rollouts with a non-zero advantage, per step", _mean("live_rows"), rises=True)
UNSOLVED = Measure("held-out pass@1 on levels 7 and 8", _unsolved_levels, rises=True)
RATINGS = _rising("the ratings' accuracy", "rise/rating_accuracy")
CORRECTIONS = _rising("the corrections' accuracy", "spark/correction_accuracy")
ACCURACY = Measure("held-out pass@1", lambda run: run.evals[-1]["overall"]["pass@1"]["mean"], rises=True)
BEST_OF_TWO = Measure("held-out pass@2", lambda run: run.evals[-1]["overall"]["pass@2"]["mean"], rises=True)
GRADIENT = Measure("the gradient's norm", _mean("grad_norm"), rises=False)
LENGTH = Measure("tokens in a completion, in the last quarter", _mean("completions/mean_length", 0.25), rises=False)
GENERATED = Measure(
    "thousands of tokens generated", lambda run: max(run.series["generated_tokens"].values()) / 1000, rises=False
)
DIVERSITY = Measure("distinct advantages in a mixed group", _distinct_advantages, rises=True)


PLAIN, REUSED, LINES = "plain GRPO", "plain GRPO, 2 updates a batch", "plain GRPO, in lines"
BASES: dict[str, Callable[[], dict[str, Any]]] = {
    PLAIN: lambda: {"eval_every": 8},
    REUSED: lambda: {"eval_every": 16, "num_iterations": 2, "max_steps": 128},
    LINES: lambda: {"eval_every": 8, **forms.in_lines()},
}
"""What each baseline, and so each of its plugins, changes in the recipe `proving-ground`."""


@dataclass(frozen=True)
class Trial:
    mechanism: Measure
    options: Mapping[str, Any] = field(default_factory=dict)
    """Only those that have no default, or whose default assumes a run of another size."""
    base: str = PLAIN
    keys: Callable[[], dict[str, Any]] = dict
    """Gives the recipe keys without which it could not act."""


_ROOMY = {"max_completion_length": 16}
"""A boxed answer after other text needs more than the 8 tokens that a bare one does."""
COPIED = "so {solution} is {solution} then"
"""A note that this model can read: it copies the last of two stated answers."""

TRIALS = {
    "edge-advantage": Trial(DIVERSITY),
    "edge-correction": Trial(FLAT_TRAINED, {"max_tokens": 8}, keys=_ROOMY.copy),
    "replay": Trial(LIVE_ROWS),
    "rlep": Trial(UNSOLVED),
    "arpo": Trial(FLAT_TRAINED),
    "spear": Trial(LIVE_ROWS, {"replay_size": 32, "warmup_batches": 16}),
    "critique": Trial(UNSOLVED),
    "golf": Trial(UNSOLVED),
    "rltf": Trial(UNSOLVED, {"critic": {"type": "template", "template": "{solution}"}}),
    "vade": Trial(FLAT_DRAWN),
    "dynamic-sampling": Trial(FLAT_TRAINED),
    "vcrl": Trial(FLAT_TRAINED),
    "history-resampling": Trial(FLAT_DRAWN),
    "retrospective-sampling": Trial(ENTROPY, {"length_column": "level"}),
    "easy-to-hard": Trial(FLAT_DRAWN, {"column": "level"}),
    "luffy": Trial(UNSOLVED),
    "ahpo": Trial(UNSOLVED),
    "clip-cov": Trial(ENTROPY),
    "dcpo": Trial(ENTROPY),
    "kl-cov": Trial(ENTROPY, base=REUSED),
    "bapo": Trial(ENTROPY, base=REUSED),
    "rloo": Trial(ACCURACY),
    "max-at-k": Trial(BEST_OF_TWO),
    "seed-grpo": Trial(GRADIENT, {"answer_pattern": ".+"}),
    "d3s": Trial(ACCURACY),
    "a-star-po": Trial(LIVE_ROWS),
    "nft": Trial(ACCURACY, base=REUSED),
    "rec": Trial(ACCURACY, {"clip_mode": "one-side"}, base=REUSED),
    "tba": Trial(ACCURACY, {"slope_steps": 64}),
    "remix": Trial(GENERATED, {"mixing_batches": 32}),
    "tempsamp": Trial(UNSOLVED),
    "expo": Trial(UNSOLVED, {"answer_template": "\\boxed{{{answer}}}"}, keys=_ROOMY.copy),
    "policy-rollout": Trial(FLAT_TRAINED, {"template": "{question} so {document} is {document}"}),
    "rise": Trial(RATINGS),
    "text2grad": Trial(ACCURACY, {"critic": f"{CRITICS}:first_slip"}),
    "clpo": Trial(FLAT_TRAINED),
    "maxrl": Trial(BEST_OF_TWO),
    "greso": Trial(FLAT_DRAWN),
    "depo": Trial(GENERATED, {"decay": 0.15}),
    "pipo": Trial(ACCURACY),
    "dppo": Trial(ACCURACY, base=REUSED),
    "sdpo": Trial(ACCURACY, {"solution_template": COPIED}),
    "sgpo": Trial(UNSOLVED, {"judge": f"{CRITICS}:first_wrong_step", "separator": r"(?<=\d)"}),
    "thinktuning": Trial(FLAT_TRAINED, {"teacher": f"{CRITICS}:reflection"}, keys=_ROOMY.copy),
    "spark": Trial(CORRECTIONS),
    # The last digit ends its line too, so the end token stands on a seventh.
    "rank-grpo": Trial(ACCURACY, {"list_length": 7}, base=LINES),
}
"""Seven more plugins have their trials in `defaults.py`."""

FOLLOW_UPS: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
    ("critique", {"shaping": False}, {}),
    ("luffy", {"shaping": False}, {}),
]
"""(plugin, options, recipe keys) that test why a mechanism did not show. Chosen afterwards; run on four other seeds."""

PARTIAL_ROLLOUTS_KEYS = {"learning_rate": 1e-3}
"""The best rate for plain GRPO on the recipe `routes-text`."""

AGENT_PLUGINS = ("gigpo", "mt-grpo", "flow-grpo", "refuel")
AGENT_RATES, AGENT_TUNING_SEEDS, AGENT_SEEDS = (5e-4, 1e-3, 2e-3), range(101, 103), range(1, 7)
