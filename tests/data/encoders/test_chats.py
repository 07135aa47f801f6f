"""A chat gets the ids of `apply_chat_template`, however it is stored, and one that cannot is named."""

import json
from datetime import datetime
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from chat_models import TEMPLATE, byte_tokenizer, chat_ids, chat_model, turns
from sequence_models import sentence_folder, sound_model, text_model

from tunnelprobe.backbones.loading.load import load_backbone
from tunnelprobe.data.sources.opening import open_dataset
from tunnelprobe.data.sources.unlabelled import list_unlabelled
from tunnelprobe.data.text_inputs import Chat, TextPair
from tunnelprobe.errors import InputError

CHATS = [
    turns('Is it "shut"?', "It's shut.\n\nSorry \\ bye"),
    turns("Be brief.", " Café 東京 🙂 ", first=("system", "user")),
    turns("} {'a': 1} {", "null", "and then?"),
    turns("hi"),
    turns("a", "b"),
    turns("one", "two", "three", "four"),
]
LABELS = list("ababab")
TOKENIZER = byte_tokenizer()


@cache
def encoder_of(template=TEMPLATE, **options):
    model, tokenizer = chat_model(template)
    return load_backbone(model, tokenizer=tokenizer, **{"chat_template": True} | options).encoder


def ids_of(encoder, split):
    """Each row's ids, or the message that refuses it."""
    (batch,) = encoder.decode(split, range(len(split)), loader="torch", device="cpu", batch_size=99)
    found = {row: str(batch.unreadable_error(split, row)) for row in batch.skipped}
    for row, values in zip(batch.rows, batch.values, strict=True):
        found[row] = values.arguments["input_ids"].tolist()
    return [found[row] for row in range(len(split))]


def ids_by_row(encoder, source, **options):
    found = {}
    for split in open_dataset(source, modality=encoder.modality, **options).splits.values():
        found.update(zip(split.indices, ids_of(encoder, split), strict=True))
    return [found[row] for row in sorted(found)]


def sharegpt(chat):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    return [{"from": names[message["role"]], "value": message["content"]} for message in chat]


def in_parts(chat):
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in chat]


def by_key(chat):
    return {key: [message[key] for message in chat] for key in ("content", "role")}


def written(path, cells, column="messages", **others):
    table = {column: cells, "label": LABELS[: len(cells)], **others}
    if path.suffix == ".parquet":
        pl.DataFrame(table).write_parquet(path)
    elif path.suffix in (".csv", ".tsv"):
        pd.DataFrame(table).to_csv(path, sep="," if path.suffix == ".csv" else "\t")
    else:
        pd.DataFrame(table).to_json(path, orient="records", lines=path.suffix == ".jsonl")
    return path


FORMS = {
    "lines.jsonl": ("messages", list),
    "list.json": ("conversations", sharegpt),
    "parts.jsonl": ("messages", in_parts),
    "quoted.jsonl": ("messages", json.dumps),
    "structs.parquet": ("Conversation", list),
    "sharegpt.parquet": ("conversations", sharegpt),
    "lists.parquet": ("messages", by_key),
    "quoted.parquet": ("messages", json.dumps),
    "json.csv": ("messages", json.dumps),
    "json.tsv": ("Messages", lambda chat: json.dumps(chat, indent=1)),
    "pandas.csv": ("text", list),
    "numpy.csv": ("messages", np.array),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_way_to_store_chats_gives_the_templates_own_ids(name, tmp_path):
    column, form = FORMS[name]
    path = written(tmp_path / name, list(map(form, CHATS)), column)
    expected = [chat_ids(TOKENIZER, chat) for chat in CHATS]
    assert [ids.count(TOKENIZER.bos_token_id) for ids in expected] == [1] * 6
    assert ids_by_row(encoder_of(), path) == expected
    assert ids_of(encoder_of(), list_unlabelled(path, encoder_of().modality)) == expected

    for refusal in ids_by_row(encoder_of(chat_template=False), path):
        assert name in refusal and "extract with --chat-template" in refusal


def test_so_do_chats_texts_and_pairs_from_python():
    encoder = encoder_of()
    expected = [chat_ids(TOKENIZER, chat) for chat in CHATS]
    assert ids_by_row(encoder, list(zip(CHATS, LABELS, strict=True))) == expected
    records = pl.DataFrame({"messages": CHATS, "label": LABELS})
    assert ids_by_row(encoder, records.to_dicts()) == expected
    assert ids_of(encoder, list_unlabelled(records, encoder.modality)) == expected
    assert ids_of(encoder, list_unlabelled(CHATS[0], encoder.modality)) == expected[:1]
    assert ids_of(encoder, list_unlabelled([CHATS[2], "hi", ("a", "b")], encoder.modality)) == expected[2:5]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_table_with_both_gives_its_chats_to_a_template_and_its_texts_otherwise(suffix, tmp_path):
    path = written(tmp_path / f"t{suffix}", CHATS, text=list("uvwxyz"))
    assert ids_by_row(encoder_of(), path) == [chat_ids(TOKENIZER, chat) for chat in CHATS]
    assert ids_by_row(encoder_of(chat_template=False), path) == TOKENIZER(list("uvwxyz"))["input_ids"]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_prompt_and_its_answer_are_one_chat_whichever_holds_messages(suffix, tmp_path):
    chats = [turns(f"ask {row}", f"say {row}") for row in range(6)]
    columns = {
        "question": [chat[0]["content"] for chat in chats],
        "answer": [chat[1]["content"] for chat in chats],
        "completion": [chat[1:] for chat in chats],
        "chosen": chats,
    }
    path = written(tmp_path / f"t{suffix}", [chat[:1] for chat in chats], "prompt", **columns)
    for pair in ("question,answer", "prompt,answer", "prompt,completion", "question,chosen"):
        assert ids_by_row(encoder_of(), path, input_column=pair) == [chat_ids(TOKENIZER, c) for c in chats]


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ('[{"role": "user", "content": "cut sho', "not a whole list of messages"),
        ("N/A", "not a whole list of messages"),
        ("[]", "no messages"),
        ('["hi", "there"]', "message 1 is not an object"),
        ('[{"role": "user", "content": "a"}, {"content": "b"}]', 'message 2 has no "role"'),
        ('[{"role": "user", "text": "a"}]', 'message 1 has no "content"'),
        ('[{"role": "user", "content": 7}]', "of the type int"),
        ('[{"role": "user", "content": [{"type": "image"}]}]', "not text, such as an image"),
        ('[{"role": "user", "content": " "}]', "it is empty"),
        ('[{"role": "assistant", "content": "a"}]', "template rejects it (The user must begin)"),
        ('[{"role": "customer", "content": "refund"}]', 'leaves out its message from "customer"'),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_named_and_spares_the_others(cell, cause, tmp_path):
    cells = list(map(json.dumps, CHATS))
    cells[3] = cell
    found = ids_by_row(encoder_of(), written(tmp_path / "t.csv", cells))
    refusal = found.pop(3)
    assert "data row 4 of" in refusal and cause in refusal
    assert found == [chat_ids(TOKENIZER, chat) for chat in CHATS[:3] + CHATS[4:]]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_objects_that_are_no_messages_do_not_pass_for_texts_but_written_json_does(suffix, tmp_path):
    encoder = encoder_of(chat_template=False)
    texts = [json.dumps({"from": "Ann", "value": row}) for row in range(6)]
    path = written(tmp_path / f"t{suffix}", [[{"speaker": "Ann", "said": "hi"}]] * 6, "dialog", text=texts)
    with pytest.raises(InputError, match='"dialog" holds objects that are no messages'):
        ids_by_row(encoder, path, input_column="dialog")
    assert ids_by_row(encoder, path) == TOKENIZER(texts)["input_ids"]


def test_a_messages_other_keys_reach_the_template(tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ m.name }}{{ m.tool_calls or '' }}{% endfor %}"
    chats = [[{"role": "user", "content": f"{row}", "name": "Ann"}] for row in range(6)]
    chats[0].append({"role": "assistant", "tool_calls": ["look"]})
    pl.DataFrame({"messages": chats, "label": LABELS}).write_parquet(tmp_path / "t.parquet")
    found = ids_by_row(encoder_of(template), tmp_path / "t.parquet")
    assert TOKENIZER.batch_decode(found[:2]) == ["0Ann['look']", "1Ann"]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("abcdefghij" * 20, turns(("abcdefghij" * 20)[:81])),
        ("é" * 200, turns("é" * 40)),  # the cut falls within a character
        (TextPair("short", "x" * 200), turns("short", "x" * 74)),
        (TextPair("y" * 300, "x" * 200), turns("y" * 39, "x" * 39)),
        (
            Chat(tuple(turns("Hi.", *map(str, range(41)), first=("system",)))),
            turns("Hi.", "36", "37", "38", "39", "40", first=("system",)),
        ),
    ],
)
def test_a_long_chat_loses_text_and_none_of_its_template(given, kept):
    encoder = encoder_of(max_length=101)
    row, whole = encoder.encode([given, "hi"])
    assert row.arguments["input_ids"].tolist() == chat_ids(TOKENIZER, kept)
    assert (row.cut, whole.cut) == (True, False)
    assert encoder.is_longer_than(101, given) and not encoder.is_longer_than(101, "hi")


@pytest.mark.parametrize("pattern", ["%d %b %Y", "%Y-%m-%d", "%A, %B %-d, %y at %H:%M"])
def test_a_template_that_prints_the_date_gets_a_fixed_one(pattern):
    template = (
        f"\n  {{% if strftime_now is defined %}}{{{{ strftime_now('{pattern}') }}}}{{% endif %}}{TEMPLATE}"
    )
    (row,) = encoder_of(template).encode(["hi"])
    today = datetime.now().strftime(pattern)
    expected = TOKENIZER.decode(chat_ids(byte_tokenizer(template), turns("hi")))
    assert TOKENIZER.decode(row.arguments["input_ids"]) == expected.replace(
        today, datetime(2024, 7, 26).strftime(pattern)
    )


def test_the_template_is_part_of_the_identity_only_where_it_is_used():
    other = TEMPLATE.replace("<end>", "<end>.")
    assert encoder_of().identity() != encoder_of(other).identity()
    plain = encoder_of(chat_template=False).identity()
    assert plain == encoder_of(other, chat_template=False).identity()
    assert set(plain) == {"input", "processor", "max_length"}


def test_a_sentence_models_prompt_is_the_system_message(tmp_path):
    whole = {"prompts": {"query": "the river"}, "default_prompt_name": "query"}
    spec = sentence_folder(tmp_path, {"pooling_mode_mean_tokens": True}, whole=whole)
    tokenizer = text_model()[1]
    tokenizer.chat_template = "at {% for m in messages %}{{ m.content }} and {% endfor %}"
    encoder = load_backbone(spec, tokenizer=tokenizer, chat_template=True).encoder
    (row,) = encoder.encode(["shop"])
    assert tokenizer.decode(row.arguments["input_ids"]) == "at the river and shop and"
    assert encoder.n_prompt_tokens == 4


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (None, {}, "--chat-template: the tokenizer of LlamaModel has no chat template"),
        ("{% for %}", {}, "cannot read a user's message, since the chat template rejects it"),
        ("<turn>", {}, "the template leaves its text out"),
        (TEMPLATE, {"max_length": 20}, "--max-length 20 leaves no room beside the 20 tokens"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_before_any_row(template, options, message):
    with pytest.raises(InputError, match=message):
        encoder_of(template, **options)


def test_a_model_of_images_or_clips_refuses_the_flag():
    listener, extractor = sound_model()
    with pytest.raises(InputError, match="--chat-template is for text, and the input is sound"):
        load_backbone(listener, feature_extractor=extractor, chat_template=True)
    with pytest.raises(InputError, match=r"--chat-template is not for .* which reads images"):
        load_backbone("timm:resnet18", random_init=True, chat_template=True)
