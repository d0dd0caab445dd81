// From the number of an element to where it lies in each of several strided operands.

#pragma once

#include "elements.h"

namespace srt {

// A size, and what it takes to divide by it, for which a GPU has no instruction.
struct Divisor {
    uint64 size;
    uint64 multiplier, shift;

    // Divide a number below 2^63 in place, and return the remainder.
    __device__ __forceinline__ uint64 split(uint64& number) const {
        const uint64 whole = number;
        number = (__umul64hi(whole, multiplier) + whole) >> shift;
        return whole - number * size;
    }
};

template <int Operands> struct Axis : Divisor {
    int64 strides[Operands];
};

// The rank is a parameter, so one compiled kernel serves every rank up to `Capacity`.
template <int Operands, int Capacity> struct Layout {
    uint64 rank;
    Axis<Operands> axes[Capacity];  // Innermost first.

    // Move the places of the operands from `first` on, from element 0 to element `index`.
    template <int Count>
    __device__ __forceinline__ void advance(uint64 (&places)[Count], uint64 index,
                                            uint32 first = 0) const {
        const auto step = [&](const Axis<Operands>& axis, uint64 count) {
#pragma unroll
            for (int at = 0; at < Count; ++at) places[at] += count * axis.strides[first + at];
        };
        const uint32 outermost = rank - 1;
#pragma unroll 1
        for (uint32 at = 0; at < outermost; ++at) step(axes[at], axes[at].split(index));
        step(axes[outermost], index);
    }
};

}  // namespace srt
