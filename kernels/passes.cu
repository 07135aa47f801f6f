// The fused passes. Each has a torch twin in twins.py, which states what it computes.
//
// Arrays are dense. Every index is 64-bit, and every kernel loops over the grid, so any size works.
// There are no atomics: the same input always gives the same bits. It is compiled after formats.h.

#define MAX_BLOCK 256
#define GRID_LOOP(i, count) \
    for (index_t i = (index_t)blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += (index_t)gridDim.x * blockDim.x)

// A thread per row. Neighbouring threads read neighbouring addresses, since logits are class-major.
template <typename T>
__device__ void softmax_residual(const T* product, float* kept, const float* bias, const index_t* labels,
                                 float* loss, T* residual, index_t problems, index_t classes, index_t rows,
                                 float smoothing) {
    GRID_LOOP(i, problems * rows) {
        const index_t problem = i / rows, first = problem * classes * rows + i % rows, label = labels[i];
        const float* own_bias = bias + problem * classes;
        float top = -3.0e38f, normalizer = 0, total = 0, target = 0;
        for (index_t c = 0; c < classes; ++c) {
            const index_t at = first + c * rows;
            float logit = load(product[at]);
            if (kept) kept[at] = logit += kept[at];
            logit += own_bias[c];
            const float ratio = expf(-fabsf(logit - top));
            normalizer = logit > top ? normalizer * ratio + 1 : normalizer + ratio;
            top = fmaxf(top, logit);
            total += logit;
            if (c == label) target = logit;
        }
        loss[i] = logf(normalizer) + (1 - smoothing) * (top - target) + smoothing * (top - total / classes);
        const float inverse = 1 / normalizer, spread = smoothing / classes;
        for (index_t c = 0; c < classes; ++c) {
            const index_t at = first + c * rows;
            const float logit = (kept ? kept[at] : load(product[at])) + own_bias[c];
            store(residual + at, expf(logit - top) * inverse - spread - (c == label ? 1 - smoothing : 0.0f));
        }
    }
}

// A block per (problem, class). The block size is a power of two.
template <typename T>
__device__ void class_sums(const T* residual, float* gradient, float* curvature, index_t lines, index_t rows) {
    __shared__ float sums[MAX_BLOCK], curves[MAX_BLOCK];
    const unsigned me = threadIdx.x;
    for (index_t line = blockIdx.x; line < lines; line += gridDim.x) {
        float sum = 0, curve = 0;
        for (index_t row = me; row < rows; row += blockDim.x) {
            const float value = load(residual[line * rows + row]);
            sum += value;
            curve += fabsf(value) - value * value;
        }
        sums[me] = sum;
        curves[me] = curve;
        __syncthreads();
        for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
            if (me < half) {
                sums[me] += sums[me + half];
                curves[me] += curves[me + half];
            }
            __syncthreads();
        }
        if (me == 0) {
            gradient[line] = sums[0];
            curvature[line] = curves[0];
        }
    }
}

// A block per output row.
template <typename In, typename Out>
__device__ void standardize(const In* stored, const index_t* rows, const float* scale, const float* offset,
                            const index_t* chunk_of_row, const float* center, const float* factor, Out* out,
                            index_t count, index_t width) {
    for (index_t i = blockIdx.x; i < count; i += gridDim.x) {
        const index_t row = rows[i], chunk = scale ? chunk_of_row[row] * width : 0;
        for (index_t j = threadIdx.x; j < width; j += blockDim.x) {
            float value = load(stored[row * width + j]);
            if (scale) value = __fmul_rn(value, scale[chunk + j]) + offset[chunk + j];  // unfused, as the cache does
            store(out + i * width + j, (value - center[j]) * factor[j]);
        }
    }
}

#define LOGIT_KERNELS(NAME, T)                                                                              \
    extern "C" __global__ void softmax_residual_##NAME(                                                     \
        const T* product, float* kept, const float* bias, const index_t* labels, float* loss, T* residual,  \
        index_t problems, index_t classes, index_t rows, float smoothing) {                                 \
        softmax_residual(product, kept, bias, labels, loss, residual, problems, classes, rows, smoothing);  \
    }                                                                                                       \
    extern "C" __global__ void class_sums_##NAME(const T* residual, float* gradient, float* curvature,      \
                                                 index_t lines, index_t rows) {                             \
        class_sums(residual, gradient, curvature, lines, rows);                                             \
    }
LOGIT_KERNELS(float32, float)
LOGIT_KERNELS(bfloat16, bfloat16)

#define STANDARDIZE_KERNEL(NAME, In, Out)                                                                   \
    extern "C" __global__ void standardize_##NAME(                                                          \
        const In* stored, const index_t* rows, const float* scale, const float* offset,                     \
        const index_t* chunk_of_row, const float* center, const float* factor, Out* out, index_t count,     \
        index_t width) {                                                                                    \
        standardize(stored, rows, scale, offset, chunk_of_row, center, factor, out, count, width);          \
    }
STANDARDIZE_KERNEL(uint8_float32, unsigned char, float)
STANDARDIZE_KERNEL(uint8_bfloat16, unsigned char, bfloat16)
STANDARDIZE_KERNEL(float16_float32, float16, float)
STANDARDIZE_KERNEL(float16_bfloat16, float16, bfloat16)
STANDARDIZE_KERNEL(float32_float32, float, float)
STANDARDIZE_KERNEL(float32_bfloat16, float, bfloat16)

extern "C" __global__ void adamw_update(float* weights, const float* gradient, float* first, float* second,
                                        index_t count, float gradient_scale, float keep, float first_rate,
                                        float second_rate, float step_size, float root_correction,
                                        float epsilon) {
    GRID_LOOP(i, count) {
        const float slope = gradient[i] * gradient_scale;
        const float mean = first[i] += first_rate * (slope - first[i]);
        const float square = second[i] += second_rate * (slope * slope - second[i]);
        weights[i] = weights[i] * keep - step_size * mean / (sqrtf(square) / root_correction + epsilon);
    }
}
