"""The quota of tokens that Clip-Cov and KL-Cov share: a ratio of the tokens, and one at least."""

from trl_ext import Run


def warn_if_below_one_token(ratio: float, scope: str, run: Run) -> None:
    """Warn if even the longest completions would not earn one token, so that the ratio has no say."""
    args = run.args
    rows = args.generation_batch_size if scope == "batch" else args.per_device_train_batch_size
    most = rows * (args.max_completion_length or 0)
    if most and ratio * most < 1:
        run.warn(
            f"a `ratio` of {ratio:g} is under one of the {most:,} tokens that it can see at once, so it always acts "
            "on a single token. Raise `ratio`, or the batch size."
        )
