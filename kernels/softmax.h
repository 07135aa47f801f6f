// The softmax of a tile of rows on a CPU, whose logits stay in the processor's cache.

constexpr index_t TILE = 64;

// The first `count` rows of logits (classes, TILE), less their bias, become weighted residuals. Each row's loss
// and miss are written out.
static void softmax_tile(float* logits, const float* bias, const index_t* labels, const float* weights,
                         index_t classes, index_t count, float smoothing, float* losses, float* misses) {
    for (index_t i = 0; i < count; i += LANES) {
        whole own;
        for (int lane = 0; lane < LANES; ++lane) own[lane] = (int)labels[i + lane];
        const real weight = at(weights + i), zero = {}, one = spread(1);
        float* column = logits + i;
        if (classes == 1) {  // the logit of class 1 against class 0
            const real logit = at(column) + bias[0], margin = own != 0 ? logit : -logit;
            const real ratio = exp_of_negative(-magnitude(logit)), doubt = (margin > 0 ? ratio : one) / (1 + ratio);
            at(losses + i) = log_of_one_plus(ratio) - (margin < 0 ? margin : zero);
            at(misses + i) = (logit > 0) == (own != 0) ? zero : one;
            at(column) = weight * (own != 0 ? -doubt : doubt);
            continue;
        }
        real top = spread(-3.0e38f), total = {}, target = {}, others = {};
        whole best = {};
        for (int c = 0; c < classes; ++c) {
            const real logit = at(column + c * TILE) += bias[c];
            best = logit > top ? c + whole{} : best;
            top = logit > top ? logit : top;
            total += logit;
            target = own == c ? logit : target;
        }
        for (int c = 0; c < classes; ++c) {
            const real ratio = at(column + c * TILE) = exp_of_negative(at(column + c * TILE) - top);
            others += own == c ? zero : ratio;
        }
        // 1 − p is the others' share, which keeps its precision when the probe is all but certain.
        const real excess = others + (exp_of_negative(target - top) - 1), inverse = weight / (1 + excess);
        at(losses + i) = log_of_one_plus(excess) + (1 - smoothing) * (top - target) + smoothing * (top - total / (float)classes);
        at(misses + i) = best == own ? zero : one;
        const real even = weight * (smoothing / classes), mine = weight * smoothing - others * inverse;
        for (int c = 0; c < classes; ++c) at(column + c * TILE) = (own == c ? mine : at(column + c * TILE) * inverse) - even;
    }
}

// Adds a line of residuals to a class's slope and curvature.
template <typename T>
static inline void add_class_sums(const T* residuals, const float* weights, index_t rows, float* sums) {
    float slope = 0, curve = 0;
    _Pragma("omp simd reduction(+ : slope, curve)") for (index_t i = 0; i < rows; ++i) {
        const float value = load(residuals[i]), size = fabs(value);
        slope += value;
        curve += size - size * size / (weights[i] + 1e-30f);
    }
    sums[0] += slope;
    sums[1] += curve;
}

static inline void add_totals(const float* losses, const float* misses, const float* weights, index_t rows,
                              double* totals) {
    double loss = 0, missed = 0, unsure = 0;
    _Pragma("omp simd reduction(+ : loss, missed, unsure)") for (index_t i = 0; i < rows; ++i) {
        loss += (double)weights[i] * losses[i];
        missed += weights[i] * misses[i];
        unsure += losses[i] > UNSURE ? weights[i] : 0.0f;
    }
    totals[0] += loss;
    totals[1] += missed;
    totals[2] += unsure;
}
