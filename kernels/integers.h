// Products in 16-bit integers, for a CPU, which multiplies twice as many of them as of floats at a time.
//
// A row's features are codes times one scale for the row. The other factor is rounded to codes 64 values at a
// time, with a scale for each run. A sum of 64 products is exact, and is then added up in float32. Scales are
// set by norms, so that no sum can overflow, and a typical code has 12 bits: finer than the cache's float16.
//
// The instruction sums neighbouring pairs, so each tile is kept twice: with pairs of columns for the scores, and
// with pairs of rows for the gradient. A packed row of tiles is, in words of 32 bits:
//
//     its tiles by columns | its tiles by rows | 64 scales | a flag for each tile that is not blank, padded

typedef int pairs __attribute__((vector_size(4 * LANES), aligned(4), may_alias));  // of 16-bit codes
typedef int pair __attribute__((may_alias));

constexpr index_t PAIRS = TILE / 2, PAIR_AREA = PAIRS * TILE;
constexpr float ROW_NORM = 32000;       // of the codes in a row of a tile, so a column's is at most 8 times that
constexpr float WEIGHT_NORM = 32000;    // times ROW_NORM, it is under 2^31
constexpr float RESIDUAL_NORM = 8000;   // times 8 · ROW_NORM, it is under 2^31

static inline index_t packed_words(index_t along) { return along * AREA + TILE + (along + TILE - 1) / TILE * TILE; }

static inline pairs& pairs_at(pair* place) { return *reinterpret_cast<pairs*>(place); }
static inline pairs pairs_at(const pair* place) { return *reinterpret_cast<const pairs*>(place); }

#ifdef __AVX512F__
static const bool HAS_VNNI = (__builtin_cpu_init(), __builtin_cpu_supports("avx512vnni"));
static inline pairs rounded(real x) { return (pairs)_mm512_cvtps_epi32(x); }
static inline void store_codes(pair* place, real x) {
    _mm256_storeu_si256((__m256i*)place, _mm512_cvtepi32_epi16(_mm512_cvtps_epi32(x)));
}
#else
constexpr bool HAS_VNNI = false;
static inline pairs rounded(real x) { return (pairs)_mm256_cvtps_epi32(x); }
static inline void store_codes(pair* place, real x) {
    const __m256i codes = _mm256_cvtps_epi32(x);
    _mm_storeu_si128((__m128i*)place, _mm_packs_epi32(_mm256_castsi256_si128(codes), _mm256_extracti128_si256(codes, 1)));
}
#endif

// sum += each pair's two products. In assembly, since the compiler would regroup the sums and spill them.
template <bool VNNI>
static inline void add_products(pairs& sum, pairs a, pairs b) {
    if constexpr (VNNI) {
        asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    } else {
        pairs products;
        asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    }
}

// The norm of 64 values. It is never 0, and no square is subnormal.
static inline float norm_of(const float* values) {
    real squares = {};
    UNROLL for (index_t j = 0; j < TILE; j += LANES) {
        const real size = magnitude(at(values + j)) + 1e-18f;
        squares += size * size;
    }
    return std::sqrt(across(squares));
}

// Turns a run of 64 floats, in place, into 32 pairs of codes with this norm, and then their scale.
static inline void encode(float* run, float norm) {
    const float scale = norm_of(run) / norm, inverse = 1 / scale;
    real values[TILE / LANES];
    UNROLL for (index_t v = 0; v < TILE / LANES; ++v) values[v] = at(run + v * LANES) * inverse;
    UNROLL for (index_t v = 0; v < TILE / LANES; ++v) store_codes((pair*)run + v * LANES / 2, values[v]);
    run[PAIRS] = scale;
}

// out (L, 64) += encoded runs (L, 64) · tile (32 pairs, 64), while a share of the next tile is fetched.
template <bool VNNI, int L>
static inline void multiply_codes(const float* runs, const pair* tile, float* out, const char* next, index_t pace) {
    const pair* left = (const pair*)runs;
    for (index_t part = 0; part < TILE; part += VECTORS * LANES) {
        pairs sums[L][VECTORS] = {};
        for (index_t first = 0; first < PAIRS; first += 4, next += 4 * pace) {
            if (first < 4 * L) {
                UNROLL for (int v = 0; v < VECTORS * LANES; v += 16) __builtin_prefetch(out + first / 4 * TILE + part + v);
                if (!part) UNROLL for (int v = 0; v <= PAIRS; v += 16) __builtin_prefetch(runs + (L + first / 4) * TILE + v);
            }
            UNROLL for (index_t k = 0; k < 4; ++k) {
                __builtin_prefetch(next + k * pace, 0, 2);
                pairs codes[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; ++v) codes[v] = pairs_at(tile + (first + k) * TILE + part + v * LANES);
                UNROLL for (int l = 0; l < L; ++l) {
                    const pairs both = left[l * TILE + first + k] + pairs{};
                    UNROLL for (int v = 0; v < VECTORS; ++v) add_products<VNNI>(sums[l][v], both, codes[v]);
                }
            }
        }
        UNROLL for (int l = 0; l < L; ++l)
            UNROLL for (int v = 0; v < VECTORS; ++v)
                at(out + l * TILE + part + v * LANES) += __builtin_convertvector(sums[l][v], real) * runs[l * TILE + PAIRS];
    }
}

template <bool VNNI>
static void multiply_packed(const float* runs, const pair* tile, float* out, index_t lines, const pair* next) {
    static constexpr decltype(&multiply_codes<VNNI, 1>) by_size[] = {
        multiply_codes<VNNI, 1>, multiply_codes<VNNI, 2>, multiply_codes<VNNI, 3>,
        multiply_codes<VNNI, 4>, multiply_codes<VNNI, 5>, multiply_codes<VNNI, 6>};
    const index_t groups = (lines + GROUP - 1) / GROUP, steps = PAIR_AREA / (VECTORS * LANES);
    const index_t pace = (4 * PAIR_AREA + groups * steps - 1) / (groups * steps);
    const char* ahead = (const char*)next;
    each_group(lines, GROUP, [&](index_t first, index_t size) {
        by_size[size - 1](runs + first * TILE, tile, out + first * TILE, ahead, pace);
        ahead += steps * pace;
    });
}

// Packs one row of float32 tiles.
static void pack_tiles(const float* tiles, index_t along, pair* out) {
    float *scales = (float*)out + along * AREA, inverses[TILE];
    pair* filled = out + along * AREA + TILE;
    std::fill_n(scales, TILE, 0.0f);
    for (index_t column = 0; column < along; ++column)
        for (index_t i = 0; i < TILE; ++i) scales[i] = std::max(scales[i], norm_of(tiles + column * AREA + i * TILE) / ROW_NORM);
    for (index_t i = 0; i < TILE; ++i) inverses[i] = 1 / scales[i];
    for (index_t column = 0; column < along; ++column) {
        const float* tile = tiles + column * AREA;
        if (!(filled[column] = !is_blank(tile))) continue;
        pair *by_columns = out + column * PAIR_AREA, *by_rows = out + (along + column) * PAIR_AREA;
        alignas(64) float turned[AREA];
        transpose_tile(tile, turned);
        const auto paired = [](real low, real high) { return (rounded(low) & 0xffff) | rounded(high) << 16; };
        for (index_t k = 0; k < PAIRS; ++k)
            EACH_LANE(j, TILE) {
                const index_t low = 2 * k * TILE + j, high = low + TILE;
                pairs_at(by_rows + k * TILE + j) = paired(at(tile + low) * inverses[2 * k], at(tile + high) * inverses[2 * k + 1]);
                pairs_at(by_columns + k * TILE + j) = paired(at(turned + low) * at(inverses + j), at(turned + high) * at(inverses + j));
            }
    }
}

// Multiplies a matrix that `pack_tiles` has packed.
struct IntegerMultiplier {
    const pair* packed;
    index_t along, lines;
    const pair* band = nullptr;
    index_t down = 0;
    const float* weights = nullptr;

    index_t rows_at_once() const { return band_rows(lines, along); }
    void take_weights(float* strips) {
        for (index_t strip = 0; strip < along * lines; ++strip) encode(strips + strip * TILE, WEIGHT_NORM);
        weights = strips;
    }
    void move_to(index_t row, index_t count) { band = packed + row / TILE * packed_words(along), down = count / TILE; }

    // Tiles from `along` on are those by rows.
    const pair* tile(index_t row, index_t column) const { return band + row * packed_words(along) + column * PAIR_AREA; }
    bool is_filled(index_t row, index_t column) const { return tile(row, 2 * along)[TILE + column]; }
    void multiply(const float* runs, index_t row, index_t column, float* out) const {
        const pair* next = row + 1 < down ? tile(row + 1, column) : column + 1 < 2 * along ? tile(0, column + 1) : tile(down, 0);
        (HAS_VNNI ? multiply_packed<LANES == 16> : multiply_packed<false>)(runs, tile(row, column), out, lines, next);
    }
    void scale_by_row(float* strips) const {
        for (index_t strip = 0; strip < down * lines; ++strip) {
            const float* scales = (const float*)tile(strip / lines, 2 * along);
            EACH_LANE(i, TILE) at(strips + strip * TILE + i) *= at(scales + i);
        }
    }

    void score(float* scores) const {
        std::fill_n(scores, down * lines * TILE, 0.0f);
        for (index_t column = 0; column < along; ++column)
            for (index_t row = 0; row < down; ++row)
                if (is_filled(row, column)) multiply(weights + column * lines * TILE, row, column, scores + row * lines * TILE);
        scale_by_row(scores);
    }
    void gather(float* residuals, float* sums) const {
        scale_by_row(residuals);
        for (index_t strip = 0; strip < down * lines; ++strip) encode(residuals + strip * TILE, RESIDUAL_NORM);
        for (index_t column = 0; column < along; ++column)
            for (index_t row = 0; row < down; ++row)
                if (is_filled(row, column)) multiply(residuals + row * lines * TILE, row, along + column, sums + column * lines * TILE);
    }
    void finish(float*) const {}
};
