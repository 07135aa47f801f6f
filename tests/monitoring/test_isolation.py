"""Training goes on bit for bit as it would with no monitor."""

import random

import numpy as np
import polars as pl
import pytest
import timm
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from small_extractions import start, status_of
from torch import nn
from trainings import DATA, OPTIONS, assert_equal_states, network, on_rank, train

from tunnelprobe import Monitor


class Meddling(nn.Module):
    """In any mode it draws numbers and counts its calls, and changing modes rounds its weight."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full((1,), 0.7))
        self.register_buffer("in_place", torch.zeros(()))
        self.register_buffer("bound_anew", torch.zeros(()))

    def train(self, mode=True):
        self.scale.data += -1000 if mode else 1000
        return super().train(mode)

    def forward(self, logits):
        torch.rand(1), random.random(), np.random.rand()
        self.in_place += 1
        self.bound_anew = self.bound_anew + 1
        return logits * self.scale


def meddling():
    model = network()
    model[0].append(Meddling())
    model[1][1].eval()  # a frozen BatchNorm
    return model


@pytest.mark.filterwarnings("ignore:.*draws random numbers")
def test_weights_statistics_modes_and_generators_are_left_alone(tmp_path):
    model = meddling()
    monitor = Monitor(model, DATA, tmp_path, **OPTIONS)
    assert_equal_states(train(meddling()), train(model, monitor.probe))
    assert [part.training for part in model.modules()] == [part.training for part in meddling().modules()]
    assert all(one.is_contiguous() for one in model.parameters())
    assert not any(part._forward_hooks or "forward" in vars(part) for part in model.modules())


def test_threads_and_precision_settings_are_kept_and_do_not_reach_the_probes(tmp_path):
    def settings():
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()
        return (
            torch.get_num_threads(),
            torch.get_float32_matmul_precision(),
            torch.get_deterministic_debug_mode(),
            modes,
        )

    monitor, usual = Monitor(network(), DATA, tmp_path, **OPTIONS), settings()
    monitor.probe(0)
    (
        torch.set_num_threads(3),
        torch.set_float32_matmul_precision("medium"),
        torch.set_deterministic_debug_mode(2),
    )
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            before = settings()
            monitor.probe(1)
            assert settings() == before
    finally:
        torch.set_num_threads(usual[0]), torch.set_float32_matmul_precision(usual[1])
        torch.set_deterministic_debug_mode(usual[2])
    assert pl.read_parquet(tmp_path / "probes.parquet")["backbone_id"].n_unique() == 1


@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_trains_alike_and_is_not_compiled_again(whole, tmp_path):
    graphs = []

    def compiled():
        torch.compiler.reset()
        model, backend = network(), lambda graph, _: graphs.append(graph) or graph
        if whole:
            return torch.compile(model, backend=backend)
        model[1] = torch.compile(model[1], backend=backend)
        return model

    plain, count, model = train(compiled()), len(graphs), compiled()
    assert_equal_states(plain, train(model, Monitor(model, DATA, tmp_path, **OPTIONS).probe))
    assert len(graphs) == 2 * count > 0
    assert pl.read_parquet(tmp_path / "probes.parquet")["backbone_id"].n_unique() == 3


@pytest.mark.filterwarnings("ignore")
def test_what_a_model_keeps_for_evaluation_does_not_outlive_a_step(tmp_path):
    attention = timm.models.levit.Attention(12, 4, 2, resolution=8)

    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.attention = nn.Conv2d(3, 12, 1), attention

        def forward(self, images):
            return self.attention(self.stem(images).flatten(2).mT)

    monitor = Monitor(Tokens(), DATA, tmp_path, size=8, layers="attention", l2=[0.1])
    monitor.probe(0)
    assert attention.attention_bias_cache == {}


def test_half_precision_weights_keep_the_hooks_that_share_their_gradients(tmp_path):
    model, seen = network().bfloat16(), []
    accumulator = torch.autograd.graph.get_gradient_edge(model[0][0].weight).node
    accumulator.register_hook(lambda *_: seen.append(1))  # as DistributedDataParallel does
    Monitor(model, DATA, tmp_path, **OPTIONS).probe(0)
    model(torch.rand(2, 3, 8, 8).bfloat16()).sum().backward()
    assert seen == [1]


def test_attributes_that_a_pass_or_a_mode_sets_are_put_back(tmp_path):
    class Merging(nn.Identity):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

        def forward(self, values):
            self.cached = values
            return values

    model = network()
    model[0].append(part := Merging().eval())
    Monitor(model, DATA, tmp_path, **OPTIONS).probe(0)
    assert part.merged and not hasattr(part, "cached")


def test_accelerates_mixed_precision_does_not_reach_the_features(tmp_path):
    model = network()
    Monitor(model, DATA, tmp_path, **OPTIONS).probe(0)
    AcceleratorState._reset_state(reset_partial_state=True)  # it is global, and a Trainer sets it too
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    AcceleratorState._reset_state(reset_partial_state=True)
    wrapped = model.forward
    Monitor(model, DATA, tmp_path, **OPTIONS).probe(1)
    assert "forward" in vars(model) and model.forward is wrapped
    assert pl.read_parquet(tmp_path / "probes.parquet")["backbone_id"].n_unique() == 1


@pytest.mark.long
def test_of_two_ranks_the_first_probes(tmp_path):
    ranks = [start(on_rank, rank, tmp_path) for rank in (0, 1)]
    assert list(map(status_of, ranks)) == [0, 0]
    assert [path.parent.name for path in tmp_path.glob("*/probes.parquet")] == ["rank0"]


@pytest.mark.gpu
def test_on_a_gpu_training_is_alike_and_probes_agree_with_the_cpu(tmp_path):
    torch.backends.cudnn.deterministic, usual = True, torch.backends.cudnn.deterministic
    try:
        model = network().cuda()
        monitor = Monitor(model, DATA, tmp_path / "gpu", **OPTIONS)
        assert_equal_states(
            train(network().cuda(), device="cuda"), train(model, monitor.probe, device="cuda")
        )
    finally:
        torch.backends.cudnn.deterministic = usual
    Monitor(model, DATA, tmp_path / "cpu", device="cpu", **OPTIONS).probe(3), monitor.probe(3)
    on_gpu, on_cpu = (
        pl.read_parquet(tmp_path / f"{one}/probes.parquet").filter(step=3) for one in ("gpu", "cpu")
    )
    np.testing.assert_allclose(on_gpu["log_loss"], on_cpu["log_loss"], rtol=0.02)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("can't allocate memory")])
def test_a_batch_that_does_not_fit_is_halved(error, tmp_path):
    def limit(_, arguments):
        if len(arguments[0]) > 10:
            raise error

    model = network()
    Monitor(model, DATA, tmp_path / "whole", **OPTIONS).probe(0)
    model.register_forward_pre_hook(limit)
    Monitor(model, DATA, tmp_path / "halved", **OPTIONS).probe(0)
    whole, halved = (pl.read_parquet(tmp_path / one / "probes.parquet") for one in ("whole", "halved"))
    np.testing.assert_allclose(halved["log_loss"], whole["log_loss"], rtol=1e-3)
