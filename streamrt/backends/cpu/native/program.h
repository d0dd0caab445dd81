// Loops and branches over kernels, flattened so that a run can pause anywhere.

#pragma once

#include "pool.h"

namespace srt::cpu {

// Built once, in the order of its text, and then shared by any number of runs.
class Program {
public:
    static constexpr int max_nesting = 64;

    enum class Code : uint8 { invoke, enter, start_loop, check_stop, test, branch, jump };

    struct Operation {
        Code code;
        int depth = 0;
        int64 number = 0;  // Of a block, of the first word, or of the operation to go to.
        const uint8* condition = nullptr;
        uint64 max_rounds = 0;
        KernelPtr kernel = nullptr;
    };

    void enter(int64 block);
    void invoke(KernelPtr, const std::vector<uint64>& words);

    // A loop is: begin_loop, the test, test_loop, the body, end.
    void begin_loop();
    void test_loop(uint64 condition, uint64 max_rounds);
    // A branch is: begin_branch, one block, otherwise, the other block, end.
    void begin_branch(uint64 condition);
    void otherwise();
    void end();

    std::vector<Operation> operations;
    std::vector<uint64> words;
    int64 blocks = 0;

private:
    struct Open {
        int64 top;   // Where each round begins, or -1 for a branch.
        int64 exit;  // The operation that jumps past the end.
    };

    int64 add(Operation);
    void open(int64 top, int64 exit);
    Open& innermost();

    std::vector<Open> open_;
};

enum class Ending { finished, stopped, cut, limit };

class Run {
public:
    explicit Run(std::shared_ptr<const Program> program)
        : entries(program->blocks), program_(std::move(program)) {}

    void stop() { stop_.store(true, std::memory_order_relaxed); }

    // Go on to a launch or the start of a round and return it, or null at the end. It returns the
    // same again until `step`.
    const Program::Operation* next();
    void step() { ++position_; }
    const uint64* words_of(const Program::Operation& launch) const {
        return program_->words.data() + launch.number;
    }

    Ending ending = Ending::finished;
    std::vector<uint64> entries;
    uint64 limit = 0;

private:
    const Program::Operation* end_as(Ending);

    const std::shared_ptr<const Program> program_;
    size_t position_ = 0;
    uint64 rounds_[Program::max_nesting];
    std::atomic<bool> stop_ = false;
};

}  // namespace srt::cpu
