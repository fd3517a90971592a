// Keeps GRAPHEDIT_METRICS_FILE current. With {pid} in its name, each process has its own.
#include <glob.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <thread>

#include "fork.h"
#include "lookup/metrics.h"
#include "redis/settings.h"

namespace graphedit {
namespace {

constexpr Millis kInterval(1000);
constexpr std::string_view kPlaceholder = "{pid}";
// A process in another container looks dead from here, but keeps its file fresh.
constexpr int kSecondsUntilStale = 5;

struct File {
  ForkSafeMutex mutex;
  std::string pattern;
  pid_t writer = 0;
  bool warned = false, closed = false;

  size_t placeholder() const { return pattern.find(kPlaceholder); }
  bool per_process() const { return placeholder() != std::string::npos; }
  std::string NameFor(const std::string& pid) const {
    return per_process() ? std::string(pattern).replace(placeholder(), kPlaceholder.size(), pid)
                         : pattern;
  }
};

File& TheFile() {
  static auto& file = *new File;  // Never destroyed: its thread outlives main.
  return file;
}

// Those of workers that were killed, and so could not remove their own.
void RemoveOrphans(const File& file) {
  glob_t found{};
  glob(file.NameFor("[1-9]*").c_str(), GLOB_NOSORT, nullptr, &found);
  for (size_t i = 0; i < found.gl_pathc; ++i) {
    const std::string path = found.gl_pathv[i];
    const int pid = std::atoi(path.c_str() + std::min(path.size(), file.placeholder()));
    struct stat about{};
    if (pid > 0 && path == file.NameFor(std::to_string(pid)) && kill(pid, 0) != 0 &&
        errno == ESRCH && stat(path.c_str(), &about) == 0 &&
        std::time(nullptr) - about.st_mtime > kSecondsUntilStale) {
      std::remove(path.c_str());
    }
  }
  globfree(&found);
}

void Write(bool last) {
  File& file = TheFile();
  std::lock_guard lock(file.mutex);
  if (file.writer != getpid() || std::exchange(file.closed, last || file.closed)) return;
  const std::string pid = std::to_string(getpid()), path = file.NameFor(pid);
  if (file.per_process()) {
    if (last) return void(std::remove(path.c_str()));
    RemoveOrphans(file);
  }
  const std::string text = MetricsAsPrometheus(file.per_process() ? pid : "");
  // Renamed into place, so that a collector never reads half a file.
  const std::string draft = path + "." + pid + ".tmp";
  FILE* out = std::fopen(draft.c_str(), "we");
  bool written = out && std::fputs(text.c_str(), out) >= 0;
  written = out && std::fclose(out) == 0 && written;
  if (written && std::rename(draft.c_str(), path.c_str()) == 0) return;
  if (!std::exchange(file.warned, true)) {
    std::perror(("graphedit: cannot write GRAPHEDIT_METRICS_FILE " + path).c_str());
  }
  std::remove(draft.c_str());
}

}  // namespace

void StartMetricsFile() {
  const std::string pattern = TextFromEnvironment("GRAPHEDIT_METRICS_FILE");
  if (pattern.empty()) return;
  File& file = TheFile();
  std::lock_guard lock(file.mutex);
  file.pattern = pattern;
  // A forked child must not write over a file that it shares with its parent.
  if (file.writer == getpid() || (file.writer != 0 && !file.per_process())) return;
  if (std::exchange(file.writer, getpid()) == 0) std::atexit([] { Write(true); });
  std::thread([] {
    for (;; std::this_thread::sleep_for(kInterval)) Write(false);
  }).detach();
}

}  // namespace graphedit
