// Products with features that stay where they were read to, in the cache's own number format, for a CPU.
//
// With few lines a pass is bound by memory, so float16 rows are multiplied as they are. A few rows go through
// both products while they are in the processor's cache, and the next few are fetched meanwhile. The scale of
// each column is folded into the weights. Its centre is subtracted, since a large mean would swamp the sums.

constexpr index_t FEW_LINES = 12;               // above it, rows are first brought into float32 tiles
constexpr int FEW_SUMS = LANES == 16 ? 24 : 12;  // that fit the registers

// Some rows of one matrix. layouts.py's `StoredBlock` writes these fields, in this order.
struct StoredMatrix {
    const void* values;  // (stored rows, width)
    const index_t* rows;
    const float *scale, *offset;  // null unless the values are codes; see `Quantization` in twins.py
    const index_t* chunk_of_row;
    const float *center, *factor;
    index_t width, item_bytes;

    template <typename T>
    const T* row(index_t i) const { return (const T*)values + rows[i] * width; }
};

static inline real load_lanes(const float* from) { return at(from); }
static inline real load_lanes(const float16* from) {
#ifdef __AVX512F__
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from));
#else
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
#endif
}

// The end of a row, which has fewer values than there are lanes. The other lanes are 0.
template <typename T>
static inline real load_end(const T* from, index_t count) {
    T values[LANES] = {};
    std::memcpy(values, from, count * sizeof(T));
    return load_lanes(values);
}

// Writes row `i`, standardised and padded with zeros, in runs of `wide` columns that lie `tall` runs apart.
template <typename In, typename Out>
static inline void standardize_row(const StoredMatrix& matrix, index_t i, Out* out, index_t padded, index_t tall,
                                   index_t wide) {
    const In* from = matrix.row<In>(i);
    const float *center = matrix.center, *factor = matrix.factor;
    const index_t width = matrix.width;
    for (index_t first = 0; first < padded; first += wide) {
        Out* to = out + first * tall - first;
        const index_t stop = std::clamp(width, first, first + wide);
        index_t j = first;
        if constexpr (sizeof(In) == 1) {  // a code and a scale have 8 significant bits each, so their product is exact
            const index_t chunk = matrix.chunk_of_row[matrix.rows[i]] * width;
            const float *scale = matrix.scale + chunk, *offset = matrix.offset + chunk;
            SIMD for (j = first; j < stop; ++j) store(to + j, (load(from[j]) * scale[j] + offset[j] - center[j]) * factor[j]);
        } else {
            if constexpr (sizeof(Out) == 4)
                for (; j + LANES <= stop; j += LANES) at(to + j) = (load_lanes(from + j) - at(center + j)) * at(factor + j);
            for (; j < stop; ++j) store(to + j, (load(from[j]) - center[j]) * factor[j]);
        }
        for (j = stop; j < first + wide; ++j) store(to + j, 0);
    }
}

// Standardises `count` rows from `row` on into float32 tiles.
static void fill_tiles(const StoredMatrix& matrix, index_t row, index_t count, index_t along, float* tiles) {
    for (index_t i = 0; i < count; ++i) {
        float* out = tiles + i / TILE * along * AREA + i % TILE * TILE;
        if (i + 2 < count) {  // the processor would find the start of each row late
            const char* ahead = (const char*)matrix.values + matrix.rows[row + i + 2] * matrix.width * matrix.item_bytes;
            UNROLL for (int line = 0; line < 8; ++line) __builtin_prefetch(ahead + 64 * line);
        }
        if (matrix.item_bytes == 1) standardize_row<unsigned char>(matrix, row + i, out, along * TILE, TILE, TILE);
        if (matrix.item_bytes == 2) standardize_row<float16>(matrix, row + i, out, along * TILE, TILE, TILE);
        if (matrix.item_bytes == 4) standardize_row<float>(matrix, row + i, out, along * TILE, TILE, TILE);
    }
}

// Multiplies stored rows by many lines, a band of float32 tiles at a time.
struct BandMultiplier : TileMultiplier {
    const StoredMatrix& matrix;
    float* room;

    BandMultiplier(const StoredMatrix& matrix, index_t along, index_t lines, float* room)
        : TileMultiplier{room, along, lines}, matrix(matrix), room(room) {}
    void move_to(index_t row, index_t count) {
        fill_tiles(matrix, row, count, along, room);
        TileMultiplier::move_to(0, count);
    }
};

// Asks memory for rows one after the other, which it serves faster than several rows side by side.
template <typename T>
struct Fetcher {
    const StoredMatrix& matrix;
    index_t row, n_rows;
    const T *next, *end;

    Fetcher(const StoredMatrix& matrix, index_t row, index_t n_rows) : matrix(matrix), row(row), n_rows(n_rows) { begin_row(); }
    void begin_row() {
        next = matrix.row<T>(std::min(row++, n_rows - 1));
        end = next + matrix.width;
    }
    template <int VALUES>
    inline __attribute__((always_inline)) void fetch() {
        UNROLL for (size_t byte = 0; byte < VALUES * sizeof(T); byte += 64) __builtin_prefetch((const char*)next + byte);
        next += VALUES;
        if (__builtin_expect(next >= end, false)) begin_row();
    }
};

// A band of stored rows, which is multiplied by L lines a group of R rows at a time.
template <typename T>
struct RowBand {
    const StoredMatrix& matrix;
    index_t row, count, n_rows, lines;

    // Visits (place in a strip, centred values of each row) for each vector of columns of the rows from `i` on.
    // Meanwhile it fetches as many as FETCHED later rows: each of two products, one `half` of the next band.
    template <int R, int FETCHED = R / 2, typename Visit>
    inline __attribute__((always_inline)) void each_vector(index_t i, index_t half, Visit visit) const {
        const T *rows[R];
        UNROLL for (int r = 0; r < R; ++r) rows[r] = matrix.row<T>(row + i + r);
        Fetcher<T> later(matrix, row + count + (half * count + i) / 2, n_rows);
        const float* center = matrix.center;
        const index_t width = matrix.width, stride = lines;
        real values[R];
        index_t first = 0;
        for (; first + TILE <= width; first += TILE) {
            UNROLL for (index_t j = 0; j < TILE; j += LANES) {
                later.template fetch<FETCHED * LANES>();
                const real middle = at(center + first + j);
                UNROLL for (int r = 0; r < R; ++r) values[r] = load_lanes(rows[r] + first + j) - middle;
                visit(first * stride + j, values);
            }
        }
        for (index_t j = first; j < width; j += LANES) {
            UNROLL for (int r = 0; r < R; ++r)
                values[r] = j + LANES <= width ? load_lanes(rows[r] + j) - at(center + j)
                                               : load_end(rows[r] + j, width - j) - load_end(center + j, width - j);
            visit(first * stride + j - first, values);
        }
    }

    template <int L, int R = 8 * L <= FEW_SUMS ? 8 : 4>
    static void score(const RowBand& band, const float* weights, float* scores) {
        for (index_t i = 0; i < band.count; i += R) {
            real sums[L][R] = {};
            band.each_vector<R>(i, 0, [&](index_t place, const real* values) __attribute__((always_inline)) {
                UNROLL for (int l = 0; l < L; ++l) {
                    const real weight = at(weights + place + l * TILE);
                    UNROLL for (int r = 0; r < R; ++r) sums[l][r] += weight * values[r];
                }
            });
            UNROLL for (int l = 0; l < L; ++l)
                UNROLL for (int r = 0; r < R; ++r) scores[l * TILE + i + r] = across(sums[l][r]);
        }
    }

    template <int L, int R = 8 * L <= FEW_SUMS ? 8 : 4>
    static void gather(const RowBand& band, const float* residuals, float* sums) {
        for (index_t i = 0; i < band.count; i += R) {
            real factors[L][R];
            UNROLL for (int l = 0; l < L; ++l)
                UNROLL for (int r = 0; r < R; ++r) factors[l][r] = spread(residuals[l * TILE + i + r]);
            band.each_vector<R>(i, 1, [&](index_t place, const real* values) __attribute__((always_inline)) {
                UNROLL for (int l = 0; l < L; ++l) {
                    real sum = at(sums + place + l * TILE);
                    UNROLL for (int r = 0; r < R; ++r) sum += factors[l][r] * values[r];
                    at(sums + place + l * TILE) = sum;
                }
            });
        }
    }
};

// Multiplies stored rows by few lines, with no copy of them.
template <typename T>
struct RowMultiplier {
    using Rows = RowBand<T>;
    const StoredMatrix& matrix;
    index_t n_rows, along, lines;
    index_t row = 0, count = 0;
    const float* weights = nullptr;

    // These rows and the next should stay in the second-level cache.
    index_t rows_at_once() const {
        const index_t row_bytes = matrix.width * sizeof(T);
        return row_bytes <= 1024 ? TILE : row_bytes <= 2048 ? TILE / 2 : TILE / 4;
    }
    void take_weights(float* strips) {
        finish(strips);
        weights = strips;
    }
    void move_to(index_t first, index_t size) { row = first, count = size; }

    void score(float* scores) const {
        static constexpr decltype(&Rows::template score<1>) by_size[] = {
            Rows::template score<1>, Rows::template score<2>, Rows::template score<3>,
            Rows::template score<4>, Rows::template score<5>, Rows::template score<6>};
        each_group(lines, FEW_SUMS / 4, [&](index_t line, index_t size) {
            by_size[size - 1]({matrix, row, count, n_rows, lines}, weights + line * TILE, scores + line * TILE);
        });
    }
    void gather(float* residuals, float* sums) const {
        static constexpr decltype(&Rows::template gather<1>) by_size[] = {
            Rows::template gather<1>, Rows::template gather<2>, Rows::template gather<3>,
            Rows::template gather<4>, Rows::template gather<5>, Rows::template gather<6>};
        each_group(lines, FEW_SUMS / 4, [&](index_t line, index_t size) {
            by_size[size - 1]({matrix, row, count, n_rows, lines}, residuals + line * TILE, sums + line * TILE);
        });
    }
    void finish(float* strips) const {
        for (index_t strip = 0; strip < along * lines; ++strip)
            EACH_LANE(j, TILE) at(strips + strip * TILE + j) *= at(matrix.factor + strip / lines * TILE + j);
    }
};

// Adds R rows of one vector of columns to their sums and sums of squares. They are summed about their own mean.
template <int R>
static inline void add_moments(const real* values, double* totals, double* squares) {
    real mean = {}, spread_out = {};
    UNROLL for (int r = 0; r < R; ++r) mean += values[r];
    mean /= (float)R;
    UNROLL for (int r = 0; r < R; ++r) spread_out += (values[r] - mean) * (values[r] - mean);
    SIMD for (int lane = 0; lane < LANES; ++lane) {
        const double middle = mean[lane];
        totals[lane] += R * middle;
        squares[lane] += spread_out[lane] + R * middle * middle;
    }
}

template <typename T>
static void add_all_moments(const StoredMatrix& matrix, index_t count, double* totals, double* squares) {
    constexpr int R = 8;
    for (index_t row = 0; row + R <= count; row += R)
        RowBand<T>{matrix, row, R, count, 1}.template each_vector<R, R>(0, 0, [&](index_t j, const real* values)
            __attribute__((always_inline)) { add_moments<R>(values, totals + j, squares + j); });
    for (index_t row = count / R * R; row < count; ++row)
        RowBand<T>{matrix, row, 1, count, 1}.template each_vector<1, 1>(0, 0, [&](index_t j, const real* values)
            __attribute__((always_inline)) { add_moments<1>(values, totals + j, squares + j); });
}

// out (matrices, 2, padded width) += each column's sum and sum of squares over `count` centred rows, not of codes
KERNEL(tiled_moments, const StoredMatrix* block, double* out, index_t matrices, index_t count, index_t along) {
    PARALLEL for (index_t m = 0; m < matrices; ++m) {
        double* totals = out + 2 * m * along * TILE;
        (block[m].item_bytes == 2 ? add_all_moments<float16> : add_all_moments<float>)(block[m], count, totals, totals + along * TILE);
    }
}
