// What NumPy cannot do: fused multiply-add, and arithmetic in a chosen rounding mode.
#include <fenv.h>
#include <math.h>
#include <stddef.h>

enum { ADD, SUB, MUL, DIV, SQRT, FMA };
static const int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};

// `rows` holds three rows of `n` operands. The results replace the first.
#define DEFINE(name, T, sqrt, fma)                             \
    void name(int op, int mode, size_t n, volatile T *rows) {  \
        int previous = fegetround();                           \
        fesetround(modes[mode]);                               \
        for (size_t i = 0; i < n; i++) {                       \
            T a = rows[i], b = rows[n + i], c = rows[2 * n + i]; \
            rows[i] = op == ADD    ? a + b                     \
                      : op == SUB  ? a - b                     \
                      : op == MUL  ? a * b                     \
                      : op == DIV  ? a / b                     \
                      : op == SQRT ? sqrt(a)                   \
                                   : fma(a, b, c);             \
        }                                                      \
        fesetround(previous);                                  \
    }

DEFINE(gpusim_round_f32, float, sqrtf, fmaf)
DEFINE(gpusim_round_f64, double, sqrt, fma)
