// Arithmetic, comparisons and the gradient.

#include "lanes.h"

namespace srt::cpu::SRT_ISA {
namespace {

#define SRT_RULE(Name, function) \
    struct Name { \
        template <class... T> SRT_INLINE auto of(T... x) { return function(x...); } \
    }

SRT_RULE(Gradient, gradient);
SRT_RULE(Add, add);
SRT_RULE(Subtract, subtract);
SRT_RULE(Multiply, multiply);
SRT_RULE(Equal, equal);
SRT_RULE(NotEqual, not_equal);
SRT_RULE(Less, less);
SRT_RULE(LessEqual, less_equal);
SRT_RULE(Not, logical_not);

template <class Rule, class T> RowFunction arithmetic() {
    if constexpr (is_same<T, boolean>) return nullptr;
    else return map_rows<Rule, T, T, 2>;
}

}  // namespace

RowFunction elementwise(Op op, DType dtype) {
    return with_type(dtype, [=]<class T>(T) -> RowFunction {
        using U = Signless<T>;
        switch (op) {
            case Op::gradient: return map_rows<Gradient, U, U, 3>;
            case Op::add: return arithmetic<Add, U>();
            case Op::subtract: return arithmetic<Subtract, U>();
            case Op::multiply: return arithmetic<Multiply, U>();
            case Op::equal: return map_rows<Equal, boolean, U, 2>;
            case Op::not_equal: return map_rows<NotEqual, boolean, U, 2>;
            case Op::less: return map_rows<Less, boolean, T, 2>;
            case Op::less_equal: return map_rows<LessEqual, boolean, T, 2>;
            case Op::logical_not: return map_rows<Not, boolean, boolean, 1>;
            default: return nullptr;
        }
    });
}

}  // namespace srt::cpu::SRT_ISA
