// Reading and writing global memory several elements at a time.

#pragma once

#include "elements.h"

namespace srt {

constexpr uint32 block_size = 256;  // Of every kernel here. The launch plans assume the same.

// __cvta_global_to_generic would be more exact, but can send NVRTC 13.0 into an endless loop.
template <class T> SRT_INLINE T* global(uint64 address) { return reinterpret_cast<T*>(address); }

SRT_INLINE uint64 thread_index() { return uint64(blockIdx.x) * block_size + threadIdx.x; }
SRT_INLINE uint64 thread_count() { return uint64(gridDim.x) * block_size; }

// Neighbouring elements that one access moves. They stay packed as they are in memory, or sixteen
// bytes would take sixteen registers.
template <class T, int Lanes> struct Packet {
    static constexpr int bytes = Lanes * sizeof(T);
    static_assert(bytes <= 16);

    uint32 words[(bytes + 3) / 4] = {};

    __device__ __forceinline__ T operator[](int lane) const {
        const int at = lane * sizeof(T);
        if constexpr (sizeof(T) == 8) {
            return from_bits<T>(uint64(words[at / 4 + 1]) << 32 | words[at / 4]);
        } else {
            return from_bits<T>(words[at / 4] >> at % 4 * 8);
        }
    }

    template <class Element> SRT_INLINE Packet of(Element element) {
        Packet packet;
#pragma unroll
        for (int lane = 0; lane < Lanes; ++lane) {
            const int at = lane * sizeof(T);
            const Bits<T> bits = to_bits<T>(element(lane));
            packet.words[at / 4] |= uint32(bits) << at % 4 * 8;
            if constexpr (sizeof(T) == 8) packet.words[at / 4 + 1] = uint32(bits >> 32);
        }
        return packet;
    }

    // The address is a multiple of `bytes`. The widest accesses are spelled out, because the
    // optimiser splits them up when it finds narrow ones in a neighbouring branch.
    SRT_INLINE Packet load(uint64 address) {
        if constexpr (bytes == 16) {
            uint32 a, b, c, d;
            asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                         : "l"(address));
            return {{a, b, c, d}};
        } else if constexpr (bytes == 8) {
            const uint2 two = *global<uint2>(address);
            return {{two.x, two.y}};
        } else {
            return {{*global<typename Integers<bytes>::Unsigned>(address)}};
        }
    }

    // The elements are `stride` bytes apart, at any address.
    SRT_INLINE Packet gather(uint64 address, int64 stride) {
        return of([&](int lane) { return *global<T>(address + lane * stride); });
    }

    __device__ __forceinline__ void store(uint64 address) const {
        if constexpr (bytes == 16) {
            asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
                         "r"(words[1]), "r"(words[2]), "r"(words[3])
                         : "memory");
        } else if constexpr (bytes == 8) {
            *global<uint2>(address) = {words[0], words[1]};
        } else {
            *global<typename Integers<bytes>::Unsigned>(address) = words[0];
        }
    }
};

}  // namespace srt
