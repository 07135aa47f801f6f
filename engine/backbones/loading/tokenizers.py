"""Making the encoder of a model of texts or clips.

Each needs a *processor* of transformers: a tokenizer for texts, or a feature extractor for clips. That is
the one which the user gives, or else the one in the model's repository.

Pooling must know which positions are real and which are padding. A model is refused where that cannot be
told: here AST, whose feature extractor gives no mask, and elsewhere Longformer, which pads a text by itself,
and an adapter of learned prompts, which adds tokens.
"""

import copy
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from tunnelprobe.backbones.loading.building import first_line
from tunnelprobe.backbones.loading.sentence_models import SentenceModel
from tunnelprobe.backbones.options import ModelOptions
from tunnelprobe.backbones.transformers_models import quiet
from tunnelprobe.data.encoders.chats import ChatEncoder
from tunnelprobe.data.encoders.sound import SoundEncoder
from tunnelprobe.data.encoders.texts import TextEncoder, tokenizer_hash
from tunnelprobe.errors import Flag, InputError
from tunnelprobe.extras import require
from tunnelprobe.files import fingerprint

# The limits on an input's length, where the model names none.
_ASSUMED_TOKENS = 512
_ASSUMED_SECONDS = 30
_NO_LIMIT = 10**9  # transformers gives a limit of 1e30 for a tokenizer that has none
# The types of model that were trained on texts padded to their full length, with no attention mask.
_TRAINED_PADDED = ("siglip_text_model", "siglip2_text_model")


def text_encoder(
    module: nn.Module,
    repositories: Sequence[str],
    options: ModelOptions,
    spec: str,
    sentence_model: SentenceModel | None = None,
) -> TextEncoder:
    """Return the encoder for a model of texts. `repositories` are where its tokenizer may be."""
    tokenizer, tokenizer_origin = _load_tokenizer(options.tokenizer, repositories, spec)
    _check_vocabulary(tokenizer, module, spec)

    n_positions = _count_positions(module)
    default_length = _default_token_limit(tokenizer, n_positions, sentence_model)
    max_length, length_origin = _choose_max_length(
        options, spec, default=default_length, limit=n_positions, assumed=_ASSUMED_TOKENS, unit="tokens"
    )
    n_special = tokenizer.num_special_tokens_to_add()
    if max_length <= n_special:
        raise InputError(
            Flag("max_length"), f" {max_length} leaves no room beside {n_special} special tokens. Raise it."
        )

    is_padded = getattr(_text_config(module), "model_type", None) in _TRAINED_PADDED
    settings: dict[str, Any] = {
        "processor": tokenizer,
        "processor_hash": tokenizer_hash(tokenizer),
        "max_length": max_length,
        "names": ("input_ids",) if is_padded else _text_argument_names(tokenizer("a b"), module),
        "pair_names": ("input_ids",) if is_padded else _text_argument_names(tokenizer("a", "b"), module),
        "origins": {"max_length": length_origin, "processor": tokenizer_origin},
        "padded_to": n_positions if is_padded else None,
    }
    if sentence_model is not None:
        settings["prompt"] = sentence_model.prompt
        settings["lower_case"] = sentence_model.lower_case and _is_case_sensitive(tokenizer)
    if not options.chat_template:
        return TextEncoder(**settings)
    encoder = ChatEncoder(**settings, template=_chat_template(tokenizer, spec))
    encoder.check_template(spec)
    return encoder


def sound_encoder(
    module: nn.Module, repositories: Sequence[str], options: ModelOptions, spec: str
) -> SoundEncoder:
    """Return the encoder for a model of clips. `repositories` are where its feature extractor may be."""
    transformers = require("hf", spec)
    require("sound", spec)
    processor, extractor_origin = _load_processor(
        "feature_extractor", transformers.AutoFeatureExtractor, options.feature_extractor, repositories, spec
    )
    extractor = getattr(processor, "feature_extractor", processor)  # a whole processor has one inside
    if not _masks_padding(extractor):
        raise InputError(
            f"The {type(extractor).__name__} of {spec} does not tell which frames hold sound. Give "
            "wav2vec2, a relative of it, or Whisper, with its own ", Flag("feature_extractor"), ".",
        )  # fmt: skip

    window = getattr(extractor, "chunk_length", None)  # Whisper takes so many seconds, and no more
    max_length, length_origin = _choose_max_length(
        options, spec, default=window, limit=window, assumed=_ASSUMED_SECONDS, unit="seconds"
    )
    config: Any = getattr(module, "config", None)
    kernels_and_strides = tuple(
        zip(getattr(config, "conv_kernel", ()), getattr(config, "conv_stride", ()), strict=True)
    )
    argument_names = [extractor.model_input_names[0]]
    if extractor.return_attention_mask and "attention_mask" in inspect.signature(module.forward).parameters:
        argument_names.append("attention_mask")
    settings = {key: value for key, value in extractor.to_dict().items() if "processor_class" not in key}
    return SoundEncoder(
        extractor,
        fingerprint(repr(sorted(settings.items()))),
        max_length,
        names=tuple(argument_names),
        origins={"max_length": length_origin, "processor": extractor_origin},
        strides=kernels_and_strides,
    )


def _load_processor(
    option: str, auto_class: Any, given: Any, repositories: Sequence[str], spec: str
) -> tuple[Any, str]:
    """Return a tokenizer or a feature extractor, and a phrase that says where it is from.

    `given` is the value of `option`: a live object, a repository, or None to look in `repositories`.
    """
    if given is not None and not isinstance(given, str | os.PathLike):
        # It is copied, since calling a tokenizer changes its settings.
        return copy.deepcopy(given), f"a live {type(given).__name__}"
    if given is not None:
        repositories = [os.fspath(given).removeprefix("hf:")]

    cause = "it has no repository"
    for repository in repositories:
        try:
            with quiet(require("hf", spec)):
                processor = auto_class.from_pretrained(repository, trust_remote_code=False)
            if not _is_empty_tokenizer(processor):
                return processor, f"that of {repository}"
            cause = f"{repository} has no vocabulary"
        except Exception as error:
            cause = first_line(error)
    raise InputError(
        f"The {option.replace('_', ' ')} of {spec} could not be loaded ({cause}). Give ", Flag(option),
        " the repository or folder that has it or, in Python, the object itself.",
    )  # fmt: skip


def _is_empty_tokenizer(processor: Any) -> bool:
    """Return whether it is a tokenizer with no words, such as transformers makes where files are missing."""
    return hasattr(processor, "get_vocab") and len(processor) <= len(processor.added_tokens_decoder) + 2


def _choose_max_length(
    options: ModelOptions, spec: str, *, default: int | None, limit: int | None, assumed: int, unit: str
) -> tuple[int, str]:
    """Return the length at which inputs are cut, and whether it is the "flag", the "model" or "assumed".

    `default` is the length that the model suggests, and `limit` is the most that it can take.
    """
    if options.max_length is None:
        return (assumed, "assumed") if default is None else (default, "model")
    if limit is not None and options.max_length > limit:
        raise InputError(
            Flag("max_length"),
            f" {options.max_length}: {spec} takes at most {limit:,} {unit}. Give that or less.",
        )
    return options.max_length, "flag"


# Texts


def _load_tokenizer(given: Any, repositories: Sequence[str], spec: str) -> tuple[Any, str]:
    """Return a tokenizer of transformers, and a phrase that says where it is from."""
    transformers = require("hf", spec)
    tokenizer, origin = _load_processor("tokenizer", transformers.AutoTokenizer, given, repositories, spec)
    if type(tokenizer).__module__.partition(".")[0] == "tokenizers":  # the lower-level library
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise InputError(
            Flag("tokenizer"),
            f" is a {type(tokenizer).__name__}. Give one of transformers or tokenizers, or its repository.",
        )
    return tokenizer, origin


def _check_vocabulary(tokenizer: Any, module: nn.Module, spec: str) -> None:
    """Raise InputError if the tokenizer has ordinary tokens for which the model has no embedding."""
    table_sizes = [part.num_embeddings for part in module.modules() if isinstance(part, nn.Embedding)]
    vocabulary_size = getattr(_text_config(module), "vocab_size", max(table_sizes, default=None))
    ordinary_ids = set(tokenizer.get_vocab().values()) - set(tokenizer.added_tokens_decoder)
    if vocabulary_size is not None and max(ordinary_ids, default=0) >= vocabulary_size:
        raise InputError(
            f"The tokenizer has {len(tokenizer):,} tokens, and {spec} knows {vocabulary_size:,}. "
            "Give its own ", Flag("tokenizer"), ".",
        )  # fmt: skip


def _text_config(module: nn.Module) -> Any:
    """Return a model's configuration or, if it reads more than texts as Gemma 3 does, the part for them."""
    config = getattr(module, "config", None)
    return getattr(config, "text_config", None) or config


def _count_positions(module: nn.Module) -> int | None:
    """Return the most tokens that a model has positions for, or None if it does not say."""
    count = getattr(_text_config(module), "max_position_embeddings", None)
    if not isinstance(count, int) or count < 1:
        return None
    table = getattr(getattr(module, "embeddings", None), "position_embeddings", None)
    padding_id = getattr(table, "padding_idx", None)
    if padding_id is None:
        return count
    return count - int(padding_id) - 1  # RoBERTa's positions begin after its padding id


def _default_token_limit(
    tokenizer: Any, n_positions: int | None, sentence_model: SentenceModel | None
) -> int | None:
    """Return the length at which the model's makers cut a text, or None if they name none."""
    if sentence_model is not None and sentence_model.max_length:
        return min(sentence_model.max_length, n_positions or _NO_LIMIT)
    limits = []
    for limit in (n_positions, tokenizer.model_max_length):
        if limit is not None and limit < _NO_LIMIT:
            limits.append(limit)
    return min(limits, default=None)


def _chat_template(tokenizer: Any, spec: str) -> str:
    """Return the tokenizer's chat template or, if it has several, its default one."""
    try:
        return str(tokenizer.get_chat_template())
    except ValueError as error:
        lack = (
            "has several chat templates, and no default"
            if tokenizer.chat_template
            else "has no chat template"
        )
        raise InputError(
            Flag("chat_template"), f": the tokenizer of {spec} {lack}. Leave it out, use a model that was "
            "tuned for chat, or give ", Flag("tokenizer"), " that of such a model.",
        ) from error  # fmt: skip


def _text_argument_names(tokenized: Mapping[str, Any], module: nn.Module) -> tuple[str, ...]:
    """Return which of the tokenizer's outputs the model is given, from those for one text or one pair."""
    wanted = ["attention_mask"]
    # Token types are given only where they differ from the zeros that a model assumes, and it knows others.
    has_one_type = getattr(_text_config(module), "type_vocab_size", None) == 1
    if any(tokenized.get("token_type_ids", ())) and not has_one_type:
        wanted.append("token_type_ids")
    parameters = inspect.signature(module.forward).parameters
    return ("input_ids", *(name for name in wanted if name in parameters))


def _is_case_sensitive(tokenizer: Any) -> bool:
    return bool(tokenizer("The Shop")["input_ids"] != tokenizer("the shop")["input_ids"])


# Clips


def _masks_padding(extractor: Any) -> bool:
    """Return whether a feature extractor's mask tells sound from padding, and so grows with a clip."""
    try:
        rate = extractor.sampling_rate
        n_marked = []
        for n_samples in (rate // 4, rate // 2):
            clip = np.sin(np.arange(n_samples, dtype=np.float32))
            features = extractor(clip, sampling_rate=rate, return_attention_mask=True)
            n_marked.append(np.sum(features["attention_mask"]))
    except (AttributeError, KeyError, TypeError):
        return False
    return bool(n_marked[0] < n_marked[1])
