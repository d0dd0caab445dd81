// Elementwise work in one pass over memory. The steps between loads and stores are generated.

#pragma once

#include "cuda/layout.cuh"
#include "cuda/totals.cuh"

namespace srt {

template <int Operands, int Capacity> struct MapArguments {
    static constexpr int operands = Operands;

    uint64 words[Operands];
    uint64 scratch;
    uint64 count;    // Of elements.
    uint64 packets;  // How many whole packets there are, or 0 if the strides allow none.
    uint64 scalars;  // A bit for each operand whose word is its value.
    uint64 alignments[Operands];  // The low bits of each word that must be 0 to move packets.
    Layout<Operands, Capacity> layout;
};

// One thread's place in every operand, where it handles `Lanes` neighbouring elements.
template <int Lanes, class Arguments> struct Cursor {
    const Arguments& arguments;
    uint64 places[Arguments::operands];

    __device__ __forceinline__ Cursor(const Arguments& arguments, uint64 index)
        : arguments(arguments) {
#pragma unroll
        for (int operand = 0; operand < Arguments::operands; ++operand) {
            places[operand] = arguments.words[operand];
        }
        arguments.layout.advance(places, index);
    }
};

// Every thread takes the same side of these branches. They save a kernel for each way to mix
// tensors, broadcasts and scalars.
template <class T, int Lanes, class Arguments>
SRT_INLINE Packet<T, Lanes> load(const Cursor<Lanes, Arguments>& at, int operand) {
    const bool repeated = at.arguments.layout.axes[0].strides[operand] == 0;
    if (Lanes > 1 && !repeated) return Packet<T, Lanes>::load(at.places[operand]);
    const bool scalar = at.arguments.scalars >> operand & 1;
    const T value = scalar ? from_bits<T>(at.places[operand]) : *global<T>(at.places[operand]);
    return Packet<T, Lanes>::of([&](int) { return value; });
}

template <int Lanes, class Arguments, class Step>
SRT_INLINE auto each(const Cursor<Lanes, Arguments>&, Step step) {
    return Packet<decltype(step(0)), Lanes>::of(step);
}

template <class T, int Lanes, class Arguments>
SRT_INLINE void store(const Cursor<Lanes, Arguments>& at, int operand, Packet<T, Lanes> values) {
    values.store(at.places[operand]);
}

// An output that is a total over every element.
template <class Total> struct Fold {
    int operand;
    Total total;

    template <class T, int Lanes> __device__ __forceinline__ void take(Packet<T, Lanes> values) {
#pragma unroll
        for (int lane = 0; lane < Lanes; ++lane) total.take(values[lane]);
    }

    __device__ __forceinline__ void merge_threads() {
        total = Team{block_size, 1, threadIdx.x}.merged(total);
    }

    __device__ __forceinline__ void publish(Total* totals) const {
        if (threadIdx.x == 0) totals[blockIdx.x] = total;
    }

    __device__ __forceinline__ void merge_blocks(const Total* totals) {
        total = {};
#pragma unroll 1
        for (uint32 block = threadIdx.x; block < gridDim.x; block += block_size) {
            total.merge(totals[block]);
        }
        merge_threads();
    }

    __device__ __forceinline__ void write(const uint64* words) const {
        if (threadIdx.x == 0) *global<decltype(total.result())>(words[operand]) = total.result();
    }
};

template <class Arguments, class... Totals>
SRT_INLINE void finish(const Arguments& arguments, Fold<Totals>&... folds) {
    (folds.merge_threads(), ...);
    if (gridDim.x > 1) {
        Scratch& scratch = *global<Scratch>(arguments.scratch);
        uint32 row = 0;
        (folds.publish(scratch.totals<Totals>(gridDim.x * row++)), ...);
        if (!scratch.arrives_last(0, gridDim.x)) return;
        row = 0;
        (folds.merge_blocks(scratch.totals<Totals>(gridDim.x * row++)), ...);
    }
    (folds.write(arguments.words), ...);
}

// Call `steps` with cursors that cover each element once: in packets as far as the strides and
// this launch's addresses allow, and then one by one.
template <int Lanes, class Arguments, class Steps, class... Folds>
SRT_INLINE void map(const Arguments& arguments, Steps steps, Folds... folds) {
    uint32 misaligned = 0;
#pragma unroll
    for (int operand = 0; operand < Arguments::operands; ++operand) {
        misaligned |= arguments.words[operand] & arguments.alignments[operand];
    }
    const uint64 packets = misaligned ? 0 : arguments.packets;
#pragma unroll 1
    for (uint64 packet = thread_index(); packet < packets; packet += thread_count()) {
        steps(Cursor<Lanes, Arguments>(arguments, packet * Lanes), folds...);
    }
#pragma unroll 1
    for (uint64 i = packets * Lanes + thread_index(); i < arguments.count; i += thread_count()) {
        steps(Cursor<1, Arguments>(arguments, i), folds...);
    }
    if constexpr (sizeof...(Folds) > 0) finish(arguments, folds...);
}

}  // namespace srt
