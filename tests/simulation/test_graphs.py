"""CUDA graphs. The tests that do not ask for the simulator also hold it to a real GPU, where there is one."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch

from tunnelprobe.kernels.dispatch import kernels_for

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@contextmanager
def capturing():
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            yield graph
        finally:
            graph.capture_end()


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_work_happens_only_on_replay_with_frozen_values_and_addresses(mode):
    with mode():
        total, step, scale = torch.zeros(2, device=CUDA), torch.ones(2, device=CUDA), torch.tensor(3.0)
        with capturing() as graph:
            total += step * scale
            total[1:].neg_()
            doubled = total * 2
        assert total.tolist() == [0, 0]
        scale.fill_(100)
        graph.replay()
        assert (total.tolist(), doubled.tolist()) == ([3, -3], [6, -6])
        step.fill_(2)
        graph.replay()
        assert (total.tolist(), doubled.tolist()) == ([9, -3], [18, -6])


def test_kernels_are_captured_between_operators():
    if (passes := kernels_for(CUDA)) is None:
        pytest.skip("needs CuPy")
    stored, out, total = (torch.full((1, 2), value, device=CUDA) for value in (1.0, 0.0, 0.0))
    rest = torch.arange(1, device=CUDA), None, torch.zeros(2, device=CUDA), torch.full((2,), 5.0, device=CUDA)
    passes.standardize(stored, *rest, out)  # compiles
    with capturing() as graph:
        passes.standardize(stored * 2, *rest, out)
        total += out
    graph.replay()
    stored.fill_(3)
    graph.replay()
    assert total.tolist() == [[40, 40]]


def test_a_kernels_writes_wait_for_the_replay(simulated_gpu):
    if (passes := kernels_for(CUDA)) is None:
        pytest.skip("needs the CPU kernels")
    stored, out = torch.ones(2, 3, device=CUDA), torch.zeros(2, 3, device=CUDA)
    rows = torch.arange(2, device=CUDA)
    with capturing() as graph:
        passes.standardize(stored, rows, None, stored[0] * 0, stored[0], out)
    assert out.sum().item() == 0
    graph.replay()
    assert out.sum().item() == 6


def test_launches_count_when_replayed_and_not_when_captured(simulated_gpu):
    values = torch.ones(2, device=CUDA)
    simulated_gpu.reset()
    with capturing() as graph:
        result = values.view(1, 2).mul(2).add_(1)
    assert not simulated_gpu.launches
    graph.replay()
    graph.replay()
    assert (simulated_gpu.launches, simulated_gpu.replays) == ({"mul": 2, "add_": 2}, 2)
    assert not simulated_gpu.synchronisations and result.tolist() == [[3, 3]]


def test_a_result_holds_nothing_before_the_first_replay(simulated_gpu):
    with capturing():
        result = torch.ones(2, device=CUDA)
    assert result.isnan().all()


@pytest.mark.parametrize(
    "wait",
    [lambda x: x.sum().item(), lambda x: x[[0]], torch.Tensor.cpu, lambda x: torch.tensor([1], device=CUDA)],
)
def test_a_synchronisation_fails_the_capture(simulated_gpu, wait):
    values = torch.ones(2, device=CUDA)
    with pytest.raises(RuntimeError, match="previous error"), capturing() as graph:
        values += 1
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            wait(values)
    assert values.tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


def test_another_thread_works_and_waits_during_a_capture(simulated_gpu):
    ours, theirs = torch.zeros(2, device=CUDA)
    with ThreadPoolExecutor(1) as pool, capturing() as graph:
        ours += 1
        assert pool.submit(lambda: theirs.add_(5).item()).result() == 5
    graph.replay()
    assert (ours.item(), theirs.item()) == (1, 5)


def test_the_default_stream_cannot_be_captured(simulated_gpu):
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()


def test_a_replay_over_freed_memory_is_refused(simulated_gpu):
    total, step = torch.zeros(2, device=CUDA), torch.ones(2, device=CUDA)
    with capturing() as graph:
        total += step
    step = step + 1
    with pytest.raises(RuntimeError, match="had been freed"):
        graph.replay()
