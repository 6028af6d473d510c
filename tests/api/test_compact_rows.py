"""A row's per-token fields are kept packed, and still read as tuples."""

import copy
import dataclasses
import json
import pickle

import numpy as np
import pytest
import torch

from benchmarks.work.batch_memory import bytes_per_token
from trl_ext import LogProbs, Rollout
from trl_ext.checkpoint.serialization import StateDecoder, StateEncoder
from trl_ext.utils.packed import pack_floats

FIELDS = {
    "prompt_ids": (70_000, 300),
    "completion_ids": (151_935, 300, 0),
    "mask": (True, False, True),
    "behaviour_logps": (-0.5, -1.25, float(np.float32(-0.1))),
    "advantage": (0.1, 1e300, 0.0),  # float32 holds neither of the first two
}


@pytest.mark.parametrize(
    "source", ["sampler", *(pytest.param(name, marks=pytest.mark.long) for name in ("engine", "generate"))]
)
def test_a_token_of_the_global_batch_takes_32_bytes_at_most(source):
    assert 8 < bytes_per_token(source) <= 32


def saved(value, folder):
    encoder = StateEncoder()
    encoder.write(encoder.encode(value), folder / "state")
    decoder = StateDecoder(folder / "state")
    assert not encoder.type_changes
    return decoder.decode(decoder.document)


@pytest.mark.parametrize("given_as", [tuple, list, np.array, lambda values: torch.from_numpy(np.array(values))])
def test_every_field_reads_as_the_tuple_that_it_was_given_as(given_as, tmp_path):
    row = Rollout(**{name: given_as(values) for name, values in FIELDS.items()})
    copies = [row.replace(step=0), dataclasses.replace(row), copy.deepcopy(row), pickle.loads(pickle.dumps(row))]
    for same in (row, *copies, saved(row, tmp_path)):
        assert same == row
        for name, values in FIELDS.items():
            read = getattr(same, name)
            assert (type(read), read, hash(read), json.dumps(read)) == (tuple, values, hash(values), json.dumps(values))
            assert dataclasses.asdict(same)[name] == values
    assert "mask=(True, False, True)" in repr(row)
    with pytest.raises(dataclasses.FrozenInstanceError):
        row.mask = ()


def test_log_probs_read_as_tuples():
    result = pickle.loads(pickle.dumps(LogProbs(np.float32([-1, -2]), (0.1, 0.2))))
    assert dataclasses.astuple(result) == ((-1.0, -2.0), (0.1, 0.2))
    assert {result} == {LogProbs((-1.0, -2.0), (0.1, 0.2))}


def test_a_row_does_not_change_with_the_arrays_that_it_was_built_from():
    arrays = {"mask": np.array([True, False]), "behaviour_logps": np.float32([1, 2]), "advantage": np.array([0.1, 2])}
    row = Rollout((1,), (2, 3), **arrays)
    for array in arrays.values():
        array[:] = 0
    assert (row.mask, row.behaviour_logps, row.advantage) == ((True, False), (1.0, 2.0), (0.1, 2.0))


def test_rows_from_another_rank_or_a_checkpoint_share_their_ids(tmp_path):
    row = Rollout([70_000], [70_000] * 20)
    for other in (pickle.loads(pickle.dumps(row)), saved(row, tmp_path)):
        assert {id(token) for token in other.prompt_ids + other.completion_ids} == {id(row.prompt_ids[0])}


@pytest.mark.parametrize("ids", [[-100, 5], [2**40, 5]])
def test_ids_outside_any_vocabulary_stay_what_they_are(ids):
    assert Rollout([1], ids).completion_ids == tuple(ids)


@pytest.mark.parametrize("values", [(0.5, 1.0), (0.5, 1.0) * 10])
def test_packed_values_are_saved_as_tuples(values):
    assert StateEncoder().encode(pack_floats(values)) == StateEncoder().encode(values)
