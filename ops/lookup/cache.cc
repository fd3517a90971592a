#include "lookup/cache.h"

#include <algorithm>
#include <unordered_map>

namespace graphedit {
namespace {

constexpr size_t kMaxHotRows = 1 << 20;
constexpr size_t kBytesBesideRow = 40;

WholeTable* WholeOf(const RowRequest& row) {
  return row.source->shelf ? row.source->shelf->whole.load(std::memory_order_acquire) : nullptr;
}

size_t WholeSize(const Shelf& shelf) { return WholeTable::SizeFor(shelf.rows, shelf.row_bytes); }

struct Current {
  ForkSafeMutex mutex;
  std::shared_ptr<RowCache> cache;
};

Current& TheCurrent() {
  static auto& current = *new Current;
  return current;
}

}  // namespace

RowCache::RowCache(size_t megabytes) : budget_(megabytes << 20), hashed_(budget_) {}

std::shared_ptr<RowCache> RowCache::Shared(size_t megabytes) {
  if (megabytes == 0) return nullptr;
  std::lock_guard lock(TheCurrent().mutex);
  std::shared_ptr<RowCache>& cache = TheCurrent().cache;
  if (!cache || cache->budget_ != megabytes << 20) cache = std::make_shared<RowCache>(megabytes);
  return cache;
}

std::shared_ptr<RowCache> RowCache::Latest() {
  std::lock_guard lock(TheCurrent().mutex);
  return TheCurrent().cache;
}

uint32_t RowCache::NewSpace() {
  static std::atomic<uint32_t> issued = 0;
  return ++issued;
}

std::shared_ptr<RowCache::Shelves> RowCache::Hold(const std::string& version) {
  std::lock_guard lock(mutex_);
  for (auto entry = by_name_.begin(); entry != by_name_.end();) {
    entry = entry->second.expired() ? by_name_.erase(entry) : std::next(entry);
  }
  if (std::shared_ptr<Shelves> held = by_name_[version].lock()) return held;
  // The deleter lasts as long as the weak pointer above, so it must let go of the cache itself.
  auto unload = [cache = shared_from_this()](Shelves* shelves) mutable {
    std::exchange(cache, nullptr)->Unload(shelves);
  };
  std::shared_ptr<Shelves> held(versions_.emplace_back(new Shelves), std::move(unload));
  by_name_[version] = held;
  return held;
}

void RowCache::Shelve(Shelves& version, Source* source, int64_t rows, const std::string& lineage) {
  std::lock_guard lock(mutex_);
  auto shelf = std::find_if(version.begin(), version.end(), [&](const Shelf& known) {
    return known.key_prefix == source->key_prefix && known.row_bytes == source->row_bytes;
  });
  if (shelf == version.end()) {
    shelf = version.emplace(shelf);
    shelf->key_prefix = source->key_prefix, shelf->row_bytes = source->row_bytes;
    shelf->space = NewSpace();
  }
  if (shelf->rows == 0 && rows < WholeTable::kMaxRows) shelf->rows = rows;
  if (!lineage.empty()) shelf->lineage = lineage;
  source->shelf = &*shelf, source->cache_space = shelf->space;
}

void RowCache::Arrange() {
  std::lock_guard lock(mutex_);
  ArrangeLocked({});
}

void RowCache::ArrangeLocked(const std::vector<uint32_t>& gone) {
  std::vector<Shelf*> waiting;
  size_t taken = 0;
  for (Shelves* version : versions_) {
    for (Shelf& shelf : *version) {
      if (shelf.owned) taken += WholeSize(shelf);
      if (!shelf.owned && shelf.rows > 0) waiting.push_back(&shelf);
    }
  }
  // Whole tables get up to three quarters. From the smallest on, each may take an equal share of
  // what is left, so that a few tables never crowd out the frequent rows of many.
  std::sort(waiting.begin(), waiting.end(),
            [](const Shelf* a, const Shelf* b) { return WholeSize(*a) < WholeSize(*b); });
  std::unordered_map<uint32_t, WholeTable*> leaving;  // The hashed part, by space.
  for (const uint32_t space : gone) leaving[space] = nullptr;
  for (size_t i = 0; i < waiting.size(); ++i) {
    Shelf& shelf = *waiting[i];
    if (WholeSize(shelf) > (budget_ / 4 * 3 - taken) / (waiting.size() - i)) break;
    taken += WholeSize(shelf);
    shelf.owned = std::make_unique<WholeTable>(shelf.rows, shelf.row_bytes);
    shelf.whole = leaving[shelf.space] = shelf.owned.get();
  }
  const size_t step = budget_ / 32, wanted = (taken + step - 1) / step * step;
  if (leaving.empty() && wanted == reserved_) return;
  hashed_.Rebuild(budget_ - (reserved_ = wanted), [&](uint32_t space, int64_t id, const char* row) {
    const auto found = leaving.find(space);
    if (found == leaving.end()) return true;
    if (found->second && found->second->Covers(id)) found->second->Store(id, row);
    return false;
  });
}

void RowCache::Unload(Shelves* version) {
  std::unique_ptr<Shelves> owned(version);
  std::lock_guard lock(mutex_);
  versions_.erase(std::find(versions_.begin(), versions_.end(), version));
  try {
    std::vector<uint32_t> gone;
    std::vector<const Shelf*> named;
    for (const Shelf& shelf : *version) {
      if (!shelf.owned) gone.push_back(shelf.space);
      if (!shelf.lineage.empty()) named.push_back(&shelf);
    }
    std::vector<std::vector<int64_t>> ids = IdsOf(named);
    size_t count = remembered_.size();
    for (const auto& entry : remembered_) count += entry.second.size();
    if (count > kMaxHotRows) remembered_.clear();
    for (size_t i = 0; i < named.size(); ++i) {
      if (!ids[i].empty()) remembered_[named[i]->lineage] = std::move(ids[i]);
    }
    owned.reset();
    ArrangeLocked(gone);
  } catch (const std::bad_alloc&) {  // The rows then age out.
  }
}

std::vector<std::vector<int64_t>> RowCache::IdsOf(const std::vector<const Shelf*>& shelves) {
  std::vector<uint32_t> spaces;
  for (const Shelf* shelf : shelves) spaces.push_back(shelf ? shelf->space : 0);
  std::vector<std::vector<int64_t>> ids = hashed_.FrequentIds(spaces);
  const size_t most = std::max<size_t>(1, kMaxHotRows / std::max<size_t>(1, shelves.size()));
  for (size_t i = 0; i < shelves.size(); ++i) {
    if (shelves[i] && shelves[i]->owned) ids[i] = shelves[i]->owned->FirstIds(most);
    ids[i].resize(std::min(most, ids[i].size()));
    ids[i].shrink_to_fit();
  }
  return ids;
}

std::vector<std::vector<int64_t>> RowCache::HotIds(const std::vector<const Shelf*>& shelves) {
  std::lock_guard lock(mutex_);
  std::map<std::string, size_t> wanted;
  for (size_t i = 0; i < shelves.size(); ++i) wanted[shelves[i]->lineage] = i;
  std::vector<const Shelf*> earlier(shelves.size());
  for (const Shelves* version : versions_) {  // The newest wins.
    for (const Shelf& shelf : *version) {
      const auto found = wanted.find(shelf.lineage);
      if (found != wanted.end() && &shelf != shelves[found->second])
        earlier[found->second] = &shelf;
    }
  }
  std::vector<std::vector<int64_t>> ids = IdsOf(earlier);
  size_t hashed_bytes = 1;
  for (size_t i = 0; i < shelves.size(); ++i) {
    const auto remembered = remembered_.find(shelves[i]->lineage);
    if (ids[i].empty() && remembered != remembered_.end()) ids[i] = remembered->second;
    if (!shelves[i]->owned)
      hashed_bytes += ids[i].size() * (shelves[i]->row_bytes + kBytesBesideRow);
  }
  const double share = std::min(1.0, (budget_ - reserved_) / 2.0 / hashed_bytes);
  for (size_t i = 0; i < shelves.size(); ++i) {
    if (!shelves[i]->owned) ids[i].resize(ids[i].size() * share);
  }
  return ids;
}

void RowCache::Read(const std::vector<RowRequest>& rows, std::vector<RowRequest>* missing) {
  std::vector<RowRequest> others;
  for (size_t first = 0, end = 0; first < rows.size(); first = end) {
    while (end < rows.size() && rows[end].source == rows[first].source) ++end;
    if (const WholeTable* whole = WholeOf(rows[first])) {
      whole->Read(&rows[first], end - first, missing, &others);
    } else {
      others.insert(others.end(), rows.begin() + first, rows.begin() + end);
    }
  }
  hashed_.Read(others, missing);
}

void RowCache::Expect(const std::vector<RowRequest>& rows, bool frequent) {
  std::vector<RowRequest> others;
  std::copy_if(rows.begin(), rows.end(), std::back_inserter(others), [](const RowRequest& row) {
    const WholeTable* whole = WholeOf(row);
    return !whole || !whole->Covers(row.id);
  });
  hashed_.Expect(others, frequent);
}

void RowCache::Fill(const std::vector<RowRequest>& rows) {
  std::vector<RowRequest> others;
  for (const RowRequest& row : rows) {
    if (WholeTable* whole = WholeOf(row); whole && whole->Covers(row.id)) {
      whole->Store(row.id, row.destination);
    } else {
      others.push_back(row);
    }
  }
  hashed_.Fill(others);
}

size_t RowCache::used_bytes() {
  std::lock_guard lock(mutex_);
  size_t bytes = hashed_.used_bytes();
  for (const Shelves* version : versions_) {
    for (const Shelf& shelf : *version) bytes += shelf.owned ? shelf.owned->used_bytes() : 0;
  }
  return bytes;
}

}  // namespace graphedit
