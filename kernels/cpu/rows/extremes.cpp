// The minimum or maximum of several rows, in one pass.

#include "lanes.h"

namespace srt::cpu::avx2 {
RowFunction extreme(Op, DType, int arity, bool clamped);
}

namespace srt::cpu::SRT_ISA {
namespace {

template <bool Maximum> struct Extreme {
    template <class T, class... More> SRT_INLINE T of(T first, More... more) {
        if constexpr (is_half<T> || is_same<T, boolean>) {
            return from_key<Maximum, T>(of(to_key<Maximum>(first), to_key<Maximum>(more)...));
        } else {
            ((first = pick<Maximum>(first, more)), ...);
            return first;
        }
    }
};

template <bool Maximum> struct Clamped {
    template <class T, class... More> SRT_INLINE T of(T bound, More... more) {
        return pick<!Maximum>(bound, Extreme<Maximum>::of(more...));
    }
};

template <class Rule, class T, int Least, int Arity = max_arity> RowFunction of_arity(int arity) {
    if constexpr (Arity > Least) {
        if (arity < Arity) return of_arity<Rule, T, Least, Arity - 1>(arity);
    }
    return map_rows<Rule, T, T, Arity, true>;
}

template <bool Maximum, class T> RowFunction choose(int arity, bool clamped) {
    if (!clamped) return of_arity<Extreme<Maximum>, T, 2>(arity);
    // Halves are held up by arithmetic, so saving them a pass is not worth the code.
    if constexpr (is_half<T> || is_same<T, boolean>) return nullptr;
    else return of_arity<Clamped<Maximum>, T, 3>(arity);
}

}  // namespace

RowFunction extreme(Op op, DType dtype, int arity, bool clamped) {
    return with_type(dtype, [=]<class T>(T) {
        if constexpr (vector_bytes > load_bytes && !is_float<T> && sizeof(T) < 8) {
            return avx2::extreme(op, dtype, arity, clamped);
        } else {
            return op == Op::maximum ? choose<true, T>(arity, clamped)
                                     : choose<false, T>(arity, clamped);
        }
    });
}

}  // namespace srt::cpu::SRT_ISA
