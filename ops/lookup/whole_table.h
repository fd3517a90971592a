// The cached rows of a table for which there is room in full. They are found by id, without a hash
// or a lock, and never evicted. They lie in the order of their arrival, so memory is taken only as
// they come.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "lookup/mapping.h"
#include "redis/keys.h"

namespace graphedit {

class WholeTable {
 public:
  static constexpr int64_t kMaxRows = int64_t{1} << 31;
  WholeTable(int64_t rows, size_t row_bytes);
  static size_t SizeFor(int64_t rows, size_t row_bytes) {
    return PlacesSize(rows) + rows * row_bytes;
  }

  bool Covers(int64_t id) const { return static_cast<uint64_t>(id) < rows_; }
  // Fills the rows that it has. Appends the others to `missing`, or to `beyond` if not covered.
  void Read(const RowRequest* rows, size_t count, std::vector<RowRequest>* missing,
            std::vector<RowRequest>* beyond) const;
  void Store(int64_t id, const char* row);
  // The rows that were wanted first, which are mostly the frequent ones.
  std::vector<int64_t> FirstIds(size_t most) const;
  size_t used_bytes() const { return count_ * (row_bytes_ + 4); }

 private:
  static size_t PlacesSize(int64_t rows) { return (rows + 15) / 16 * 64; }
  static constexpr uint32_t kArriving = 1, kFirst = 2;  // 0 is a row that is absent.

  const uint64_t rows_;
  const size_t row_bytes_;
  const Mapping mapping_;
  char* const memory_;                   // After the places.
  std::atomic<uint32_t>* const places_;  // By id: kFirst plus the row's number in `memory_`.
  std::atomic<uint32_t> count_ = 0;
};

}  // namespace graphedit
