// How a Map is run: a grid of tiles, and a listing of row functions to call on each.

#pragma once

#include <utility>

#include "kernel.h"

namespace srt::cpu {

// One dimension, with the stride of each operand.
struct Axis {
    int64 length;
    Extents strides;
};

// The shape, seen as a stack of planes.
struct Geometry {
    std::vector<Axis> outer;
    Axis rows, columns;
    // Some operand runs down the rows, so tiles should be square.
    bool transposed;
    // Rows are shorter than a vector, so a tile is packed and computed as one long row.
    bool flat;
};

struct Instruction {
    RowFunction function;
    uint8 args[1 + max_arity];
    bool flat;
    // The outputs that depend on it. It is skipped once they are all decided.
    uint64 outputs;
};

// A place for one tile of an intermediate value.
struct Temporary {
    int size;
    // It has the same value everywhere, so one row stands for all.
    bool uniform;
};

// Slots are numbered with the operands first, then the temporaries. The slot of a fold is its
// accumulator.
struct Listing {
    std::vector<Temporary> temporaries;
    std::vector<Instruction> once, each_tile;
    // Pairs of an input and an output that must not be the same memory.
    std::vector<std::pair<int, int>> hazards;
    bool streams = false;
    // Nanoseconds for each element.
    double cost = 0;
};

struct Accumulator {
    int operand;
    int size;
    Reducer merge;
    // For bool, a value that no further element can change.
    std::optional<uint64> decided;
};

enum class Stores {
    direct,     // Results go straight to their outputs where the layout allows.
    deferred,   // They wait in temporaries until all inputs have been read, so there is no hazard.
    streaming,  // As deferred, and they bypass the caches.
};

Geometry arrange(const InstructionSet&, const MapSpec&);
Listing compile(const InstructionSet&, const MapSpec&, const Geometry&, Stores);
std::vector<Accumulator> accumulators(const InstructionSet&, const MapSpec&);

inline DType dtype_of(const MapSpec& spec, int value) {
    const int inputs = int(spec.inputs.size());
    return value < inputs ? spec.inputs[value].dtype : spec.steps[value - inputs].dtype;
}

}  // namespace srt::cpu
