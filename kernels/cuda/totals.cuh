// Running totals, and how threads and blocks merge them. The order of merging depends on the launch
// geometry alone, never on timing, so a float sum repeats bit for bit.

#pragma once

#include "cuda/packets.cuh"

namespace srt {

// A total starts empty. It can `take` an element, `merge` another total, and give its `result`.
// `from_above` returns the total of the thread that is so many lanes further on in the warp.

template <class T, bool Highest> struct Extreme {
    // Floats are compared as integer ranks, which makes each step one instruction.
    SRT_INLINE auto key(T x) {
        if constexpr (is_float<T>) return rank<Highest>(x);
        else return widen(x);
    }
    using Key = decltype(key(T()));
    static constexpr Key lowest = is_signed_integer<Key> ? Key(sign_bit<Key>) : Key(0);

    Key best = Highest ? lowest : Key(~lowest);

    template <class From> __device__ void take(From x) { merge({key(cast<T>(x))}); }
    __device__ void merge(Extreme other) {
        best = Highest ? maximum(best, other.best) : minimum(best, other.best);
    }
    __device__ Extreme from_above(uint32 by) const {
        return {Key(__shfl_down_sync(~0u, best, by))};
    }
    __device__ T result() const {
        if constexpr (is_float<T>) return from_rank<Highest, T>(best);
        else return cast<T>(best);
    }
};

template <class T> using Min = Extreme<T, false>;
template <class T> using Max = Extreme<T, true>;

template <class T> struct MinMax {
    Min<T> low;
    Max<T> high;

    template <class From> __device__ void take(From x) { low.take(x), high.take(x); }
    __device__ void merge(MinMax other) { low.merge(other.low), high.merge(other.high); }
};

template <class T> struct Sum {
    T sum = 0;

    template <class From> __device__ void take(From x) { sum = add(sum, cast<T>(x)); }
    __device__ void merge(Sum other) { sum = add(sum, other.sum); }
    __device__ Sum from_above(uint32 by) const { return {T(__shfl_down_sync(~0u, sum, by))}; }
    __device__ T result() const { return sum; }
};

// The threads of a block that work on one total: `size` of them, `pitch` threads apart.
struct Team {
    uint32 size, pitch;  // Powers of two.
    uint32 member;       // This thread's number in its team.

    // Return the whole team's total to member 0. Every thread of the block must call this.
    template <class Total> __device__ __forceinline__ Total merged(Total total) const {
        Total* const totals = reinterpret_cast<Total*>(board());
#pragma unroll 1
        for (uint32 half = size / 2; half; half /= 2) {
            if (member >= half && member < 2 * half) totals[threadIdx.x] = total;
            __syncthreads();
            if (member < half) total.merge(totals[threadIdx.x + half * pitch]);
        }
        __syncthreads();  // The next call writes to the board again.
        return total;
    }

  private:
    SRT_INLINE void* board() {
        __shared__ uint64 words[2 * block_size];
        return words;
    }
};

// Return the whole block's total to thread 0. This is quicker than a team, but takes another order,
// so it is no use for a float sum. Every thread of the block must call this.
template <class Total> SRT_INLINE Total merged_in_any_order(Total total) {
    constexpr uint32 warp = 32, warps = block_size / warp;
    __shared__ uint64 words[warps];
    Total* const totals = reinterpret_cast<Total*>(words);
#pragma unroll
    for (uint32 half = warp / 2; half; half /= 2) total.merge(total.from_above(half));
    if (threadIdx.x % warp == 0) totals[threadIdx.x / warp] = total;
    __syncthreads();
#pragma unroll 1
    for (uint32 at = 1; threadIdx.x == 0 && at < warps; ++at) total.merge(totals[at]);
    __syncthreads();  // The next call writes to the words again.
    return total;
}

// Memory through which blocks pass on their totals. It belongs to a queue or an executable graph,
// whose kernels run one at a time.
struct Scratch {
    static constexpr uint32 counters = 1024;

    uint32 arrivals[counters];  // Zero between kernels.

    template <class Total> __device__ Total* totals(uint64 skipped_words = 0) {
        return reinterpret_cast<Total*>(reinterpret_cast<uint64*>(this + 1) + skipped_words);
    }

    // Tell whether this block is the last of `blocks` to arrive at a counter. If so, it sees all
    // that the others wrote before they arrived. Every thread of the block must call this.
    __device__ __forceinline__ bool arrives_last(uint32 counter, uint32 blocks) {
        __shared__ bool last;
        __syncthreads();
        if (threadIdx.x == 0) {
            // A fence releases only through an atomic of its own thread, and covers the other
            // threads' writes only if it follows the barrier.
            __threadfence();
            last = atomicInc(&arrivals[counter], blocks - 1) == blocks - 1;  // Wraps to zero.
            __threadfence();
        }
        __syncthreads();
        return last;
    }
};

}  // namespace srt
