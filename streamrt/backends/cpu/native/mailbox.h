// How workers tell Python that something has completed, without taking the GIL.

#pragma once

#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <utility>
#include <vector>

#include "rows.h"

namespace srt::cpu {

// Collects tokens, and writes a byte to a pipe when the first arrives.
class Mailbox {
public:
    // It takes over the descriptor.
    explicit Mailbox(int doorbell) : doorbell_(doorbell) {}
    Mailbox(const Mailbox&) = delete;
    ~Mailbox() { close(doorbell_); }

    void post(uint64 token) {
        std::unique_lock lock(mutex_);
        tokens_.push_back(token);
        if (tokens_.size() > 1) return;
        lock.unlock();
        while (write(doorbell_, "", 1) < 0 && errno == EINTR) {}
    }

    std::vector<uint64> take() {
        std::lock_guard lock(mutex_);
        return std::exchange(tokens_, {});
    }

private:
    const int doorbell_;
    std::mutex mutex_;
    std::vector<uint64> tokens_;
};

}  // namespace srt::cpu
