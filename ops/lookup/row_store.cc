#include "lookup/row_store.h"

#include <cstring>

#include "lookup/coverage.h"

namespace graphedit {
namespace {

constexpr int64_t kDefaultCacheMegabytes = 256;
constexpr int64_t kMaxCacheMegabytes = 1 << 20;  // A shard addresses 32 GiB.

struct Repeat {
  size_t original;  // Into the distinct rows.
  char* destination;
};

void DropDuplicates(const std::vector<RowRequest>& rows, std::vector<RowRequest>* distinct,
                    std::vector<Repeat>* repeats) {
  size_t size = 16;
  while (size < 3 * rows.size()) size *= 2;
  std::vector<uint32_t> slots(size);  // Places in `distinct`, plus 1.
  distinct->reserve(rows.size());
  for (const RowRequest& row : rows) {
    const uint32_t space = row.source->cache_space;
    for (size_t i = HashRow(space, row.id) & (size - 1);; i = (i + 1) & (size - 1)) {
      if (slots[i] == 0) {
        distinct->push_back(row);
        slots[i] = static_cast<uint32_t>(distinct->size());
        break;
      }
      const RowRequest& seen = (*distinct)[slots[i] - 1];
      if (seen.id == row.id && seen.source->cache_space == space) {
        repeats->push_back({slots[i] - size_t{1}, row.destination});
        break;
      }
    }
  }
}

}  // namespace

Status RowStore::Open(const StoreAttributes& attributes) {
  Settings settings;
  RETURN_IF_ERROR(ResolveSettings(attributes.url, attributes.store, &settings));
  int64_t timeout_ms = attributes.timeout_ms, megabytes = kDefaultCacheMegabytes;
  RETURN_IF_ERROR(NumberFromEnvironment("GRAPHEDIT_TIMEOUT_MS", 1, INT32_MAX, &timeout_ms));
  RETURN_IF_ERROR(NumberFromEnvironment("GRAPHEDIT_CACHE_MB", 0, kMaxCacheMegabytes, &megabytes));
  location_ = settings.Location();
  version_name_ = attributes.version;
  timeout_ = Millis(std::clamp<int64_t>(timeout_ms, 1, INT32_MAX));
  client_ = Client::Shared(settings);
  cache_ = RowCache::Shared(megabytes);
  counters_ = Counters::ForVersion(attributes.version);
  return {};
}

void RowStore::AddVersion(const Version& version) {
  const auto same = [&](const Version& known) {
    return known.digest_key == version.digest_key && known.digest == version.digest;
  };
  if (std::none_of(versions_.begin(), versions_.end(), same)) versions_.push_back(version);
}

const Source* RowStore::AddSource(Source source, const Version& version) {
  AddVersion(version);
  // Lookups of one table share its source, and with that a delta's ranks.
  const auto [known, is_new] = by_prefix_.try_emplace({source.key_prefix, source.row_bytes});
  if (!is_new) return known->second;
  source.cache_space = RowCache::Space(location_ + '\0' + source.key_prefix + '\0' +
                                       version.digest + '\0' + std::to_string(source.row_bytes));
  return known->second = &sources_.emplace_back(std::move(source));
}

Status RowStore::Fill(const std::vector<RowRequest>& rows) const {
  RecordCoverage(rows);
  counters_->rows += rows.size();
  if (!cache_) return FillFromRedis(rows);
  std::vector<RowRequest> missing;
  cache_->Read(rows, &missing);
  counters_->cache_hits += rows.size() - missing.size();
  return FillFromRedis(missing);
}

Status RowStore::FillFromRedis(const std::vector<RowRequest>& rows) const {
  if (rows.empty()) return {};
  const Deadline deadline(timeout_);
  std::vector<RowRequest> distinct;
  std::vector<Repeat> repeats;
  DropDuplicates(rows, &distinct, &repeats);
  uint64_t retries = 0, bytes = 0;
  const auto make_room = [&] { cache_->Expect(distinct); };
  const Status status =
      client_->Fetch(distinct, versions_, deadline, &retries, cache_ ? make_room : WhileWaiting());
  counters_->retries += retries;
  if (!status.ok()) return status.WithContext("version " + version_name_);
  for (const Repeat& repeat : repeats) {
    const RowRequest& row = distinct[repeat.original];
    std::memcpy(repeat.destination, row.destination, row.source->row_bytes);
  }
  for (const RowRequest& row : distinct) bytes += row.source->row_bytes;
  counters_->bytes += bytes;
  if (cache_) cache_->Fill(distinct);  // Only now has the digest vouched for them.
  return {};
}

Status RowStore::Check() const {
  return client_->Check(versions_, Deadline(timeout_))
      .WithContext("cannot load version " + version_name_);
}

}  // namespace graphedit
