// Attention over a pack of short examples, in fp32. One task is one head of one example, so the result does not
// depend on the threads. Scores are held as [keys, BLOCK queries]: each lane has a softmax of its own.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

typedef float Floats __attribute__((vector_size(32), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef uint32_t Bits __attribute__((vector_size(32)));
constexpr int LANES = 8, BLOCK = 2 * LANES;
constexpr Ints LANE = {0, 1, 2, 3, 4, 5, 6, 7};

struct Heads {  // [tokens, heads, width], with the width contiguous
    float* data;
    int64_t token_stride, head_stride;
};

struct Pack {
    Heads query, key, value, output, d_output, d_query, d_key, d_value;  // d_key and d_value: for each query head
    const int32_t* bounds;
    const uint32_t *token_keys, *channel_keys;  // as in dropout.py: [tokens], and [places, heads]
    int64_t examples, heads, heads_a_key, width, causal, window, threshold, threads;
    float scale, dropout;
};

struct Matrix {
    float* data;
    int64_t row_stride, column_stride = 1;
    Matrix from(int64_t row, int64_t column = 0) const {
        return {data + row * row_stride + column * column_stride, row_stride, column_stride};
    }
    Matrix transposed() const { return {data, column_stride, row_stride}; }
    Floats& lanes(int64_t row, int vector) const { return *(Floats*)(data + row * row_stride + vector * LANES); }
};

template <int ROWS, int VECTORS, bool ADDS>
static inline void tile(Matrix a, Matrix b, Matrix c, int64_t depth) {
    Floats sums[ROWS][VECTORS] = {};
    for (int64_t k = 0; k < depth; k++)
#pragma GCC unroll 6
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 2
            for (int v = 0; v < VECTORS; v++) sums[r][v] += *a.from(r, k).data * b.lanes(k, v);
#pragma GCC unroll 6
    for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 2
        for (int v = 0; v < VECTORS; v++) c.lanes(r, v) = ADDS ? c.lanes(r, v) + sums[r][v] : sums[r][v];
}

template <int VECTORS, bool ADDS>
static void all_rows(Matrix a, Matrix b, Matrix c, int64_t rows, int64_t depth) {
    int64_t row = 0;  // a tile's 12 sums and its operands fill AVX2's 16 registers
    for (; row + 6 <= rows; row += 6) tile<6, VECTORS, ADDS>(a.from(row), b, c.from(row), depth);
    for (; row + 4 <= rows; row += 4) tile<4, VECTORS, ADDS>(a.from(row), b, c.from(row), depth);
    for (; row + 2 <= rows; row += 2) tile<2, VECTORS, ADDS>(a.from(row), b, c.from(row), depth);
    if (row < rows) tile<1, VECTORS, ADDS>(a.from(row), b, c.from(row), depth);
}

// c = a @ b, or c += a @ b. The rows of b and c are contiguous, and `columns` is a multiple of LANES.
template <bool ADDS = false>
static void multiply(Matrix a, Matrix b, Matrix c, int64_t rows, int64_t depth, int64_t columns) {
    int64_t at = 0;
    for (; at + BLOCK <= columns; at += BLOCK) all_rows<2, ADDS>(a, b.from(0, at), c.from(0, at), rows, depth);
    if (at < columns) all_rows<1, ADDS>(a, b.from(0, at), c.from(0, at), rows, depth);
}

// Interleaving the upper rows with the lower ones, three times over, transposes a square of 8.
static inline void transpose(Floats (&rows)[LANES]) {
#pragma GCC unroll 3
    for (int round = 0; round < 3; round++) {
        Floats mixed[LANES];
        for (int i = 0; i < LANES / 2; i++) {
            const Floats a = rows[i], b = rows[i + LANES / 2];
            mixed[2 * i] = Floats{a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
            mixed[2 * i + 1] = Floats{a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
        }
        for (int i = 0; i < LANES; i++) rows[i] = mixed[i];
    }
}

// For x <= 0, as 2^n * e^r with |r| <= ln(2) / 2. Below -87, the result would be subnormal, and is 0.
static inline Floats exponential(Floats x) {
    const Ints vanishes = x < -87.0f;
    x = vanishes ? Floats{} : x;
    const Ints n = __builtin_convertvector(x * 1.44269504f - 0.5f, Ints);
    const Floats whole = __builtin_convertvector(n, Floats);
    const Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln(2) in two parts, the first exact
    Floats series = r * (1.0f / 5040) + 1.0f / 720;
    for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
    return vanishes ? Floats{} : series * (Floats)((n + 127) << 23);
}

class Task {
    const Pack& pack;
    const int64_t start, length, head, width;
    const Matrix weights, d_weights, turned, key, value;  // in the scratch
    int64_t first, queries, first_key, keys;  // of the block in hand
    Bits query_keys[2] = {};

    Matrix of(const Heads& tensor, int64_t own_head) const {
        return {tensor.data + start * tensor.token_stride + own_head * tensor.head_stride, tensor.token_stride};
    }

    Matrix block_of(const Heads& tensor) const { return of(tensor, head).from(first); }

    // Every block goes through all keys. In the pack their rows lie far apart, and crowd a few of the cache's sets.
    void copy(Matrix source, Matrix target) const {
        for (int64_t j = 0; j < length; j++)
            for (int v = 0; v < width / LANES; v++) target.lanes(j, v) = source.lanes(j, v);
    }

    // target = factor * others @ block.T, as [keys, BLOCK]
    void products(Matrix others, Matrix block, float factor, Matrix target) const {
        for (int v = 0; v < 2; v++)
            for (int d = 0; d < width / LANES; d++) {
                Floats square[LANES];
                for (int i = 0; i < LANES; i++)
                    square[i] = v * LANES + i < queries ? factor * block.lanes(v * LANES + i, d) : Floats{};
                transpose(square);
                for (int i = 0; i < LANES; i++) turned.lanes(d * LANES + i, v) = square[i];
            }
        multiply(others.from(first_key), turned, target, keys, width, BLOCK);
    }

    void take_block(int64_t first_query) {
        const int32_t back = pack.window ? pack.window - 1 : length, ahead = pack.causal ? 0 : back;
        first = first_query, queries = std::min<int64_t>(BLOCK, length - first);
        first_key = std::max<int64_t>(0, first - back), keys = std::min(length, first + queries + ahead) - first_key;
        products(key, block_of(pack.query), pack.scale, weights);
        std::memcpy(query_keys, pack.token_keys + start + first, queries * sizeof(uint32_t));
        for (int v = 0; v < 2; v++) {
            // A lane past the example's end stands in for its last query, so that it sees some key.
            Ints place = LANE + (int32_t)(first + v * LANES);
            place = (place < (int32_t)length ? place : (int32_t)length - 1) - (int32_t)first_key;
            Floats highest = Floats{} - INFINITY, total = {};
            for (int32_t j = 0; j < keys; j++) {
                Floats& score = weights.lanes(j, v);
                score = (place - j > back) | (j - place > ahead) ? -INFINITY : score;
                highest = score > highest ? score : highest;
            }
            for (int64_t j = 0; j < keys; j++) total += weights.lanes(j, v) = exponential(weights.lanes(j, v) - highest);
            const Floats share = 1.0f / total;
            for (int64_t j = 0; j < keys; j++) weights.lanes(j, v) *= share;
        }
    }

    // Dropout's factors for a key's lanes.
    Floats kept(int64_t j, int v) const {
        const Bits random = query_keys[v] * pack.channel_keys[(first_key + j) * pack.heads + head];
        return (Ints)random < (int32_t)pack.threshold ? Floats{} : Floats{} + 1 / (1 - pack.dropout);
    }

   public:
    Task(const Pack& pack, int64_t index, float* scratch)
        : pack(pack), start(pack.bounds[index / pack.heads]), length(pack.bounds[index / pack.heads + 1] - start),
          head(index % pack.heads), width(pack.width),
          weights{scratch, BLOCK}, d_weights(weights.from(length)), turned(d_weights.from(length)),
          key{turned.from(width).data, width}, value(key.from(length)) {
        copy(of(pack.key, head / pack.heads_a_key), key);
        copy(of(pack.value, head / pack.heads_a_key), value);
    }

    void forward() {
        for (int64_t at = 0; at < length; at += BLOCK) {
            take_block(at);
            if (pack.dropout)
                for (int64_t j = 0; j < keys; j++)
                    for (int v = 0; v < 2; v++) weights.lanes(j, v) *= kept(j, v);
            multiply(weights.transposed(), value.from(first_key), block_of(pack.output), queries, keys, width);
        }
    }

    void backward() {
        const Matrix d_key = value.from(length), d_value = d_key.from(length);
        std::fill_n(d_key.data, 2 * length * width, 0.0f);
        for (int64_t at = 0; at < length; at += BLOCK) {
            take_block(at);
            products(value, block_of(pack.d_output), 1, d_weights);
            for (int v = 0; v < 2; v++) {
                Floats mean = {};
                for (int64_t j = 0; j < keys; j++) {
                    if (pack.dropout) d_weights.lanes(j, v) *= kept(j, v);
                    mean += weights.lanes(j, v) * d_weights.lanes(j, v);
                }
                for (int64_t j = 0; j < keys; j++) {  // from here on, d_weights is the scores' gradient
                    d_weights.lanes(j, v) = (d_weights.lanes(j, v) - mean) * weights.lanes(j, v) * pack.scale;
                    if (pack.dropout) weights.lanes(j, v) *= kept(j, v);
                }
            }
            multiply(d_weights.transposed(), key.from(first_key), block_of(pack.d_query), queries, keys, width);
            multiply<true>(d_weights, block_of(pack.query), d_key.from(first_key), keys, queries, width);
            multiply<true>(weights, block_of(pack.d_output), d_value.from(first_key), keys, queries, width);
        }
        copy(d_key, of(pack.d_key, head));
        copy(d_value, of(pack.d_value, head));
    }
};

static void run(const Pack& pack, void (Task::*pass)()) {
    int64_t longest = 0;
    for (int64_t i = 0; i < pack.examples; i++) longest = std::max<int64_t>(longest, pack.bounds[i + 1] - pack.bounds[i]);
#pragma omp parallel num_threads(pack.threads)
    {
        std::vector<float> scratch((2 * longest + pack.width + 1) * BLOCK + 4 * longest * pack.width);
        float* aligned = scratch.data() + (-(uintptr_t)scratch.data() % 64) / sizeof(float);
#pragma omp for schedule(dynamic)
        for (int64_t index = 0; index < pack.examples * pack.heads; index++) (Task(pack, index, aligned).*pass)();
    }
}

extern "C" void forward(const Pack* pack) { run(*pack, &Task::forward); }
extern "C" void backward(const Pack* pack) { run(*pack, &Task::backward); }
