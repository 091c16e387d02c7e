// output = addend + left @ right in fp32, for operands of any strides, with AVX-512's 32 registers in mind.
// An output's terms are added in one order, whatever the number of threads, rows or columns.
#include <algorithm>
#include <cstdint>
#include <vector>

typedef float Lanes __attribute__((vector_size(64), aligned(4), may_alias));
typedef int32_t Indices __attribute__((vector_size(64)));
constexpr int64_t LANES = 16;
constexpr int64_t ROWS = 8, COLUMNS = 3 * LANES;  // a tile's 24 sums stay in registers
// A block of each operand is copied into the order in which tiles read it. Together they stay in a core's L2 cache.
constexpr int64_t BLOCK_ROWS = 96, BLOCK_COLUMNS = 384, BLOCK_DEPTH = 384;

struct Matrix {
    float* data;
    int64_t row_stride, column_stride;
    float* at(int64_t row, int64_t column) const { return data + row * row_stride + column * column_stride; }
    Matrix from(int64_t row, int64_t column) const { return {at(row, column), row_stride, column_stride}; }
    Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// Lane i of the result is lane `first + i / 2` of `a` where i is even, and of `b` where it is odd.
static inline Lanes interleaved(Lanes a, Lanes b, int first) {
#ifdef __clang__
    Lanes result;
    for (int i = 0; i < LANES; i++) result[i] = (i % 2 ? b : a)[first + i / 2];
    return result;
#else
    return __builtin_shuffle(a, b, first + Indices{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23});
#endif
}

static inline int64_t parts(int64_t size, int64_t part) { return (size + part - 1) / part; }

// Copies at most 16 x 16 values into rows that are WIDTH apart. Columns past the last are zero.
template <int64_t WIDTH>
static inline void copy_square(Matrix from, int64_t rows, int64_t columns, float* to) {
    if (columns == LANES && from.column_stride == 1) {
        for (int64_t r = 0; r < rows; r++) *(Lanes*)(to + r * WIDTH) = *(Lanes*)from.at(r, 0);
    } else if (columns == LANES && rows == LANES && from.row_stride == 1) {
        // Interleaving the first half of the vectors with the second, four times over, transposes them.
        Lanes rounds[5][LANES];
#pragma GCC unroll 16
        for (int c = 0; c < LANES; c++) rounds[0][c] = *(Lanes*)from.at(0, c);
#pragma GCC unroll 64
        for (int i = 0; i < 4 * LANES; i++) {
            const Lanes* pair = rounds[i / LANES] + i % LANES / 2;
            rounds[i / LANES + 1][i % LANES] = interleaved(pair[0], pair[LANES / 2], i % 2 * LANES / 2);
        }
#pragma GCC unroll 16
        for (int r = 0; r < LANES; r++) *(Lanes*)(to + r * WIDTH) = rounds[4][r];
    } else {
        for (int64_t r = 0; r < rows; r++)
            for (int64_t c = 0; c < LANES; c++) to[r * WIDTH + c] = c < columns ? *from.at(r, c) : 0;
    }
}

// Copies [depth, columns] into panels of [depth, WIDTH], reading in the order of the source's memory.
template <int64_t WIDTH>
static void pack(Matrix from, int64_t depth, int64_t columns, float* panels) {
    auto copy = [&](int64_t k, int64_t c) {
        float* to = panels + c / WIDTH * WIDTH * depth + k * WIDTH + c % WIDTH;
        copy_square<WIDTH>(from.from(k, c), std::min(LANES, depth - k), std::min(LANES, columns - c), to);
    };
    if (from.column_stride == 1)
        for (int64_t k = 0; k < depth; k += LANES)
            for (int64_t c = 0; c < columns; c += LANES) copy(k, c);
    else
        for (int64_t c = 0; c < columns; c += LANES)
            for (int64_t k = 0; k < depth; k += LANES) copy(k, c);
}

template <int VECTORS>
static void tile(const float* left, const float* right, int64_t depth, Matrix addend, Matrix output, int64_t rows,
                 int64_t columns) {
    Lanes sums[ROWS][VECTORS] = {};
    for (int64_t r = 0; r < rows; r++)
        for (int v = 0; v < VECTORS; v++) __builtin_prefetch(output.at(r, v * LANES), 1);
#pragma GCC unroll 2
    for (int64_t k = 0; k < depth; k++, left += LANES, right += COLUMNS)
#pragma GCC unroll 8
        for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 3
            for (int v = 0; v < VECTORS; v++) sums[r][v] += left[r] * *(const Lanes*)(right + v * LANES);
#pragma GCC unroll 8
    for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 3
        for (int v = 0; v < VECTORS; v++) {
            const Lanes sum = sums[r][v];
            const int64_t first = v * LANES, count = r < rows ? std::min(LANES, columns - first) : 0;
            if (count == LANES)
                *(Lanes*)output.at(r, first) = addend.data ? *(Lanes*)addend.at(r, first) + sum : sum;
            else
                for (int64_t c = 0; c < count; c++)
                    *output.at(r, first + c) = addend.data ? *addend.at(r, first + c) + sum[c] : sum[c];
        }
}

static void on_one_thread(Matrix left, Matrix right, Matrix addend, Matrix output, int64_t rows, int64_t columns,
                          int64_t depth) {
    struct alignas(64) Panels { float left[BLOCK_ROWS * BLOCK_DEPTH], right[BLOCK_COLUMNS * BLOCK_DEPTH]; };
    thread_local std::vector<Panels> own(1);
    Panels& panels = own[0];
    const int64_t step = parts(parts(depth, parts(depth, BLOCK_DEPTH)), LANES) * LANES;
    const int64_t width = parts(parts(columns, parts(columns, BLOCK_COLUMNS)), COLUMNS) * COLUMNS;
    for (int64_t column = 0; column < columns; column += width)
        for (int64_t k = 0; k < depth; k += step) {
            const int64_t deep = std::min(step, depth - k), wide = std::min(width, columns - column);
            const Matrix so_far = k ? output : addend;
            pack<COLUMNS>(right.from(k, column), deep, wide, panels.right);
            for (int64_t row = 0; row < rows; row += BLOCK_ROWS) {
                const int64_t high = std::min(BLOCK_ROWS, rows - row);
                pack<LANES>(left.from(row, k).transposed(), deep, high, panels.left);
                for (int64_t r = 0; r < high; r += ROWS)
                    for (int64_t c = 0; c < wide; c += COLUMNS) {
                        const int64_t count = std::min(COLUMNS, wide - c);
                        (count > 2 * LANES ? tile<3> : count > LANES ? tile<2> : tile<1>)(
                            panels.left + r / LANES * LANES * deep + r % LANES, panels.right + c * deep, deep,
                            so_far.from(row + r, column + c), output.from(row + r, column + c),
                            std::min(ROWS, high - r), count);
                    }
            }
        }
}

// The output's and the addend's columns are adjacent. The addend may be the output, or null with strides of zero.
extern "C" void matmul(Matrix left, Matrix right, Matrix addend, Matrix output, int64_t rows, int64_t columns,
                       int64_t depth, int64_t threads) {
    // Each thread gets a rectangle of the output. The squarest has the least to copy.
    int64_t high = rows, wide = columns;
    for (int64_t down = 1; down <= threads; down++) {
        const int64_t h = parts(parts(rows, down), LANES) * LANES;
        const int64_t w = parts(parts(columns, threads / down), LANES) * LANES;
        if (h * w + 2 * LANES * (h + w) < high * wide + 2 * LANES * (high + wide)) high = h, wide = w;
    }
#pragma omp parallel for collapse(2) schedule(static) num_threads(threads)
    for (int64_t row = 0; row < rows; row += high)
        for (int64_t column = 0; column < columns; column += wide)
            on_one_thread(left.from(row, 0), right.from(0, column), addend.from(row, column), output.from(row, column),
                          std::min(high, rows - row), std::min(wide, columns - column), depth);
}
