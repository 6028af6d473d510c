"""The token quota of Clip-Cov and KL-Cov: a fraction of the tokens in scope, but at least one token."""

from trl_ext import Run


def warn_if_below_one_token(ratio: float, scope: str, run: Run) -> None:
    """Warn if `ratio` selects less than one token even at full length, so that its value makes no difference."""
    args = run.args
    rows = args.generation_batch_size if scope == "batch" else args.per_device_train_batch_size
    most = rows * (args.max_completion_length or 0)
    if most and ratio * most < 1:
        run.warn(
            f"a `ratio` of {ratio:g} selects less than one token, because it applies to at most {most:,} tokens at a "
            "time. The plugin rounds that up to a single token. Raise `ratio` or the batch size."
        )
