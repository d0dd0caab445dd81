// The minimum or maximum of several rows, in one pass.

#include "lanes.h"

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

template <class Rule, class T, int Arity = max_arity> RowFunction of_arity(int arity) {
    if constexpr (Arity > 2) {
        if (arity < Arity) return of_arity<Rule, T, Arity - 1>(arity);
    }
    return map_rows<Rule, T, T, Arity>;
}

}  // namespace

RowFunction extreme(Op op, DType dtype, int arity) {
    return with_type(dtype, [=]<class T>(T) {
        return op == Op::maximum ? of_arity<Extreme<true>, T>(arity)
                                 : of_arity<Extreme<false>, T>(arity);
    });
}

}  // namespace srt::cpu::SRT_ISA
