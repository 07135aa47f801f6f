// The fused passes for a CPU, with the arguments of those in passes.cu. twins.py states what they compute.
// setup.py builds this file once for each instruction set.

#include "lanes.h"
#include "formats.h"
#include "softmax.h"
#include "tiles.h"
#include "stored.h"
#include "integers.h"
#include "blocks.h"
#include "scoring.h"
#include "descent.h"

template <typename T>
static void softmax_residual(index_t threads, T* product, float* kept, const float* bias, const index_t* labels,
                             const float* weights, float* outcomes, index_t problems,
                             index_t classes, index_t rows, float smoothing) {
    const index_t tiles = (rows + TILE - 1) / TILE;
    PARALLEL for (index_t job = 0; job < problems * tiles; ++job) {
        const index_t problem = job / tiles, start = job % tiles * TILE, count = std::min(TILE, rows - start);
        const index_t first = problem * classes * rows + start;
        std::vector<float> tile(classes * TILE);
        index_t label[TILE] = {};
        float weight[TILE] = {}, losses[TILE], misses[TILE];
        std::copy_n(labels + problem * rows + start, count, label);
        std::copy_n(weights + problem * rows + start, count, weight);
        for (index_t c = 0; c < classes; ++c) {
            const T* in = product + first + c * rows;
            float *logit = &tile[c * TILE], *sum = kept ? kept + first + c * rows : nullptr;
            if (sum) {
                SIMD for (index_t i = 0; i < count; ++i) logit[i] = sum[i] += load(in[i]);
            } else {
                SIMD for (index_t i = 0; i < count; ++i) logit[i] = load(in[i]);
            }
        }
        softmax_tile(tile.data(), bias + problem * classes, label, weight, classes, TILE, smoothing, losses, misses);
        for (index_t c = 0; c < classes; ++c) {
            SIMD for (index_t i = 0; i < count; ++i) store(product + first + c * rows + i, tile[c * TILE + i]);
        }
        std::copy_n(losses, count, outcomes + 2 * problem * rows + start);
        std::copy_n(misses, count, outcomes + (2 * problem + 1) * rows + start);
    }
}

template <typename T>
static void add_sums(index_t threads, const T* residual, const float* weights, const float* outcomes,
                     float* class_sums, double* totals, index_t problems, index_t classes, index_t rows) {
    PARALLEL for (index_t line = 0; line < problems * classes; ++line) {
        const index_t problem = line / classes;
        const float *weight = weights + problem * rows, *losses = outcomes + 2 * problem * rows;
        add_class_sums(residual + line * rows, weight, rows, class_sums + 2 * line);
        if (line % classes == 0) add_totals(losses, losses + rows, weight, rows, totals + 3 * problem);
    }
}

// `out` is in tiles of `tall` rows by `wide` columns; a plain matrix is one tile across, and one row tall.
template <typename In, typename Out>
static void standardize(index_t threads, const In* stored, const index_t* rows, const float* scale,
                        const float* offset, const index_t* chunk_of_row, const float* center, const float* factor,
                        Out* out, index_t count, index_t width, index_t padded, index_t tall, index_t wide) {
    const StoredMatrix matrix{stored, rows, scale, offset, chunk_of_row, center, factor, width, sizeof(In)};
    PARALLEL for (index_t i = 0; i < count; ++i)
        standardize_row<In>(matrix, i, out + (i - i % tall) * padded + i % tall * wide, padded, tall, wide);
}

KERNEL(adamw_update, float* weights, float* gradient, float* first, float* second, const index_t* number,
       index_t count, float rate, float keep, float log_beta1, float log_beta2, float epsilon) {
    constexpr index_t SPAN = 16384;
    const float first_rate = -expm1f(log_beta1), second_rate = -expm1f(log_beta2);
    const float step_size = rate / -expm1f(*number * log_beta1), correction = 1 / sqrtf(-expm1f(*number * log_beta2));
    PARALLEL for (index_t start = 0; start < count; start += SPAN) {
        const index_t stop = std::min(count, start + SPAN);
        SIMD for (index_t i = start; i < stop; ++i) {
            const float slope = gradient[i];
            const float mean = first[i] += first_rate * (slope - first[i]);
            const float square = second[i] += second_rate * (slope * slope - second[i]);
            weights[i] = weights[i] * keep - step_size * mean / (std::sqrt(square) * correction + epsilon);
            gradient[i] = 0;
        }
    }
}

#define THREADS threads,
#include "typed.h"
