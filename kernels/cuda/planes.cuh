// Quantised values as bit planes. A thread handles eight elements, which is one byte of each plane.

#pragma once

#include "cuda/packets.cuh"

namespace srt {

struct PlaneArguments {
    uint64 source;
    double scale, bias;
    uint64 target;
    uint64 scratch;  // Unused.
    uint64 count, precision, is_signed;
};

template <class T> SRT_INLINE void pack(const PlaneArguments& arguments) {
    constexpr int lanes = 16 / sizeof(T);
    using Values = Packet<T, lanes>;
    const uint64 plane_size = (arguments.count + 7) / 8;
    const int precision = arguments.precision;
#pragma unroll 1
    for (uint64 byte = thread_index(); byte < plane_size; byte += thread_count()) {
        const uint64 left = arguments.count - byte * 8;
        uint64 sizes[8];
        uint32 signs = 0;
#pragma unroll
        for (int first = 0; first < 8; first += lanes) {
            const uint64 address = arguments.source + (byte * 8 + first) * sizeof(T);
            const Values values =
                left >= 8 && address % 16 == 0 ? Values::load(address) : Values::of([&](int lane) {
                    return first + lane < left ? global<T>(address)[lane] : T(0);
                });
#pragma unroll
            for (int lane = 0; lane < lanes; ++lane) {
                int64 level = quantize(values[lane], arguments.scale, arguments.bias, precision,
                                       arguments.is_signed);
                if (first + lane >= left) level = 0;
                sizes[first + lane] = level < 0 ? -level : level;
                signs = signs << 1 | (level < 0);
            }
        }
        uint8* target = global<uint8>(arguments.target) + byte;
#pragma unroll 1
        for (int plane = 0; plane < precision; ++plane, target += plane_size) {
            uint32 bits = 0;
#pragma unroll
            for (int i = 0; i < 8; ++i) bits = bits << 1 | (sizes[i] >> plane & 1);
            *target = bits;
        }
        if (arguments.is_signed) *target = signs;
    }
}

SRT_INLINE void unpack(const PlaneArguments& arguments) {
    const uint64 plane_size = (arguments.count + 7) / 8;
    const int precision = arguments.precision;
#pragma unroll 1
    for (uint64 byte = thread_index(); byte < plane_size; byte += thread_count()) {
        const uint8* source = global<uint8>(arguments.source) + byte;
        int64 sizes[8] = {};
#pragma unroll 1
        for (int plane = 0; plane < precision; ++plane, source += plane_size) {
            const uint32 bits = *source;
#pragma unroll
            for (int i = 0; i < 8; ++i) sizes[i] |= int64(bits >> (7 - i) & 1) << plane;
        }
        const uint32 signs = arguments.is_signed ? *source : 0;
#pragma unroll
        for (int first = 0; first < 8; first += 4) {
            const auto values = Packet<float, 4>::of([&](int lane) {
                const int i = first + lane;
                const int64 level = signs >> (7 - i) & 1 ? -sizes[i] : sizes[i];
                return dequantize(level, arguments.scale, arguments.bias);
            });
            const uint64 index = byte * 8 + first;
            const uint64 address = arguments.target + index * sizeof(float);
            if (index + 4 <= arguments.count && address % 16 == 0) {
                values.store(address);
            } else {
#pragma unroll
                for (int lane = 0; lane < 4; ++lane) {
                    if (index + lane < arguments.count) global<float>(address)[lane] = values[lane];
                }
            }
        }
    }
}

}  // namespace srt
