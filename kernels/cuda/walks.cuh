// How the threads of an elementwise kernel divide the elements among them.
//
// Finding an element in every operand costs far more than most operators do. So a thread finds one,
// and then *walks*: it takes steps along one axis, each a fixed number of bytes in each operand.
//
// streamrt/backends/cuda/walks.py chooses the axis and the lengths.

#pragma once

#include "cuda/layout.cuh"
#include "cuda/packets.cuh"

namespace srt {

struct Walk {
    uint64 first;  // The number of an element.
    uint32 length;
};

// A *span* is the elements of the walked axis and all axes inside it. It is cut into *bands*, each
// one step wide. Neighbouring threads start side by side in a band, however short the rows are.
struct Walks {
    uint64 count;
    uint64 lanes;   // How many neighbouring elements each step takes.
    uint64 odd;     // How many elements at the very end that leaves out.
    uint64 length;  // Of all but the last walks in a span.
    uint64 span;
    uint64 bands, rest;  // A span is so many whole bands, and so many more elements.
    Divisor width;       // Of a band.
    Divisor stages;      // How many walks it takes to cross a span.

    __device__ __forceinline__ Walk find(uint64 number) const {
        uint64 first = number * uint32(lanes), across = first, band = 0;
        if (first >= width.size) {
            across = width.split(first);
            band = stages.split(first) * uint32(length);
            first = first * span + band * width.size + across;
        }
        return {first, uint32(minimum(bands + (across + lanes <= rest) - band, length))};
    }
};

// Square tiles of the two innermost axes, for inputs that lie in memory along the second. A block
// copies a tile of each into shared memory, with neighbouring threads on neighbouring addresses,
// and then walks down it.
struct Tiles {
    uint64 shift;  // The logarithm of the side.
    Divisor across, down;

    // A thread's first cell. From there it goes down by a block's worth of cells at a time.
    __device__ uint32 column() const { return threadIdx.x & ((1 << shift) - 1); }
    __device__ uint32 row() const { return threadIdx.x >> shift; }
    __device__ uint32 rows_per_step() const { return block_size >> shift; }

    // Return how many steps a thread takes through a tile of so many columns and rows.
    __device__ uint32 steps(uint32 columns, uint32 rows) const {
        const uint32 cells = rows << shift;
        return column() < columns ? (cells + block_size - 1 - threadIdx.x) / block_size : 0;
    }

    // Return where a cell lies in a copy. The padding puts each column in another memory bank.
    __device__ uint32 offset(uint32 column, uint32 row, uint32 size) const {
        return column * ((size << shift) + maximum(size, 4u)) + row * size;
    }

    // Copy a tile whose elements have `size` bytes, which is one of the bits of `Sizes`.
    template <int Sizes, class... Rest>
    __device__ __forceinline__ void copy(uint32 size, Rest... rest) const {
        constexpr int least = Sizes & -Sizes;
        if constexpr (Sizes != least) {
            if (size != least) return copy<Sizes - least>(size, rest...);
        }
        copy_as<typename Integers<least>::Unsigned>(rest...);
    }

  private:
    // The tile's rows are neighbours in memory, so threads take its cells transposed.
    template <class T>
    __device__ __forceinline__ void copy_as(uint8* target, uint64 source, uint32 columns,
                                            uint32 rows, int64 column_stride,
                                            int64 row_stride) const {
        constexpr uint32 together = 4;
        const uint32 length = steps(rows, columns);
        const uint32 target_step = offset(rows_per_step(), 0, sizeof(T));
        const int64 source_step = rows_per_step() * column_stride;
        target += offset(row(), column(), sizeof(T));
        source += row() * column_stride + column() * row_stride;
#pragma unroll 1
        for (uint32 step = 0; step < length; step += together) {
            T values[together] = {};
#pragma unroll
            for (uint32 at = 0; at < together; ++at, source += source_step) {
                if (step + at < length) values[at] = *global<T>(source);
            }
            // A tile has room for whole turns of this loop, and nobody reads the surplus.
#pragma unroll
            for (uint32 at = 0; at < together; ++at, target += target_step) {
                *reinterpret_cast<T*>(target) = values[at];
            }
        }
    }
};

}  // namespace srt
