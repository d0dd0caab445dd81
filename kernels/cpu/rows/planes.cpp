// Quantised values and their bit planes, 64 at a time.

#include "lanes.h"

namespace srt::cpu::SRT_ISA {
namespace {

constexpr int64 group = 64;

// Turn a square of 8 by 8 bits over: bit j of byte i becomes bit i of byte j.
SRT_INLINE uint64 transpose_bits(uint64 x) {
    uint64 swapped = (x ^ x >> 7) & 0x00aa00aa00aa00aa;
    x ^= swapped ^ swapped << 7;
    swapped = (x ^ x >> 14) & 0x0000cccc0000cccc;
    x ^= swapped ^ swapped << 14;
    swapped = (x ^ x >> 28) & 0x00000000f0f0f0f0;
    return x ^ swapped ^ swapped << 28;
}

// One byte of each value of a group, or eight planes of it: a word for every eight values.
union Slice {
    uint8 bytes[group];
    uint64 words[group / 8];
};

// Bit i of the result is one bit of byte i.
SRT_INLINE uint64 gather_bit(const Slice& slice, int bit) {
    uint64 bits = 0;
#ifdef __SSE2__
    using Words = uint64 __attribute__((vector_size(16), aligned(8)));
    using Bytes = char __attribute__((vector_size(16)));
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
        const Words words = reinterpret_cast<const Words*>(slice.words)[i] << (7 - bit);
        bits |= uint64(__builtin_ia32_pmovmskb128(Bytes(words))) << 16 * i;
    }
#else
    for (int i = 0; i < 8; ++i)
        bits |= ((slice.words[i] >> bit & 0x0101010101010101) * 0x0102040810204080 >> 56) << 8 * i;
#endif
    return bits;
}

// Dividing is the slow part of packing. Multiplying by the reciprocal gives the same level unless
// it lands very near a tie. This returns how far from a whole number it can be trusted.
double trusted_distance(const Planes& planes) {
    if (planes.precision > 16 || !__builtin_isnormal(1 / planes.scale)) return 0;
    return 0.5 - 0x1p-49 * (__builtin_fabs(planes.bias) + 0x1p17);
}

// Pack a whole group without dividing, or return false if any level is in doubt.
SRT_INLINE bool pack_quickly(const double* source, const Planes& planes, double reciprocal,
                             double trusted, uint8* target) {
    const double highest = double((1ll << planes.precision) - 1);
    const double lowest = planes.is_signed ? -highest : 0.0;
    int32 levels[group];
    int64 doubts = 0;
    SRT_LANES
    for (int64 i = 0; i < group; ++i) {
        double scaled = source[i] * reciprocal - planes.bias;
        scaled = scaled < lowest ? lowest : scaled;
        scaled = scaled > highest ? highest : scaled;
        const double shifted = scaled + 0x1.8p52;  // which rounds it into the low bits
        doubts += !(__builtin_fabs(scaled - (shifted - 0x1.8p52)) < trusted);
        levels[i] = int32(to_bits(shifted));
    }
    if (doubts) return false;
    if (planes.is_signed) {
        SRT_LANES
        for (int64 i = 0; i < group; ++i)
            levels[i] = levels[i] < 0 ? -levels[i] | 1 << planes.precision : levels[i];
    }
    const int depth = planes.precision + planes.is_signed;
    for (int first = 0; first < depth; first += 8) {
        Slice slice;
        SRT_LANES
        for (int64 i = 0; i < group; ++i) slice.bytes[i] = uint8(levels[i] >> first);
        SRT_LANES
        for (uint64& word : slice.words) word = __builtin_bswap64(word);
        for (int bit = 0; bit < minimum(8, depth - first); ++bit) {
            const uint64 plane = gather_bit(slice, bit);
            __builtin_memcpy(target + (first + bit) * planes.pitch, &plane, sizeof plane);
        }
    }
    return true;
}

}  // namespace

// A code is a magnitude with its sign in the next bit up, so that plane i holds bit i of the codes.
void pack(const double* source, int64 count, const Planes& where) {
    const Planes planes = where;
    const int depth = planes.precision + planes.is_signed;
    const double reciprocal = 1 / planes.scale, trusted = trusted_distance(planes);
    for (int64 start = 0; start < count; start += group) {
        const int64 length = minimum(group, count - start);
        if (length == group && trusted > 0 &&
            pack_quickly(source + start, planes, reciprocal, trusted, planes.data + start / 8))
            continue;
        uint64 codes[group];
        for (int64 i = 0; i < length; ++i) {
            const int64 level = quantize(source[start + i], planes.scale, planes.bias,
                                         planes.precision, planes.is_signed);
            codes[i] = level < 0 ? uint64(-level) | 1ull << planes.precision : uint64(level);
        }
        for (int64 i = length; i < group; ++i) codes[i] = 0;
        for (int lowest = 0; lowest < depth; lowest += 8) {
            Slice slice;
            for (int64 i = 0; i < group; ++i) slice.bytes[i] = uint8(codes[i] >> lowest);
            for (uint64& word : slice.words) word = transpose_bits(__builtin_bswap64(word));
            for (int bit = 0; bit < minimum(8, depth - lowest); ++bit) {
                uint8* plane = planes.data + (lowest + bit) * planes.pitch + start / 8;
                for (int64 i = 0; 8 * i < length; ++i) plane[i] = slice.bytes[8 * i + bit];
            }
        }
    }
}

void unpack(float* target, int64 count, const Planes& where) {
    const Planes planes = where;
    const int depth = planes.precision + planes.is_signed;
    const uint64 sign = 1ull << planes.precision;
    for (int64 start = 0; start < count; start += group) {
        const int64 length = minimum(group, count - start);
        uint64 codes[group] = {};
        for (int lowest = 0; lowest < depth; lowest += 8) {
            Slice slice{};
            for (int bit = 0; bit < minimum(8, depth - lowest); ++bit) {
                const uint8* plane = planes.data + (lowest + bit) * planes.pitch + start / 8;
                for (int64 i = 0; 8 * i < length; ++i)
                    slice.words[i] |= uint64(plane[i]) << 8 * bit;
            }
            for (uint64& word : slice.words) word = __builtin_bswap64(transpose_bits(word));
            for (int64 i = 0; i < group; ++i) codes[i] |= uint64(slice.bytes[i]) << lowest;
        }
        for (int64 i = 0; i < length; ++i) {
            const int64 size = int64(codes[i] & (sign - 1));
            target[start + i] =
                dequantize(codes[i] & sign ? -size : size, planes.scale, planes.bias);
        }
    }
}

}  // namespace srt::cpu::SRT_ISA
