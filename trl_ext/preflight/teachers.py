"""Whether a teacher means by each token id what the policy means, and ends its turns with the same token.

Checks each frozen model that a plugin names against the policy, before any weights load.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.utils import cached_file

from trl_ext import tasks
from trl_ext.api.plugin import Frozen
from trl_ext.backend.tokenization import CompletionEncoder
from trl_ext.checkpoint import manifest
from trl_ext.errors import UsageError
from trl_ext.fast.packing import RolloutInput
from trl_ext.models.remote import ServedModel, ServerError
from trl_ext.pipeline.pipeline import Pipeline
from trl_ext.utils.images import has_images
from trl_ext.utils.imports import find_adapter_base

_SAMPLE_CHAT = [{"role": "user", "content": "a question"}, {"role": "assistant", "content": "the reply"}]
_IDS_AT_ONCE = 4096


class PolicyVocabulary:
    """The policy's tokens. Ids past these, with which a head is padded, belong to no token and do not count."""

    def __init__(self, processor: Any) -> None:
        self._processor, self.tokenizer = processor, getattr(processor, "tokenizer", processor)
        tokenizer = self.tokenizer
        self.tokens: dict[int, str] = {index: token for token, index in tokenizer.get_vocab().items()}
        self.special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        template = str(getattr(processor, "chat_template", None) or tokenizer.chat_template or "")
        ends = (tokenizer.bos_token_id, tokenizer.eos_token_id)
        spare = {index for index in self.special if index not in ends and self.tokens[index] not in template}
        self.used = sorted(self.tokens.keys() - spare)
        self.spare = sorted(spare - {tokenizer.pad_token_id})
        """Special tokens that no prompt or turn holds, such as reserved ones. Models of one family differ in these."""

    def differences(self, teacher: Any, ids: Sequence[int]) -> str | None:
        """In words, how the teacher's tokenizer differs at these ids, if it does."""
        theirs = {index: token for token, index in teacher.get_vocab().items()}
        differing = [index for index in ids if theirs.get(index) != self.tokens[index]]
        if not differing:
            return None
        first = self._describe(differing[0], self.tokens[differing[0]], theirs.get(differing[0]))
        return first if len(differing) == 1 else f"{first}, and {len(differing) - 1:,} more of {len(ids):,} differ"

    def first_difference(self, decode: Callable[[Sequence[int]], str], ids: Sequence[int]) -> str | None:
        """As `differences`, for a tokenizer that can only be asked to decode, as a server's."""

        def differs(some: Sequence[int]) -> bool:
            """But for spaces, which some tokenizers tidy up."""
            return decode(some).replace(" ", "") != str(self.tokenizer.decode(list(some))).replace(" ", "")

        for start in range(0, len(ids), _IDS_AT_ONCE):
            some = ids[start : start + _IDS_AT_ONCE]
            if not differs(some):
                continue
            while len(some) > 1:
                half = len(some) // 2
                some = some[:half] if differs(some[:half]) else some[half:]
            return self._describe(some[0], self.tokenizer.decode(list(some)), decode(some))
        return None

    @staticmethod
    def _describe(index: int, ours: str, theirs: str | None) -> str:
        return f"id {index} is {ours!r} to the policy and {repr(theirs) if theirs else 'no token'} to the teacher"

    def end_of_turn(self) -> int:
        """Under the policy's chat template."""
        return end_of_turn(self._processor)

    def first_special_after_reply(self, ids: Sequence[int]) -> int | None:
        """Of `_SAMPLE_CHAT` under another template with this vocabulary, the token that ends the reply."""
        reply = _SAMPLE_CHAT[-1]["content"]
        ends = (
            index for i, index in enumerate(ids) if index in self.special and reply in self.tokenizer.decode(ids[:i])
        )
        return next(ends, None)


def end_of_turn(processor: Any) -> int:
    """The token that ends a reply in a chat. Without a chat template, that is the end of text."""
    return CompletionEncoder(processor).end_tokens(_SAMPLE_CHAT[:1], ())[-1]


_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_WEIGHTS = ("*.safetensors", "*.bin")
_VOCABULARY_FIX = "Choose a teacher with the policy's tokenizer, such as a larger model of its family."


class TeacherInfo(NamedTuple):
    """What was learnt of a teacher."""

    config: Any = None
    """Of the model, or of an adapter's base. None for a server."""
    context: int | None = None
    """A server's maximum length."""


def check_for_trainer(pipeline: Pipeline | None, given: Mapping[str, Any]) -> None:
    """`given` holds the trainer's arguments."""
    if pipeline is None or not any(_iter_teachers(pipeline)):
        return
    processor, model = given.get("processing_class"), given["model"]
    if processor is None:
        name = model if isinstance(model, str) else model.config.name_or_path
        revision = (pipeline.args.model_init_kwargs or {}).get("revision")
        settings = {"revision": revision, "trust_remote_code": pipeline.args.trust_remote_code}
        processor = transformers.AutoTokenizer.from_pretrained(name, **settings)
    check_teachers(pipeline, processor)


def check_teachers(pipeline: Pipeline, processor: Any) -> dict[str, TeacherInfo]:
    """Refuse a teacher that is not there or has another vocabulary. Returns what was found, by source.

    `processor` is the policy's. Without one, as offline, only the settings are checked, and nothing is read.
    """
    found: dict[str, TeacherInfo] = {}
    for plugin, model in _iter_teachers(pipeline):
        assert model.source is not None
        warn = pipeline.registry.runs[plugin].warn
        try:
            server = _make_server_client(model.source, pipeline, warn) if model.is_served else None
            if processor is not None and model.source not in found:
                meeting = _TeacherChecker(PolicyVocabulary(processor), pipeline, warn)
                found[model.source] = meeting.served(server) if server else meeting.stored(model.source)
        except UsageError as error:
            raise UsageError(f"Plugin {plugin!r}: {error}") from None
    return found


def _iter_teachers(pipeline: Pipeline) -> Iterator[tuple[str, Frozen]]:
    for plugin, needs in pipeline.registry.needs.items():
        for model in (needs.models or {}).values():
            if isinstance(model, Frozen) and model.source is not None:
                yield plugin, model


def _first_row(pipeline: Pipeline) -> Mapping[str, Any]:
    return {} if pipeline.dataset is None else next(iter(pipeline.dataset), {})


def _make_server_client(url: str, pipeline: Pipeline, warn: Callable[[str], None]) -> ServedModel:
    """The server, which is not called yet, if the run's settings allow one."""
    server = ServedModel(url)
    if has_images(_first_row(pipeline)):
        raise UsageError("The prompts have images, and a served teacher is sent only token ids. Name its folder.")
    if pipeline.args.temperature != 1:
        warn(
            f"a served teacher's log-probs are at temperature 1, and the policy's at {pipeline.args.temperature:g}, "
            "so the two differ even where the models agree. Set temperature to 1, or name the teacher's folder."
        )
    return server


class _TeacherChecker:
    """The policy's side of the check of one teacher."""

    def __init__(self, policy: PolicyVocabulary, pipeline: Pipeline, warn: Callable[[str], None]) -> None:
        self._policy, self._args, self._warn = policy, pipeline.args, warn
        self._is_chat = not isinstance(_first_row(pipeline).get("prompt"), str)

    def stored(self, source: str) -> TeacherInfo:
        """A folder or a hub id, of a model or of an adapter."""
        config, tokenizer = _load_config_and_tokenizer(source, self._args.trust_remote_code)
        policy = self._policy
        if tokenizer is None:
            self._warn(f"the teacher {source} has no tokenizer, so it is taken on trust to have the policy's.")
        else:
            self._compare(f"The teacher {source}", lambda ids: policy.differences(tokenizer, ids))
            self._compare_endings(policy.tokenizer.eos_token_id, tokenizer.eos_token_id, tokenizer)
            if self._is_chat and policy.tokenizer.eos_token_id == tokenizer.eos_token_id:
                self._compare_endings(policy.end_of_turn(), end_of_turn(tokenizer), tokenizer)
        size = config.get_text_config().vocab_size
        if size <= policy.used[-1]:
            raise UsageError(
                f"The teacher {source} knows {size:,} tokens, but the policy's ids reach {policy.used[-1]:,}. {_VOCABULARY_FIX}"
            )
        return TeacherInfo(config=config)

    def served(self, server: ServedModel) -> TeacherInfo:
        policy, context = self._policy, server.info.max_length
        try:
            server.decode(policy.used[:1])
        except ServerError as refusal:  # a proxy may pass on only what is under /v1
            self._warn(f"the teacher is taken on trust to have the policy's tokenizer. {refusal}")
        else:
            self._compare("The served teacher", lambda ids: policy.first_difference(server.decode, ids))
            if self._is_chat:
                self._compare_endings(policy.end_of_turn(), self._servers_ending(server), policy.tokenizer)
        token = (policy.used[0],)
        server.compute_logps([RolloutInput(token, token)])  # to see that it gives log-probs
        longest = self._args.max_completion_length
        if context and longest and longest + 1 >= context:
            self._warn(
                f"the teacher's maximum length of {context:,} leaves no room for a prompt and {longest:,} tokens. "
                "A row that does not fit ends the run. Raise its --max-model-len, or lower max_completion_length."
            )
        return TeacherInfo(context=context)

    def _servers_ending(self, server: ServedModel) -> int | None:
        try:
            return self._policy.first_special_after_reply(server.tokenize(_SAMPLE_CHAT))
        except ServerError:  # it has no chat template
            return None

    def _compare(self, teacher: str, differences: Callable[[list[int]], str | None]) -> None:
        if difference := differences(self._policy.used):
            raise UsageError(f"{teacher} has another vocabulary than the policy: {difference}. {_VOCABULARY_FIX}")
        if difference := differences(self._policy.spare):
            self._warn(f"the teacher differs in special tokens that the chat template does not use: {difference}.")

    def _compare_endings(self, ours: int | None, theirs: int | None, tokenizer: Any) -> None:
        if ours is not None and theirs is not None and ours != theirs:
            self._warn(
                f"the teacher ends its turns with {tokenizer.decode([theirs])!r}, and the policy with "
                f"{self._policy.tokenizer.decode([ours])!r}. The teacher finds that ending unlikely, so the policy may "
                "learn not to stop. Pair two instruction-tuned models, or two base models."
            )


def _load_config_and_tokenizer(source: str, trust_remote_code: bool) -> tuple[Any, Any]:
    """The configuration, and the tokenizer if there is one. An adapter has its base's, unless it brings its own."""
    if source.startswith(tasks.PREFIX):  # its folder may not be built yet
        tokenizer = tasks.build_tokenizer(source)
        return transformers.LlamaConfig(vocab_size=len(tokenizer)), tokenizer
    manifest.verify_model(source)
    homes = [source]
    try:
        if base := find_adapter_base(source, search_hub=True):
            homes.append(base)
        config = transformers.AutoConfig.from_pretrained(homes[-1], trust_remote_code=trust_remote_code)
        tokenizer = None
        if home := next(filter(_has_tokenizer, homes), None):
            tokenizer = transformers.AutoTokenizer.from_pretrained(home, trust_remote_code=trust_remote_code)
    except Exception as error:  # the hub, the network and each tokenizer have errors of their own
        what = repr(source) if len(homes) == 1 else f"{source!r}, an adapter on {homes[1]!r}"
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot load the teacher {what}. Name a model's folder, a hub id or a server's URL. {reason}"
        ) from None
    for folder in map(Path, homes):
        if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _WEIGHTS):
            raise UsageError(f"The teacher's folder {folder} holds no weights. Name the one that they were saved in.")
    return config, tokenizer


def _has_tokenizer(source: str) -> bool:
    """Without its files, transformers would make up an empty one."""
    return any(cached_file(source, name, _raise_exceptions_for_missing_entries=False) for name in _TOKENIZER_FILES)
