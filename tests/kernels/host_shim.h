// Just enough of CUDA to run passes.cu on the host: a block's threads are real threads, and blocks take turns.
#include <barrier>
#include <bit>
#include <cmath>
#include <thread>
#include <utility>
#include <vector>

using std::fabs, std::fmax, std::fmin;

#define __device__
#define __global__
#define __shared__ static

struct Dimension { unsigned x; };
static thread_local Dimension threadIdx, blockIdx;
static Dimension blockDim, gridDim;
static std::barrier<>* block_barrier;

static void __syncthreads() { block_barrier->arrive_and_wait(); }
static float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
static unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
static float __fmul_rn(float a, float b) { return a * b; }

// Like the driver, it reads each argument's bytes as the type that the kernel declares.
template <typename... Types>
int launch(void (*kernel)(Types...), unsigned blocks, unsigned threads, void** values, int* sizes, int count) {
    const std::vector<int> declared{sizeof(Types)...};
    if (declared != std::vector<int>(sizes, sizes + count)) return 1;
    std::barrier<> barrier(threads);
    block_barrier = &barrier;
    gridDim.x = blocks;
    blockDim.x = threads;
    std::vector<std::jthread> team;
    for (unsigned thread = 0; thread < threads; ++thread)
        team.emplace_back([=] {
            threadIdx.x = thread;
            for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
                [&]<size_t... I>(std::index_sequence<I...>) {
                    kernel(*static_cast<Types*>(values[I])...);
                }(std::index_sequence_for<Types...>{});
                __syncthreads();
            }
        });
    return 0;
}

#define EXPORT(NAME)                                                                                    \
    extern "C" int launch_##NAME(unsigned blocks, unsigned threads, void** values, int* sizes, int count) { \
        return launch(NAME, blocks, threads, values, sizes, count);                                     \
    }
