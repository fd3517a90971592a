// Where a node's rows come from: the cache, and then Redis, asked once for each distinct row.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "lookup/cache.h"
#include "lookup/metrics.h"
#include "redis/client.h"

namespace graphedit {

// What a converted model records about its Redis. The environment may override it.
struct StoreAttributes {
  std::string url, store, version;
  int64_t timeout_ms = 0;
};

class RowStore {
 public:
  Status Open(const StoreAttributes& attributes);
  void AddVersion(const Version& version);
  // The result lives as long as the store.
  const Source* AddSource(Source source, const Version& version);

  // Safe to call concurrently, once all sources are added.
  Status Fill(const std::vector<RowRequest>& rows) const;
  // Asks Redis whether it holds the versions.
  Status Check() const;
  Counters& counters() const { return *counters_; }

 private:
  Status FillFromRedis(const std::vector<RowRequest>& rows) const;

  std::string location_, version_name_;
  Millis timeout_{};
  std::shared_ptr<Client> client_;
  std::shared_ptr<RowCache> cache_;
  std::shared_ptr<Counters> counters_;
  std::vector<Version> versions_;
  std::deque<Source> sources_;
  std::map<std::pair<std::string, size_t>, const Source*> by_prefix_;
};

}  // namespace graphedit
