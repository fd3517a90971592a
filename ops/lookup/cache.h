// The process's cache of rows. Versions are immutable, so nothing in it is ever invalidated.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "fork.h"
#include "lookup/cache_shard.h"

namespace graphedit {

class RowCache {
 public:
  explicit RowCache(size_t megabytes);
  // The cache that all models share, or null for 0. Another size replaces it for later callers.
  static std::shared_ptr<RowCache> Shared(size_t megabytes);
  // A number that stands for `identity` and for nothing else, for the life of the process.
  static uint32_t Space(const std::string& identity);

  // Fills the rows that it has and appends the others to `missing`.
  void Read(const std::vector<RowRequest>& rows, std::vector<RowRequest>* missing);
  // Storing takes two steps, so that the slow one, making room, can run while Redis is at work.
  // Fill stores only expected rows, and until then they count as missing.
  void Expect(const std::vector<RowRequest>& rows);
  void Fill(const std::vector<RowRequest>& rows);

 private:
  struct alignas(64) Locked {
    explicit Locked(size_t bytes) : shard(bytes) {}
    ForkSafeMutex mutex;
    CacheShard shard;
  };
  template <typename Visit>
  void ForEachShard(const std::vector<RowRequest>& rows, Visit visit);

  const size_t megabytes_;
  std::vector<std::unique_ptr<Locked>> shards_;
};

}  // namespace graphedit
