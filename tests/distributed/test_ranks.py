"""Two CPU ranks against one. All scenarios share one launch."""

import runpy
from pathlib import Path

import pytest
import torch

from trl_ext.testing import relative_error
from trl_ext.testing.training import run_on_two_ranks

SCRIPT = Path(__file__).parents[1] / "helpers" / "two_ranks.py"


@pytest.mark.slow
def test_two_ranks_give_the_update_of_one(tmp_path, subtests):
    first, second = run_on_two_ranks(lambda: runpy.run_path(str(SCRIPT))["on_each_rank"](tmp_path))
    one_rank = runpy.run_path(str(SCRIPT))
    for name, settings in one_rank["SCENARIOS"].items():
        with subtests.test(name):
            update, metrics, effects = one_rank["train"](**settings)
            assert torch.equal(first[name][0], second[name][0])
            assert relative_error(first[name][0], update) < 1e-4
            assert first[name][1]["loss"] == pytest.approx(metrics["loss"], abs=1e-5)
            assert first[name][2] == effects
    assert all(any(effects.values()) for effects in first["six plugins, dapo"][2])
    assert first["an idle rank"][1]["one-odd-row/seen"] == 5
    assert relative_error(*first["bnpo"]) < 1e-4  # without plugins, rows meet in micro-batches as in TRL
    assert relative_error(first["LoRA with checkpointing"][0], first["plain"]) < 1e-4
    assert torch.equal(first["resumed"], first["saved"])
    for rank in (first, second):
        assert rank["second epoch, resumed"] == rank["second epoch"][5:]
    on_one = one_rank["train"](**one_rank["RESUMED"], resume=tmp_path / "saved" / "checkpoint-3")[0]
    assert relative_error(on_one, first["saved"]) < 1e-4
    causes = [
        "only here",
        "only here",
        "cannot be saved",
        "ZeroDivisionError",
        "ZeroDivisionError",
        *["different batches"] * 3,
    ]
    for name, cause in zip(one_rank["FAULTS"], causes, strict=True):
        assert cause in first[name]
        assert cause in second[name]
