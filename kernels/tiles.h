// Products with float32 features that lie in tiles of 64 rows by 64 columns, for a CPU.
//
// A library repacks the features for every product, and with 100 classes or fewer that takes as long as the
// arithmetic. Here a tile is read in place, and serves the scores, the softmax and the gradient in one visit.
// A line is one class of one problem. Scratch arrays are in strips: (tiles, lines, 64).

constexpr index_t AREA = TILE * TILE;
constexpr int VECTORS = LANES == 16 ? 4 : 2, GROUP = 6;  // sums that fit the registers
constexpr index_t MOST_TILES = 4;                        // of rows, between two sweeps over the weights

// Visits (first, size) for groups of `count` lines that are as even as can be, with `most` lines at most.
template <typename Visit>
static inline void each_group(index_t count, index_t most, Visit visit) {
    const index_t groups = (count + most - 1) / most;
    for (index_t group = 0, first = 0; group < groups; ++group) {
        const index_t size = (count - first) / (groups - group);
        visit(first, size);
        first += size;
    }
}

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
    const char* ahead = (const char*)next;
    each_group(lines, GROUP, [&](index_t first, index_t size) {
        by_size[size - 1](left + first * TILE, tile, out + first * TILE, ahead, pace);
        ahead += steps * pace;
    });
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

// Rows in a band. A single row of tiles stays in the cache, but more of them share a sweep over the weights.
static inline index_t band_rows(index_t lines, index_t along) {
    const bool small = lines * along * TILE <= 1 << 16;  // the weights and their gradient stay in the cache
    return TILE * (small ? 1 : std::clamp<index_t>(1536 / lines, 2, MOST_TILES));
}

// Multiplies a matrix that lies in float32 tiles. blocks.h says what a multiplier does.
struct TileMultiplier {
    const float* tiles;
    index_t along, lines;
    Band band = {};
    const float* weights = nullptr;

    index_t rows_at_once() const { return band_rows(lines, along); }
    void take_weights(float* strips) { weights = strips; }
    void move_to(index_t row, index_t count) { band = {tiles + row * along * TILE, count / TILE, along, lines}; }
    void score(float* scores) const { band.score(weights, scores); }
    void gather(float* residuals, float* sums) const { band.gather(residuals, sums); }
    void finish(float*) const {}
};

// out (L, 64) = left (L, depth) · panel (depth, 64), where the lines of `left` and of `out` are whole rows.
template <int L>
static inline void multiply_panel(const float* left, const float* panel, float* out, index_t depth, index_t width) {
    for (index_t part = 0; part < TILE; part += VECTORS * LANES) {
        real sums[L][VECTORS] = {};
        _Pragma("GCC unroll 2") for (index_t k = 0; k < depth; ++k) {
            real values[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; ++v) values[v] = at(panel + k * TILE + part + v * LANES);
            UNROLL for (int l = 0; l < L; ++l)
                UNROLL for (int v = 0; v < VECTORS; ++v) sums[l][v] += left[l * depth + k] * values[v];
        }
        UNROLL for (int l = 0; l < L; ++l)
            UNROLL for (int v = 0; v < VECTORS; ++v) at(out + l * width + part + v * LANES) = sums[l][v];
    }
}

// out (problems, classes, width) = left (problems, classes, depth) · its matrix's basis, for the active problems.
// A basis is in panels: (matrices, width / 64, depth, 64).
KERNEL(tiled_rotate, const float* left, const float* panels, const index_t* active, float* out, index_t matrices,
       index_t columns, index_t classes, index_t depth, index_t width) {
    static constexpr decltype(&multiply_panel<1>) by_size[] = {
        multiply_panel<1>, multiply_panel<2>, multiply_panel<3>, multiply_panel<4>, multiply_panel<5>, multiply_panel<6>};
    const index_t along = width / TILE;
    PARALLEL for (index_t job = 0; job < matrices * along; ++job) {
        const float* panel = panels + job * depth * TILE;
        const index_t first_problem = job / along * columns, stop_problem = first_problem + columns;
        for (index_t problem = first_problem; problem < stop_problem; ++problem) {
            const index_t first = problem * classes;
            while (problem < stop_problem && active[problem]) ++problem;  // neighbours are multiplied together
            each_group(problem * classes - first, GROUP, [&](index_t line, index_t size) {
                by_size[size - 1](left + (first + line) * depth, panel, out + (first + line) * width + job % along * TILE,
                                  depth, width);
            });
        }
    }
}
