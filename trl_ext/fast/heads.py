"""Where the one-pass kernel can stand in for the one in TRL's head."""

from trl_ext.fast.setup import FastPathSetup


def _why_no_one_pass_head(setup: FastPathSetup) -> str | None:
    """Why `one_pass_head` must be off, if it must.

    The kernel gets the same tensors as TRL's would, so neither the kind of model nor its sharding is a reason.
    """
    if setup.has_entropy_bonus:
        return "the entropy bonus needs a gradient through the entropy"
    return None
