// A mutex that no thread holds when the process forks, so that a child never inherits it locked.
#pragma once

#include <mutex>

namespace graphedit {

// Hold it only briefly: a fork waits until it has all of them.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
};

}  // namespace graphedit
