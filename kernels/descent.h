// The bookkeeping of a step of L-BFGS, in one source for CUDA and CPUs. descent.py states what it computes.
//
// A team works on a line, which is one class of one problem. Every length is a multiple of 16.

#define HISTORY 6
#define LOWS 256
#define PATIENCE 12
#define TREND_FROM 8
#define BIAS 16  // places that the bias takes in a line

struct State {
    double l2, tolerance, limit, entropy, scale, doubt, trend, iterations;
    double turn, loss, gap, unsure, idle, length, witness_loss, witness_gap, accepted;
    double usable[HISTORY], alpha[HISTORY], beta[HISTORY], products[HISTORY][HISTORY], lows[LOWS];
};

// A line's share of each product, where g is the trial's gradient, y its change, and H the model's inverse.
enum { S_G = 0, S_Y = HISTORY, Y_H_G = 2 * HISTORY, Y_H_Y = 3 * HISTORY, SQUARE = Y_H_Y + HISTORY * (HISTORY + 1) / 2,
       GAP, OUTSIDE, DOTS };

#define DESCENT_KERNEL(NAME)                                                                                     \
    KERNEL(descent_##NAME, State* states, index_t* active, float* weights, float* bias, float* trial_weights,    \
           float* trial_bias, float* gradient, float* class_sums, double* totals, float* inner, float* moved,    \
           float* slope, float* steps, float* changes, float* curvature, float* dots, const float* values,       \
           const float* anchors, const float* turns, const float* edges, index_t problems, index_t classes,      \
           index_t width, index_t rank, index_t outer, index_t block)

// The inverse curvature along each place of a line.
struct Model {
    const float* values;
    float h, l2, outer_gain;
    index_t rank;

    __device__ Model(const float* values, float h, float l2, float edge, index_t rank, index_t outer)
        : values(values), h(h), l2(l2), outer_gain(outer ? 1 / (h * edge + l2) : 0), rank(rank) {}
    __device__ real inside(index_t j) const { return 1 / (h * at(values + j) + l2); }
    __device__ real gain(index_t j) const {
        return j < rank ? inside(j) - outer_gain : spread(j < rank + BIAS ? 1 / h : outer_gain);
    }
};

// out = vector · matrix on the first `block` places, and a copy on the others.
__device__ inline void turn_line(const float* vector, const float* matrix, float* out, index_t block, index_t rank) {
    EACH_LANE(j, rank) {
        real even = j < block ? spread(0) : at(vector + j), odd = spread(0);
        for (index_t i = 0; j < block && i < block; i += 2) {
            even += vector[i] * at(matrix + i * block + j);
            odd += vector[i + 1] * at(matrix + (i + 1) * block + j);
        }
        at(out + j) = even + odd;
    }
}

DESCENT_KERNEL(measure) {
    const index_t head = rank + BIAS, size = head + outer;
    EACH_TEAM(line, problems * classes) {
        const index_t problem = line / classes;
        if (!active[problem]) continue;
        const State& state = states[problem];
        const float bias_slope = class_sums[2 * line], keep = state.turn > 0, l2 = state.l2;
        // A class that is confidently wrong has no curvature; its slope keeps the step finite.
        float h = fmax(fmax(class_sums[2 * line + 1], fabs(bias_slope)), 1e-14f);
        if (keep) h = fmin(fmax(h, curvature[line] / 3), curvature[line] * 3);
        const Model model(values + line * rank, h, l2, edges[2 * problem], rank, outer);
        const float *s = steps + line * HISTORY * size, *y = changes + line * HISTORY * size;
        float* change = changes + (line * HISTORY + ((index_t)state.turn + HISTORY - 1) % HISTORY) * size;
        turn_line(inner + line * rank, turns + line * 2 * block * block, change, block, rank);
        EACH_MEMBER(j, BIAS) change[rank + j] = j ? 0 : bias_slope;
        SYNC;
        const index_t filled = state.turn;  // slots of the ring
        real sums[DOTS] = {};
        EACH_LANE(j, size) {
            const real raw = j < head ? at(change + j) : at(gradient + line * width + j - head);
            const real g = raw - bias_slope * at(anchors + line * size + j), gain = model.gain(j);
            const real fresh = at(change + j) = g - keep * at(slope + line * size + j);
            if (j < head) sums[GAP] += g * g * (j < rank ? model.inside(j) : gain);
            if (j < rank || j >= head) sums[OUTSIDE] += j < rank ? -g * g : g * g;
            real past[HISTORY];
            UNROLL for (int i = 0; i < HISTORY; ++i) {
                if (i >= filled) break;
                const real step = at(s + i * size + j), scaled = (past[i] = at(y + i * size + j)) * gain;
                sums[S_G + i] += step * g;
                sums[S_Y + i] += step * fresh;
                sums[Y_H_G + i] += scaled * g;
                UNROLL for (int k = 0; k <= i; ++k) sums[Y_H_Y + i * (i + 1) / 2 + k] += scaled * past[k];
            }
        }
        EACH_LANE(j, width) sums[SQUARE] += at(trial_weights + line * width + j) * at(trial_weights + line * width + j);
        float* own = dots + line * DOTS;
        team_sums(sums, own);
        if (LEADER) {
            if (outer) own[GAP] += fmax(own[OUTSIDE], 0.0f) / fmin(h * edges[2 * problem + 1] + l2, 30 * l2);
            curvature[line] = h;
        }
    }
}

__device__ inline double y_h_y(const double* dot, int i, int k) {
    return dot[Y_H_Y + (i > k ? i * (i + 1) / 2 + k : k * (k + 1) / 2 + i)];
}

// Takes or refuses the trial point, and says whether the descent goes on.
__device__ inline bool judge(State& state, double* dot, const double* totals) {
    const index_t turn = state.turn, slot = (turn + HISTORY - 1) % HISTORY;
    const double loss = totals[0] + state.l2 / 2 * dot[SQUARE];
    bool accepted = true;
    if (turn) {
        const double curve = dot[S_Y + slot], descent = dot[S_G + slot] - curve, rise = loss - state.loss;
        // Near the optimum the loss drowns in rounding before the slopes do, and on a convex function
        // they can vouch for the step alone.
        const bool vouched = curve > 0 && curve <= -1.8 * descent && rise <= 1e-5 * state.loss;
        const bool usable = curve > 1e-3 * fabs(descent) && y_h_y(dot, slot, slot) > 0;
        accepted = rise <= 1e-4 * fmin(descent, 0.0) || vouched;
        state.usable[slot] = usable;
        for (int i = 0; i < HISTORY; ++i) state.products[i][slot] = dot[S_Y + i];
        if (usable) state.scale = curve / y_h_y(dot, slot, slot);
        state.length = accepted ? 1 : state.length / (usable && state.length == 1 ? 1.25 : 4);
        state.iterations += 1;
    } else {
        state.length = 1;
    }
    if (accepted) {
        const double progress = fmax(state.entropy - loss, 1e-3 * state.entropy), gap = dot[GAP] / 2 + 1e-300;
        if (turn) state.doubt = fmin(fmax(state.doubt, (state.witness_loss - 1.00001 * loss) / state.witness_gap), 1e3);
        if (!turn || gap < state.witness_gap / 2) state.witness_loss = loss, state.witness_gap = gap;
        state.gap = state.doubt * gap / fmin(loss, progress * progress / state.entropy);
        state.loss = loss;
        state.unsure = totals[2];
    } else {
        for (int i = 0; i < HISTORY; ++i) dot[S_G + i] -= dot[S_Y + i], dot[Y_H_G + i] -= y_h_y(dot, i, slot);
    }
    const double before = turn ? state.lows[(turn - 1) % LOWS] : 1e300, low = fmin(before, state.loss);
    state.idle = low < before ? 0 : state.idle + 1;
    state.lows[turn % LOWS] = low;
    const index_t quarter = (index_t)state.iterations / 4, span = quarter < LOWS ? quarter : LOWS - 1;
    if (turn >= TREND_FROM && turn >= span)
        state.trend = state.idle < PATIENCE ? (state.lows[(turn - span) % LOWS] / low - 1) * quarter / span / 3 : 0;
    state.accepted = accepted;
    state.turn += 1;
    return fmax(state.gap, state.trend) > state.tolerance && state.idle < PATIENCE && state.iterations < state.limit;
}

// The two-loop recursion, on products alone.
__device__ inline void recur(State& state, const double* dot) {
    const index_t oldest = ((index_t)state.turn - 1) % HISTORY;
    for (int i = 0; i < HISTORY; ++i) state.alpha[i] = state.beta[i] = 0;
    for (int age = HISTORY - 1; age >= 0; --age) {
        const int i = (oldest + age) % HISTORY;
        double along = dot[S_G + i];
        for (int k = 0; k < HISTORY; ++k) along -= state.alpha[k] * state.products[i][k];
        if (state.usable[i]) state.alpha[i] = along / state.products[i][i];
    }
    for (int age = 0; age < HISTORY; ++age) {
        const int i = (oldest + age) % HISTORY;
        double along = state.scale * dot[Y_H_G + i];
        for (int k = 0; k < HISTORY; ++k)
            along += state.beta[k] * state.products[k][i] - state.scale * state.alpha[k] * y_h_y(dot, i, k);
        if (state.usable[i]) state.beta[i] = state.alpha[i] - along / state.products[i][i];
    }
}

DESCENT_KERNEL(decide) {
    EACH_TEAM(problem, problems) {
        SHARED double dot[DOTS];
        EACH_MEMBER(k, DOTS) {
            double sum = 0;
            for (index_t c = 0; active[problem] && c < classes; ++c) sum += dots[(problem * classes + c) * DOTS + k];
            dot[k] = sum;
        }
        SYNC;
        if (LEADER) {
            states[problem].accepted = 0;
            if (active[problem] && (active[problem] = judge(states[problem], dot, totals + 3 * problem)))
                recur(states[problem], dot);
        }
        SYNC;
    }
}

DESCENT_KERNEL(combine) {
    const index_t head = rank + BIAS, size = head + outer;
    EACH_TEAM(line, problems * classes) {
        const index_t problem = line / classes;
        const State& state = states[problem];
        if (state.accepted) {
            EACH_LANE(j, width) at(weights + line * width + j) = at(trial_weights + line * width + j);
            if (LEADER) bias[line] = trial_bias[line];
        }
        if (!active[problem]) continue;
        const index_t turn = state.turn - 1;
        const Model model(values + line * rank, curvature[line], state.l2, edges[2 * problem], rank, outer);
        const float *s = steps + line * HISTORY * size, *y = changes + line * HISTORY * size;
        const float* change = y + (turn + HISTORY - 1) % HISTORY * size;
        float* step = steps + (line * HISTORY + turn % HISTORY) * size;
        const float keep = turn > 0, take = state.accepted, scale = -state.length * state.scale;
        float alpha[HISTORY], beta[HISTORY];
        UNROLL for (int i = 0; i < HISTORY; ++i) alpha[i] = state.alpha[i], beta[i] = -state.length * state.beta[i];
        real pull[1] = {};
        EACH_LANE(j, size) {
            real reduced = at(slope + line * size + j) = keep * at(slope + line * size + j) + take * at(change + j);
            real result = spread(0);
            UNROLL for (int i = 0; i < HISTORY; ++i) {
                if (i >= turn) break;
                reduced -= alpha[i] * at(y + i * size + j);
                result += beta[i] * at(s + i * size + j);
            }
            pull[0] += (at(step + j) = result + scale * model.gain(j) * reduced) * at(anchors + line * size + j);
        }
        team_sums(pull, dots + line * DOTS);
        if (LEADER) dots[line * DOTS] = step[rank] - dots[line * DOTS];  // the bias's step
        turn_line(step, turns + (line * 2 + 1) * block * block, inner + line * rank, block, rank);
    }
}

// Adding the same to every class changes no probability, so the optimum has none of it.
DESCENT_KERNEL(place) {
    const index_t head = rank + BIAS, size = head + outer, places = width + BIAS;
    const float share = classes > 1 ? 1.0f / classes : 0;
    EACH_GRID_LANE(i, problems * places) {
        const index_t problem = i / places, j = i % places, first = problem * classes, stop = first + classes;
        if (!active[problem]) continue;
        const State& state = states[problem];
        if (j < width) {
            const float* step = steps + ((index_t)state.turn - 1) % HISTORY * size + head + j;
            real mean = spread(0);
            for (index_t line = first; line < stop; ++line) {
                const real rest = outer ? at(step + line * HISTORY * size) : spread(0);
                mean += at(trial_weights + line * width + j) =
                    at(weights + line * width + j) + (at(moved + line * width + j) + rest);
            }
            for (index_t line = first; line < stop; ++line)
                at(gradient + line * width + j) = (float)state.l2 * (at(trial_weights + line * width + j) -= share * mean);
        } else if (j == width) {
            float mean = 0;
            for (index_t line = first; line < stop; ++line) mean += trial_bias[line] = bias[line] + dots[line * DOTS];
            for (index_t line = first; line < stop; ++line) {
                trial_bias[line] -= share * mean;
                class_sums[2 * line] = class_sums[2 * line + 1] = 0;
            }
            for (int k = 0; k < 3; ++k) totals[3 * problem + k] = 0;
        }
    }
}
