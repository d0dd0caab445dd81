// One launch of a kernel, shared between workers and interruptible between pieces.

#pragma once

#include "pool.h"

namespace srt::cpu {

// How far a call got with some work.
enum class Progress {
    done,
    yielded,  // The turn is over. Call again in the next.
    parked,   // The task will be scheduled again, perhaps already on another worker. Hands off.
};

// The worker that runs the task leads, and idle workers help. Nothing depends on a helper turning
// up: the leader takes whatever is left.
class Split {
public:
    // Below this cost, sharing takes longer than it saves.
    static constexpr double least_cost = 4'000;

    Split(Task& task, Pool& pool) : task_(task), pool_(pool), shares_(pool.size()) {}

    // Start a launch, or carry on with the one that is not done.
    Progress lead(Worker&, const Kernel&, const uint64* words);
    void help(Worker&, Share&);

private:
    void start(const Kernel&, const uint64* words);
    void recruit(Worker&);
    bool run_piece(int& share);
    bool run_piece_of(Share&);
    bool dismiss();

    // Helpers read this line, which stays in their caches as long as it does not change.
    alignas(cache_line) const Kernel* kernel_ = nullptr;
    const uint64* words_ = nullptr;
    uint64* state_ = nullptr;
    int64 piece_ = 0;
    int share_count_ = 0;
    bool steal_ = false;  // Shares have several pieces, so helpers look beyond their own.

    alignas(cache_line) Task& task_;
    Pool& pool_;
    std::vector<Share> shares_;
    std::vector<uint64> storage_;

    alignas(cache_line) bool started_ = false;
    bool exhausted_ = false;
    std::shared_ptr<Task> parked_;

    // The leader, and helpers that are working or have an offer.
    alignas(cache_line) std::atomic<int> participants_ = 0;
};

// Runs the kernels of one task, and splits the large ones. Most tasks never need a `Split`.
class Splitter {
public:
    explicit Splitter(Task& task) : task_(task) {}

    Progress run(Worker& worker, const Kernel& kernel, const uint64* words) {
        worker.count(kernel.cost);
        if (kernel.cost < Split::least_cost || kernel.items == 1) {
            kernel.run(words);
            return Progress::done;
        }
        if (!split_) split_ = std::make_unique<Split>(task_, worker.pool);
        return split_->lead(worker, kernel, words);
    }

private:
    Task& task_;
    std::unique_ptr<Split> split_;
};

}  // namespace srt::cpu
