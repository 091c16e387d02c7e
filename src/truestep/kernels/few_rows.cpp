// output = input @ weight.T + bias in fp32, for the few rows of a decoding step.
// The weights are read from memory once, in order, and fetched ahead while the last ones are multiplied.
#include <cstdint>

typedef float Lanes __attribute__((vector_size(32), aligned(4), may_alias));
constexpr int LANES = 8;
constexpr int ROWS = 4, COLUMNS = 3;  // a tile's 12 sums and its operands fill AVX2's 16 registers

struct Product {
    const float *input, *weight, *bias;  // [rows, depth], [columns, depth], [columns] or null
    float* output;                       // [rows, columns]
    int64_t rows, columns, depth;        // depth is a multiple of LANES
};

template <int R, int C>
static inline void tile(const Product& p, int64_t row, int64_t column, uintptr_t& ahead, int64_t pace) {
    const float *input = p.input + row * p.depth, *weight = p.weight + column * p.depth;
    Lanes sums[R][C] = {};
    for (int64_t k = 0; k < p.depth; k += LANES, ahead += pace) {
        __builtin_prefetch((const void*)ahead);
        __builtin_prefetch((const void*)(ahead + pace / 2));
        Lanes weights[C];
        for (int c = 0; c < C; c++) weights[c] = *(const Lanes*)(weight + c * p.depth + k);
        for (int r = 0; r < R; r++) {
            Lanes inputs = *(const Lanes*)(input + r * p.depth + k);
            for (int c = 0; c < C; c++) sums[r][c] += inputs * weights[c];
        }
    }
#pragma GCC unroll 4
    for (int r = 0; r < R; r++)
#pragma GCC unroll 3
        for (int c = 0; c < C; c++) {
            Lanes s = sums[r][c];
            float sum = ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]));
            p.output[(row + r) * p.columns + column + c] = sum + (p.bias ? p.bias[column + c] : 0);
        }
}

template <int C>
static void all_rows(const Product& p, int64_t column) {
    // The next columns' weights are fetched at an even pace, over all of these columns' tiles.
    uintptr_t ahead = (uintptr_t)(p.weight + (column + C) * p.depth);
    int64_t pace = C * sizeof(Lanes) / ((p.rows + ROWS - 1) / ROWS), row = 0;
    for (; row + ROWS <= p.rows; row += ROWS) tile<ROWS, C>(p, row, column, ahead, pace);
    if (p.rows - row == 3) tile<3, C>(p, row, column, ahead, pace);
    if (p.rows - row == 2) tile<2, C>(p, row, column, ahead, pace);
    if (p.rows - row == 1) tile<1, C>(p, row, column, ahead, pace);
}

extern "C" void linear(const float* input, const float* weight, const float* bias, float* output,
                       int64_t rows, int64_t columns, int64_t depth, int64_t threads) {
    const Product p{input, weight, bias, output, rows, columns, depth};
    const int64_t tiled = columns - columns % COLUMNS;
#pragma omp parallel for schedule(static) num_threads(threads)
    for (int64_t column = 0; column < tiled; column += COLUMNS) all_rows<COLUMNS>(p, column);
    for (int64_t column = tiled; column < columns; column++) all_rows<1>(p, column);
}
