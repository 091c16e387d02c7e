// output = input @ weight.T + bias in fp32, for the few rows of a decoding step.
// The weights are read from memory once, in order, and fetched ahead while the last ones are multiplied.
#include <cstdint>

typedef float Narrow __attribute__((vector_size(32), aligned(4), may_alias));
typedef float Wide __attribute__((vector_size(64), aligned(4), may_alias));
template <int LANES> struct Vector { typedef Narrow type; };
template <> struct Vector<16> { typedef Wide type; };
constexpr int ROWS = 4;

struct Product {
    const float *input, *weight, *bias;  // [rows, depth], [columns, depth], [columns] or null
    float* output;                       // [rows, columns]
    int64_t rows, columns, depth;        // depth is a multiple of 8
};

template <int LANES, int R, int C>
static inline void tile(const Product& p, int64_t row, int64_t column, uintptr_t& ahead, int64_t pace) {
    typedef typename Vector<LANES>::type Lanes;
    const float *input = p.input + row * p.depth, *weight = p.weight + column * p.depth;
    constexpr int LINES = (C * sizeof(Lanes) + 63) / 64;  // of the cache, which one turn's weights take
    Lanes sums[R][C] = {};
    for (int64_t k = 0; k < p.depth; k += LANES, ahead += pace) {
        for (int line = 0; line < LINES; line++) __builtin_prefetch((const void*)(ahead + pace * line / LINES));
        Lanes weights[C];
        for (int c = 0; c < C; c++) weights[c] = *(const Lanes*)(weight + c * p.depth + k);
        for (int r = 0; r < R; r++) {
            Lanes inputs = *(const Lanes*)(input + r * p.depth + k);
            for (int c = 0; c < C; c++) sums[r][c] += inputs * weights[c];
        }
    }
#pragma GCC unroll 4
    for (int r = 0; r < R; r++)
#pragma GCC unroll 6
        for (int c = 0; c < C; c++) {
            const Lanes all = sums[r][c];
            const Narrow* halves = (const Narrow*)&all;
            const Narrow s = LANES == 8 ? halves[0] : halves[0] + halves[LANES / 16];
            float sum = ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
            p.output[(row + r) * p.columns + column + c] = sum + (p.bias ? p.bias[column + c] : 0);
        }
}

template <int LANES, int C>
static void all_rows(const Product& p, int64_t column) {
    // The next columns' weights are fetched at an even pace, over all of these columns' tiles.
    uintptr_t ahead = (uintptr_t)(p.weight + (column + C) * p.depth);
    int64_t pace = C * LANES * sizeof(float) / ((p.rows + ROWS - 1) / ROWS), row = 0;
    for (; row + ROWS <= p.rows; row += ROWS) tile<LANES, ROWS, C>(p, row, column, ahead, pace);
    if (p.rows - row == 3) tile<LANES, 3, C>(p, row, column, ahead, pace);
    if (p.rows - row == 2) tile<LANES, 2, C>(p, row, column, ahead, pace);
    if (p.rows - row == 1) tile<LANES, 1, C>(p, row, column, ahead, pace);
}

template <int LANES, int C>
static void all_columns(const Product& p, int64_t threads) {
    const int64_t tiled = p.columns - p.columns % C;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t column = 0; column < tiled; column += C) all_rows<LANES, C>(p, column);
    for (int64_t column = tiled; column < p.columns; column++) all_rows<LANES, 1>(p, column);
}

// A tile's sums and operands fill the registers: AVX-512 has 32 of them, and AVX2 has 16.
extern "C" void linear(const float* input, const float* weight, const float* bias, float* output,
                       int64_t rows, int64_t columns, int64_t depth, int64_t threads) {
    const Product p{input, weight, bias, output, rows, columns, depth};
#ifdef __AVX512F__
    if (depth % 16 == 0) return rows > ROWS ? all_columns<16, 6>(p, threads) : all_columns<16, 3>(p, threads);
#endif
    all_columns<8, 3>(p, threads);
}
