"""A TRL that the trainer cannot work with."""

import pytest
import trl

from tests.helpers.inline_plugins import trainer_with
from trl_ext import UsageError


def test_another_trl_is_refused_with_the_supported_range(monkeypatch):
    monkeypatch.setattr(trl.GRPOTrainer, "_calculate_rewards", lambda self, batch: None)
    with pytest.raises(UsageError, match=rf"TRL {trl.__version__}.*_calculate_rewards.*>=1\.15,<1\.21"):
        trainer_with()
