// What is asked of Redis.
#pragma once

#include <charconv>
#include <cstdint>
#include <memory>
#include <string>

#include "redis/layout.h"

namespace graphedit {

struct Shelf;

// The rows that one version stores for one table.
struct Source {
  std::string table;       // For messages.
  std::string key_prefix;  // "<prefix><version>_<table id>_"
  size_t row_bytes = 0;
  uint32_t cache_space = 0;
  std::shared_ptr<const Layout> layout = std::make_shared<KeysLayout>();
  const Shelf* shelf = nullptr;  // In the cache, if there is one.
};

struct RowRequest {
  RowRequest() {}  // Leaves the fields unset: growing a vector by thousands then writes nothing.
  RowRequest(const Source* from, int64_t row, char* to) : source(from), id(row), destination(to) {}

  const Source* source;
  int64_t id;
  char* destination;

  Place place() const { return source->layout->Find(id); }
};

constexpr size_t kMaxIdChars = 20;

// Returns the number of characters.
inline size_t WriteId(int64_t id, char* out) {
  return std::to_chars(out, out + kMaxIdChars, id).ptr - out;
}

inline std::string RowKey(const RowRequest& row) {
  char digits[kMaxIdChars];
  return row.source->key_prefix + std::string(digits, WriteId(row.place().key, digits));
}

}  // namespace graphedit
