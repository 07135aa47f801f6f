// Products with features that stay where they were read to, in the cache's own number format, for a CPU.
//
// With few lines a pass is bound by memory, so float16 rows are multiplied as they are. A few rows go through
// both products while they are in the processor's cache, and the next few are fetched meanwhile. The scale of
// each column is folded into the weights. Its centre is subtracted, since a large mean would swamp the sums.

constexpr index_t FEW_LINES = 12;                 // above it, rows are first brought into float32 tiles
constexpr int ROWS_TOGETHER = 4;                  // that share each load of the weights
constexpr int FEW_GROUP = LANES == 16 ? 6 : 3;    // lines whose sums fit the registers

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

// The same for any number format, into float32 tiles that are `tall` rows high. Rows end at `stop`.
static inline void standardize_any(const StoredMatrix& matrix, index_t i, index_t stop, float* out, index_t padded,
                                   index_t tall) {
    if (i + 2 < stop) {  // the processor would find the start of each row late
        const char* ahead = (const char*)matrix.values + matrix.rows[i + 2] * matrix.width * matrix.item_bytes;
        UNROLL for (int line = 0; line < 8; ++line) __builtin_prefetch(ahead + 64 * line);
    }
    if (matrix.item_bytes == 1) standardize_row<unsigned char>(matrix, i, out, padded, tall, TILE);
    if (matrix.item_bytes == 2) standardize_row<float16>(matrix, i, out, padded, tall, TILE);
    if (matrix.item_bytes == 4) standardize_row<float>(matrix, i, out, padded, tall, TILE);
}

// Standardises `count` rows from `row` on into float32 tiles.
static void fill_tiles(const StoredMatrix& matrix, index_t row, index_t count, index_t along, float* tiles) {
    for (index_t i = 0; i < count; ++i)
        standardize_any(matrix, row + i, row + count, tiles + i / TILE * along * AREA + i % TILE * TILE, along * TILE, TILE);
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

// Rows that are multiplied together, and two later ones that are fetched meanwhile.
template <typename T>
struct RowGroup {
    const T *rows[ROWS_TOGETHER], *later[2];
    const float* center;
    index_t width, lines;

    // Visits (place in a strip, centred values of each row) for each vector of columns.
    template <typename Visit>
    inline __attribute__((always_inline)) void each_vector(Visit visit) const {
        real values[ROWS_TOGETHER];
        index_t first = 0;
        for (; first + TILE <= width; first += TILE) {
            UNROLL for (index_t j = 0; j < TILE; j += LANES) {
                if (j * sizeof(T) % 64 == 0)
                    UNROLL for (const T* row : later) __builtin_prefetch(row + first + j, 0, 2);
                const real middle = at(center + first + j);
                UNROLL for (int r = 0; r < ROWS_TOGETHER; ++r) values[r] = load_lanes(rows[r] + first + j) - middle;
                visit(first * lines + j, values);
            }
        }
        for (index_t j = first; j < width; j += LANES) {
            UNROLL for (int r = 0; r < ROWS_TOGETHER; ++r)
                values[r] = (j + LANES <= width ? load_lanes(rows[r] + j) : load_end(rows[r] + j, width - j)) - at(center + j);
            visit(first * lines + j - first, values);
        }
    }

    template <int L>
    static void score(const RowGroup group, const float* weights, float* scores) {
        real sums[L][ROWS_TOGETHER] = {};
        group.each_vector([&](index_t place, const real* values) __attribute__((always_inline)) {
            UNROLL for (int l = 0; l < L; ++l) {
                const real weight = at(weights + place + l * TILE);
                UNROLL for (int r = 0; r < ROWS_TOGETHER; ++r) sums[l][r] += weight * values[r];
            }
        });
        UNROLL for (int l = 0; l < L; ++l)
            UNROLL for (int r = 0; r < ROWS_TOGETHER; ++r) scores[l * TILE + r] = across(sums[l][r]);
    }

    template <int L>
    static void gather(const RowGroup group, const float* residuals, float* sums) {
        real factors[L][ROWS_TOGETHER];
        UNROLL for (int l = 0; l < L; ++l)
            UNROLL for (int r = 0; r < ROWS_TOGETHER; ++r) factors[l][r] = spread(residuals[l * TILE + r]);
        group.each_vector([&](index_t place, const real* values) __attribute__((always_inline)) {
            UNROLL for (int l = 0; l < L; ++l) {
                real sum = at(sums + place + l * TILE);
                UNROLL for (int r = 0; r < ROWS_TOGETHER; ++r) sum += factors[l][r] * values[r];
                at(sums + place + l * TILE) = sum;
            }
        });
    }
};

// Multiplies stored rows by few lines, with no copy of them.
template <typename T>
struct RowMultiplier {
    using Group = RowGroup<T>;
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

    // Each of the two products fetches one half of the next rows.
    Group group_at(index_t i, index_t half) const {
        Group group{{}, {}, matrix.center, matrix.width, lines};
        for (int r = 0; r < ROWS_TOGETHER; ++r) group.rows[r] = matrix.row<T>(row + i + r);
        const index_t ahead = row + count + (half * count + i) / 2;
        for (int r = 0; r < 2; ++r) group.later[r] = matrix.row<T>(std::min(n_rows - 1, ahead + r));
        return group;
    }
    void score(float* scores) const {
        static constexpr decltype(&Group::template score<1>) by_size[] = {
            Group::template score<1>, Group::template score<2>, Group::template score<3>,
            Group::template score<4>, Group::template score<5>, Group::template score<6>};
        each_group(lines, FEW_GROUP, [&](index_t line, index_t size) {
            for (index_t i = 0; i < count; i += ROWS_TOGETHER)
                by_size[size - 1](group_at(i, 0), weights + line * TILE, scores + line * TILE + i);
        });
    }
    void gather(float* residuals, float* sums) const {
        static constexpr decltype(&Group::template gather<1>) by_size[] = {
            Group::template gather<1>, Group::template gather<2>, Group::template gather<3>,
            Group::template gather<4>, Group::template gather<5>, Group::template gather<6>};
        each_group(lines, FEW_GROUP, [&](index_t line, index_t size) {
            for (index_t i = 0; i < count; i += ROWS_TOGETHER)
                by_size[size - 1](group_at(i, 1), residuals + line * TILE + i, sums + line * TILE);
        });
    }
    void finish(float* strips) const {
        for (index_t strip = 0; strip < along * lines; ++strip)
            EACH_LANE(j, TILE) at(strips + strip * TILE + j) *= at(matrix.factor + strip / lines * TILE + j);
    }
};

// out (matrices, 2, padded width) += each column's sum and sum of squares over `count` standardised rows
KERNEL(tiled_moments, const StoredMatrix* block, double* out, index_t matrices, index_t count, index_t along) {
    constexpr index_t TOGETHER = 16;  // rows that are summed in float32, about their own mean
    PARALLEL for (index_t m = 0; m < matrices; ++m) {
        double *totals = out + 2 * m * along * TILE, *squares = totals + along * TILE;
        const StoredMatrix& matrix = block[m];
        const index_t padded = along * TILE;
        std::vector<float> rows(TOGETHER * padded);
        for (index_t first = 0; first < count; first += TOGETHER) {
            const index_t size = std::min(TOGETHER, count - first);
            for (index_t i = 0; i < size; ++i) standardize_any(matrix, first + i, count, &rows[i * TILE], padded, TOGETHER);
            EACH_LANE(j, padded) {
                const float* column = &rows[j / TILE * TOGETHER * TILE + j % TILE];
                real sum = {}, spread_out = {};
                for (index_t i = 0; i < size; ++i) sum += at(column + i * TILE);
                const real mean = sum / (float)size;
                for (index_t i = 0; i < size; ++i) spread_out += (at(column + i * TILE) - mean) * (at(column + i * TILE) - mean);
                SIMD for (int lane = 0; lane < LANES; ++lane) {
                    totals[j + lane] += (double)size * mean[lane];
                    squares[j + lane] += spread_out[lane] + (double)size * mean[lane] * mean[lane];
                }
            }
        }
    }
}
