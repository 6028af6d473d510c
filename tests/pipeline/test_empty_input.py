"""Too few prompts for a batch, and a completion without a token, are named in TRL's loop and in ours."""

import datasets
import pytest

from trl_ext import UsageError
from trl_ext.testing import make_trainer

SCRIPT = {"a": ["hello", "no", "y", "n"], "b": ["n"] * 4}
both_loops = pytest.mark.parametrize("fast", [False, True])


@both_loops
@pytest.mark.parametrize(("prompts", "message"), [(["a"], "has 1 prompts, but one batch takes 2"), ([], "is empty")])
def test_too_little_data_is_refused(fast, prompts, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(datasets.Dataset.from_dict({"prompt": prompts}), fast=fast, per_device_train_batch_size=8)


@both_loops
@pytest.mark.parametrize("prompts", [["a"], []])
def test_a_stream_that_cannot_fill_a_batch_is_refused(fast, prompts):
    with pytest.raises(UsageError, match=r"is empty|one batch takes 2"):
        make_trainer(datasets.IterableDataset.from_generator(lambda: ({"prompt": p} for p in prompts)), fast=fast)


@both_loops
def test_an_empty_completion_is_named(fast):
    def rollout_func(prompts, _):
        return {"prompt_ids": [[5]] * 8, "completion_ids": [[5, 1]] * 7 + [[]], "logprobs": None}

    with pytest.raises(UsageError, match="rollout_func gave a completion without any token"):
        make_trainer(list(SCRIPT), rollout_func=rollout_func, fast=fast).train()
