"""Two passes at a time, against transformers run on one text at a time."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sequence_models import WORDS, extracted_features, saved, sentences, stored, text_model, text_states
from transformers.models.bert.modeling_bert import BertEmbeddings

import tunnelprobe
from tunnelprobe.backbones.loading.load import load_backbone
from tunnelprobe.backbones.running import lengths
from tunnelprobe.backbones.running.lanes import side_by_side, twin_of
from tunnelprobe.data.encoders import sequences

TRAIN = sentences(40)


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def spec(tmp_path):
    return saved(text_model(), tmp_path / "model")


def extracted(model, cache, **options):
    data = {"d": {"train": TRAIN, "test": sentences(8, seed=1)}}
    tunnelprobe.extract(model, data, cache, store="float32", device="cpu", batch_size=4, **options)
    return stored(cache)[0]


@pytest.fixture
def passes(monkeypatch):
    """BERT now keeps its state in a module while it waits. Each pass notes who was in there with it."""
    forward, inside, seen = BertEmbeddings.forward, {}, []

    def stateful(self, *arguments, **options):
        self.kept = forward(self, *arguments, **options)
        inside[threading.get_ident()] = self.kept.shape[:2].numel()
        time.sleep(0.01)
        seen.append((list(inside.values()), torch.get_num_threads()))
        del inside[threading.get_ident()]
        return self.kept

    monkeypatch.setattr(BertEmbeddings, "forward", stateful)
    return seen


def test_passes_that_overlap_keep_their_own_state_and_repeat_bit_for_bit(tmp_path, passes):
    model, own = text_model()
    spec = saved((model, own), tmp_path / "model")
    found = extracted(spec, tmp_path / "a.zarr")
    assert {threads for sizes, threads in passes if len(sizes) == 2} == {1}
    alone = np.stack([text_states(model, own, text).mean(1) for text, _ in TRAIN])
    np.testing.assert_allclose(found, alone, atol=2e-5)
    np.testing.assert_array_equal(extracted(spec, tmp_path / "b.zarr"), found)


def test_two_passes_together_keep_to_the_budget(spec, tmp_path, passes, monkeypatch):
    monkeypatch.setitem(lengths._BUDGET, "cpu", 20)
    extracted(spec, tmp_path / "c.zarr")
    assert max(sum(sizes) for sizes, _ in passes if len(sizes) == 2) <= 20


@pytest.mark.parametrize("own", ["module", "hook", "forward"])
def test_a_users_own_code_runs_one_pass_at_a_time(own, spec, tmp_path, passes):
    backbone = load_backbone(spec)
    part = backbone.module.encoder.layer[0]
    if own == "hook":
        part.register_forward_hook(lambda *_: None)
    if own == "forward":
        part.forward = part.forward
    model, options = (backbone.module, {"tokenizer": text_model()[1]}) if own == "module" else (backbone, {})
    extracted(model, tmp_path / "c.zarr", **options)
    assert {(len(sizes), threads) for sizes, threads in passes} == {(1, 2)}


def test_a_twin_holds_no_weights_of_its_own(spec):
    backbone = load_backbone(spec)
    pairs = zip(backbone.module.parameters(), twin_of(backbone).module.parameters(), strict=True)
    assert all(one is other for one, other in pairs)


def test_a_failure_waits_for_the_other_pass_and_leaves_the_threads_as_they_were():
    both, ended = threading.Barrier(2, timeout=60), []

    def run(fails):
        both.wait()
        if fails:
            raise torch.OutOfMemoryError
        time.sleep(0.1)
        ended.append(True)

    with side_by_side([run, run]) as run_all:
        with pytest.raises(torch.OutOfMemoryError):
            run_all([True, False])
        assert ended
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 2


def test_an_odd_batch_is_shared_between_the_lanes(spec, monkeypatch):
    monkeypatch.setitem(lengths._BUDGET, "cpu", 200)
    monkeypatch.setitem(lengths._PASS_COST, "cpu", 0)
    backbone = load_backbone(spec)
    sizes = []

    def first_ids(inputs):
        return {"ids": inputs.arguments[0][:, 1:2].float()}

    def in_pairs(batches):
        sizes.extend(map(len, batches))
        return list(map(first_ids, batches))

    rows = backbone.encoder.encode(f"{WORDS[row % 20]} a a a a a a a" for row in range(30))  # ten tokens each
    inputs = backbone.encoder.collate([rows])
    batcher = lengths.LengthBatcher(first_ids, first_ids, backbone, torch.device("cpu"), None, in_pairs)
    assert torch.equal(batcher(inputs)["ids"], first_ids(inputs)["ids"])
    assert sizes == [10, 10, 5, 5]


def test_a_model_with_a_long_context_sorts_many_short_texts_at_once(tmp_path, monkeypatch):
    """A long text among them is padded to by few of the others, and every row keeps its features."""
    model, own = text_model("llama", max_position_embeddings=131_072)
    texts = [*sentences(150), (" ".join(WORDS * 20), "a"), *sentences(149, seed=1)]
    shapes = []
    collate = sequences.SequenceEncoder.collate

    def noting(self, parts):
        inputs = collate(self, parts)
        shapes.append(inputs.arguments[0].shape)
        return inputs

    monkeypatch.setattr(sequences.SequenceEncoder, "collate", noting)
    monkeypatch.setattr(sequences, "_MOST_PADDED_POSITIONS", 4000)
    data = {"d": {"train": texts, "test": sentences(8, seed=2)}}
    found = extracted_features(model, data, tmp_path / "c.zarr", tokenizer=own)
    assert max(n_rows for n_rows, _ in shapes) >= 150
    assert max(shape.numel() for shape in shapes) <= 4000
    for row in (0, 149, 150, 151, 299):
        np.testing.assert_allclose(found[row], text_states(model, own, texts[row][0]).mean(1), atol=2e-5)
