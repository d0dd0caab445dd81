// Whether a user's kernel takes what its signature says. The driver knows only the sizes of
// parameters, so the compiler is made to compare their types.
//
// This comes before the user's source, whose macros may have any short name. The assertions come
// after it, and so use only names that start with srt_.
//
// A kind is NumPy's letter, or else 'B' for bfloat16, 'c' plain char, 'e' enum, 'p' pointer,
// 's' structure or 'v' void.

#pragma once

struct __half;
struct __nv_bfloat16;

namespace srt_signature {

template <char Kind, unsigned long Size, bool Constant = false> struct Traits {
    static constexpr char kind = Kind;
    static constexpr unsigned long size = Size;
    static constexpr bool constant = Constant;
};

template <class T> struct Value : Traits<__is_enum(T) ? 'e' : 's', sizeof(T)> {};
template <class T> struct Value<const T> : Traits<Value<T>::kind, Value<T>::size, true> {};
template <class T> struct Value<volatile T> : Value<T> {};
template <class T> struct Value<const volatile T> : Value<const T> {};
template <class T> struct Value<T*> : Traits<'p', 8> {};
template <class T, unsigned long N> struct Value<T[N]> : Value<T> {};
template <class T, unsigned long N> struct Value<const T[N]> : Value<const T> {};
template <> struct Value<void> : Traits<'v', 0> {};
template <> struct Value<bool> : Traits<'b', 1> {};
template <> struct Value<char> : Traits<'c', 1> {};
template <> struct Value<float> : Traits<'f', 4> {};
template <> struct Value<double> : Traits<'f', 8> {};
template <> struct Value<::__half> : Traits<'f', 2> {};
template <> struct Value<::__nv_bfloat16> : Traits<'B', 2> {};
#define SRT_INTEGER(type) \
    template <> struct Value<signed type> : Traits<'i', sizeof(type)> {}; \
    template <> struct Value<unsigned type> : Traits<'u', sizeof(type)> {};
SRT_INTEGER(char) SRT_INTEGER(short) SRT_INTEGER(int) SRT_INTEGER(long) SRT_INTEGER(long long)
#undef SRT_INTEGER

template <class V> __host__ __device__ constexpr bool holds(char kind, unsigned long size) {
    const bool integer = kind == 'i' || kind == 'u';
    const bool only_bits = kind == 'b' || (size == 2 && !integer);
    return V::size == size && (V::kind == kind || (V::kind == 'u' && only_bits)
        || (V::kind == 'c' && (integer || kind == 'b')) || (V::kind == 'e' && integer));
}

template <class T, char Kind, unsigned long Size, bool Writes> struct srt_pointer {
    static constexpr bool srt_fits = false;
};
template <class T, char Kind, unsigned long Size, bool Writes>
struct srt_pointer<T*, Kind, Size, Writes> {
    using V = Value<T>;  // void, vectors and structures can stand for any dtype
    static constexpr bool srt_fits = !(Writes && V::constant)
        && (V::kind == 'v' || (V::kind == 's' && V::size % Size == 0) || holds<V>(Kind, Size));
};

template <class T, char Kind, unsigned long Size> struct srt_scalar {
    static constexpr bool srt_fits = holds<Value<T>>(Kind, Size);
};

template <int I, class... Ts> struct At { using type = void*; };
template <class T, class... Ts> struct At<0, T, Ts...> { using type = T; };
template <int I, class T, class... Ts> struct At<I, T, Ts...> : At<I - 1, Ts...> {};

template <class... Ts> struct List {
    static constexpr int srt_count = sizeof...(Ts);
    template <int I> using srt_at = typename At<I, Ts...>::type;
};

template <class... Ts> __host__ __device__ List<Ts...> srt_parameters_of(void (*)(Ts...));

}  // namespace srt_signature
