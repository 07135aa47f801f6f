// The fused passes for CUDA. Each has a torch twin in twins.py, which states what it computes.
//
// Arrays are dense. Every index is 64-bit, and every kernel loops over the grid, so any size works. There are no
// atomics: the same input always gives the same bits. It is compiled after formats.h, and before descent.h and typed.h.

// A team is a block, whose size is a power of two. lanes.h gives the same words for a CPU.
#define MAX_TEAM 128
#define KERNEL(NAME, ...) extern "C" __global__ void NAME(__VA_ARGS__)
#define THREADS
#define UNROLL _Pragma("unroll")
#define EACH_TEAM(i, count) for (index_t i = blockIdx.x; i < (count); i += gridDim.x)
#define EACH_MEMBER(i, count) for (index_t i = threadIdx.x; i < (count); i += blockDim.x)
#define EACH_LANE EACH_MEMBER
#define EACH_GRID_LANE(i, count) \
    for (index_t i = (index_t)blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += (index_t)gridDim.x * blockDim.x)
#define LEADER (threadIdx.x == 0)
#define SHARED __shared__
#define SYNC __syncthreads()

typedef float real;
__device__ inline float& at(float* place) { return *place; }
__device__ inline float at(const float* place) { return *place; }
__device__ inline float spread(float value) { return value; }

// The whole team calls it, and may then read `out`, and all that the team wrote before.
template <typename T, int N>
__device__ void team_sums(const T (&own)[N], T* out) {
    SHARED T parts[N][MAX_TEAM + 1];
    UNROLL for (int k = 0; k < N; ++k) parts[k][threadIdx.x] = own[k];
    SYNC;
    EACH_MEMBER(k, N) {
        T sum = 0;
        for (unsigned member = 0; member < blockDim.x; ++member) sum += parts[k][member];
        out[k] = sum;
    }
    SYNC;
}

// A thread per row. Neighbouring threads read neighbouring addresses, since logits are class-major.
template <typename T>
__device__ void softmax_residual(T* product, float* kept, const float* bias, const index_t* labels,
                                 const float* weights, float* outcomes, index_t problems,
                                 index_t classes, index_t rows, float smoothing) {
    EACH_GRID_LANE(i, problems * rows) {
        const index_t problem = i / rows, row = i % rows, first = problem * classes * rows + row;
        const float* own_bias = bias + problem * classes;
        // A single logit is that of class 1, against a 0 for class 0, which gets the number −1 here.
        const bool single = classes == 1;
        const index_t label = labels[i] - single;
        float top = single ? 0 : -3.0e38f, others = single && label == 0, total = 0, target = 0;
        index_t best = -1;
        for (index_t c = 0; c < classes; ++c) {
            const index_t place = first + c * rows;
            float logit = load(product[place]);
            if (kept) kept[place] = logit += kept[place];
            logit += own_bias[c];
            const float ratio = expf(-fabsf(logit - top));
            others = logit > top ? others * ratio + (c != label) : others + ratio * (c != label);
            if (logit > top) top = logit, best = c;
            total += logit;
            if (c == label) target = logit;
        }
        // 1 − p is the others' share, which keeps its precision when the probe is all but certain.
        const float excess = others + (expf(target - top) - 1), weight = weights[i], inverse = weight / (1 + excess);
        outcomes[2 * problem * rows + row] =
            log1pf(excess) + (1 - smoothing) * (top - target) + smoothing * (top - total / classes);
        outcomes[(2 * problem + 1) * rows + row] = best != label;
        const float even = weight * smoothing / classes, mine = weight * smoothing - others * inverse;
        for (index_t c = 0; c < classes; ++c) {
            const index_t place = first + c * rows;
            const float logit = (kept ? kept[place] : load(product[place])) + own_bias[c];
            store(product + place, (c == label ? mine : expf(logit - top) * inverse) - even);
        }
    }
}

// A team for each class of a problem, and one for its totals.
template <typename T>
__device__ void add_sums(const T* residual, const float* weights, const float* outcomes, float* class_sums,
                         double* totals, index_t problems, index_t classes, index_t rows) {
    SHARED double out[3];
    EACH_TEAM(job, problems * (classes + 1)) {
        const index_t problem = job / (classes + 1), c = job % (classes + 1), line = problem * classes + c;
        const float *weight = weights + problem * rows, *losses = outcomes + 2 * problem * rows;
        float slope = 0, curve = 0;
        double sums[3] = {};
        if (c < classes) {
            EACH_MEMBER(i, rows) {
                const float value = load(residual[line * rows + i]);
                slope += value;
                curve += fabsf(value) - value * value / (weight[i] + 1e-30f);
            }
            sums[0] = slope, sums[1] = curve;
        } else {
            EACH_MEMBER(i, rows) {
                sums[0] += (double)weight[i] * losses[i];
                sums[1] += weight[i] * losses[rows + i];
                sums[2] += losses[i] > UNSURE ? weight[i] : 0.0f;
            }
        }
        team_sums(sums, out);
        EACH_MEMBER(k, 3) {
            if (c == classes) totals[3 * problem + k] += out[k];
            else if (k < 2) class_sums[2 * line + k] += out[k];
        }
    }
}

// A team per output row. `out` is in tiles of `tall` rows by `wide` columns.
template <typename In, typename Out>
__device__ void standardize(const In* stored, const index_t* rows, const float* scale, const float* offset,
                            const index_t* chunk_of_row, const float* center, const float* factor, Out* out,
                            index_t count, index_t width, index_t padded, index_t tall, index_t wide) {
    EACH_TEAM(i, count) {
        const index_t row = rows[i], chunk = scale ? chunk_of_row[row] * width : 0;
        for (index_t first = 0; first < padded; first += wide) {
            Out* to = out + (i - i % tall) * padded + first * tall + i % tall * wide;
            EACH_MEMBER(k, wide) {
                const index_t j = first + k;
                float value = 0;
                if (j < width) {
                    value = load(stored[row * width + j]);
                    if (scale) value = __fmul_rn(value, scale[chunk + j]) + offset[chunk + j];  // unfused, as the cache does
                    value = (value - center[j]) * factor[j];
                }
                store(to + k, value);
            }
        }
    }
}

KERNEL(adamw_update, float* weights, float* gradient, float* first, float* second, const index_t* number,
       index_t count, float rate, float keep, float log_beta1, float log_beta2, float epsilon) {
    const float first_rate = -expm1f(log_beta1), second_rate = -expm1f(log_beta2);
    const float step_size = rate / -expm1f(*number * log_beta1), correction = 1 / sqrtf(-expm1f(*number * log_beta2));
    EACH_GRID_LANE(i, count) {
        const float slope = gradient[i];
        const float mean = first[i] += first_rate * (slope - first[i]);
        const float square = second[i] += second_rate * (slope * slope - second[i]);
        weights[i] = weights[i] * keep - step_size * mean / (sqrtf(square) * correction + epsilon);
        gradient[i] = 0;
    }
}
