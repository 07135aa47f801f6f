// A kernel for each number format of the passes that are templates, on CUDA and on a CPU alike.

#define LOGIT_KERNELS(NAME, T)                                                                                   \
    KERNEL(softmax_residual_##NAME, T* product, float* kept, const float* bias, const index_t* labels,           \
           const float* weights, float* outcomes, index_t problems, index_t classes, index_t rows,               \
           float smoothing) {                                                                                    \
        softmax_residual(THREADS product, kept, bias, labels, weights, outcomes, problems, classes, rows,        \
                         smoothing);                                                                             \
    }                                                                                                            \
    KERNEL(add_sums_##NAME, const T* residual, const float* weights, const float* outcomes, float* class_sums,   \
           double* totals, index_t problems, index_t classes, index_t rows) {                                    \
        add_sums(THREADS residual, weights, outcomes, class_sums, totals, problems, classes, rows);              \
    }
LOGIT_KERNELS(float32, float)
LOGIT_KERNELS(bfloat16, bfloat16)

#define STANDARDIZE_KERNEL(NAME, In, Out)                                                                        \
    KERNEL(standardize_##NAME, const In* stored, const index_t* rows, const float* scale, const float* offset,   \
           const index_t* chunk_of_row, const float* center, const float* factor, Out* out, index_t count,       \
           index_t width, index_t padded, index_t tall, index_t wide) {                                          \
        standardize(THREADS stored, rows, scale, offset, chunk_of_row, center, factor, out, count, width,        \
                    padded, tall, wide);                                                                         \
    }
STANDARDIZE_KERNEL(uint8_float32, unsigned char, float)
STANDARDIZE_KERNEL(uint8_bfloat16, unsigned char, bfloat16)
STANDARDIZE_KERNEL(float16_float32, float16, float)
STANDARDIZE_KERNEL(float16_bfloat16, float16, bfloat16)
STANDARDIZE_KERNEL(float32_float32, float, float)
STANDARDIZE_KERNEL(float32_bfloat16, float, bfloat16)
