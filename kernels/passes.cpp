// The fused passes for a CPU, with the arguments of those in passes.cu. twins.py states what they compute.
// Each takes a count of threads first, on which its result does not depend. setup.py builds this file once
// for each instruction set.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>

#define __device__
static inline float __uint_as_float(unsigned bits) { float value; std::memcpy(&value, &bits, 4); return value; }
static inline unsigned __float_as_uint(float value) { unsigned bits; std::memcpy(&bits, &value, 4); return bits; }
#include "formats.h"

#define PARALLEL _Pragma("omp parallel for num_threads(threads) if (threads > 1)")
#define SIMD _Pragma("omp simd")

// exp(x) for x <= 0, within 3e-7. The floor keeps subnormals, which are slow, out of all that follows.
static inline float exp_of_negative(float x) {
    x = x < -60.0f ? -60.0f : x;
    const float shifted = x * 1.44269504f + 12582912.0f, power = shifted - 12582912.0f;  // rounds to a whole
    const float r = x - power * 0.693359375f + power * 2.12194440e-4f;
    const float series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720))))));
    return series * __uint_as_float((__float_as_uint(shifted) + 127) << 23);
}

// A tile of rows at a time, whose logits stay in the processor's cache.
template <typename T>
static void softmax_residual(index_t threads, const T* product, float* kept, const float* bias,
                             const index_t* labels, float* loss, T* residual, index_t problems, index_t classes,
                             index_t rows, float smoothing) {
    constexpr index_t TILE = 256;
    const index_t tiles = (rows + TILE - 1) / TILE;
    PARALLEL for (index_t job = 0; job < problems * tiles; ++job) {
        const index_t problem = job / tiles, start = job % tiles * TILE, count = std::min(TILE, rows - start);
        const index_t first = problem * classes * rows + start, *label = labels + problem * rows + start;
        const std::unique_ptr<float[]> tile(new float[classes * TILE]);
        float top[TILE], total[TILE] = {}, normalizer[TILE] = {}, inverse[TILE];
        int own[TILE];
        std::fill_n(top, count, -3.0e38f);
        for (index_t c = 0; c < classes; ++c) {
            const T* in = product + first + c * rows;
            float *logit = &tile[c * TILE], *sum = kept ? kept + first + c * rows : nullptr;
            const float shift = bias[problem * classes + c];
            if (sum) {
                SIMD for (index_t i = 0; i < count; ++i) logit[i] = (sum[i] += load(in[i])) + shift;
            } else {
                SIMD for (index_t i = 0; i < count; ++i) logit[i] = load(in[i]) + shift;
            }
            SIMD for (index_t i = 0; i < count; ++i) {
                top[i] = logit[i] > top[i] ? logit[i] : top[i];
                total[i] += logit[i];
            }
        }
        float* out = loss + problem * rows + start;
        for (index_t i = 0; i < count; ++i) {
            own[i] = (int)label[i];
            out[i] = (1 - smoothing) * (top[i] - tile[own[i] * TILE + i]) + smoothing * (top[i] - total[i] / classes);
        }
        for (index_t c = 0; c < classes; ++c) {
            float* logit = &tile[c * TILE];
            SIMD for (index_t i = 0; i < count; ++i) normalizer[i] += logit[i] = exp_of_negative(logit[i] - top[i]);
        }
        for (index_t i = 0; i < count; ++i) out[i] += std::log(normalizer[i]);
        SIMD for (index_t i = 0; i < count; ++i) inverse[i] = 1 / normalizer[i];
        const float spread = smoothing / classes, hit = spread + (1 - smoothing);
        for (int c = 0; c < classes; ++c) {
            const float* weight = &tile[c * TILE];
            T* slope = residual + first + c * rows;
            SIMD for (index_t i = 0; i < count; ++i) store(slope + i, weight[i] * inverse[i] - (own[i] == c ? hit : spread));
        }
    }
}

template <typename T>
static void class_sums(index_t threads, const T* residual, float* gradient, float* curvature, index_t lines,
                       index_t rows) {
    PARALLEL for (index_t line = 0; line < lines; ++line) {
        float sum = 0, curve = 0;
        _Pragma("omp simd reduction(+ : sum, curve)") for (index_t row = 0; row < rows; ++row) {
            const float value = load(residual[line * rows + row]), size = std::fabs(value);
            sum += value;
            curve += size * (1 - size);
        }
        gradient[line] = sum;
        curvature[line] = curve;
    }
}

template <typename In, typename Out>
static void standardize(index_t threads, const In* stored, const index_t* rows, const float* scale,
                        const float* offset, const index_t* chunk_of_row, const float* center, const float* factor,
                        Out* out, index_t count, index_t width) {
    PARALLEL for (index_t i = 0; i < count; ++i) {
        const In* from = stored + rows[i] * width;
        Out* to = out + i * width;
        if (scale) {  // a code and a scale have 8 significant bits each, so their product is exact
            const index_t chunk = chunk_of_row[rows[i]] * width;
            SIMD for (index_t j = 0; j < width; ++j)
                store(to + j, (load(from[j]) * scale[chunk + j] + offset[chunk + j] - center[j]) * factor[j]);
        } else {
            SIMD for (index_t j = 0; j < width; ++j) store(to + j, (load(from[j]) - center[j]) * factor[j]);
        }
    }
}

extern "C" void adamw_update(index_t threads, float* weights, const float* gradient, float* first, float* second,
                             index_t count, float gradient_scale, float keep, float first_rate, float second_rate,
                             float step_size, float root_correction, float epsilon) {
    constexpr index_t TILE = 16384;
    const float inverse_correction = 1 / root_correction;
    PARALLEL for (index_t start = 0; start < count; start += TILE) {
        const index_t stop = std::min(count, start + TILE);
        SIMD for (index_t i = start; i < stop; ++i) {
            const float slope = gradient[i] * gradient_scale;
            const float mean = first[i] += first_rate * (slope - first[i]);
            const float square = second[i] += second_rate * (slope * slope - second[i]);
            weights[i] = weights[i] * keep - step_size * mean / (std::sqrt(square) * inverse_correction + epsilon);
        }
    }
}

#define LOGIT_KERNELS(NAME, T)                                                                                  \
    extern "C" void softmax_residual_##NAME(index_t threads, const T* product, float* kept, const float* bias,  \
                                            const index_t* labels, float* loss, T* residual, index_t problems,  \
                                            index_t classes, index_t rows, float smoothing) {                   \
        softmax_residual(threads, product, kept, bias, labels, loss, residual, problems, classes, rows,         \
                         smoothing);                                                                            \
    }                                                                                                           \
    extern "C" void class_sums_##NAME(index_t threads, const T* residual, float* gradient, float* curvature,    \
                                      index_t lines, index_t rows) {                                            \
        class_sums(threads, residual, gradient, curvature, lines, rows);                                        \
    }
LOGIT_KERNELS(float32, float)
LOGIT_KERNELS(bfloat16, bfloat16)

#define STANDARDIZE_KERNEL(NAME, In, Out)                                                                       \
    extern "C" void standardize_##NAME(index_t threads, const In* stored, const index_t* rows,                  \
                                       const float* scale, const float* offset, const index_t* chunk_of_row,    \
                                       const float* center, const float* factor, Out* out, index_t count,       \
                                       index_t width) {                                                         \
        standardize(threads, stored, rows, scale, offset, chunk_of_row, center, factor, out, count, width);     \
    }
STANDARDIZE_KERNEL(uint8_float32, unsigned char, float)
STANDARDIZE_KERNEL(uint8_bfloat16, unsigned char, bfloat16)
STANDARDIZE_KERNEL(float16_float32, float16, float)
STANDARDIZE_KERNEL(float16_bfloat16, float16, bfloat16)
STANDARDIZE_KERNEL(float32_float32, float, float)
STANDARDIZE_KERNEL(float32_bfloat16, float, bfloat16)
