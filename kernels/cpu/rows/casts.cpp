// Conversions between every pair of dtypes.

#include "lanes.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace srt::cpu::SRT_ISA {
namespace {

template <class To> struct Cast {
    template <class From> SRT_INLINE To of(From x) {
        if constexpr (is_same<From, boolean> && is_float<To>) {
            // GCC leaves the plain form scalar.
            return from_bits<To>(Bits<To>(-Bits<To>(truth(x))) & to_bits(cast<To>(1.0f)));
        } else {
            return cast<To>(x);
        }
    }
};

#ifdef __F16C__
// Compilers do not recognise the portable rule as the instruction that does the same.
template <class To, class From>
void convert_halves(const Rows* slots, const uint8* args, int64 width, int64 height) {
    if (width < 8) return map_rows<Cast<To>, To, From, 1>(slots, args, width, height);
    const Rows out = slots[args[0]], in = slots[args[1]];
    for (int64 row = 0; row < height; ++row) {
        for (int64 column = 0; column < width; column += 8) {
            const int64 start = minimum(column, width - 8);
            To* to = reinterpret_cast<To*>(out.data + row * out.pitch) + start;
            const From* from = reinterpret_cast<const From*>(in.data + row * in.pitch) + start;
            if constexpr (is_same<To, float>) {
                const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
                _mm256_storeu_ps(to, _mm256_cvtph_ps(halves));
            } else {
                const __m128i halves =
                    _mm256_cvtps_ph(_mm256_loadu_ps(from), _MM_FROUND_TO_NEAREST_INT);
                _mm_storeu_si128(reinterpret_cast<__m128i*>(to), halves);
            }
        }
    }
}
#endif

template <class To, class From> RowFunction cast_between() {
    if constexpr (is_float<To> || is_float<From>) {
        return map_rows<Cast<To>, To, From, 1>;
    } else if constexpr (sizeof(To) > sizeof(From)) {
        return map_rows<Cast<Signless<To>>, Signless<To>, From, 1>;
    } else {
        return map_rows<Cast<Signless<To>>, Signless<To>, Signless<From>, 1>;
    }
}

}  // namespace

RowFunction cast_rows(DType to, DType from) {
#ifdef __F16C__
    if (to == DType::float32 && from == DType::float16) return convert_halves<float, float16>;
    if (to == DType::float16 && from == DType::float32) return convert_halves<float16, float>;
#endif
    return with_type(to, [=]<class To>(To) {
        return with_type(from, []<class From>(From) { return cast_between<To, From>(); });
    });
}

}  // namespace srt::cpu::SRT_ISA
