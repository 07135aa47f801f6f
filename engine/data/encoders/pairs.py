"""Choosing the encoder for pairs of texts.

A backbone is loaded before any dataset is opened, and one cache may hold both pairs and single texts. So a
backbone's encoder is for single texts, and a dataset of pairs gets a variant of it.
"""

from contextlib import suppress
from dataclasses import replace

from tunnelprobe.data.dataset import SourceSplit
from tunnelprobe.data.encoders.chats import ChatEncoder
from tunnelprobe.data.encoders.encoder import Encoder, Inputs
from tunnelprobe.data.encoders.texts import TextEncoder
from tunnelprobe.data.text_inputs import TextPair
from tunnelprobe.errors import Flag, InputError

_N_TRIED_ROWS = 16  # of a split, to find one that can be read


def for_pairs(encoder: Encoder) -> Encoder:
    """Return the variant of an encoder that reads pairs. One that reads no texts is returned as it is."""
    if isinstance(encoder, ChatEncoder):
        return replace(encoder, paired=True)
    if not isinstance(encoder, TextEncoder):
        return encoder
    n_special = encoder.processor.num_special_tokens_to_add(pair=True)
    if encoder.max_length < n_special + 2:
        raise InputError(
            Flag("max_length"),
            f" {encoder.max_length} leaves no room for a pair beside {n_special} special tokens. Raise it.",
        )
    return replace(encoder, paired=True, names=encoder.pair_names or encoder.names)


def for_rows_of(encoder: Encoder, split: SourceSplit) -> Encoder:
    """Return the variant of an encoder that suits a split, as its first readable row shows."""
    if not isinstance(encoder, TextEncoder):
        return encoder
    for row in range(min(len(split), _N_TRIED_ROWS)):
        with suppress(OSError):
            return for_pairs(encoder) if isinstance(split.read(row), TextPair) else encoder
    return encoder


def for_arguments_of(encoder: Encoder, inputs: Inputs) -> Encoder:
    """Return the variant of an encoder whose examples have token types, if these inputs do."""
    if isinstance(encoder, TextEncoder) and len(inputs.arguments) > len(encoder.names):
        return for_pairs(encoder)
    return encoder
