#include "lookup/cache.h"

#include <algorithm>
#include <array>
#include <unordered_map>

namespace graphedit {
namespace {

constexpr size_t kMaxShards = 32;
constexpr size_t kBatch = 4096;  // Bounds the scratch space, and how long a lock is held.
constexpr size_t kMaxSpaces = 1 << 16;

struct Entry {
  uint32_t tag;
  const RowRequest* row;
};

}  // namespace

RowCache::RowCache(size_t megabytes) : megabytes_(megabytes) {
  size_t count = 1;
  while (count < kMaxShards && count < megabytes) count *= 2;
  for (size_t i = 0; i < count; ++i) {
    shards_.push_back(std::make_unique<Locked>((megabytes << 20) / count));
  }
}

std::shared_ptr<RowCache> RowCache::Shared(size_t megabytes) {
  static auto& mutex = *new ForkSafeMutex;
  static auto& cache = *new std::shared_ptr<RowCache>;
  if (megabytes == 0) return nullptr;
  std::lock_guard lock(mutex);
  if (!cache || cache->megabytes_ != megabytes) cache = std::make_shared<RowCache>(megabytes);
  return cache;
}

uint32_t RowCache::Space(const std::string& identity) {
  static auto& mutex = *new ForkSafeMutex;
  static auto& spaces = *new std::unordered_map<std::string, uint32_t>;
  static uint32_t issued = 0;
  std::lock_guard lock(mutex);
  // Forgetting is safe, because numbers are never reused: it only costs cached rows.
  if (spaces.size() >= kMaxSpaces) spaces.clear();
  uint32_t& space = spaces[identity];
  if (space == 0) space = ++issued;
  return space;
}

// Sorts the rows by shard, so that a lock is taken once for many and their loads overlap.
template <typename Visit>
void RowCache::ForEachShard(const std::vector<RowRequest>& rows, Visit visit) {
  thread_local std::vector<uint64_t> thread_hashes(kBatch);
  thread_local std::vector<Entry> thread_entries(kBatch);
  uint64_t* const hashes = thread_hashes.data();
  Entry* const entries = thread_entries.data();
  const size_t mask = shards_.size() - 1;
  for (size_t first = 0; first < rows.size(); first += kBatch) {
    const size_t count = std::min(kBatch, rows.size() - first);
    std::array<uint32_t, kMaxShards + 1> bounds{};
    for (size_t i = 0; i < count; ++i) {
      hashes[i] = HashRow(rows[first + i].source->cache_space, rows[first + i].id);
      ++bounds[((hashes[i] >> 56) & mask) + 1];
    }
    for (size_t shard = 0; shard <= mask; ++shard) bounds[shard + 1] += bounds[shard];
    auto next = bounds;
    for (size_t i = 0; i < count; ++i) {
      entries[next[(hashes[i] >> 56) & mask]++] = {static_cast<uint32_t>(hashes[i]),
                                                   &rows[first + i]};
    }
    // Busy shards are left for a second pass instead of being queued for.
    for (const bool wait : {false, true}) {
      for (size_t shard = 0; shard <= mask; ++shard) {
        const Entry *begin = entries + bounds[shard], *end = entries + next[shard];
        if (begin == end) continue;
        Locked& locked = *shards_[shard];
        std::unique_lock<std::mutex> lock(locked.mutex, std::try_to_lock);
        if (!lock && !wait) continue;
        if (!lock) lock.lock();
        for (const Entry* entry = begin; entry != end; ++entry)
          locked.shard.PrefetchIndex(entry->tag);
        visit(locked.shard, begin, end);
        next[shard] = bounds[shard];
      }
    }
  }
}

void RowCache::Read(const std::vector<RowRequest>& rows, std::vector<RowRequest>* missing) {
  ForEachShard(rows, [&](CacheShard& shard, const Entry* begin, const Entry* end) {
    for (const Entry* entry = begin; entry != end; ++entry) {
      shard.PrefetchRow(entry->tag);
      __builtin_prefetch(entry->row->destination, 1);
    }
    for (const Entry* entry = begin; entry != end; ++entry) {
      if (!shard.Read(entry->tag, *entry->row)) missing->push_back(*entry->row);
    }
  });
}

void RowCache::Expect(const std::vector<RowRequest>& rows) {
  ForEachShard(rows, [](CacheShard& shard, const Entry* begin, const Entry* end) {
    for (const Entry* entry = begin; entry != end; ++entry) shard.Prefetch(entry->tag);
    for (const Entry* entry = begin; entry != end; ++entry) shard.Expect(entry->tag, *entry->row);
  });
}

void RowCache::Fill(const std::vector<RowRequest>& rows) {
  ForEachShard(rows, [](CacheShard& shard, const Entry* begin, const Entry* end) {
    for (const Entry* entry = begin; entry != end; ++entry) shard.Fill(entry->tag, *entry->row);
  });
}

}  // namespace graphedit
