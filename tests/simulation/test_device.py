"""The simulated device refuses what CUDA refuses, and counts what CUDA would do."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from tunnelprobe.devices import free_memory
from tunnelprobe.kernels.dispatch import kernels_for

pytestmark = pytest.mark.usefixtures("simulated_gpu")
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def kinds(gpu):
    return sorted(kind for kind, _ in gpu.synchronisations.elements())


@pytest.fixture(params=["plain", "inference mode", "thread"])
def call(request):
    def run(function, *arguments):
        if request.param == "thread":
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(function, *arguments).result()
        with torch.inference_mode() if request.param == "inference mode" else nullcontext():
            return function(*arguments)

    return run


def test_tensors_say_where_they_are_and_keep_their_values(call):
    host = torch.arange(6.0).view(2, 3)
    moved = call(lambda: (host.cuda() * torch.tensor(2.0)).T[1:])
    assert (moved.device, moved.is_cuda, moved.is_cpu, host.device) == (CUDA, True, False, CPU)
    assert np.array_equal(moved.cpu().numpy(), (2 * host.numpy()).T[1:])
    made = [
        moved.new_zeros(2),
        torch.zeros_like(host, device=CUDA),
        torch.tensor([1], device=0),
        host.to(moved),
    ]
    assert [one.device for one in made] == [CUDA] * 4
    assert torch.zeros_like(moved, device="cpu").device == CPU


def test_gradients_are_on_their_parameters_device():
    layer = torch.nn.Linear(3, 2).cuda()
    layer(ones(4, 3)).sum().backward()
    assert layer.weight.grad.device == CUDA and layer.weight.grad.tolist() == [[4] * 3] * 2


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ones(2) + torch.ones(2),
        lambda: torch.ones(2, 2) @ ones(2, 2),
        lambda: torch.stack([ones(), torch.ones(())]),
        lambda: torch.ones(()).add_(ones()),
        lambda: torch.add(ones(2), 1, out=torch.ones(2)),
        lambda: ones(2).index_select(0, torch.tensor([0])),
        lambda: torch.ones(2)[ones(1, dtype=torch.long)],
        lambda: ones(2).__setitem__([0], torch.ones(1)),
        lambda: torch.nn.Linear(2, 2)(ones(2)),
    ],
)
def test_mixed_devices_are_refused(call, mistake):
    with pytest.raises(RuntimeError, match="same device"):
        call(mistake)


@pytest.mark.parametrize("convert", [lambda tensor: tensor[1:].numpy(), np.asarray])
def test_numpy_cannot_read_the_device(call, convert):
    with pytest.raises(TypeError, match="to numpy"):
        call(convert, ones(3))


def test_a_generator_must_be_of_its_tensors_device():
    assert torch.rand(2, device=CUDA, generator=torch.Generator(CUDA).manual_seed(0)).is_cuda
    with pytest.raises(RuntimeError, match="'cuda' device type for generator"):
        torch.rand(2, device=CUDA, generator=torch.Generator())


def test_a_kernel_takes_only_its_own_devices_pointers(call, simulated_gpu):
    if kernels_for(CUDA) is None:
        pytest.skip("needs the CPU kernels")
    stored, rows, center, out = ones(2, 3), torch.arange(2, device=CUDA), -ones(3), ones(2, 3)
    simulated_gpu.reset()
    call(kernels_for(CUDA).standardize, stored, rows, None, center, center, out)
    assert simulated_gpu.launches == {"standardize_float32_float32": 1}
    assert out.tolist() == [[-2] * 3] * 2
    with pytest.raises(RuntimeError, match="host pointer"):
        call(kernels_for(CUDA).standardize, stored.cpu(), rows, None, center, center, out)
    with pytest.raises(RuntimeError, match="device pointer"):
        call(kernels_for(CPU).standardize, stored, rows, None, center, center, out)


def test_launches_are_the_kernels_of_the_device_and_not_views_or_host_work(call, simulated_gpu):
    def work(matrix):
        torch.ones(3).exp() * 2
        scratch = torch.empty_like(matrix)
        torch.mul(matrix.T.unsqueeze(0)[0], 2, out=scratch)
        return (scratch.float().contiguous() @ matrix).reshape(-1).sum().half()

    matrix = ones(3, 3)
    simulated_gpu.reset()
    total = call(work, matrix)
    assert simulated_gpu.launches == {"mul": 1, "mm": 1, "sum": 1, "_to_copy": 1}
    assert not simulated_gpu.synchronisations
    assert total.item() == 54


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda x: x[0, 0].item(), ["item"]),
        (lambda x: bool(x.any()), ["item"]),
        (lambda x: x.tolist(), ["tolist"]),
        (lambda x: x.nonzero(), ["nonzero"]),
        (lambda x: x[x > 0], ["nonzero"]),
        (lambda x: x[[0, 1]], ["index upload"]),
        (lambda x: x[:, np.arange(2)], ["index upload"]),
        (lambda x: x[x[0].argmax()], ["item"]),
        (lambda x: x.__setitem__(x.argmax(0), 1.0), ["upload"]),
        (lambda x: x.__setitem__(0, torch.ones(2)), ["upload"]),
        (lambda x: x.masked_fill(x > 0, x.max()), ["item"]),
        (lambda x: torch.equal(x, x), ["equal"]),
        (lambda x: torch.linalg.cholesky(x), ["linalg check"]),
        (lambda x: torch.linalg.eigh(x), ["_linalg_eigh"]),
        (lambda x: x.new_tensor([1.0]), ["upload"]),
        (lambda x: x.cpu(), ["download"]),
        (lambda x: torch.ones(2).to(CUDA, non_blocking=True), ["upload"]),
        (lambda x: torch.ones(2).pin_memory().to(CUDA), ["upload"]),
        (lambda x: torch.empty(2, 2).copy_(x, non_blocking=True), ["download"]),
        (lambda x: torch.cuda.synchronize(), ["device"]),
        (lambda x: torch.cuda.Stream().synchronize(), ["stream"]),
        (lambda x: torch.cuda.current_stream().record_event().synchronize(), ["event"]),
        (lambda x: torch.ones(2).pin_memory().to(CUDA, non_blocking=True), []),
        (lambda x: torch.empty(2, 2, pin_memory=True).copy_(x, non_blocking=True), []),
        (lambda x: x.to("cpu", non_blocking=True), []),
        (lambda x: x[x.argmax(0)], []),
        (lambda x: x.__setitem__(x > 0, 2.0), []),
        (lambda x: x.__setitem__(0, 2.0), []),
        (lambda x: x * torch.tensor(2.0), []),
        (lambda x: torch.where(x > 0, 1.0, x), []),
        (lambda x: torch.linalg.cholesky_ex(x), []),
        (lambda x: torch.nn.functional.one_hot(x.argmax(0), 2), []),
        (lambda x: torch.cuda.Stream().wait_stream(torch.cuda.current_stream()), []),
        (lambda x: x.record_stream(torch.cuda.Stream()), []),
        (lambda x: torch.ones(2).sum().item(), []),
    ],
)
def test_what_makes_the_host_wait(call, simulated_gpu, work, expected):
    call(work, torch.eye(2, device=CUDA))
    assert kinds(simulated_gpu) == expected


def test_a_synchronisation_is_counted_at_its_source_line(simulated_gpu):
    line, _ = sys._getframe().f_lineno, [ones().item() for _ in range(3)]
    assert simulated_gpu.synchronisations == {("item", f"test_device.py:{line}"): 3}


def test_pinning_follows_the_memory():
    pinned = torch.empty(8, pin_memory=True)
    assert pinned[2:].is_pinned() and torch.from_numpy(pinned.numpy()[2:]).is_pinned()
    assert not pinned.clone().is_pinned() and not ones(2).is_pinned()


def test_each_thread_has_its_own_current_stream():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side), ThreadPoolExecutor(1) as pool:
        assert torch.cuda.current_stream() is side
        assert pool.submit(torch.cuda.current_stream).result() is torch.cuda.default_stream()
    assert torch.cuda.current_stream() is torch.cuda.default_stream()


def test_memory_is_counted_until_its_last_view_goes_and_can_run_out(call, simulated_gpu):
    before = torch.cuda.memory_allocated()
    simulated_gpu.capacity = before + 10_240
    view = call(lambda: ones(1024)[1:])
    assert free_memory(CUDA) == 10_240 - 4096
    call(lambda tensor: (tensor + 1).shape, view)
    simulated_gpu.claimed_free = 10**9
    assert free_memory(CUDA) == 10**9
    with pytest.raises(torch.OutOfMemoryError):
        call(lambda: torch.empty(2048, device=CUDA))
    assert torch.cuda.memory_allocated() - before == 4096
    assert torch.cuda.max_memory_allocated() - before == 8192
    del view
    assert torch.cuda.memory_allocated() == before


def test_bfloat16_products_sum_in_float32_and_round_once(call, simulated_gpu):
    a, b = torch.randn(2, 2, 5, 300, generator=torch.Generator().manual_seed(0)).bfloat16().cuda()
    exact = (a.double() @ b.double().mT).cpu()
    narrow, wide = a.new_empty(2, 5, 5), ones(2, 5, 5)
    simulated_gpu.reset()
    call(lambda: torch.bmm(a, b.mT, out=narrow))
    call(lambda: torch.bmm(a, b.mT, out_dtype=torch.float32, out=wide))
    new = call(lambda: torch.bmm(a, b.mT, out_dtype=torch.float32))
    assert simulated_gpu.launches == {"bmm": 3}
    assert new.is_cuda and torch.equal(new, wide) and torch.equal(narrow, wide.bfloat16())
    torch.testing.assert_close(wide.cpu().double(), exact, atol=1e-4, rtol=0)
    for mistake in (lambda: torch.bmm(a, b.mT, out=wide), lambda: torch.bmm(a.float(), b.mT)):
        with pytest.raises(RuntimeError):
            mistake()
