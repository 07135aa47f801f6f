"""A tiny chat model whose tokenizer reads bytes, chats for it, and transformers' own ids and features."""

import numpy as np
import tokenizers
import torch
import transformers
from sequence_models import sentences, text_model

TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if loop.first and message.role == 'assistant' %}{{ raise_exception('The user must begin.') }}{% endif %}
{% if message.role in ('system', 'user', 'assistant') %}
<turn>{{ message.role }}
{{ message.content }}<end>
{% endif %}
{% endfor %}
{% if add_generation_prompt %}<turn>assistant
{% endif %}"""


def byte_tokenizer(template=TEMPLATE, *, starts=True):
    """With `starts` it puts <s> before each text, as Llama's does. Without, it adds nothing, as GPT-2's."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "<turn>", "<end>"])
    if starts:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", 256)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", chat_template=template
    )


def chat_model(template=TEMPLATE, **settings):
    return text_model("llama", vocab_size=260)[0], byte_tokenizer(template, **settings)


def turns(*texts, first=("user", "assistant")):
    """Messages with the roles `first`, and after those a user's and an assistant's in turn."""
    roles = [*first, *["user", "assistant"] * len(texts)]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def text_pairs(count):
    """Rows of two texts and a class, which only the second text tells. The first texts repeat."""
    firsts = [text for text, _ in sentences(5, seed=1, longest=6)]
    return [(firsts[row % 5], *labelled) for row, labelled in enumerate(sentences(count, longest=9))]


def chat_ids(tokenizer, messages, **keywords):
    awaits_answer = messages[-1]["role"] != "assistant"
    output = tokenizer.apply_chat_template(messages, add_generation_prompt=awaits_answer, **keywords)
    return output["input_ids"]


@torch.no_grad()
def states_of(model, arguments):
    """Layers × tokens × width for one row's arguments, with the model's own output last."""
    reader = model.get_encoder() if model.config.is_encoder_decoder else model
    output = reader(
        **{name: torch.tensor([row]) for name, row in arguments.items()}, output_hidden_states=True
    )
    return np.concatenate([*output.hidden_states[:-1], output.last_hidden_state])
