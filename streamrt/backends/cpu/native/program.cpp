#include "program.h"

namespace srt::cpu {

int64 Program::add(Operation operation) {
    operation.depth = int(open_.size()) - 1;
    operations.push_back(std::move(operation));
    return int64(operations.size()) - 1;
}

void Program::open(int64 top, int64 exit) {
    require(open_.size() < max_nesting, "a program is nested too deeply");
    open_.push_back({top, exit});
}

Program::Open& Program::innermost() {
    require(!open_.empty(), "no loop or branch is open");
    return open_.back();
}

void Program::enter(int64 block) {
    require(block >= 0, "a block's number cannot be negative");
    blocks = std::max(blocks, block + 1);
    add({.code = Code::enter, .number = block});
}

void Program::invoke(KernelPtr kernel, const std::vector<uint64>& given) {
    require(given.size() == size_t(kernel->word_count), "a kernel needs one word for each operand");
    add({.code = Code::invoke, .number = int64(words.size()), .kernel = std::move(kernel)});
    words.insert(words.end(), given.begin(), given.end());
}

void Program::begin_loop() {
    open(int64(operations.size()) + 1, -1);
    add({.code = Code::start_loop});
    add({.code = Code::check_stop});
}

void Program::test_loop(uint64 condition, uint64 max_rounds) {
    innermost().exit = add({.code = Code::test,
                            .condition = reinterpret_cast<const uint8*>(condition),
                            .max_rounds = max_rounds});
}

void Program::begin_branch(uint64 condition) {
    open(-1, add({.code = Code::branch, .condition = reinterpret_cast<const uint8*>(condition)}));
}

void Program::otherwise() {
    const int64 jump = add({.code = Code::jump});
    operations.at(innermost().exit).number = jump + 1;
    innermost().exit = jump;
}

void Program::end() {
    const auto [top, exit] = innermost();
    if (top >= 0) add({.code = Code::jump, .number = top});
    operations.at(exit).number = int64(operations.size());
    open_.pop_back();
}

const Program::Operation* Run::end_as(Ending how) {
    ending = how;
    position_ = program_->operations.size();
    return nullptr;
}

const Program::Operation* Run::next() {
    using enum Program::Code;
    const auto& operations = program_->operations;
    while (position_ < operations.size()) {
        const Program::Operation& operation = operations[position_];
        switch (operation.code) {
            case invoke: return &operation;
            case enter: ++entries[operation.number]; break;
            case start_loop: rounds_[operation.depth] = 0; break;
            case check_stop:
                if (!stop_.load(std::memory_order_relaxed)) return &operation;
                return end_as(operation.depth == 0 ? Ending::stopped : Ending::cut);
            case test:
                if (!*operation.condition) {
                    position_ = operation.number;
                    continue;
                }
                if (rounds_[operation.depth]++ == operation.max_rounds) {
                    limit = operation.max_rounds;
                    return end_as(Ending::limit);
                }
                break;
            case branch:
                if (*operation.condition) break;
                [[fallthrough]];
            case jump: position_ = operation.number; continue;
        }
        step();
    }
    return nullptr;
}

}  // namespace srt::cpu
