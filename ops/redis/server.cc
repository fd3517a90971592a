#include "redis/server.h"

#include <thread>

#include "redis/login.h"

namespace graphedit {
namespace {

constexpr size_t kMaxIdle = 256;
constexpr int kMaxProbes = 32;
constexpr Millis kProbeGapAfterRefusal(5);
// A probe that hangs may hang on after the server is back, so others start beside it.
constexpr Millis kProbeGapWhileHanging(500);
constexpr Millis kLongestWaitForProbe(100);
// Without traffic there are no probes, and an old failure says nothing about now.
constexpr Millis kOutageForgottenAfter(10'000);

}  // namespace

Server::Server(std::shared_ptr<const Settings> settings, Endpoint endpoint)
    : settings_(std::move(settings)),
      endpoint_(std::move(endpoint)),
      name_("Redis at " +
            (settings_->service.empty() ? endpoint_.ToString() : settings_->Location())) {}

bool Server::IsDown() const {
  std::lock_guard lock(mutex_);
  return !outage_.ok();
}

Status Server::Acquire(const std::string& probe_key, const Deadline& deadline,
                       std::unique_ptr<Connection>* out) {
  std::unique_lock lock(mutex_);
  if (!outage_.ok()) RETURN_IF_ERROR(AwaitProbe(lock, probe_key, deadline));
  while (!idle_.empty()) {
    *out = std::move(idle_.back());
    idle_.pop_back();
    lock.unlock();
    if ((*out)->IsReusable()) return {};
    out->reset();
    lock.lock();
  }
  lock.unlock();
  return LogIn(*settings_, endpoint_, probe_key, deadline, out);
}

Status Server::AwaitProbe(std::unique_lock<std::mutex>& lock, const std::string& probe_key,
                          const Deadline& deadline) {
  const Clock::time_point now = Clock::now();
  if (probes_ == 0 && now - last_failure_ > kOutageForgottenAfter) return outage_ = Status();
  const Millis gap = probes_ == 0 ? kProbeGapAfterRefusal : kProbeGapWhileHanging;
  if (now - last_probe_ >= gap && probes_ < kMaxProbes) {
    const Millis budget = std::min(deadline.budget(), kMaxProbes * kProbeGapWhileHanging);
    std::thread(&Server::Probe, shared_from_this(), probe_key, budget).detach();
    ++probes_;
    last_probe_ = now;
  }
  // A short wait spares requests when the server is already back.
  const Millis patience = std::min(kLongestWaitForProbe, deadline.left() / 10);
  probed_.wait_until(lock, last_probe_ + patience, [&] { return outage_.ok() || probes_ == 0; });
  return outage_.WithContext("failing fast while it is down");
}

void Server::Probe(const std::string& probe_key, Millis budget) {
  std::unique_ptr<Connection> connection;
  Status status;
  try {
    status = LogIn(*settings_, endpoint_, probe_key, Deadline(budget), &connection);
  } catch (const std::exception& error) {
    status = {Code::kUnavailable, error.what()};
  }
  if (status.ok()) Release(std::move(connection));
  std::lock_guard lock(mutex_);
  if (!status.ok() && !outage_.ok()) {
    outage_ = status;
    last_failure_ = Clock::now();
  }
  --probes_;
  probed_.notify_all();
}

void Server::Release(std::unique_ptr<Connection> connection) {
  std::lock_guard lock(mutex_);
  last_answer_ = Clock::now();
  outage_ = Status();
  if (idle_.size() < kMaxIdle) idle_.push_back(std::move(connection));
}

void Server::CloseIdle() {
  std::vector<std::unique_ptr<Connection>> closing;
  std::lock_guard lock(mutex_);
  closing.swap(idle_);
}

void Server::MarkDown(const Status& cause, Clock::time_point since) {
  std::lock_guard lock(mutex_);
  if (last_answer_ > since || !outage_.ok()) return;
  outage_ = cause;
  last_failure_ = Clock::now();
  idle_.clear();
}

}  // namespace graphedit
