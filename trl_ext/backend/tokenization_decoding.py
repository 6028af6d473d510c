"""From token ids to text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trl_ext.utils.packed import as_array


def decode_ids(tokenizer: Any, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
    """The tokenizer gets an array. In a list it would check each id's type, which takes longer than decoding it."""
    return str(tokenizer.decode(as_array(ids, np.int64), skip_special_tokens=skip_special_tokens))
