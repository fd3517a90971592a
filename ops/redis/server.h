// One server: its pool of connections, and whether it is worth waiting for.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "fork.h"
#include "redis/connection.h"

namespace graphedit {

// A server counts as down once a request has spent its whole deadline on it. Requests that would
// wait no longer than that one then fail fast, and start probes in the background. The first
// answer ends that state.
class Server : public std::enable_shared_from_this<Server> {
 public:
  Server(std::shared_ptr<const Settings> settings, Endpoint endpoint);

  const Endpoint& endpoint() const { return endpoint_; }
  const std::string& name() const { return name_; }
  bool IsDownFor(Millis budget) const;

  // An idle connection, or null. It never waits.
  std::unique_ptr<Connection> TakeIdle();
  Status Acquire(const std::string& probe_key, const Deadline& deadline,
                 std::unique_ptr<Connection>* out);
  // Takes back a connection on which every command has been answered.
  void Release(std::unique_ptr<Connection> connection);
  void CloseIdle();
  // Has no effect if another request was answered after `since`.
  void MarkDown(const Status& cause, Clock::time_point since, Millis budget);

 private:
  Status AwaitProbe(std::unique_lock<std::mutex>& lock, const std::string& probe_key,
                    const Deadline& deadline);
  void Probe(const std::string& probe_key, Millis budget);

  const std::shared_ptr<const Settings> settings_;
  const Endpoint endpoint_;
  const std::string name_;

  mutable ForkSafeMutex mutex_;
  std::vector<std::unique_ptr<Connection>> idle_;
  Status outage_;           // OK while the server is up.
  Millis outage_budget_{};  // The longest that a request has waited for it in vain.
  int probes_ = 0;
  Clock::time_point last_answer_, last_failure_, last_probe_;
};

}  // namespace graphedit
