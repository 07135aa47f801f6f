// A CPU's vector of floats, and the words in which descent.h is written. passes.cu gives them for CUDA.

#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

// Only kernels are exported. The loader would otherwise give two builds in one process the same inner tables.
#pragma GCC visibility push(hidden)

#ifdef __AVX512F__
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif
typedef float real __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int whole __attribute__((vector_size(4 * LANES)));

#define __device__
static inline float __uint_as_float(unsigned bits) { float value; std::memcpy(&value, &bits, 4); return value; }
static inline unsigned __float_as_uint(float value) { unsigned bits; std::memcpy(&bits, &value, 4); return bits; }

// A team is one thread. Every kernel takes a count of threads first.
#define KERNEL(NAME, ...) extern "C" __attribute__((visibility("default"))) void NAME(index_t threads, __VA_ARGS__)
#define PARALLEL _Pragma("omp parallel for num_threads(threads) if (threads > 1)")
#define SIMD _Pragma("omp simd")
#define UNROLL _Pragma("GCC unroll 64")
#define EACH_TEAM(i, count) PARALLEL for (index_t i = 0; i < (count); ++i)
#define EACH_MEMBER(i, count) for (index_t i = 0; i < (count); ++i)
#define EACH_LANE(i, count) for (index_t i = 0; i < (count); i += LANES)
#define EACH_GRID_LANE(i, count) PARALLEL for (index_t i = 0; i < (count); i += LANES)
#define LEADER true
#define SHARED
#define SYNC
using std::fabs, std::fmax, std::fmin;

static inline real& at(float* place) { return *reinterpret_cast<real*>(place); }
static inline real at(const float* place) { return *reinterpret_cast<const real*>(place); }
static inline real spread(float value) { return value - real{}; }
static inline real magnitude(real x) { return (real)((whole)x & 0x7fffffff); }

// The sum of the lanes.
static inline float across(real x) {
#ifdef __AVX512F__
    return _mm512_reduce_add_ps(x);
#else
    const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1), two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
#endif
}

template <int N>
static inline void team_sums(const real (&own)[N], float* out) {
    UNROLL for (int k = 0; k < N; ++k) out[k] = across(own[k]);
}

// exp(x) for x <= 0, within 3e-7. The floor keeps subnormals, which are slow, out of all that follows.
static inline real exp_of_negative(real x, float floor = -50.0f) {
    x = x < floor ? spread(floor) : x;
    const real shifted = x * 1.44269504f + 12582912.0f, power = shifted - 12582912.0f;  // rounds to a whole
    const real r = x - power * 0.693359375f + power * 2.12194440e-4f;
    const real series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720))))));
    return series * (real)(((whole)shifted + 127) << 23);
}

// log(1 + x) for x >= 0, within 3e-7 of its own size however small x is.
static inline real log_of_one_plus(real x) {
    const whole power = ((whole)(1 + x) - 0x3f3504f3) >> 23;  // 1 + x = 2^power · (0.71 to 1.41)
    const real part = power == 0 ? x : (1 + x) * (real)((127 - power) << 23) - 1;
    const real s = part / (2 + part), q = s * s;
    const real series = 2 + q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7 + q * (2.0f / 9))));
    return s * series + __builtin_convertvector(power, real) * 0.693147181f;
}
