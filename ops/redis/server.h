// One server: its pool of connections, and whether it is worth waiting for.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "redis/connection.h"

namespace graphedit {

// A server counts as down once a request has spent its whole deadline on it. Requests then fail
// fast and start probes in the background; the first probe that logs in ends that state.
class Server : public std::enable_shared_from_this<Server> {
 public:
  Server(std::shared_ptr<const Settings> settings, Endpoint endpoint);

  const Endpoint& endpoint() const { return endpoint_; }
  const std::string& name() const { return name_; }
  bool IsDown() const;

  Status Acquire(const std::string& probe_key, const Deadline& deadline,
                 std::unique_ptr<Connection>* out);
  // Takes back a connection on which every command has been answered.
  void Release(std::unique_ptr<Connection> connection);
  void CloseIdle();
  // Has no effect if another request was answered after `since`.
  void MarkDown(const Status& cause, Clock::time_point since);

 private:
  Status AwaitProbe(std::unique_lock<std::mutex>& lock, const std::string& probe_key,
                    const Deadline& deadline);
  void Probe(const std::string& probe_key, Millis budget);

  const std::shared_ptr<const Settings> settings_;
  const Endpoint endpoint_;
  const std::string name_;

  mutable std::mutex mutex_;
  std::condition_variable probed_;
  std::vector<std::unique_ptr<Connection>> idle_;
  Status outage_;  // OK while the server is up.
  int probes_ = 0;
  Clock::time_point last_answer_, last_failure_, last_probe_;
};

}  // namespace graphedit
