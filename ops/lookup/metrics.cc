#include "lookup/metrics.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>

#include "fork.h"
#include "redis/settings.h"

namespace graphedit {
namespace {

constexpr size_t kVersionsKept = 128;
constexpr Millis kFileInterval(1000);
constexpr const char* kCodeNames[kCodeCount] = {
    "", "invalid_input", "config", "auth", "unavailable", "timeout", "version", "row", "protocol"};

using Versions = std::map<std::string, std::shared_ptr<Counters>>;

struct Registry {
  ForkSafeMutex mutex, file_mutex;
  Versions versions;
  std::string file;
  bool warned = false;
};

Registry& TheRegistry() {
  static auto& registry = *new Registry;  // Never destroyed: the file's thread outlives main.
  return registry;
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
          {"bytes", counters.bytes}};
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

void WriteFile() {
  Registry& registry = TheRegistry();
  const std::string text = MetricsAsPrometheus();
  std::lock_guard lock(registry.file_mutex);
  // Renamed into place, so that a collector never reads half a file.
  const std::string draft = registry.file + "." + std::to_string(getpid()) + ".tmp";
  FILE* out = std::fopen(draft.c_str(), "we");
  bool written = out && std::fputs(text.c_str(), out) >= 0;
  written = out && std::fclose(out) == 0 && written;
  if (written && std::rename(draft.c_str(), registry.file.c_str()) == 0) return;
  if (!std::exchange(registry.warned, true)) {
    std::perror(("graphedit: cannot write GRAPHEDIT_METRICS_FILE " + registry.file).c_str());
  }
  std::remove(draft.c_str());
}

void StartFile() {
  const std::string path = TextFromEnvironment("GRAPHEDIT_METRICS_FILE");
  if (path.empty()) return;
  std::lock_guard lock(TheRegistry().file_mutex);
  if (!std::exchange(TheRegistry().file, path).empty()) return;
  std::thread([] {
    for (;; std::this_thread::sleep_for(kFileInterval)) WriteFile();
  }).detach();
  std::atexit(WriteFile);
}

}  // namespace

std::shared_ptr<Counters> Counters::ForVersion(const std::string& version) {
  StartFile();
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
  std::string out = "{";
  const auto field = [&out](const std::string& quoted_name, const std::string& value) {
    out += (out.back() == '{' ? "" : ",") + quoted_name + ":" + value;
  };
  for (const auto& [version, counters] : Snapshot()) {
    field(Quoted(version), "{");
    for (const auto& [name, value] : Totals(*counters)) field(Quoted(name), std::to_string(value));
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

std::string MetricsAsPrometheus() {
  std::map<std::string, std::string> counted;  // The format wants each metric's lines together.
  std::string histogram = "# TYPE graphedit_latency_seconds histogram\n";
  for (const auto& [version, counters] : Snapshot()) {
    const std::string label = "{version=" + Quoted(version);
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
  return out + histogram;
}

}  // namespace graphedit
