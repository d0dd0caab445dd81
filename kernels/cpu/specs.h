// The native form of streamrt/_model/specs.py, which says what each field means.

#pragma once

#include <optional>
#include <vector>

#include "rows.h"

namespace srt::cpu {

constexpr int max_dims = 32;
constexpr int max_operands = 64;
constexpr int max_steps = 64;

using Extents = std::vector<int64>;

struct Input {
    DType dtype;
    std::optional<Extents> strides;
};

struct Step {
    Op op;
    std::vector<int> values;
    DType dtype;
};

// A store has strides. A fold has a reduction instead.
struct Output {
    int value;
    Extents strides;
    std::optional<Reduction> fold;
    DType dtype;
};

struct MapSpec {
    Extents shape;
    std::vector<Input> inputs;
    std::vector<Step> steps;
    std::vector<Output> outputs;
};

struct ReduceSpec {
    Reduction op;
    DType dtype, accumulator, result;
    Extents kept, kept_strides, reduced, reduced_strides;
    std::vector<Extents> output_strides;
};

}  // namespace srt::cpu
