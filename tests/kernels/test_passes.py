import platform
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from host_kernels import KERNEL_NAMES, build_host_passes

from tunnelprobe.kernels import twins
from tunnelprobe.kernels.checks import cases, disagreements
from tunnelprobe.kernels.dispatch import cpu_passes, cupy_passes
from tunnelprobe.kernels.fused import cuda_source
from tunnelprobe.kernels.native import load_build, runnable_builds
from tunnelprobe.kernels.products import multiply

CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=["cuda source", *runnable_builds()])
def host_passes(request, tmp_path_factory):
    if request.param == "cuda source":
        return build_host_passes(tmp_path_factory.mktemp("kernels"))
    return cpu_passes(load_build(request.param))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_softmax_twin_equals_autograd(smoothing):
    torch.manual_seed(0)
    product, bias, labels = 30 * torch.randn(2, 5, 40), torch.randn(2, 5), torch.randint(5, (2, 40))
    logits = (product.double() + bias[..., None]).requires_grad_()
    expected = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    expected.sum().backward()
    loss, residual = twins.softmax_residual(product, None, bias, labels, smoothing)
    assert torch.allclose(loss.double(), expected, atol=1e-4)
    assert torch.allclose(residual.double(), logits.grad, atol=1e-5)


def test_class_sums_twin_gives_the_curvature_of_the_softmax():
    torch.manual_seed(0)
    p = torch.randn(2, 5, 40).softmax(1)
    residual = p - F.one_hot(torch.randint(5, (2, 40)), 5).mT
    assert torch.allclose(twins.class_sums(residual)[1], (p * (1 - p)).sum(2), atol=1e-5)


def test_adamw_twin_equals_torchs_optimizer():
    torch.manual_seed(0)
    ours = torch.randn(50)
    theirs, first, second = ours.clone().requires_grad_(), torch.zeros(50), torch.zeros(50)
    optimizer = torch.optim.AdamW([theirs], lr=0.01, weight_decay=0.3)
    for number in range(1, 20):
        theirs.grad = torch.randn(50) * torch.logspace(-9, 0, 50)
        twins.adamw_update(ours, 4 * theirs.grad, first, second, twins.AdamWStep(number, 0.01, 0.3, 0.25))
        optimizer.step()
    assert torch.allclose(ours, theirs, atol=1e-6)


def test_kernels_equal_their_twins_on_the_host(host_passes):
    assert disagreements(host_passes, CPU) == []


def test_every_float16_value_is_converted_exactly_even_with_subnormals_flushed_as_cupy_does(host_passes):
    stored = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).reshape(1, -1)
    out, zero = torch.empty(stored.shape), torch.zeros(2**16)
    torch.set_flush_denormal(True)
    try:
        host_passes.standardize(stored, torch.tensor([0]), None, zero, zero + 1, out)
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(out, stored.float(), rtol=0, atol=0, equal_nan=True)


def test_the_cpu_kernels_were_built():
    can_build = (platform.system(), platform.machine()) == ("Linux", "x86_64") and shutil.which("g++")
    if not (can_build and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        pytest.skip("needs Linux, AVX2 and g++")
    assert "avx2" in runnable_builds()


@pytest.mark.parametrize("build", runnable_builds())
def test_the_cpu_kernels_give_the_same_bits_on_any_number_of_threads(build):
    passes, before, results = cpu_passes(load_build(build)), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append([tensor for _, case in cases(CPU, (2, 20, 1100)) for tensor in case(passes)])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


def test_a_kernel_is_never_handed_float64(host_passes):
    with pytest.raises(ValueError, match="float64"):
        host_passes.softmax_residual(
            torch.ones(1, 2, 3), None, torch.ones(1, 2).double(), torch.zeros(1, 3).long(), 0
        )


def test_a_nan_logit_is_not_hidden(host_passes):
    product, labels = torch.zeros(1, 3, 40), torch.zeros(1, 40, dtype=torch.int64)
    product[0, 1, 7] = torch.nan
    loss, residual = host_passes.softmax_residual(product, None, torch.zeros(1, 3), labels, 0)
    assert loss[0].isnan().nonzero().flatten().tolist() == [7]
    assert residual[0, :, 7].isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("problems", [1, 3])
def test_products_equal_float64s_whatever_the_strides(dtype, problems):
    torch.manual_seed(0)
    a, b = (torch.randn(problems, 301, 301).to(dtype) for _ in range(2))
    for left in (a[:, :37], a.mT[:, 5:42]):
        for right in (b, b.mT, b[:, :, 3:290], b[:, 3:290].mT):
            expected = left.double() @ right.double()
            error = (multiply(left, right) - expected).abs().max() / expected.abs().max()
            assert error < (1e-5 if dtype == torch.float32 else 1e-2)


def test_the_check_notices_a_wrong_kernel(tmp_path):
    wrong = build_host_passes(tmp_path, cuda_source().replace("weights[i] * keep", "weights[i]"))
    assert disagreements(wrong, CPU) == ["adamw_update"]


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_nvrtc_compiles_every_kernel_and_each_has_a_check(architecture):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    _, program = nvrtc.nvrtcCreateProgram(cuda_source().encode(), b"passes.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={architecture}".encode()])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    assembly = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, assembly)
    assert sorted(re.findall(r"\.entry (\w+)", assembly.decode())) == KERNEL_NAMES


@pytest.mark.gpu
def test_kernels_equal_their_twins_on_a_gpu_and_on_a_side_stream():
    pytest.importorskip("cupy")
    device = torch.device("cuda", 0)
    passes = cupy_passes(device)
    assert disagreements(passes, device) == []
    with torch.cuda.stream(torch.cuda.Stream(device)):
        assert disagreements(passes, device) == []
