// From the number of an element to where it lies in each of several strided operands.

#pragma once

#include "elements.h"

namespace srt {

template <int Operands> struct Axis {
    uint64 size;
    uint64 multiplier, shift;  // Together they divide by `size`, for which a GPU has no instruction.
    int64 strides[Operands];
};

// The rank is a parameter, so one compiled kernel serves every rank up to `Capacity`.
template <int Operands, int Capacity> struct Layout {
    uint64 rank;
    Axis<Operands> axes[Capacity];  // Innermost first.

    // Move each operand's place from element 0 to element `index`, which is below 2^63.
    __device__ __forceinline__ void advance(uint64 (&places)[Operands], uint64 index) const {
        if (rank == 1) return step(places, axes[0], index);
#pragma unroll 1
        for (uint32 at = 0; at < uint32(rank); ++at) {
            const Axis<Operands>& axis = axes[at];
            const uint64 outer = (__umul64hi(index, axis.multiplier) + index) >> axis.shift;
            step(places, axis, index - outer * axis.size);
            index = outer;
        }
    }

  private:
    SRT_INLINE void step(uint64 (&places)[Operands], const Axis<Operands>& axis, uint64 count) {
#pragma unroll
        for (int operand = 0; operand < Operands; ++operand) {
            places[operand] += count * axis.strides[operand];
        }
    }
};

}  // namespace srt
