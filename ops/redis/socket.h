// A non-blocking stream socket whose every wait, name resolution included, has a deadline.
#pragma once

#include <string>
#include <utility>

#include "redis/settings.h"

namespace graphedit {

class Socket {
 public:
  Socket() = default;
  explicit Socket(int fd) : fd_(fd) {}
  Socket(Socket&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Socket();

  // Resolves the host anew each time.
  static Status Connect(const Endpoint& endpoint, const Deadline& deadline, Socket* out);

  int fd() const { return fd_; }
  Status Wait(short events, const Deadline& deadline) const;

 private:
  int fd_ = -1;
};

bool IsIpAddress(const std::string& host);
Status SystemError(const char* action, int error);

}  // namespace graphedit
