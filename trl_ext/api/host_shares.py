"""Each row's share of a batch's loss, under each of TRL's loss types."""

from collections.abc import Sequence


def normalization_weights(
    loss_type: str, lengths: Sequence[int], micro_batches: Sequence[Sequence[int]], max_length: int | None
) -> list[float]:
    """For each row, the factor on each of its token losses that turns their sum into the loss of the whole batch.

    `lengths` counts the tokens under each row's loss mask.
    """
    rows = len(lengths)
    match loss_type:
        case "grpo" | "sapo":
            return [1 / (rows * max(length, 1)) for length in lengths]
        case "luspo":
            return [1 / rows for _ in lengths]
        case "dr_grpo":
            assert max_length is not None
            return [1 / (rows * max_length) for _ in lengths]
        case "dapo" | "cispo" | "vespo":
            return [1 / max(sum(lengths), 1)] * rows
        case "bnpo":
            scales = [0.0] * rows
            for batch in micro_batches:
                tokens = max(sum(lengths[index] for index in batch), 1)
                for index in batch:
                    scales[index] = 1 / (tokens * len(micro_batches))
            return scales
    raise ValueError(f"Unknown loss type {loss_type!r}")
