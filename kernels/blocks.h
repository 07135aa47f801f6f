// The products and the fused pass of a CPU, on a block of features in any of its forms.
//
// Each form has a multiplier, for one matrix and some number of lines:
//
//     take_weights(strips)     may change them, and keeps them for `score`
//     move_to(row, count)      chooses a band, of `rows_at_once()` rows or the rest
//     score(scores)            writes the band's products with the weights
//     gather(residuals, sums)  adds the residuals' products with the band, and may change the residuals
//     finish(sums)             completes those sums, after the last band

enum Form : index_t { FLOAT_TILES, STORED_ROWS, INTEGER_TILES };  // as in layouts.py

#define BLOCK_ARGUMENTS const void *data, Form form, index_t matrices, index_t down, index_t along
#define BLOCK Block{data, form, matrices, down, along}

struct Block {
    const void* data;
    Form form;
    index_t matrices, down, along;

    const StoredMatrix& stored(index_t matrix) const { return ((const StoredMatrix*)data)[matrix]; }

    // One row of float32 tiles, which is made in `room` if the block has none.
    const float* float_tiles(index_t matrix, index_t row, float* room) const {
        if (form == FLOAT_TILES) return (const float*)data + (matrix * down + row) * along * AREA;
        fill_tiles(stored(matrix), row * TILE, TILE, along, room);
        return room;
    }

    template <typename Work>
    void with_multiplier(index_t matrix, index_t lines, float* room, Work work) const {
        if (form == FLOAT_TILES) return work(TileMultiplier{float_tiles(matrix, 0, room), along, lines});
        if (form == INTEGER_TILES) return work(IntegerMultiplier{(const pair*)data + matrix * down * packed_words(along), along, lines});
        const StoredMatrix& rows = stored(matrix);
        if (lines > FEW_LINES || rows.item_bytes == 1) return work(BandMultiplier(rows, along, lines, room));
        if (rows.item_bytes == 2) return work(RowMultiplier<float16>{rows, down * TILE, along, lines});
        return work(RowMultiplier<float>{rows, down * TILE, along, lines});
    }
};

// Between `count` lines of an array, `stride` apart, and strips that have `lines` lines. Both have `length` places.
static void to_strips(const float* array, index_t stride, index_t count, float* strips, index_t lines, index_t length) {
    for (index_t line = 0; line < count; ++line)
        EACH_LANE(j, length) at(strips + (j / TILE * lines + line) * TILE + j % TILE) = at(array + line * stride + j);
}

static void add_strips(const float* strips, index_t lines, index_t length, float* array, index_t stride, index_t count) {
    for (index_t line = 0; line < count; ++line)
        EACH_LANE(j, length) at(array + line * stride + j) += at(strips + (j / TILE * lines + line) * TILE + j % TILE);
}

// One thread's share of the rows of one matrix, with its scratch: layouts.py's `_scratch` gives the size.
struct Share {
    index_t matrix, first, stop;  // rows
    float *weights, *sums, *scores, *classes, *room;

    // Moves the multiplier through the rows, and visits (first row, count) for each band.
    template <typename Multiplier, typename Visit>
    void each_band(Multiplier& multiplier, Visit visit) const {
        const index_t most = multiplier.rows_at_once();
        for (index_t row = first; row < stop; row += most) {
            multiplier.move_to(row, std::min(most, stop - row));
            visit(row, std::min(most, stop - row));
        }
    }
};

// Threads take a matrix each, or else share out the rows of one and `finish` in turn.
template <typename Work, typename Finish>
static void share_out(index_t threads, const Block& block, float* scratch, index_t lines, Work work, Finish finish) {
    const index_t down = block.down, along = block.along;
    const index_t parts = block.matrices >= threads ? 1 : std::clamp<index_t>(down * along / 32, 1, threads);
    const index_t strips = lines * along * TILE, rows = lines * MOST_TILES * TILE;
    const index_t room = block.form == STORED_ROWS ? MOST_TILES * along * AREA : 0;
    _Pragma("omp parallel for ordered schedule(static, 1) num_threads(threads) if (threads > 1 && block.matrices * parts > 1)")
    for (index_t job = 0; job < block.matrices * parts; ++job) {
        float* weights = scratch + omp_get_thread_num() * (2 * strips + rows + lines * TILE + room);
        float *scores = weights + 2 * strips, *classes = scores + rows;
        const index_t part = job % parts;
        const Share share{job / parts, part * down / parts * TILE, (part + 1) * down / parts * TILE,
                          weights, weights + strips, scores, classes, classes + lines * TILE};
        work(share);
        _Pragma("omp ordered") finish(share);
    }
}

// out (matrices, lines, rows) += weights (matrices, lines, width) · featuresᵀ
KERNEL(tiled_scores, BLOCK_ARGUMENTS, const float* weights, float* out, float* scratch, index_t lines) {
    const index_t width = along * TILE, rows = down * TILE;
    share_out(threads, BLOCK, scratch, lines, [&](const Share& my) {
        BLOCK.with_multiplier(my.matrix, lines, my.room, [&](auto multiplier) {
            to_strips(weights + my.matrix * lines * width, width, lines, my.weights, lines, width);
            multiplier.take_weights(my.weights);
            my.each_band(multiplier, [&](index_t row, index_t count) {
                multiplier.score(my.scores);
                add_strips(my.scores, lines, count, out + my.matrix * lines * rows + row, rows, lines);
            });
        });
    }, [](const Share&) {});
}

// out (matrices, lines, width) += factors (matrices, lines, rows) · features
KERNEL(tiled_sums, BLOCK_ARGUMENTS, const float* factors, float* out, float* scratch, index_t lines) {
    const index_t width = along * TILE, rows = down * TILE;
    share_out(threads, BLOCK, scratch, lines, [&](const Share& my) {
        BLOCK.with_multiplier(my.matrix, lines, my.room, [&](auto multiplier) {
            std::fill_n(my.sums, lines * width, 0.0f);
            my.each_band(multiplier, [&](index_t row, index_t count) {
                to_strips(factors + my.matrix * lines * rows + row, rows, lines, my.scores, lines, count);
                multiplier.gather(my.scores, my.sums);
            });
            multiplier.finish(my.sums);
        });
    }, [&](const Share& my) { add_strips(my.sums, lines, width, out + my.matrix * lines * width, width, lines); });
}

// out (matrices, along, along, 64, 64) += featuresᵀ · diag(row_weights) · features, in its lower triangle of tiles.
// The block is not of integers. Threads take a matrix each, or else share out the lower triangle of one.
KERNEL(tiled_gram, BLOCK_ARGUMENTS, const float* row_weights, float* out) {
    const index_t parts = matrices >= threads ? 1 : std::min(threads, along);
    PARALLEL for (index_t job = 0; job < matrices * parts; ++job) {
        const index_t matrix = job / parts;
        std::vector<float> room(form == STORED_ROWS ? along * AREA + 16 : 0);
        float* aligned = (float*)(((size_t)room.data() + 63) / 64 * 64);
        alignas(64) float turned[AREA];
        for (index_t row = 0; row < down; ++row) {
            const float* tiles = BLOCK.float_tiles(matrix, row, aligned);
            for (index_t j = job % parts; j < along; j += parts) {
                transpose_tile(tiles + j * AREA, turned);
                EACH_LANE(i, AREA) at(turned + i) *= at(row_weights + (matrix * down + row) * TILE + i % TILE);
                for (index_t k = 0; k <= j; ++k)
                    multiply_tile(turned, tiles + k * AREA, out + ((matrix * along + j) * along + k) * AREA, TILE,
                                  tiles + (k + 1) * AREA);
            }
        }
    }
}

// out (matrices, down, words) = the block in 16-bit integers
KERNEL(tiled_pack, BLOCK_ARGUMENTS, pair* out, float* scratch) {
    PARALLEL for (index_t job = 0; job < matrices * down; ++job) {
        const float* tiles = BLOCK.float_tiles(job / down, job % down, scratch + omp_get_thread_num() * along * AREA);
        pack_tiles(tiles, along, out + job * packed_words(along));
    }
}

// A line's row of a share's `classes` holds its slopes and its curvatures by lane, and then its problem's totals.
static inline double* totals_in(float* classes) { return (double*)(classes + 2 * LANES); }

// Turns `count` rows of one problem's logits into residuals, and adds to its lines of `sums`.
static inline void softmax_and_sum(float* logits, const float* bias, const index_t* labels, const float* weights,
                                   index_t classes, index_t count, float smoothing, float* sums) {
    float losses[TILE], misses[TILE], inverse[TILE];
    softmax_tile(logits, bias, labels, weights, classes, count, smoothing, losses, misses);
    add_totals(losses, misses, weights, count, totals_in(sums));
    EACH_LANE(i, count) at(inverse + i) = 1 / (at(weights + i) + 1e-30f);
    for (index_t c = 0; c < classes; ++c) {
        real slope = at(sums + c * TILE), curve = at(sums + c * TILE + LANES);
        EACH_LANE(i, count) {
            const real value = at(logits + c * TILE + i), size = magnitude(value);
            slope += value;
            curve += size * (1 - size * at(inverse + i));
        }
        at(sums + c * TILE) = slope;
        at(sums + c * TILE + LANES) = curve;
    }
}

// Both products with the softmax between them, for the problems that are `active`, or for all.
KERNEL(tiled_pass, BLOCK_ARGUMENTS, const float* weights, const float* bias, const index_t* labels,
       const float* row_weights, const index_t* active, float* gradient, float* class_sums, double* totals,
       float* scratch, index_t columns, index_t classes, float smoothing) {
    const index_t width = along * TILE, rows = down * TILE;
    const auto problems_of = [&](const Share& my) {
        std::vector<index_t> problems;
        for (index_t problem = my.matrix * columns; problem < (my.matrix + 1) * columns; ++problem)
            if (!active || active[problem]) problems.push_back(problem);
        return problems;
    };
    share_out(threads, BLOCK, scratch, columns * classes, [&](const Share& my) {
        const std::vector<index_t> problems = problems_of(my);
        const index_t n_problems = problems.size(), lines = n_problems * classes;
        if (!lines) return;
        for (index_t p = 0; p < n_problems; ++p)
            to_strips(weights + problems[p] * classes * width, width, classes, my.weights + p * classes * TILE, lines, width);
        std::memset(my.classes, 0, 4 * lines * TILE);
        if (gradient) std::fill_n(my.sums, lines * width, 0.0f);
        BLOCK.with_multiplier(my.matrix, lines, my.room, [&](auto multiplier) {
            multiplier.take_weights(my.weights);
            my.each_band(multiplier, [&](index_t row, index_t count) {
                multiplier.score(my.scores);
                for (index_t i = 0; i < count; i += TILE)
                    for (index_t p = 0; p < n_problems; ++p) {
                        const index_t line = p * classes, place = problems[p] * rows + row + i;
                        softmax_and_sum(my.scores + i * lines + line * TILE, bias + problems[p] * classes, labels + place,
                                        row_weights + place, classes, std::min(TILE, count), smoothing, my.classes + line * TILE);
                    }
                if (gradient) multiplier.gather(my.scores, my.sums);
            });
            if (gradient) multiplier.finish(my.sums);
        });
    }, [&](const Share& my) {
        const std::vector<index_t> problems = problems_of(my);
        const index_t n_problems = problems.size();
        for (index_t p = 0; p < n_problems; ++p) {
            const index_t line = p * classes, home = problems[p] * classes;
            if (gradient) add_strips(my.sums + line * TILE, n_problems * classes, width, gradient + home * width, width, classes);
            for (index_t k = 0; k < 2 * classes; ++k)
                class_sums[2 * home + k] += across(at(my.classes + (line + k / 2) * TILE + k % 2 * LANES));
            for (index_t k = 0; k < 3; ++k) totals[3 * problems[p] + k] += totals_in(my.classes + line * TILE)[k];
        }
    });
}
