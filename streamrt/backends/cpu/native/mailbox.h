// How workers tell Python that something has completed, without taking the GIL.

#pragma once

#include <unistd.h>

#include <cerrno>
#include <list>
#include <mutex>

#include "rows.h"

namespace srt::cpu {

// Collects tokens, and writes a byte to a pipe when the first arrives.
class Mailbox {
public:
    using Tokens = std::list<uint64>;

    // It takes over the descriptor.
    explicit Mailbox(int doorbell) : doorbell_(doorbell) {}
    Mailbox(const Mailbox&) = delete;
    ~Mailbox() { close(doorbell_); }

    // Move tokens in, which allocates nothing.
    void post(Tokens& tokens) {
        std::unique_lock lock(mutex_);
        const bool first = posted_.empty();
        posted_.splice(posted_.end(), tokens);
        lock.unlock();
        while (first && write(doorbell_, "", 1) < 0 && errno == EINTR) {}
    }

    // For the one reader. Tokens stay in the result until it clears them, so it may fail and retry.
    Tokens& collect() {
        std::lock_guard lock(mutex_);
        collected_.splice(collected_.end(), posted_);
        return collected_;
    }

private:
    const int doorbell_;
    std::mutex mutex_;
    Tokens posted_, collected_;
};

}  // namespace srt::cpu
