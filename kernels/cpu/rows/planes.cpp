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

}  // namespace

// A code is a magnitude with its sign in the next bit up, so that plane i holds bit i of the codes.
void pack(const double* source, int64 count, const Planes& where) {
    const Planes planes = where;
    const int depth = planes.precision + planes.is_signed;
    for (int64 start = 0; start < count; start += group) {
        const int64 length = minimum(group, count - start);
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
