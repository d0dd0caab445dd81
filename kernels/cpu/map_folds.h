// The outputs of a Map that reduce a value to one element.

#pragma once

#include <cstring>

#include "kernel.h"

namespace srt::cpu {

// Each fold has one word in `results`, which are a thread's own, and one in `state`, which the
// threads of a launch share. That takes the compiler's atomics: libc++ lacked atomic_ref until 19.
class Folds {
public:
    Folds(const InstructionSet& isa, const MapSpec& spec) {
        for (size_t i = 0; i < spec.outputs.size(); ++i) {
            const Output& output = spec.outputs[i];
            if (!output.fold) continue;
            const Reducer merge = isa.reducer(plain(*output.fold), output.dtype, output.dtype);
            folds_.push_back({int(spec.inputs.size() + i), size_of(output.dtype), merge, {}});
            if (output.dtype == DType::boolean) folds_.back().decided = !merge.identity;
        }
    }

    int64 size() const { return std::ssize(folds_); }

    void clear(uint64* results) const {
        for (const Fold& fold : folds_) *results++ = fold.merge.identity;
    }

    void bind(Rows* slots, uint64* results) const {
        for (const Fold& fold : folds_) slots[fold.operand].data = bytes_of(results++);
    }

    // Whether this thread has just decided one of `outputs`.
    bool decides(uint64 outputs, const uint64* results) const {
        for (const Fold& fold : folds_) {
            if (*results++ == fold.decided && outputs >> fold.operand & 1) return true;
        }
        return false;
    }

    // Return those of `outputs` that more elements could still change, and tell other threads what
    // this one has decided. There is no `state` if there are no others.
    uint64 undecided(uint64 outputs, const uint64* results, uint64* state) const {
        for (size_t i = 0; i < folds_.size(); ++i) {
            const Fold& fold = folds_[i];
            const uint64 bit = 1ull << fold.operand;
            if (!fold.decided || !(outputs & bit)) continue;
            if (results[i] == *fold.decided) {
                if (state) __atomic_store_n(&state[i], results[i], __ATOMIC_RELAXED);
                outputs &= ~bit;
            } else if (state && __atomic_load_n(&state[i], __ATOMIC_RELAXED) == *fold.decided) {
                outputs &= ~bit;
            }
        }
        return outputs;
    }

    void publish(const uint64* results, uint64* state) const {
        for (size_t i = 0; i < folds_.size(); ++i) {
            uint64 seen = __atomic_load_n(&state[i], __ATOMIC_RELAXED), merged;
            do {
                merged = seen;
                call(folds_[i].merge.along, {bytes_of(&merged), 0, 0},
                     {bytes_of(&results[i]), 0, 0}, 1);
            } while (merged != seen &&
                     !__atomic_compare_exchange_n(&state[i], &seen, merged, true, __ATOMIC_RELAXED,
                                                  __ATOMIC_RELAXED));
        }
    }

    void write(const uint64* words, const uint64* state) const {
        for (const Fold& fold : folds_)
            std::memcpy(address(words[fold.operand]), state++, fold.size);
    }

private:
    struct Fold {
        int operand;
        int size;
        Reducer merge;
        // For bool, a value that no further element can change.
        std::optional<uint64> decided;
    };

    std::vector<Fold> folds_;
};

}  // namespace srt::cpu
