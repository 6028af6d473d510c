"""vLLM, beneath TRL's calls of it: each request's budget and temperature, a server's limits, one waking a batch."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from requests.adapters import HTTPAdapter

from trl_ext.backend.records import SamplingOptions
from trl_ext.errors import UsageError
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.patching import patch_attributes

_MOST_PROMPTS = 1024
"""In one request to a server: vLLM's default for VLLM_MAX_COMPLETION_PROMPTS."""
_MOST_CONNECTIONS = 256
_INITS_THAT_KEEP_BASE_WEIGHTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""Values of LoRA's `init_lora_weights`. Others, such as PiSSA, OLoRA and LoftQ, move weight into the adapter."""


class ColocatedVllm:
    """An engine in each process. `generation` is TRL's `VLLMGeneration`."""

    def __init__(self, generation: Any, ranks: Ranks) -> None:
        self._generation, self._ranks = generation, ranks
        self.max_length: int | None = generation.llm.llm_engine.model_config.max_model_len
        self.logprobs_mode: str | None = "processed_logprobs"  # as TRL starts the engine

    @contextmanager
    def use_sampling_options(self, orders: Sequence[SamplingOptions]) -> Iterator[None]:
        """`orders` has one for each prompt of one call, over all ranks in rank order. Ranks have equal shares."""
        engine = self._generation.llm
        generate = engine.generate

        def generate_each(prompts: list[Any], sampling_params: Any, **settings: Any) -> Any:
            # Under tensor parallelism, an engine gets the prompts of all the consecutive ranks that share it.
            first = self._ranks.index // self._generation.tensor_parallel_size * len(prompts)
            each = []
            for budget, temperature in orders[first : first + len(prompts)]:
                each.append(sampling_params.clone())
                each[-1].max_tokens = _least(sampling_params.max_tokens, budget)
                if temperature is not None:
                    each[-1].temperature = temperature
            return generate(prompts, sampling_params=each, **settings)

        with patch_attributes(engine, generate=generate_each):
            yield

    @contextmanager
    def keep_awake(self) -> Iterator[None]:
        """Put off the engine's sleep until the end of the block. Outside sleep mode this does nothing.

        TRL puts the engine to sleep after each call of `_generate`. Sleep discards its weights, so every further call
        for the same batch would have to send them again.
        """
        with patch_attributes(self._generation, sleep=lambda: None):
            yield
        self._generation.sleep()


class VllmServer:
    """A server. Only the first rank has TRL's client, and sends the prompts of all."""

    def __init__(self, generation: Any, ranks: Ranks) -> None:
        self._orders: Sequence[SamplingOptions] = ()
        if generation.lora_sync:
            _check_adapter_can_be_sent_alone(generation.model)
        context = mode = None
        with ranks.propagate_errors():
            if ranks.index == 0:
                client = generation.vllm_client
                context = client.session.get(f"{client.base_url}/v1/models").json()["data"][0].get("max_model_len")
                info = client.session.get(f"{client.base_url}/server_info", params={"config_format": "json"})
                if info.ok:
                    mode = info.json().get("vllm_config", {}).get("model_config", {}).get("logprobs_mode")
                retries = client.session.get_adapter(client.base_url).max_retries
                client.session.mount(client.base_url, HTTPAdapter(max_retries=retries, pool_maxsize=_MOST_CONNECTIONS))
                if generation.lora_sync:
                    # The server's prefix cache knows an adapter by its name and path. Each run numbers its adapters
                    # from 1, so a resumed run would otherwise sample with the keys and values of older weights.
                    client.reset_prefix_cache()
                self._send, client.generate = client.generate, self._send_in_parts
        self.max_length: int | None = ranks.broadcast(context)
        self.logprobs_mode: str | None = ranks.broadcast(mode)
        """What the server reports as a token's log-prob. None if it does not say."""

    @contextmanager
    def use_sampling_options(self, orders: Sequence[SamplingOptions]) -> Iterator[None]:
        with patch_attributes(self, _orders=orders):
            yield

    @contextmanager
    def keep_awake(self) -> Iterator[None]:
        """TRL never puts a server to sleep."""
        yield

    def _send_in_parts(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The client's `generate`, as requests that the server accepts. They go side by side, for it to batch."""
        call = inspect.signature(self._send).bind(*args, **kwargs)
        call.apply_defaults()
        settings = call.arguments
        parts = self._parts(settings)
        if not parts:
            return dict(self._send(**settings))
        with ThreadPoolExecutor(min(len(parts), _MOST_CONNECTIONS)) as pool:
            replies = list(pool.map(lambda part: self._send(**_narrowed(settings, *part)), parts))
        return _joined(replies, [places for places, _ in parts])

    def _parts(self, settings: dict[str, Any]) -> list[tuple[list[int], SamplingOptions]]:
        """The places of the prompts that share a request, and its `max_tokens` and temperature.

        vLLM 0.32 cuts a completion at the end of its context, but some earlier servers refuse the whole request.
        """
        limit = (settings["generation_kwargs"] or {}).get("max_tokens", settings["max_tokens"])
        alike: dict[SamplingOptions, list[int]] = defaultdict(list)
        for place, prompt in enumerate(settings["prompts"]):
            room = None
            if self.max_length and not isinstance(prompt, str):  # a rollout_func may send text
                room = max(self.max_length - len(prompt), 1)
            own = self._orders[place] if self._orders else SamplingOptions(None)
            alike[SamplingOptions(_least(limit, own.max_tokens, room), own.temperature)].append(place)
        return [
            (places[start : start + _MOST_PROMPTS], order)
            for order, places in alike.items()
            for start in range(0, len(places), _MOST_PROMPTS)
        ]


def _check_adapter_can_be_sent_alone(model: Any) -> None:
    """Raise if the adapter's LoRA matrices, on the server's untouched base model, would not be the policy.

    TRL sends only those matrices to a server that was started with `--enable-lora`.
    """
    config = model.peft_config[model.active_adapters[0]]
    if config.init_lora_weights not in _INITS_THAT_KEEP_BASE_WEIGHTS:
        cause = f"init_lora_weights={config.init_lora_weights!r} changes the base weights too"
    elif config.trainable_token_indices:
        cause = "trainable_token_indices trains some embeddings too"
    else:
        return
    raise UsageError(
        f"The vLLM server would be sent only the LoRA matrices, but {cause}, so it would sample from another model "
        "than the policy. Start the server without --enable-lora, and TRL sends it the merged weights."
    )


def _narrowed(settings: dict[str, Any], places: list[int], order: SamplingOptions) -> dict[str, Any]:
    """The client's arguments for some of the prompts."""
    further = dict(settings["generation_kwargs"] or {})
    further.pop("max_tokens", None)
    if order.temperature is not None:  # these settings win over the client's other arguments
        further["temperature"] = order.temperature
    if further.get("min_tokens"):  # which must not exceed max_tokens
        further["min_tokens"] = _least(further["min_tokens"], order.max_tokens)
    narrowed = settings | {"max_tokens": order.max_tokens, "generation_kwargs": further}
    for name in ("prompts", "features"):
        if settings[name] is not None:
            narrowed[name] = [settings[name][place] for place in places]
    return narrowed


def _joined(replies: list[dict[str, Any]], places: list[list[int]]) -> dict[str, Any]:
    """One reply, in the prompts' order. A field is None, or has equally many entries for each prompt."""
    joined: dict[str, Any] = dict.fromkeys(replies[0])
    for field in joined:
        if replies[0][field] is None:
            continue
        by_place = {}
        for reply, own_places in zip(replies, places, strict=True):
            each = len(reply[field]) // len(own_places)
            for i, place in enumerate(own_places):
                by_place[place] = reply[field][i * each : (i + 1) * each]
        joined[field] = [entry for place in sorted(by_place) for entry in by_place[place]]
    return joined


def _least(*limits: int | None) -> int | None:
    """None stands for no limit."""
    return min((limit for limit in limits if limit is not None), default=None)
