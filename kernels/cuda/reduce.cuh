// Reductions over some axes of one input.
//
// A team of threads works on each result, and the teams of a block cover a tile of results. When
// there are too few tiles to fill the GPU, the blocks along the grid's y share each one.
//
// Threads take elements in groups of sixteen bytes, whether or not one load can fetch a group, so
// the order of a float sum does not depend on the address.

#pragma once

#include "cuda/layout.cuh"
#include "cuda/totals.cuh"

namespace srt {

template <int Outputs, int Capacity> struct ReduceArguments {
    uint64 words[1 + Outputs];
    uint64 scratch;
    uint64 results;
    uint64 elements, groups;  // For each result.
    uint64 row_size;          // The innermost reduced axis, which groups divide.
    int64 row_stride;
    uint64 team_size, team_pitch;
    Layout<1 + Outputs, Capacity> kept;
    Layout<2, Capacity> reduced;  // Of groups: the address, and the position in the row.
};

template <class T> struct Mean : Sum<T> {};

template <class Result, class Total>
SRT_INLINE void write(Total total, const uint64* places, uint64) {
    *global<Result>(places[1]) = cast<Result>(total.result());
}

template <class Result, class T>
SRT_INLINE void write(Mean<T> total, const uint64* places, uint64 elements) {
    *global<Result>(places[1]) = cast<Result>(total.result() / T(elements));
}

template <class Result, class T>
SRT_INLINE void write(MinMax<T> total, const uint64* places, uint64) {
    *global<Result>(places[1]) = total.low.result();
    *global<Result>(places[2]) = total.high.result();
}

// Return the total of every `step`th group from `first` on, of the input that starts at `base`.
// A thread fetches up to four whole groups before it looks at any, and then takes them in order.
template <class T, class Total, class Arguments>
SRT_INLINE Total accumulate(const Arguments& arguments, uint64 base, uint64 first, uint64 step) {
    constexpr int lanes = 16 / sizeof(T), together = 4;
    using Group = Packet<T, lanes>;
    const int64 stride = arguments.row_stride;
    Total total;
#pragma unroll 1
    for (uint64 group = first; group < arguments.groups;) {
        uint64 addresses[together] = {};
        uint64 left;
        uint32 whole = 0, scattered = stride != sizeof(T);
#pragma unroll
        for (int at = 0; at < together; ++at) {
            if (group + at * step >= arguments.groups) break;
            uint64 places[2] = {base, 0};
            arguments.reduced.advance(places, group + at * step);
            addresses[at] = places[0];
            left = arguments.row_size - places[1];
            if (left < lanes) break;
            scattered |= places[0] % 16;
            ++whole;
        }
        if (!whole) {
#pragma unroll 1
            for (uint32 lane = 0; lane < uint32(left); ++lane) {
                total.take(*global<T>(addresses[0] + lane * stride));
            }
            group += step;
            continue;
        }

        Group groups[together];
        if (scattered) {
            // Each element takes a load and a register, and sixteen of those are enough.
            constexpr int most = lanes <= 4 ? together : 16 / lanes;
            whole = minimum(whole, uint32(most));
#pragma unroll
            for (int at = 0; at < most; ++at) {
                groups[at] = Group::gather(at < whole ? addresses[at] : addresses[0], stride);
            }
        } else {
#pragma unroll
            for (int at = 0; at < together; ++at) {
                if (at < whole) groups[at] = Group::load(addresses[at]);
            }
        }
#pragma unroll
        for (int at = 0; at < together; ++at) {
            if (at == whole) break;
#pragma unroll
            for (int lane = 0; lane < lanes; ++lane) total.take(groups[at][lane]);
        }
        group += whole * step;
    }
    return total;
}

template <class T, class Total, class Result, int Outputs, int Capacity>
SRT_INLINE void reduce(const ReduceArguments<Outputs, Capacity>& arguments) {
    const uint32 size = arguments.team_size, pitch = arguments.team_pitch;
    const Team team{size, pitch, threadIdx.x / pitch & (size - 1)};
    const uint32 teams = block_size / size;
    const uint32 team_number = pitch == 1 ? threadIdx.x / size : threadIdx.x & (pitch - 1);
#pragma unroll 1
    for (uint64 tile = blockIdx.x; tile * teams < arguments.results; tile += gridDim.x) {
        const uint64 result = tile * teams + team_number;
        const bool wanted = result < arguments.results;
        uint64 places[1 + Outputs];
#pragma unroll
        for (int operand = 0; operand <= Outputs; ++operand) {
            places[operand] = arguments.words[operand];
        }
        arguments.kept.advance(places, result);

        const uint64 first = wanted ? blockIdx.y * size + team.member : arguments.groups;
        Total total = accumulate<T, Total>(arguments, places[0], first, gridDim.y * size);
        total = team.merged(total);
        if (gridDim.y > 1) {
            Scratch& scratch = *global<Scratch>(arguments.scratch);
            Total* const shares = scratch.totals<Total>() + result * gridDim.y;
            if (wanted && team.member == 0) shares[blockIdx.y] = total;
            if (!scratch.arrives_last(tile, gridDim.y)) continue;
            total = {};
#pragma unroll 1
            for (uint32 share = team.member; wanted && share < gridDim.y; share += size) {
                total.merge(shares[share]);
            }
            total = team.merged(total);
        }
        if (wanted && team.member == 0) write<Result>(total, places, arguments.elements);
    }
}

}  // namespace srt
