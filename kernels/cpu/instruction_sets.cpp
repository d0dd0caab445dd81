// Which builds of the row functions this processor can run.

#include "kernel.h"

namespace srt::cpu {

namespace baseline {
extern const InstructionSet table;
}
namespace avx2 {
extern const InstructionSet table;
}
namespace avx512 {
extern const InstructionSet table;
}

std::vector<const InstructionSet*> instruction_sets() {
    std::vector<const InstructionSet*> sets{&baseline::table};
#ifdef SRT_X86_64
    // Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
    sets.push_back(&avx2::table);
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
        sets.push_back(&avx512::table);
    }
#endif
    return sets;
}

}  // namespace srt::cpu
