// Lets threads sleep until others have done something. Unlike a condition variable, it works on in
// a forked child.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>

#include "status.h"

namespace graphedit {

class Wakeup {
 public:
  // Read this, then check whatever is awaited, and then wait: no call of Wake between is missed.
  uint32_t count() const { return count_; }

  void Wait(uint32_t seen, Millis longest) {
    const timespec span{longest.count() / 1000, longest.count() % 1000 * 1'000'000};
    ++sleepers_;
    syscall(SYS_futex, &count_, FUTEX_WAIT_PRIVATE, seen, &span, nullptr, 0);
    --sleepers_;
  }

  void Wake(int threads = INT_MAX) {
    ++count_;
    if (sleepers_ > 0)
      syscall(SYS_futex, &count_, FUTEX_WAKE_PRIVATE, threads, nullptr, nullptr, 0);
  }

 private:
  std::atomic<uint32_t> count_ = 0, sleepers_ = 0;
};

}  // namespace graphedit
