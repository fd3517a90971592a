#include "lookup/metrics.h"

#include <pthread.h>

#include <map>
#include <mutex>
#include <numeric>

#include "fork.h"
#include "lookup/cache.h"

namespace graphedit {
namespace {

constexpr size_t kVersionsKept = 128;
constexpr const char* kCodeNames[kCodeCount] = {
    "", "invalid_input", "config", "auth", "unavailable", "timeout", "version", "row", "protocol"};

using Versions = std::map<std::string, std::shared_ptr<Counters>>;

struct Registry {
  ForkSafeMutex mutex;
  Versions versions;
};

std::atomic<bool> just_forked = false;

Registry& TheRegistry();

// The parent has counted its own requests.
void StartAfreshInChild() {
  for (const auto& entry : TheRegistry().versions) new (entry.second.get()) Counters;
  just_forked = true;
}

Registry& TheRegistry() {
  static Registry& registry = []() -> Registry& {
    pthread_atfork(nullptr, nullptr, StartAfreshInChild);
    return *new Registry;  // Never destroyed: the file's thread outlives main.
  }();
  return registry;
}

// Of the whole process.
std::map<std::string, uint64_t> CacheFigures() {
  const std::shared_ptr<RowCache> cache = RowCache::Latest();
  return {{"cache_bytes", cache ? cache->used_bytes() : 0},
          {"cache_limit_bytes", cache ? cache->limit_bytes() : 0},
          {"cache_evictions", cache ? cache->evictions() : 0}};
}

Versions Snapshot() {
  std::lock_guard lock(TheRegistry().mutex);
  return TheRegistry().versions;
}

std::map<std::string, uint64_t> Totals(const Counters& counters) {
  const uint64_t requests =
      std::accumulate(counters.outcomes.begin(), counters.outcomes.end(), uint64_t{0});
  return {{"requests", requests},
          {"rows", counters.rows},
          {"cache_hits", counters.cache_hits},
          {"retries", counters.retries},
          {"bytes", counters.bytes},
          {"warmed_rows", counters.warmed_rows}};
}

// Written by hand because printf would follow the host's locale.
std::string Seconds(uint64_t nanoseconds) {
  std::string fraction = std::to_string(nanoseconds % 1'000'000'000 + 1'000'000'000).substr(1);
  while (fraction.size() > 1 && fraction.back() == '0') fraction.pop_back();
  return std::to_string(nanoseconds / 1'000'000'000) + "." + fraction;
}

// Calls `emit` with each bucket's quoted bound and the requests at or under it. Returns them all.
template <typename Emit>
uint64_t ForEachBucket(const Counters& counters, Emit emit) {
  uint64_t count = 0;
  for (size_t i = 0; i < counters.latencies.size(); ++i) {
    count += counters.latencies[i];
    emit(Quoted(i < kLatencyBounds.size() ? Seconds(kLatencyBounds[i] * 1000) : "+Inf"),
         std::to_string(count));
  }
  return count;
}

}  // namespace

std::shared_ptr<Counters> Counters::ForVersion(const std::string& version) {
  StartMetricsFile();
  std::lock_guard lock(TheRegistry().mutex);
  Versions& versions = TheRegistry().versions;
  // A server that loads a version every hour must not collect counters for ever.
  for (auto old = versions.begin(); versions.size() > kVersionsKept && old != versions.end();) {
    old = old->second.use_count() == 1 ? versions.erase(old) : std::next(old);
  }
  std::shared_ptr<Counters>& counters = versions[version];
  if (!counters) counters = std::make_shared<Counters>();
  return counters;
}

void Counters::FinishRequest(Code code, Clock::duration latency) {
  if (just_forked && just_forked.exchange(false)) StartMetricsFile();
  const int64_t elapsed = std::chrono::nanoseconds(latency).count();
  size_t bucket = 0;
  while (bucket < kLatencyBounds.size() && elapsed > kLatencyBounds[bucket] * 1000) ++bucket;
  ++outcomes[static_cast<int>(code)];
  ++latencies[bucket];
  nanoseconds += elapsed;
}

std::string Quoted(const std::string& text) {
  std::string out = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') out += '\\';
    out += static_cast<unsigned char>(letter) < ' ' ? '?' : letter;
  }
  return out + '"';
}

std::string MetricsAsJson() {
  const auto cache = CacheFigures();
  std::string out = "{";
  const auto field = [&out](const std::string& quoted_name, const std::string& value) {
    out += (out.back() == '{' ? "" : ",") + quoted_name + ":" + value;
  };
  for (const auto& [version, counters] : Snapshot()) {
    field(Quoted(version), "{");
    for (const auto& [name, value] : Totals(*counters)) field(Quoted(name), std::to_string(value));
    for (const auto& [name, value] : cache) field(Quoted(name), std::to_string(value));
    field(Quoted("errors"), "{");
    for (int code = 1; code < kCodeCount; ++code) {
      field(Quoted(kCodeNames[code]), std::to_string(counters->outcomes[code]));
    }
    out += "}";
    field(Quoted("latency_seconds_sum"), Seconds(counters->nanoseconds));
    field(Quoted("latency_seconds"), "{");
    ForEachBucket(*counters, field);
    out += "}}";
  }
  return out + "}";
}

std::string MetricsAsPrometheus(const std::string& process) {
  const std::string whose = process.empty() ? "" : "pid=" + Quoted(process);
  std::map<std::string, std::string> counted;  // The format wants each metric's lines together.
  std::string histogram = "# TYPE graphedit_latency_seconds histogram\n";
  for (const auto& [version, counters] : Snapshot()) {
    const std::string label = "{version=" + Quoted(version) + (whose.empty() ? "" : "," + whose);
    const auto count = [&](const std::string& name, const std::string& more, uint64_t value) {
      const std::string metric = "graphedit_" + name + "_total";
      counted[metric] += metric + label + more + "} " + std::to_string(value) + "\n";
    };
    for (const auto& [name, value] : Totals(*counters)) count(name, "", value);
    for (int code = 1; code < kCodeCount; ++code) {
      count("errors", ",kind=" + Quoted(kCodeNames[code]), counters->outcomes[code]);
    }
    const auto line = [&](const char* part, const std::string& more, const std::string& value) {
      histogram += "graphedit_latency_seconds_" + (part + label) + more + "} " + value + "\n";
    };
    const uint64_t all = ForEachBucket(*counters, [&](const auto& bound, const auto& value) {
      line("bucket", ",le=" + bound, value);
    });
    line("sum", "", Seconds(counters->nanoseconds));
    line("count", "", std::to_string(all));
  }
  std::string out;
  for (const auto& [metric, lines] : counted) out += "# TYPE " + metric + " counter\n" + lines;
  for (const auto& [name, value] : CacheFigures()) {
    const bool counts = name == "cache_evictions";
    const std::string metric = "graphedit_" + name + (counts ? "_total" : "");
    out += "# TYPE " + metric + (counts ? " counter\n" : " gauge\n") + metric +
           (whose.empty() ? "" : "{" + whose + "}") + " " + std::to_string(value) + "\n";
  }
  return out + histogram;
}

}  // namespace graphedit
