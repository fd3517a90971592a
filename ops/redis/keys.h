// What is asked of Redis. graphedit/store/keys.py is the other side of the key format.
#pragma once

#include <charconv>
#include <cstdint>
#include <string>

namespace graphedit {

// The rows that one version stores for one table.
struct Source {
  std::string table;       // For messages.
  std::string key_prefix;  // "<prefix><version>_<table id>_"
  size_t row_bytes = 0;
  uint32_t cache_space = 0;
};

struct RowRequest {
  const Source* source;
  int64_t id;
  char* destination;
};

constexpr size_t kMaxIdChars = 20;

// A row's key is its source's prefix followed by these characters. Returns their count.
inline size_t WriteId(int64_t id, char* out) {
  return std::to_chars(out, out + kMaxIdChars, id).ptr - out;
}

inline std::string RowKey(const RowRequest& row) {
  char digits[kMaxIdChars];
  return row.source->key_prefix + std::string(digits, WriteId(row.id, digits));
}

}  // namespace graphedit
