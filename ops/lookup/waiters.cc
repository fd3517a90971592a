#include "lookup/waiters.h"

#include <pthread.h>

#include <cstdlib>
#include <deque>
#include <system_error>
#include <thread>

#include "fork.h"
#include "wakeup.h"

namespace graphedit {
namespace {

constexpr size_t kMaxThreads = 256;  // As many as a server has idle connections.
constexpr Millis kIdleLife(10'000), kCrowdLastsFor(1000), kLongestWaitAtExit(1000);
// With one thread in TensorFlow's pool, other callers show up only if that thread is freed.
constexpr Millis kLookForCrowdEvery(100);

struct Job {
  std::function<void()> work, done;
};

class Pool {
 public:
  static Pool& Get();

  void Run(Job job) {
    if (HandOver(job)) return wakeup_.Wake(1);
    job.work();
    --running_;
    job.done();
  }

 private:
  bool HandOver(Job& job) {
    const Clock::time_point now = Clock::now();
    std::lock_guard lock(mutex_);
    if (running_++ > 0) crowded_until_ = now + kCrowdLastsFor;
    if (now > crowded_until_ && now < next_look_) return false;
    next_look_ = now + kLookForCrowdEvery;
    if (idle_ <= jobs_.size()) {
      if (threads_ == kMaxThreads) return false;
      try {
        std::thread(&Pool::Serve, this).detach();
      } catch (const std::system_error&) {
        return false;
      }
      ++threads_, ++idle_;
    }
    jobs_.push_back(std::move(job));
    return true;
  }

  void Serve() {
    for (Job job; Take(&job); job = {}) {
      job.work();
      --running_, ++idle_, ++finishing_;
      if (!exiting_) job.done();
      --finishing_;
    }
  }

  bool Take(Job* job) {
    for (const Deadline life(kIdleLife);;) {
      const uint32_t seen = wakeup_.count();
      if (std::lock_guard lock(mutex_); !jobs_.empty()) {
        *job = std::move(jobs_.front());
        jobs_.pop_front();
        --idle_;
        return true;
      } else if (life.passed()) {
        --idle_, --threads_;
        return false;
      }
      wakeup_.Wait(seen, life.left());
    }
  }

  // TensorFlow's own objects are about to be destroyed.
  void StopCallingBack() {
    exiting_ = true;
    for (const Deadline wait(kLongestWaitAtExit); finishing_ > 0 && !wait.passed();) {
      std::this_thread::yield();
    }
  }

  void ForgetParent() {
    new (&jobs_) std::deque<Job>;  // Their callers do not exist here, so none is destroyed.
    threads_ = idle_ = running_ = finishing_ = 0;
  }

  ForkSafeMutex mutex_;
  Wakeup wakeup_;
  std::deque<Job> jobs_;
  size_t threads_ = 0;
  std::atomic<size_t> idle_ = 0, running_ = 0, finishing_ = 0;
  std::atomic<bool> exiting_ = false;
  Clock::time_point crowded_until_, next_look_;
};

Pool& Pool::Get() {
  static Pool& pool = []() -> Pool& {
    std::atexit([] { Get().StopCallingBack(); });
    pthread_atfork(nullptr, nullptr, [] { Get().ForgetParent(); });
    return *new Pool;
  }();
  return pool;
}

}  // namespace

void RunWithoutBlocking(std::function<void()> work, std::function<void()> done) {
  Pool::Get().Run({std::move(work), std::move(done)});
}

}  // namespace graphedit
