// Counters for each version, as JSON for Python and as Prometheus text for other hosts.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>

#include "status.h"

namespace graphedit {

// Upper bounds of the latency buckets, in microseconds. One more bucket takes the rest.
constexpr std::array<int64_t, 17> kLatencyBounds = {
    10,     25,     50,     100,     250,     500,     1'000,     2'500,    5'000,
    10'000, 25'000, 50'000, 100'000, 250'000, 500'000, 1'000'000, 2'500'000};

struct Counters {
  using Count = std::atomic<uint64_t>;

  static std::shared_ptr<Counters> ForVersion(const std::string& version);
  void FinishRequest(Code code, Clock::duration latency);

  Count rows{}, cache_hits{}, retries{}, bytes{}, warmed_rows{}, nanoseconds{};
  std::array<Count, kCodeCount> outcomes{};
  std::array<Count, kLatencyBounds.size() + 1> latencies{};
};

std::string MetricsAsJson();
// `process` is a label's value, or empty.
std::string MetricsAsPrometheus(const std::string& process);
// Starts this process's thread that keeps GRAPHEDIT_METRICS_FILE current, if that is set.
void StartMetricsFile();

// Quotes and escapes a JSON string. Keys hold no control characters, so labels can use it too.
std::string Quoted(const std::string& text);

}  // namespace graphedit
