"""Pairs and chats get transformers' own features, in every command that takes texts."""

import html
import json
import re
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
import tokenizers
import torch
import transformers
from chat_models import TEMPLATE, chat_ids, chat_model, states_of, text_pairs, turns
from sequence_models import saved, stored, text_model

import tunnelprobe
from tunnelprobe import CacheError, InputError, TunnelprobeWarning
from tunnelprobe.cache.reading import open_cache

pytestmark = pytest.mark.filterwarnings("ignore::tunnelprobe.TunnelprobeWarning")

ROWS = text_pairs(40)
PAIRS = [(first, second) for first, second, _ in ROWS]
TABLE = pl.DataFrame(ROWS, ["a", "b", "label"], orient="row").with_columns(
    split=pl.Series(["train"] * 24 + ["test"] * 16)
)
DATED = "{{ strftime_now('%H:%M:%S.%f') }}" + TEMPLATE  # it would print another time at each call


def typed_model(kind="bert"):
    """A model whose tokenizer gives token types."""
    model, tokenizer = text_model(kind)
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    return model, tokenizer


def written(table, path):
    {".csv": table.write_csv, ".jsonl": table.write_ndjson, ".parquet": table.write_parquet}[path.suffix](
        path
    )
    return path


def extracted(parts, source, cache, **options):
    """Return train's features, as rows × layers × width."""
    model, tokenizer = parts
    tunnelprobe.extract(model, {"d": source}, cache, tokenizer=tokenizer, store="float32", **options)
    return stored(cache)[0]


def assert_close(found, expected):
    np.testing.assert_allclose(found, np.asarray(expected), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("parts", "suffix"),
    [
        (typed_model, ".csv"),
        (lambda: typed_model("albert"), ".parquet"),
        (lambda: typed_model("fnet"), ".csv"),  # whose features padding would change
        (lambda: text_model("distilbert"), ".jsonl"),
        (lambda: text_model("t5"), ".csv"),
        (chat_model, ".parquet"),
    ],
)
def test_a_pair_is_read_and_cut_as_the_tokenizer_does_it(parts, suffix, tmp_path):
    model, tokenizer = parts = parts()
    limit = int(np.median([len(tokenizer(*pair)["input_ids"]) for pair in PAIRS]))
    n_long = sum(len(tokenizer(*pair)["input_ids"]) > limit for pair in PAIRS)
    source = written(TABLE, tmp_path / f"t{suffix}")
    with pytest.warns(TunnelprobeWarning, match=f"{n_long} of 40 texts are longer"):
        found = extracted(parts, source, tmp_path / "c", input_column="a,b", max_length=limit)
    masked = model.config.model_type != "fnet"
    rows = [
        tokenizer(*pair, truncation=True, max_length=limit, return_attention_mask=masked) for pair in PAIRS
    ]
    assert_close(found, [states_of(model, row).mean(1) for row in rows[:24]])


def test_a_model_with_one_token_type_is_given_none(tmp_path):
    model, tokenizer = text_model(type_vocab_size=1)[0], typed_model()[1]
    source = written(TABLE, tmp_path / "t.csv")
    found = extracted((model, tokenizer), source, tmp_path / "c", input_column="a,b")
    assert_close(found[0], states_of(model, tokenizer(*PAIRS[0], return_token_type_ids=False)).mean(1))


def test_texts_that_a_tokenizer_would_glue_get_a_space_and_quoted_ones_stay_exact(tmp_path):
    model, tokenizer = parts = chat_model(starts=False)
    table = TABLE.with_columns(TABLE["a"].scatter(0, "Q:\n"), TABLE["b"].scatter(1, "\nA: "))
    found = extracted(parts, written(table, tmp_path / "t.csv"), tmp_path / "c", input_column=["a", "b"])
    texts = [f"Q:\n{PAIRS[0][1]}", f"{PAIRS[1][0]}\nA: ", " ".join(PAIRS[2])]
    assert_close(found[:3], [states_of(model, tokenizer(text)).mean(1) for text in texts])


def test_a_model_whose_padding_leaks_only_into_pairs_is_not_padded(tmp_path):
    class Typed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words = torch.nn.Embedding(32, 8)
            self.out = torch.nn.Linear(8, 8)

        def forward(self, ids, token_type_ids=None):
            share = 0 if token_type_ids is None else token_type_ids.float().mean(1)[:, None, None]
            return self.out(self.words(ids) + share)

    model, tokenizer = Typed(), typed_model()[1]
    source = written(TABLE, tmp_path / "t.csv")
    found = extracted((model, tokenizer), source, tmp_path / "c", input_column="a,b", layers="out")
    rows = [tokenizer(*pair, return_tensors="pt") for pair in PAIRS[:24]]
    assert_close(found, [model(row["input_ids"], row["token_type_ids"]).mean(1).detach() for row in rows])


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_name_with_a_comma_is_one_column(suffix, tmp_path):
    model, tokenizer = parts = typed_model()
    source = written(TABLE.with_columns(pl.lit("the shop").alias("a,b")), tmp_path / f"t{suffix}")
    for number, (column, texts) in enumerate(
        {"a,b": ["the shop"], "a,b, B": ["the shop", PAIRS[0][1]]}.items()
    ):
        found = extracted(parts, source, tmp_path / f"c{number}", input_column=column)
        assert_close(found[0], states_of(model, tokenizer(*texts)).mean(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_column": "a,c"}, 'has no column "c"'),
        ({"input_column": "a,b,split"}, "in one column or, for a model of texts, in two"),
        ({"input_column": "a,label"}, "label is the column of texts"),
        ({"input_column": "a,file"}, "the column file of .* names files"),
        ({"input_column": "a,b", "max_length": 4}, "no room for a pair beside 3 special tokens"),
        ({"input_column": "a,gaps"}, "data row 3 of .*: its second text is empty"),
    ],
)
def test_columns_that_make_no_pair_are_named(options, message, tmp_path):
    table = TABLE.with_columns(file=pl.lit("a/1.txt"), gaps=TABLE["b"].scatter(2, None))
    with pytest.raises(InputError, match=message):
        extracted(typed_model(), written(table, tmp_path / "t.csv"), tmp_path / "c", **options)


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_resuming_and_the_checks_for_copies_see_both_texts(suffix, tmp_path):
    model, tokenizer = typed_model()
    source = written(TABLE.with_columns(c=pl.col("b").reverse()), tmp_path / f"t{suffix}")

    def run(column, cache="c"):
        data = {"d": source}
        return tunnelprobe.extract(model, data, tmp_path / cache, tokenizer=tokenizer, input_column=column)

    run("a,b")
    assert run("a,b")["n_computed"].sum() == 0
    for other in ("b,a", "a,c", "a"):
        with pytest.raises(CacheError):
            run(other)
    digests = open_cache(tmp_path / "c").dataset("d").split("train").read("digests", 0, 24)
    assert len(np.unique(digests, axis=0)) == 24

    written(pl.concat([TABLE, TABLE]).drop("split"), source)
    run("a,b", "twice")
    train, test = ([int(name.rpartition("/")[2]) % 40 for name in stored(tmp_path / "twice", split)[1]]
                   for split in ("train", "test"))  # fmt: skip
    assert not set(train) & set(test)
    assert {PAIRS[row][0] for row in train} & {PAIRS[row][0] for row in test}


def test_a_chats_features_are_the_models_own(tmp_path):
    model, tokenizer = parts = chat_model()
    source = written(TABLE, tmp_path / "t.csv")
    for column, chats in {"b": [turns(b) for _, b in PAIRS], "a,b": [turns(*pair) for pair in PAIRS]}.items():
        found = extracted(
            parts, source, tmp_path / column, input_column=column, chat_template=True, pool="last"
        )
        rows = [{"input_ids": chat_ids(tokenizer, chat)} for chat in chats[:24]]
        assert_close(found, [states_of(model, row)[:, -1] for row in rows])
    with pytest.raises(CacheError, match="chat_template"):
        extracted(parts, source, tmp_path / "b", input_column="b", pool="last")


def test_chats_with_no_template_and_rendered_texts_with_one_are_refused(tmp_path):
    parts = chat_model()
    chats = [turns(*pair) for pair in PAIRS]
    table = TABLE.with_columns(
        messages=pl.Series(chats), rendered=pl.Series(parts[1].apply_chat_template(chats, tokenize=False))
    )
    source = written(table, tmp_path / "t.jsonl")
    with pytest.raises(InputError, match=r"is a list of messages.*--chat-template"):
        extracted(parts, source, tmp_path / "c", on_error="skip")
    with pytest.raises(InputError, match="are in the template already"):
        extracted(parts, source, tmp_path / "c", chat_template=True, input_column="rendered")
    assert len(extracted(parts, source, tmp_path / "c", chat_template=True)) == 24


@pytest.fixture(scope="module", params=["pairs", "answers", "chats"])
def probed(request, tmp_path_factory):
    """A cache and its probes. The labels are random, so that some test rows are mistakes."""
    folder = tmp_path_factory.mktemp(request.param)
    pairs = [(first, f"{second} <b>") for first, second in PAIRS]
    table = TABLE.with_columns(pl.col("b") + " <b>", pl.col("label").shuffle(0), text=pl.lit("a decoy"))
    inputs = pairs
    options = {"input_column": "a,b", "chat_template": request.param != "pairs"}
    if request.param == "chats":
        inputs = [turns(*pair) for pair in pairs]
        table = table.with_columns(messages=pl.Series(inputs))
        del options["input_column"]
    spec = saved(typed_model() if request.param == "pairs" else chat_model(DATED), folder / "model")
    source = written(table, folder / "t.jsonl")
    tunnelprobe.extract(spec, {"d": source}, folder / "c.zarr", store="float32", **options)
    probes = tunnelprobe.fit(folder / "c.zarr", out=folder / "p.csv", l2=[0.1], export=True)
    return SimpleNamespace(
        form=request.param, cache=folder / "c.zarr", probes=probes, spec=spec, source=source,
        options=options, inputs=inputs, pairs=pairs,
    )  # fmt: skip


def test_embed_and_predict_reuse_the_template_and_the_columns(probed):
    layer = open_cache(probed.cache).layers[-1]
    expected = stored(probed.cache)[0][:, -1]
    for given in (probed.source, probed.inputs):
        assert_close(tunnelprobe.embed(probed.cache, given, layer=layer)[:24], expected)
    predicted = tunnelprobe.predict(probed.probes, probed.source, layer=layer)
    logits = tunnelprobe.load_probe(probed.probes, layer=layer)(expected).detach()
    assert_close(predicted["confidence"][:24], logits.softmax(1).amax(1))
    assert json.loads(json.dumps(probed.inputs[0])) == json.loads(predicted["input"][0])
    if probed.form != "chats":
        with pytest.raises(InputError, match="it is one text, and the dataset's inputs are pairs"):
            tunnelprobe.predict(probed.probes, pl.DataFrame({"text": ["the shop"]}))


def test_a_finished_cache_is_kept_and_a_dry_run_shows_a_row(probed, caplog):
    arguments = (probed.spec, {"d": probed.source}, probed.cache)
    assert tunnelprobe.extract(*arguments, store="float32", **probed.options)["n_computed"].sum() == 0
    with caplog.at_level("INFO", "tunnelprobe"):
        tunnelprobe.extract(*arguments, store="float32", dry_run=True, **probed.options)
    shown = (
        r"\[CLS\] .+ \[SEP\] .+ \[SEP\]" if probed.form == "pairs" else r"<turn>user.+<turn>assistant.+<end>"
    )
    assert re.search(f"the model reads a row as .*{shown}", caplog.text)


def test_the_report_shows_both_texts_of_a_mistake_as_text(probed, tmp_path):
    markup = tunnelprobe.write_report(probed.probes, tmp_path / "r.html").read_text()
    quoted = re.findall(r"<blockquote[^>]*>([^<]*)</blockquote>", markup)
    layout = "user: {}\n\nassistant: {}" if probed.form == "chats" else "{}\n\n{}"
    rows = [int(name.rpartition("/")[2]) for name in tunnelprobe.mistakes(probed.probes)["sample_id"][:12]]
    assert list(map(html.unescape, quoted)) == [layout.format(*probed.pairs[row]) for row in rows] != []


@pytest.mark.long
def test_an_exported_program_agrees_with_predict_on_what_its_files_prepare(probed, tmp_path):
    tunnelprobe.export(probed.probes, tmp_path)
    inputs = probed.pairs[:6]
    if probed.form != "pairs":
        tokenizer = transformers.AutoTokenizer.from_pretrained(probed.spec.removeprefix("hf:"))
        template = (tmp_path / "chat_template.jinja").read_text()
        chats = [turns(*pair) for pair in inputs]
        inputs = tokenizer.apply_chat_template(chats, chat_template=template, tokenize=False)
    encoded = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode_batch(inputs)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    names = json.loads((tmp_path / "model.json").read_text())["arguments"]
    arguments = [torch.tensor([getattr(row, fields[name]) for row in encoded]) for name in names]
    logits = torch.export.load(tmp_path / "model.pt2").module()(*arguments).detach()
    assert_close(
        logits.softmax(1).amax(1), tunnelprobe.predict(probed.probes, probed.inputs[:6])["confidence"]
    )


def test_a_monitor_reads_them_as_extract_does(probed, tmp_path):
    folder = probed.spec.removeprefix("hf:")
    model = transformers.AutoModel.from_pretrained(folder)
    options = {"tokenizer": folder, "store": "float32", "l2": [0.1], **probed.options}
    tunnelprobe.Monitor(model, {"d": probed.source}, tmp_path, **options).probe(0)
    found = pl.read_parquet(tmp_path / "probes.parquet")
    assert_close(found["objective"], probed.probes["objective"])


def test_new_inputs_are_refused_once_the_template_has_changed(tmp_path):
    model, _ = parts = chat_model()
    extracted(parts, written(TABLE, tmp_path / "t.csv"), tmp_path / "c", input_column="b", chat_template=True)
    changed = chat_model(f"{TEMPLATE}.")[1]
    with pytest.raises(InputError, match="made with another chat template"):
        tunnelprobe.embed(tmp_path / "c", ["hi"], layer="norm", model=model, tokenizer=changed)


@pytest.mark.long
def test_workers_and_a_study_give_the_same_features(tmp_path):
    spec = saved(chat_model(DATED), tmp_path / "model")
    data = {"d": written(TABLE, tmp_path / "t.parquet")}
    options = {"input_column": "a,b", "chat_template": True, "store": "float32", "device": "cpu"}
    tunnelprobe.extract(spec, data, tmp_path / "here", **options)
    tunnelprobe.extract(spec, data, tmp_path / "workers", workers=1, **options)
    assert_close(stored(tmp_path / "workers")[0], stored(tmp_path / "here")[0])

    (tmp_path / "study.toml").write_text(f"""
        [datasets.d]
        source = "t.parquet"
        input_column = ["a", "b"]

        [[backbones]]
        name = "net"
        model = '{spec}'
        extract.chat_template = true
        extract.store = "float32"
    """)
    tunnelprobe.run_study(tmp_path / "study.toml", out=tmp_path / "out")
    (cache,) = (tmp_path / "out").rglob("net.zarr")
    assert_close(stored(cache)[0], stored(tmp_path / "here")[0])


@pytest.mark.pretrained
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", lambda tokenizer, a, b: tokenizer(a, b)),
        ("distilbert/distilgpt2", lambda tokenizer, a, b: tokenizer(f"{a} {b}")),
        (
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            lambda tokenizer, a, b: tokenizer.apply_chat_template(turns(a, b)),
        ),
    ],
)
def test_published_models_give_their_own_features_of_a_pair(name, reference, tmp_path):
    source = written(TABLE[20:28], tmp_path / "t.csv")
    options = {"input_column": "a,b", "chat_template": "Instruct" in name, "store": "float32", "pool": "mean"}
    tunnelprobe.extract(f"hf:{name}", {"d": source}, tmp_path / "c", device="cpu", **options)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    expected = [states_of(model, reference(tokenizer, *pair)).mean(1) for pair in PAIRS[20:24]]
    np.testing.assert_allclose(stored(tmp_path / "c")[0], expected, atol=2e-3, rtol=1e-3)
