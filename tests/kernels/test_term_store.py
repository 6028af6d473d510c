"""A trained head stores its terms in the memory of the weight's gradient, and overwrites none that it still needs."""

from itertools import product

import pytest
import torch

from trl_ext.kernels.head import TermStore, split_range

F32, BF16 = torch.float32, torch.bfloat16


@pytest.mark.parametrize(
    ("hidden_dtype", "weight_dtype", "gradient_dtype"),
    [(F32, F32, F32), (BF16, BF16, F32), (BF16, F32, F32), (BF16, BF16, BF16)],
    ids=str,
)
def test_terms_outlive_the_gradients_of_all_later_tiles(hidden_dtype, weight_dtype, gradient_dtype):
    for tokens, vocabulary, size in product((1, 3, 4, 9, 14, 40), (5, 16, 17, 70), (3, 8)):
        weight, hidden = (
            torch.empty(vocabulary, size, dtype=weight_dtype),
            torch.empty(tokens, size, dtype=hidden_dtype),
        )
        tiles = split_range(vocabulary, 16)
        store = TermStore(weight, hidden, gradient_dtype, tiles, chunk_tokens=4)
        slots = {}
        for tile, chunk in product(tiles, split_range(tokens, 4)):
            if (slot := store.slot(chunk, tile)) is not None:
                assert slot.shape == (chunk.stop - chunk.start, tile.stop - tile.start)
                slots[tile.start, len(slots)] = slot.fill_(len(slots))
        assert slots
        for tile in reversed(tiles):
            store.memory[tile] = torch.nan
            assert all((slot == mark).all() for (start, mark), slot in slots.items() if start <= tile.start)
