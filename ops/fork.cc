#include "fork.h"

#include <pthread.h>

#include <set>
#include <thread>

#include "status.h"

namespace graphedit {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<std::mutex*> members;
};

Registry& TheRegistry();

bool LockSoon(std::mutex& mutex) {
  for (const Deadline deadline(Millis(20)); !mutex.try_lock(); std::this_thread::yield()) {
    if (deadline.passed()) return false;
  }
  return true;
}

void UnlockUpTo(const std::mutex* end) {
  for (std::mutex* member : TheRegistry().members) {
    if (member == end) break;
    member->unlock();
  }
  TheRegistry().mutex.unlock();
}

// Backs off rather than waits: the holder of one may be waiting for another that is taken here.
void LockAll() {
  while (true) {
    TheRegistry().mutex.lock();
    const auto& members = TheRegistry().members;
    const auto busy =
        std::find_if(members.begin(), members.end(), [](std::mutex* m) { return !LockSoon(*m); });
    if (busy == members.end()) return;
    UnlockUpTo(*busy);
    std::this_thread::sleep_for(Millis(1));
  }
}

Registry& TheRegistry() {
  static Registry& registry = []() -> Registry& {
    const auto unlock = [] { UnlockUpTo(nullptr); };
    pthread_atfork(LockAll, unlock, unlock);
    return *new Registry;  // Never destroyed: threads may outlive main.
  }();
  return registry;
}

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  std::lock_guard lock(TheRegistry().mutex);
  TheRegistry().members.insert(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  std::lock_guard lock(TheRegistry().mutex);
  TheRegistry().members.erase(this);
}

}  // namespace graphedit
