// Products with features that are stored in tiles of 64 rows by 64 columns, for a CPU.
//
// A library repacks the features for every product, and with 100 classes or fewer that takes as long as the
// arithmetic. Here a tile is read in place, and serves the scores, the softmax and the gradient in one visit.
// A line is one class of one problem. Scratch arrays are in strips: (tiles, lines, 64).

#include <omp.h>

constexpr index_t AREA = TILE * TILE;
constexpr int VECTORS = LANES == 16 ? 4 : 2, GROUP = 6;  // sums that fit the registers
constexpr index_t MOST_TILES = 4;                        // of rows, between two sweeps over the weights

// out (L, 64) += left (L, 64) · tile (64, 64), while a share of the next tile is fetched.
template <int L>
static inline void multiply_group(const float* left, const float* tile, float* out, const char* next, index_t pace) {
    for (index_t part = 0; part < TILE; part += VECTORS * LANES) {
        real sums[L][VECTORS] = {};
        for (index_t first = 0; first < TILE; first += 4, next += 4 * pace) {
            UNROLL for (index_t ahead = first * GROUP; ahead < (first + 4) * GROUP; ahead += 16)
                __builtin_prefetch(left + L * TILE + ahead), __builtin_prefetch(out + ahead);
            UNROLL for (index_t k = first; k < first + 4; ++k) {
                __builtin_prefetch(next + (k - first) * pace, 0, 2);
                real values[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; ++v) values[v] = at(tile + k * TILE + part + v * LANES);
                UNROLL for (int l = 0; l < L; ++l)
                    UNROLL for (int v = 0; v < VECTORS; ++v) sums[l][v] += left[l * TILE + k] * values[v];
            }
        }
        UNROLL for (int l = 0; l < L; ++l)
            UNROLL for (int v = 0; v < VECTORS; ++v) at(out + l * TILE + part + v * LANES) += sums[l][v];
    }
}

static void multiply_tile(const float* left, const float* tile, float* out, index_t lines, const float* next) {
    static constexpr decltype(&multiply_group<1>) by_size[] = {
        multiply_group<1>, multiply_group<2>, multiply_group<3>, multiply_group<4>, multiply_group<5>, multiply_group<6>};
    const index_t groups = (lines + GROUP - 1) / GROUP, steps = AREA / (VECTORS * LANES);
    const index_t pace = (4 * AREA + groups * steps - 1) / (groups * steps);
    for (index_t group = 0, first = 0; group < groups; ++group) {
        const index_t size = (lines - first) / (groups - group);
        by_size[size - 1](left + first * TILE, tile, out + first * TILE, (const char*)next + group * steps * pace, pace);
        first += size;
    }
}

static void transpose_tile(const float* tile, float* out) {
    whole low;
    UNROLL for (int lane = 0; lane < LANES; ++lane) low[lane] = lane / 2 + lane % 2 * LANES;
    const whole high = low + LANES / 2;
    for (index_t i = 0; i < TILE; i += LANES)
        for (index_t j = 0; j < TILE; j += LANES) {
            real rows[LANES], zipped[LANES];
            UNROLL for (int k = 0; k < LANES; ++k) rows[k] = at(tile + (i + k) * TILE + j);
            UNROLL for (int stage = 1; stage < LANES; stage *= 2) {
                UNROLL for (int k = 0; k < LANES; ++k)
                    zipped[k] = __builtin_shuffle(rows[k / 2], rows[k / 2 + LANES / 2], k % 2 ? high : low);
                UNROLL for (int k = 0; k < LANES; ++k) rows[k] = zipped[k];
            }
            UNROLL for (int k = 0; k < LANES; ++k) at(out + (j + k) * TILE + i) = rows[k];
        }
}

// Almost half of the tiles are, where the features are coordinates in the span of the rows.
static inline bool is_blank(const float* tile) {
    for (index_t row = TILE - 1; row >= 0; --row) {
        real size = {};
        EACH_LANE(j, TILE) size += magnitude(at(tile + row * TILE + j));
        if (across(size) != 0) return false;
    }
    return true;
}

// Some consecutive rows of tiles of one matrix.
struct Band {
    const float* tiles;
    index_t down, along, lines;

    const float* tile(index_t row, index_t column) const { return tiles + (row * along + column) * AREA; }
    const float* after(index_t row, index_t column, const float* last) const {
        return row + 1 < down ? tile(row + 1, column) : column + 1 < along ? tile(0, column + 1) : last;
    }

    void score(const float* weights, float* scores) const {
        alignas(64) float turned[AREA];
        std::fill_n(scores, down * lines * TILE, 0.0f);
        for (index_t column = 0; column < along; ++column)
            for (index_t row = 0; row < down; ++row) {
                if (is_blank(tile(row, column))) continue;
                transpose_tile(tile(row, column), turned);
                multiply_tile(weights + column * lines * TILE, turned, scores + row * lines * TILE, lines,
                              after(row, column, tiles));
            }
    }

    // A single row of tiles is still in the cache, so the next band is fetched in its place.
    void gather(const float* residuals, float* sums) const {
        for (index_t column = 0; column < along; ++column)
            for (index_t row = 0; row < down; ++row) {
                if (is_blank(tile(row, column))) continue;
                multiply_tile(residuals + row * lines * TILE, tile(row, column), sums + column * lines * TILE, lines,
                              down == 1 ? tile(1, column) : after(row, column, tile(down, 0)));
            }
    }
};

// Between `count` lines of an array, `stride` apart, and strips that have `lines` lines.
static void to_strips(const float* array, index_t stride, index_t count, float* strips, index_t lines, index_t tiles) {
    for (index_t line = 0; line < count; ++line)
        for (index_t t = 0; t < tiles; ++t) std::memcpy(strips + (t * lines + line) * TILE, array + line * stride + t * TILE, 4 * TILE);
}

static void add_strips(const float* strips, index_t lines, index_t tiles, float* array, index_t stride, index_t count) {
    for (index_t line = 0; line < count; ++line)
        for (index_t t = 0; t < tiles; ++t)
            EACH_LANE(j, TILE) at(array + line * stride + t * TILE + j) += at(strips + (t * lines + line) * TILE + j);
}

// One thread's share of the rows of one matrix, with its scratch: layouts.py's `_scratch` gives the size.
struct Share {
    const float* tiles;
    index_t matrix, first, stop, along;
    float *weights, *sums, *scores, *classes;

    template <typename Visit>
    void each_band(index_t lines, Visit visit) const {
        const bool small = lines * along * TILE <= 1 << 16;  // the weights and their gradient stay in the cache
        const index_t most = small ? 1 : std::clamp<index_t>(1536 / lines, 2, MOST_TILES);
        for (index_t row = first; row < stop; row += most)
            visit(Band{tiles + row * along * AREA, std::min(most, stop - row), along, lines}, row * TILE);
    }
};

// Threads take a matrix each, or else share out the rows of one and `finish` in turn.
template <typename Work, typename Finish>
static void share_out(index_t threads, const float* tiles, float* scratch, index_t matrices, index_t down,
                      index_t along, index_t lines, Work work, Finish finish) {
    const index_t parts = matrices >= threads ? 1 : std::clamp<index_t>(down * along / 32, 1, threads);
    const index_t strips = lines * along * TILE, size = 2 * strips + lines * (MOST_TILES + 1) * TILE;
    _Pragma("omp parallel for ordered schedule(static, 1) num_threads(threads) if (threads > 1 && matrices * parts > 1)")
    for (index_t job = 0; job < matrices * parts; ++job) {
        float* own = scratch + omp_get_thread_num() * size;
        const index_t matrix = job / parts, part = job % parts;
        const Share share{tiles + matrix * down * along * AREA, matrix, part * down / parts, (part + 1) * down / parts,
                          along, own, own + strips, own + 2 * strips, own + size - lines * TILE};
        work(share);
        _Pragma("omp ordered") finish(share);
    }
}

// out (matrices, lines, rows) += weights (matrices, lines, width) · featuresᵀ
KERNEL(tiled_scores, const float* tiles, const float* weights, float* out, float* scratch, index_t matrices,
       index_t down, index_t along, index_t lines) {
    share_out(threads, tiles, scratch, matrices, down, along, lines, [&](const Share& my) {
        to_strips(weights + my.matrix * lines * along * TILE, along * TILE, lines, my.weights, lines, along);
        my.each_band(lines, [&](const Band& band, index_t row) {
            band.score(my.weights, my.scores);
            add_strips(my.scores, lines, band.down, out + my.matrix * lines * down * TILE + row, down * TILE, lines);
        });
    }, [](const Share&) {});
}

// out (matrices, lines, width) += factors (matrices, lines, rows) · features
KERNEL(tiled_sums, const float* tiles, const float* factors, float* out, float* scratch, index_t matrices,
       index_t down, index_t along, index_t lines) {
    share_out(threads, tiles, scratch, matrices, down, along, lines, [&](const Share& my) {
        std::fill_n(my.sums, lines * along * TILE, 0.0f);
        my.each_band(lines, [&](const Band& band, index_t row) {
            to_strips(factors + my.matrix * lines * down * TILE + row, down * TILE, lines, my.scores, lines, band.down);
            band.gather(my.scores, my.sums);
        });
    }, [&](const Share& my) {
        add_strips(my.sums, lines, along, out + my.matrix * lines * along * TILE, along * TILE, lines);
    });
}

// out (matrices, across, across, 64, 64) += featuresᵀ · diag(row_weights) · features, in its lower triangle of tiles
KERNEL(tiled_gram, const float* tiles, const float* row_weights, float* out, index_t matrices, index_t down, index_t along) {
    _Pragma("omp parallel for schedule(dynamic) num_threads(threads) if (threads > 1)")
    for (index_t job = 0; job < matrices * along; ++job) {
        const index_t matrix = job / along, j = along - 1 - job % along;
        const Band band{tiles + matrix * down * along * AREA, down, along, TILE};
        alignas(64) float turned[AREA];
        for (index_t row = 0; row < down; ++row) {
            transpose_tile(band.tile(row, j), turned);
            EACH_LANE(i, AREA) at(turned + i) *= at(row_weights + (matrix * down + row) * TILE + i % TILE);
            for (index_t k = 0; k <= j; ++k)
                multiply_tile(turned, band.tile(row, k), out + ((matrix * along + j) * along + k) * AREA, TILE,
                              k < j ? band.tile(row, k + 1) : band.tile(row + 1, 0));
        }
    }
}

// Both products with the softmax between them, for the problems that are `active`, or for all.
KERNEL(tiled_pass, const float* tiles, const float* weights, const float* bias, const index_t* labels,
       const float* row_weights, const index_t* active, float* gradient, float* class_sums, double* totals,
       float* scratch, index_t matrices, index_t down, index_t along, index_t columns, index_t classes,
       float smoothing) {
    const index_t width = along * TILE, rows = down * TILE;
    const auto problems_of = [&](const Share& my) {
        std::vector<index_t> problems;
        for (index_t problem = my.matrix * columns; problem < (my.matrix + 1) * columns; ++problem)
            if (!active || active[problem]) problems.push_back(problem);
        return problems;
    };
    // A line's row of `classes` holds its slopes and its curvatures by lane, and then its problem's totals.
    const auto totals_of = [&](const Share& my, index_t line) { return (double*)(my.classes + line * TILE + 2 * LANES); };
    share_out(threads, tiles, scratch, matrices, down, along, columns * classes, [&](const Share& my) {
        const std::vector<index_t> problems = problems_of(my);
        const index_t count = problems.size(), lines = count * classes;
        if (!count) return;
        for (index_t p = 0; p < count; ++p) {
            to_strips(weights + problems[p] * classes * width, width, classes, my.weights + p * classes * TILE, lines, along);
            std::fill_n(totals_of(my, p * classes), 3, 0.0);
        }
        for (index_t line = 0; line < lines; ++line) std::fill_n(my.classes + line * TILE, 2 * LANES, 0.0f);
        if (gradient) std::fill_n(my.sums, lines * width, 0.0f);
        my.each_band(lines, [&](const Band& band, index_t row) {
            band.score(my.weights, my.scores);
            for (index_t t = 0; t < band.down; ++t, row += TILE)
                for (index_t p = 0; p < count; ++p) {
                    float *logits = my.scores + (t * lines + p * classes) * TILE, losses[TILE], misses[TILE], inverse[TILE];
                    const float* weight = row_weights + problems[p] * rows + row;
                    softmax_tile(logits, bias + problems[p] * classes, labels + problems[p] * rows + row, weight, classes,
                                 smoothing, losses, misses);
                    add_totals(losses, misses, weight, TILE, totals_of(my, p * classes));
                    EACH_LANE(i, TILE) at(inverse + i) = 1 / (at(weight + i) + 1e-30f);
                    for (index_t c = 0; c < classes; ++c) {
                        float* sums = my.classes + (p * classes + c) * TILE;
                        real slope = at(sums), curve = at(sums + LANES);
                        EACH_LANE(i, TILE) {
                            const real value = at(logits + c * TILE + i), size = magnitude(value);
                            slope += value;
                            curve += size * (1 - size * at(inverse + i));
                        }
                        at(sums) = slope, at(sums + LANES) = curve;
                    }
                }
            if (gradient) band.gather(my.scores, my.sums);
        });
    }, [&](const Share& my) {
        const std::vector<index_t> problems = problems_of(my);
        const index_t count = problems.size();
        for (index_t p = 0; p < count; ++p) {
            const index_t line = p * classes, home = problems[p] * classes;
            if (gradient) add_strips(my.sums + line * TILE, count * classes, along, gradient + home * width, width, classes);
            for (index_t k = 0; k < 2 * classes; ++k)
                class_sums[2 * home + k] += across(at(my.classes + (line + k / 2) * TILE + k % 2 * LANES));
            for (index_t k = 0; k < 3; ++k) totals[3 * problems[p] + k] += totals_of(my, line)[k];
        }
    });
}
