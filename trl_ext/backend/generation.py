"""A temperature for each row of one call of transformers' `generate`.

Spares one call of TRL's generation and scoring the work on each token that the engine has no use for.

Guards TRL's use of transformers' continuous batching.

Generation, by TRL: `generate`, vLLM or a `rollout_func`.
"""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from trl_ext.api.episodes import AgentSetup, EpisodeStart
from trl_ext.api.types import Prompt
from trl_ext.backend import fallback, loop, multi_turn, reward_funcs, trl_api, vllm
from trl_ext.backend.fallback import GENERATION_METHOD
from trl_ext.backend.multi_turn import TurnRecorder, TurnReplayer, TurnSampler, build_guided_prompt
from trl_ext.backend.policy import process_images
from trl_ext.backend.records import Completions, GenerationOutput, Images, Sampler, SamplingOptions
from trl_ext.backend.tokenization import decode_ids, find_context_limit
from trl_ext.errors import UsageError
from trl_ext.fast.sampler import apply_temperatures
from trl_ext.utils.distributed import Ranks
from trl_ext.utils.images import find_images
from trl_ext.utils.patching import patch_attributes, record_results


def check_per_request_temperatures(trainer: Any) -> None:
    """Without vLLM, only plain sampling lets rows differ in their temperatures."""
    config = trainer.generation_config
    if trainer.args.use_transformers_continuous_batching:
        raise UsageError(
            "A request's own temperature does not work with use_transformers_continuous_batching. Unset that."
        )
    if not config.do_sample or (config.num_beams or 1) > 1:
        raise UsageError(
            "A request's own temperature needs plain sampling. Take do_sample and num_beams out of generation_kwargs."
        )


def use_per_row_temperatures(trainer: Any, temperatures: Sequence[float | None]) -> AbstractContextManager[None]:
    """Within it, the model's `generate` samples each of this rank's rows at its own. None keeps the run's."""
    model, usual = trainer.accelerator.unwrap_model(trainer.model), trainer.generation_config.temperature or 1.0
    own = [usual if temperature is None else temperature for temperature in temperatures]

    def temper(_: Tensor, scores: Tensor) -> Tensor:
        """`generate` calls it after its penalties, and goes on to divide by the run's temperature and to filter."""
        return apply_temperatures(scores, scores.new_tensor(own)) * usual

    return patch_attributes(
        model, generate=partial(model.generate, logits_processor=transformers.LogitsProcessorList([temper]))
    )


_PER_TOKEN = (1, 2, 4)
"""The places, in what `_generate` returns, of the completions' ids, their masks of tools' results, and log-probs."""
_TEXTS = 3


class LeanDraw:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._decoded: list[tuple[list[int], str]] = []
        """The ids that TRL has decoded, and their texts."""

    @contextmanager
    def lightened(self) -> Iterator[None]:
        """Enter it after any other patch of `_generate`, since it hands on less than that returns.

        TRL pads the completions into tensors for its own loss. The engine builds its own, so TRL gets only each row's
        last token for that. With plugins it also gets no texts for its table, which is then written afresh. The reward
        functions get the whole rows, and so does a subclass that sees TRL's batch.
        """
        trainer, generate, calculate = self._trainer, self._trainer._generate, self._trainer._calculate_rewards
        swaps: list[tuple[Any, Any]] = []  # what TRL is given, and what that stands for

        def generate_ends(prompts: Any) -> Any:
            whole = generate(prompts)
            lean = list(whole)
            for place in _PER_TOKEN:
                if whole[place] is not None:
                    lean[place] = [row[-1:] for row in whole[place]]
            if trainer.plugins:
                lean[_TEXTS] = [""] * len(whole[_TEXTS])
            swaps.extend(zip(lean, whole, strict=True))
            return tuple(lean)

        def calculate_on_whole_rows(*args: Any, **kwargs: Any) -> Any:
            restored = [next((whole for lean, whole in swaps if lean is given), given) for given in args]
            return calculate(*restored, **kwargs)

        patch = patch_attributes(trainer, _generate=generate_ends, _calculate_rewards=calculate_on_whole_rows)
        with nullcontext() if GENERATION_METHOD in trainer._overridden else patch:
            yield

    def keeping_texts(self) -> AbstractContextManager[None]:
        """Wraps `_generate`, and notes what it decodes, unless it runs a user's code that may copy the tokenizer."""
        trainer, tokenizer = self._trainer, self._trainer._tokenizer
        decodes_row_by_row = type(tokenizer).batch_decode is transformers.PreTrainedTokenizerBase.batch_decode
        if trainer.tools or trainer.rollout_func or not decodes_row_by_row:
            return nullcontext()
        original = tokenizer.batch_decode

        def batch_decode(sequences: Any, *args: Any, **kwargs: Any) -> Any:
            is_ragged = isinstance(sequences, list) and all(isinstance(ids, list) for ids in sequences)
            if not is_ragged or args or kwargs != {"skip_special_tokens": True}:
                return original(sequences, *args, **kwargs)
            texts = [decode_ids(tokenizer, ids) for ids in sequences]
            self._decoded = list(zip(map(list, sequences), texts, strict=True))
            return texts

        return patch_attributes(tokenizer, batch_decode=batch_decode)

    def texts(self, completion_ids: Sequence[Sequence[int]]) -> list[str]:
        """The completions without special tokens. Those that TRL has decoded are not decoded again."""
        if self._decoded and [ids for ids, _ in self._decoded] == completion_ids:  # a subclass may have changed them
            return [text for _, text in self._decoded]
        return [decode_ids(self._trainer._tokenizer, ids) for ids in completion_ids]


@contextmanager
def guard_continuous_batching(trainer: Any) -> Iterator[None]:
    """Within it the model generates in the types that it has, and a request that fails is an error.

    Under mixed precision TRL would cast the whole model to half precision for good. It also leaves the model in
    training mode, even during an evaluation.
    """
    model = trainer.accelerator.unwrap_model(trainer.model)
    generate_batch, was_training = model.generate_batch, model.training

    def generate_all(prompts: list[list[int]], **settings: Any) -> Any:
        outputs = generate_batch(prompts, **settings)
        errors = [output.error for output in outputs.values() if output.error is not None]
        if errors or len(outputs) < len(prompts):
            cause = errors[0] if errors else "Its thread ended early; see the log above"
            raise UsageError(
                f"A request failed in transformers' continuous batching: {cause}. Change "
                "transformers_continuous_batching_config, or unset use_transformers_continuous_batching."
            )
        return outputs

    # accelerate's wrapper for mixed precision would try to convert the paged cache to float32.
    forward = vars(model).get("_original_forward", model.forward)
    with (
        patch_attributes(trainer.args, bf16=False, fp16=False),
        patch_attributes(model, generate_batch=generate_all, forward=forward),
    ):
        yield
    model.train(was_training)


_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_LOGPS = 4
"""The place of the log-probs in what TRL's `_generate` returns."""
logger = logging.getLogger("trl_ext")


class TrlGeneration:
    def __init__(self, trainer: Any, ranks: Ranks) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._sampler: TurnSampler | None = None
        """Set while a sampler stands in for `model.generate`."""
        self._vllm: vllm.ColocatedVllm | vllm.VllmServer | None = None
        if trainer.use_vllm:
            mode = vllm.VllmServer if trainer.args.vllm_mode == "server" else vllm.ColocatedVllm
            self._vllm = mode(trainer.vllm_generation, ranks)
        if not self._has_usable_logps and trainer.args.vllm_importance_sampling_correction:
            trainer.args.vllm_importance_sampling_correction = trainer.vllm_importance_sampling_correction = False
            if ranks.index == 0:
                logger.warning(
                    "The vLLM server does not report the log-probs that it samples from, so the trainer computes its "
                    "own, and vllm_importance_sampling_correction is off. To have the correction, start the server "
                    "with `--logprobs-mode processed_logprobs`."
                )

    @property
    def _has_usable_logps(self) -> bool:
        """A server reports raw log-probs by default. They are from before the temperature, which cannot be undone."""
        if self._vllm is None or self._vllm.logprobs_mode == "processed_logprobs":
            return True
        args = self._trainer.args
        used = {args.temperature, (args.generation_kwargs or {}).get("temperature", args.temperature)}
        return self._vllm.logprobs_mode == "raw_logprobs" and used == {1}

    def with_usable_logps(self, generated: tuple[Any, ...]) -> tuple[Any, ...]:
        """What TRL's `_generate` returned, less any unusable log-probs. The policy's own then stand in for them."""
        return generated if self._has_usable_logps else (*generated[:_LOGPS], None, *generated[_LOGPS + 1 :])

    @property
    def tokenizer(self) -> Any:
        return self._trainer._tokenizer

    @property
    def processor(self) -> Any:
        """What applies the chat template: the tokenizer, or a multimodal model's processor."""
        return self._trainer.processing_class

    @property
    def template_kwargs(self) -> Mapping[str, Any]:
        return {"chat_template": self._trainer.chat_template, **(self._trainer.chat_template_kwargs or {})}

    @property
    def stop_ids(self) -> Sequence[int]:
        return list(self._trainer.eos_token_ids)

    @property
    def agent(self) -> AgentSetup:
        trainer = self._trainer
        return AgentSetup(bool(trainer.tools), bool(trainer.environment_factories), bool(trainer.rollout_func))

    @property
    def vllm_max_length(self) -> int | None:
        """The most tokens that vLLM allows a prompt and its completion together. None without vLLM, or if unknown."""
        return self._vllm.max_length if self._vllm else None

    @property
    def reports_policy_logps(self) -> bool:
        """Whether the log-probs that come with drawn rows are the policy's at its temperature, but for rounding.

        vLLM reports those of the distribution that it samples from, after any filter or penalty.
        """
        args = self._trainer.args
        is_filtered = args.top_p < 1 or (args.top_k or 0) > 0 or args.min_p or args.repetition_penalty != 1
        is_constrained = args.generation_kwargs or args.vllm_structured_outputs_regex
        return self._vllm is not None and not (self._trainer.rollout_func or is_filtered or is_constrained)

    def tokenize(self, prompt: Prompt, with_tools: bool = True) -> list[int]:
        """The ids that the policy reads, chat template, tools and all. Any one rank may call it."""
        trainer = self._trainer
        with patch_attributes(trainer, environment_factories=None, tools=trainer.tools if with_tools else []):
            return list(trainer._tokenize_prompts([prompt])[0][0])

    def generate_and_score(
        self, rows: list[dict[str, Any]], sampler: Sampler | None, given: Completions | None
    ) -> GenerationOutput:
        """Sample and score one completion of each dataset row. `given` completions take the place of the samples."""
        with self._sampling_with(sampler) if given is None else self._answering_with(given):
            return self._generate_and_score(rows, [EpisodeStart()] * len(rows))

    def roll_out_episodes(
        self, rows: list[dict[str, Any]], starts: Sequence[EpisodeStart], sampler: Sampler | None
    ) -> GenerationOutput:
        """As `draw`, for episodes that begin as `starts` say. They need not come in groups, and nothing is logged."""
        trainer = self._trainer
        with (
            self._sampling_with(sampler),
            self._replaying(starts) if any(start.turns for start in starts) else nullcontext(),
            patch_attributes(trainer, num_generations=1, num_generations_eval=1, _logs=dict(trainer._logs)),
            patch_attributes(trainer.state, num_input_tokens_seen=trainer.state.num_input_tokens_seen),
        ):
            return self._generate_and_score(rows, starts)

    def _generate_and_score(self, rows: list[dict[str, Any]], starts: Sequence[EpisodeStart]) -> GenerationOutput:
        trainer, columns, turns = self._trainer, set(rows[0]), TurnRecorder(self._trainer)
        loop.clear_completions_table(trainer, len(rows) * self._ranks.count)
        metrics: dict[str, list[float]] = defaultdict(list)
        generate, lean = trainer._generate, LeanDraw(trainer)
        observed: list[Prompt] = []
        played: list[Prompt] = []

        def generate_from_starts(prompts: list[Prompt]) -> Any:
            turns.read_environments()
            observed[:], played[:] = prompts, map(build_guided_prompt, starts, rows, prompts)
            with lean.keeping_texts():
                return generate(played)

        with (
            patch_attributes(trainer, _generate=generate_from_starts),
            record_results(trainer, "_generate") as generated,
            record_results(trainer, "_calculate_rewards") as rewards,
            lean.lightened(),
            turns.between_turns(),
            patch_attributes(trainer, _metrics={"train": metrics, "eval": metrics}),
            fallback.refusing_changes(trainer, self._ranks) as check,
            # Old and reference log-probs wait until it is known which rows are trained on.
            patch_attributes(
                trainer, _get_per_token_logps_and_entropies=lambda *args, **kwargs: (None, None, None), beta=0.0
            ),
        ):
            check(trainer._generate_and_score_completions(rows))
        prompt_ids, completion_ids, _, _, logps, *_, fields, _, tool_images = generated[0]
        with self._ranks.propagate_errors():
            episodes = turns.episodes(generated[0], fields)
        if episodes and trainer.environments and not trainer.rollout_func and any(start.prompt for start in starts):
            pairs = zip(episodes, trainer._tokenize_prompts(observed)[0], strict=True)
            episodes = [dataclasses.replace(episode, unguided_prompt_ids=tuple(ids)) for episode, ids in pairs]
        return GenerationOutput(
            prompt_ids=prompt_ids,
            completions=Completions(completion_ids, logps),
            texts=lean.texts(completion_ids),
            episodes=episodes,
            turn_field_error=turns.fault,
            prompt_images=[find_images(prompt) for prompt in played],
            tool_images=tool_images or [[] for _ in rows],
            scores=rewards[0].tolist(),
            log_columns=loop.get_extra_log_columns(trainer),
            metrics=metrics,
            rollout_fields=set(rows[0]) - columns,  # TRL has added them to the rows
        )

    def generate(
        self, contexts: list[list[int]], images: Images, orders: Sequence[SamplingOptions], sampler: Sampler | None
    ) -> Completions:
        """One turn after each context, which may run past its budget, up to the largest.

        `orders` has one for each of the contexts of all ranks, in rank order. Ranks have equal shares.
        """
        limits = [order.max_tokens for order in orders if order.max_tokens is not None]
        largest = max(limits) if len(limits) == len(orders) else None
        seen = [list(own) or None for own in images] if any(images) else None
        fields = self._image_fields(contexts, images) if seen and not self._vllm else {}
        # One generation each: asked for more, vLLM's server mode would send only every nth prompt.
        with self._as_ordered(orders, sampler), self._with_budget(largest):
            ids, logps, *_ = self._trainer._generate_single_turn(contexts, seen, fields, 1)
        return Completions(ids, logps)

    def _as_ordered(self, orders: Sequence[SamplingOptions], sampler: Sampler | None) -> AbstractContextManager[None]:
        """Sample each context at its own temperature, and under vLLM with its own budget too."""
        if self._vllm:
            for order in orders:
                fallback.check_vllm_temperature(order.temperature, "A plugin's request")
            return self._vllm.use_sampling_options(orders)
        if all(order.temperature is None for order in orders):
            return self._sampling_with(sampler)
        check_per_request_temperatures(self._trainer)
        own = [order.temperature for order in self._ranks.shard(orders)]
        return use_per_row_temperatures(self._trainer, own) if sampler is None else self._sampling_with(sampler, own)

    def _image_fields(self, contexts: list[list[int]], images: Images) -> dict[str, Any]:
        """What `generate` reads of the images. TRL pads the fields that are lists, as it pads the contexts."""
        inputs = process_images(self._trainer, images)
        marks = [inputs.marks(torch.tensor(context)) for context in contexts]
        return inputs.pixels | {name: [own[name].tolist() for own in marks] for name in inputs.kinds}

    @contextmanager
    def in_step(self, prompt_ids: list[list[int]], images: Any, fields: Any) -> Iterator[None]:
        """Wraps TRL's loop of tool calls, whose first turn had these arguments. Under vLLM, TRL sees to this itself."""
        trainer = self._trainer
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled

        def generate_for_nothing() -> None:
            """Sharded weights are gathered by all ranks together. With images, so are those of the vision layers."""
            own_generate = partial(type(trainer)._generate_single_turn, trainer)  # past any patch of this draw
            with self._with_budget(1):
                if images:
                    own_generate(prompt_ids, images, fields, 1)
                else:
                    own_generate(prompt_ids[:1], None, {}, 1)

        with self._ranks.propagate_errors(), self._within_servers_context():
            if self._sampler is None and (trainer.use_vllm or not is_sharded):
                yield
                return
            sit_out = generate_for_nothing if self._sampler is None else self._sampler.generate_dummy
            later_turns = nullcontext() if self._sampler is None else self._sampler.later_turns(prompt_ids)
            with multi_turn.turn_by_turn(trainer, self._ranks, sit_out), later_turns:
                yield

    def _within_servers_context(self) -> AbstractContextManager[None]:
        """TRL drops a tool's result that would pass the model's context. A vLLM server may have a shorter one."""
        config = self._trainer.model.config.get_text_config()
        if not isinstance(self._vllm, vllm.VllmServer) or self._vllm.max_length is None:
            return nullcontext()
        return patch_attributes(
            config, max_position_embeddings=min(config.max_position_embeddings, self._vllm.max_length)
        )

    def keep_vllm_awake(self) -> AbstractContextManager[None]:
        """The weights do not change within it, so a sampler that sleeps between calls may stay awake."""
        return self._vllm.keep_awake() if self._vllm else nullcontext()

    def use_temperature(self, temperature: float | None) -> AbstractContextManager[None]:
        """Within it, sample at this temperature, and greedily at 0. None keeps the run's."""
        trainer = self._trainer
        if temperature is None or trainer.use_vllm:
            return nullcontext()
        if temperature:
            settings = trainer.generation_kwargs | {"temperature": temperature}
        else:
            settings = {name: value for name, value in trainer.generation_kwargs.items() if name not in _FILTERS}
            settings["do_sample"] = False
        config = type(trainer.generation_config)(**settings)
        return patch_attributes(trainer, generation_kwargs=settings, generation_config=config)

    def one_turn(self, prompt_ids: list[list[int]], generate: Callable[[], Any]) -> Any:
        """Guard one call of TRL's `_generate_single_turn` on these prompts, and return its result."""
        trainer = self._trainer
        is_continuous = trainer.args.use_transformers_continuous_batching and not trainer.use_vllm
        # With tools the ranks differ in their calls, and `in_step` passes the errors of later turns on.
        together = nullcontext if trainer.tools else self._ranks.propagate_errors
        with self._within_positions(prompt_ids):
            if is_continuous:
                with together(), guard_continuous_batching(trainer):
                    return generate()
            result = generate()
        if trainer.use_vllm and not trainer.tools:
            with together():
                reward_funcs.refuse_empty(
                    result[0], "vLLM", "The prompt may fill its context: raise the maximum length."
                )
        return result

    def _within_positions(self, prompt_ids: list[list[int]]) -> AbstractContextManager[None]:
        """Stop sampling where the longest of these prompts reaches the end of a table of positions."""
        trainer = self._trainer
        context = find_context_limit(trainer.accelerator.unwrap_model(trainer.model).config, trainer.args)
        if context is None or not context.is_hard or trainer.use_vllm:
            return nullcontext()
        longest = max(map(len, prompt_ids))
        with (
            nullcontext() if trainer.tools else self._ranks.propagate_errors()
        ):  # with tools, ranks differ in their calls
            if longest >= context.tokens:  # one from far into a stream, or one that a plugin has written
                raise UsageError(
                    f"At step {trainer.state.global_step} a prompt has {longest:,} tokens, which fills {context.description}. "
                    f"Shorten or remove such rows, or {context.fix}."
                )
        room, limit = context.tokens - longest, trainer.generation_config.max_new_tokens
        return self._with_budget(room) if limit and room < limit else nullcontext()

    @contextmanager
    def _sampling_with(self, sampler: Sampler | None, row_temperatures: Sequence[float | None] = ()) -> Iterator[None]:
        """Put the sampler in the place of `model.generate`, so that TRL does all else around it as usual."""
        turns = None if sampler is None else TurnSampler(self._trainer, sampler, row_temperatures)
        with nullcontext() if turns is None else turns.in_place(), patch_attributes(self, _sampler=turns):
            yield

    def _answering_with(self, given: Completions) -> AbstractContextManager[None]:
        """Have TRL take these completions for its own samples."""
        return patch_attributes(self._trainer, _generate_single_turn=lambda *_: trl_api.as_generated(*given))

    def _replaying(self, starts: Sequence[EpisodeStart]) -> AbstractContextManager[None]:
        trainer = self._trainer
        # Under vLLM one rank's budget may be that of all.
        briefly = nullcontext if trainer.use_vllm else partial(self._with_budget, 1)
        return patch_attributes(
            trainer, _generate_single_turn=TurnReplayer(trainer._generate_single_turn, starts, briefly)
        )

    def _with_budget(self, tokens: int | None) -> AbstractContextManager[None]:
        """Sample this many new tokens at most, in place of `max_completion_length`."""
        if tokens is None:
            return nullcontext()
        if self._trainer.use_vllm:
            return patch_attributes(self._trainer.vllm_generation, max_completion_length=tokens)
        return patch_attributes(self._trainer.generation_config, max_new_tokens=tokens)
