"""Lets a model run without the kernels that transformers fetches from the Hub, since clusters are often offline."""

import functools
import logging
from typing import Any

from transformers import PreTrainedModel

logger = logging.getLogger("trl_ext")


@functools.cache
def make_hub_kernels_optional() -> None:
    """From now on, a model whose kernels cannot be fetched uses torch's layers. transformers would raise an error.

    It holds for the whole process, because transformers fetches them again at each `train()` and `eval()` of a model.
    """
    if not hasattr(PreTrainedModel, "reset_kernels"):  # this transformers fetches kernels only if the user asks
        return
    set_use_kernels = PreTrainedModel.set_use_kernels

    @functools.wraps(set_use_kernels)
    def set_if_available(model: Any, *args: Any, **kwargs: Any) -> None:
        try:
            set_use_kernels(model, *args, **kwargs)
        except Exception as error:  # the Hub's client, the network and the cache each have errors of their own
            if model.kernel_config is not None:  # the user has chosen these kernels
                raise
            model.reset_kernels()
            reason = str(error).partition("\n")[0].partition(". ")[0]
            _warn_once(f"The Hub's kernels could not be loaded, so torch's own layers are used. {reason}")

    PreTrainedModel.set_use_kernels = set_if_available


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
