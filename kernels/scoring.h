// From probes' outputs on their test rows to predictions and scores, on a CPU. scoring.py states what it computes.

constexpr int TOP = 5;
constexpr float WORST_LOSS = 36.04365339f, LARGEST = 3.40282347e38f;
constexpr index_t SORT_FROM = 64 * LANES;  // positive rows; fewer are quicker to compare with every row
enum { ACCURACY, TOP5, BALANCED_ACCURACY, AUROC, AVERAGE_PRECISION, MACRO_F1, SECOND_F1, LOG_LOSS, MEASURES };

// One problem's arrays. A line of them has `rows` places.
struct Tested {
    const float* outputs;
    const index_t* labels;
    float *scores, *losses, *top_scores;
    index_t *predicted, *top_classes;
    bool* in_top5;
    index_t classes, rows;
    bool probabilistic;
};

// The last vector of a line is moved back to end with it, and some rows are then done twice.
template <typename Visit>
static inline void each_vector_of_rows(index_t rows, Visit visit) {
    for (index_t i = 0; i < rows; i += LANES) visit(std::max<index_t>(0, std::min(i, rows - LANES)), std::min<index_t>(LANES, rows));
}

static inline real load_rows(const float* from, index_t count) { return count == LANES ? at(from) : load_end(from, count); }
static inline void store_rows(float* to, real values, index_t count) {
    if (count == LANES) at(to) = values; else std::memcpy(to, &values, 4 * count);
}
static inline whole load_labels(const index_t* from, index_t count) {
    whole labels = {};
    for (index_t lane = 0; lane < count; ++lane) labels[lane] = (int)from[lane];
    return labels;
}
static inline real exp_or_zero(real x) { return x > -87.0f ? exp_of_negative(x, -87.0f) : real{}; }

static void predict_two(const Tested& t) {
    each_vector_of_rows(t.rows, [&](index_t i, index_t count) {
        real margin = load_rows(t.outputs + t.rows + i, count) - load_rows(t.outputs + i, count);
        margin = margin != margin ? real{} : margin > LARGEST ? spread(LARGEST) : margin < -LARGEST ? spread(-LARGEST) : margin;
        const real against = load_labels(t.labels + i, count) > 0 ? -margin : margin;
        const real loss = log_of_one_plus(exp_or_zero(-magnitude(margin))) + (against > 0 ? against : real{});
        store_rows(t.scores + i, margin, count);
        store_rows(t.losses + i, loss < WORST_LOSS ? loss : spread(WORST_LOSS), count);
        for (index_t lane = 0; lane < count; ++lane) t.predicted[i + lane] = margin[lane] > 0;
    });
}

static void predict_many(const Tested& t) {
    each_vector_of_rows(t.rows, [&](index_t i, index_t count) {
        const whole label = load_labels(t.labels + i, count);
        real tops[TOP], target = spread(-INFINITY), others = {};
        whole leaders[TOP] = {};
        UNROLL for (int k = 0; k < TOP; ++k) tops[k] = spread(NAN);  // which any output displaces
        for (int c = 0; c < t.classes; ++c) {
            const real output = load_rows(t.outputs + c * t.rows + i, count);
            target = label == c ? output : target;
            UNROLL for (int k = TOP - 1; k >= 0; --k) {  // each class that it beats moves down a place
                const int above = k ? k - 1 : 0;
                const real arriving = !k ? output : output <= tops[above] ? output : tops[above];
                const whole its_class = !k ? c + whole{} : output <= tops[above] ? c + whole{} : leaders[above];
                leaders[k] = output <= tops[k] ? leaders[k] : its_class;
                tops[k] = output <= tops[k] ? tops[k] : arriving;
            }
        }
        // The leader is left out of the sum, so that probabilities next to 1 keep their order.
        for (int c = 0; t.probabilistic && c < t.classes; ++c)
            others += leaders[0] == c ? real{} : exp_or_zero(load_rows(t.outputs + c * t.rows + i, count) - tops[0]);
        const real top = t.probabilistic ? tops[0] : real{}, excess = log_of_one_plus(others);
        for (int c = 0; c < t.classes; ++c)
            store_rows(t.scores + c * t.rows + i, load_rows(t.outputs + c * t.rows + i, count) - top - excess, count);
        const real loss = -(target - top - excess);
        store_rows(t.losses + i, loss < WORST_LOSS ? loss : spread(WORST_LOSS), count);
        for (index_t lane = 0; lane < count; ++lane) t.predicted[i + lane] = leaders[0][lane];
        if (t.classes <= TOP) return;
        whole found = {};
        UNROLL for (int k = 0; k < TOP; ++k) {
            found |= leaders[k] == label;
            store_rows(t.top_scores + k * t.rows + i, tops[k] - top - excess, count);
            for (index_t lane = 0; lane < count; ++lane) t.top_classes[k * t.rows + i + lane] = leaders[k][lane];
        }
        found &= target > -INFINITY;
        for (index_t lane = 0; lane < count; ++lane) t.in_top5[i + lane] = found[lane];
    });
}

template <int COMPARISON>
static inline void add_one_where(whole& counts, real a, real b) {
#ifdef __AVX512F__
    counts = (whole)_mm512_mask_sub_epi32((__m512i)counts, _mm512_cmp_ps_mask(a, b, COMPARISON), (__m512i)counts, _mm512_set1_epi32(-1));
#else
    counts -= (whole)_mm256_cmp_ps(a, b, COMPARISON);
#endif
}

static inline int across(whole counts) {
    int sum = 0;
    _Pragma("omp simd reduction(+ : sum)") for (int lane = 0; lane < LANES; ++lane) sum += counts[lane];
    return sum;
}

// For each of some values, how many rows lie under it, and how many not above it.
struct Ranks {
    std::vector<int> under, not_above;

    // From SORT_FROM on, the values must be sorted.
    void count(const std::vector<float>& values, const float* line, index_t rows) {
        under.assign(values.size() + 4, 0);
        not_above.assign(values.size() + 4, 0);
        if ((index_t)values.size() < SORT_FROM) return compare(values, line, rows);
        for (index_t i = 0; i < rows; ++i) {  // a row counts for all the values from its place on
            const auto from = std::lower_bound(values.begin(), values.end(), line[i]);
            const bool tied = from != values.end() && *from == line[i];
            ++not_above[from - values.begin()];
            ++under[(tied ? std::upper_bound(from, values.end(), line[i]) : from) - values.begin()];
        }
        std::partial_sum(under.begin(), under.end(), under.begin());
        std::partial_sum(not_above.begin(), not_above.end(), not_above.begin());
    }

    void compare(const std::vector<float>& values, const float* line, index_t rows) {
        const index_t size = values.size(), whole_rows = rows / LANES * LANES;
        real end = spread(NAN);  // which no comparison counts
        std::memcpy(&end, line + whole_rows, 4 * (rows - whole_rows));
        for (index_t first = 0; first < size; first += 4) {
            real at_value[4];
            whole fewer[4] = {}, no_more[4] = {};
            UNROLL for (int k = 0; k < 4; ++k) at_value[k] = spread(values[std::min(first + k, size - 1)]);
            for (index_t i = 0; i <= whole_rows; i += LANES) {
                const real others = i < whole_rows ? at(line + i) : end;
                UNROLL for (int k = 0; k < 4; ++k) {
                    add_one_where<_CMP_LT_OQ>(fewer[k], others, at_value[k]);
                    add_one_where<_CMP_LE_OQ>(no_more[k], others, at_value[k]);
                }
            }
            UNROLL for (int k = 0; k < 4; ++k) {
                under[first + k] = across(fewer[k]);
                not_above[first + k] = across(no_more[k]);
            }
        }
    }
};

// Sets the AUROC and the average precision, as means over the classes that have both kinds of row.
static void measure_ranking(const Tested& t, const std::vector<index_t>& n_true, index_t n_known, double* measures) {
    std::vector<index_t> starts(t.classes + 1), by_class(n_known);
    std::partial_sum(n_true.begin(), n_true.end(), starts.begin() + 1);
    std::vector<index_t> next = starts;
    for (index_t i = 0; i < t.rows; ++i)
        if (t.labels[i] >= 0) by_class[next[t.labels[i]]++] = i;
    std::vector<float> positives, known;
    Ranks among_all, among_positives;
    double beaten = 0, precision = 0, n_defined = 0;
    for (index_t c = t.classes == 2; c < t.classes; ++c) {
        if (!n_true[c] || n_true[c] == n_known) continue;
        const float* line = t.scores + (t.classes == 2 ? 0 : c * t.rows);
        positives.clear();
        for (index_t k = starts[c]; k < starts[c + 1]; ++k) positives.push_back(line[by_class[k]]);
        if (n_true[c] >= SORT_FROM) std::sort(positives.begin(), positives.end());
        if (n_known < t.rows) {
            known.clear();
            for (const index_t row : by_class) known.push_back(line[row]);
            line = known.data();
        }
        among_all.count(positives, line, n_known);
        among_positives.count(positives, positives.data(), n_true[c]);
        double twice_beaten = 0, precisions = 0;
        for (index_t k = 0; k < n_true[c]; ++k) {
            twice_beaten += among_all.under[k] - among_positives.under[k];
            twice_beaten += among_all.not_above[k] - among_positives.not_above[k];
            precisions += (double)(n_true[c] - among_positives.under[k]) / (n_known - among_all.under[k]);
        }
        beaten += twice_beaten / 2 / (n_known - n_true[c]) / n_true[c];
        precision += precisions / n_true[c];
        ++n_defined;
    }
    measures[AUROC] = beaten / n_defined;
    measures[AVERAGE_PRECISION] = precision / n_defined;
}

// A measure that is not defined comes out as 0 / 0.
static void measure(const Tested& t, double* measures) {
    std::vector<index_t> n_true(t.classes), n_predicted(t.classes), n_right(t.classes);
    double n_known = 0, hits = 0, top_hits = 0, loss = 0;
    for (index_t i = 0; i < t.rows; ++i) {
        if (t.labels[i] < 0) continue;
        ++n_known, ++n_true[t.labels[i]], ++n_predicted[t.predicted[i]];
        n_right[t.labels[i]] += t.predicted[i] == t.labels[i];
        top_hits += t.classes > TOP && t.in_top5[i];
        loss += t.losses[i];
    }
    double recall = 0, n_present = 0, f1 = 0, n_mentioned = 0;
    for (index_t c = 0; c < t.classes; ++c) {
        hits += n_right[c];
        if (n_true[c]) recall += (double)n_right[c] / n_true[c], ++n_present;
        if (n_true[c] + n_predicted[c]) f1 += 2.0 * n_right[c] / (n_true[c] + n_predicted[c]), ++n_mentioned;
    }
    measures[ACCURACY] = hits / n_known;
    measures[TOP5] = t.classes > TOP ? top_hits / n_known : NAN;
    measures[BALANCED_ACCURACY] = recall / n_present;
    measures[MACRO_F1] = f1 / n_mentioned;
    measures[SECOND_F1] = 2.0 * n_right[1] / (n_true[1] + n_predicted[1]);
    measures[LOG_LOSS] = t.probabilistic ? loss / n_known : NAN;
    measure_ranking(t, n_true, n_known, measures);
}

KERNEL(tiled_score_classes, const float* outputs, const index_t* labels, index_t* predicted, float* scores, float* losses,
       bool* in_top5, index_t* top_classes, float* top_scores, double* measures, index_t problems, index_t classes,
       index_t rows, index_t probabilistic) {
    PARALLEL for (index_t p = 0; p < problems; ++p) {
        const index_t first = p * rows, first_top = classes > TOP ? first : 0;
        const Tested tested{outputs + first * classes, labels + first, scores + first * (classes > 2 ? classes : 1),
                            losses + first, top_scores + TOP * first_top, predicted + first, top_classes + TOP * first_top,
                            in_top5 + first_top, classes, rows, probabilistic != 0};
        (classes > 2 ? predict_many : predict_two)(tested);
        measure(tested, measures + p * MEASURES);
    }
}
