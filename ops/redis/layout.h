// How rows map to Redis keys. graphedit/store/rows/layout.py is the same interface for the
// uploader.
#pragma once

#include <cstdint>

namespace graphedit {

class Layout {
 public:
  virtual ~Layout() = default;
  // A row's key is its source's prefix followed by this number, in decimal.
  virtual int64_t KeyNumber(int64_t id) const = 0;
};

// A key for each row.
class KeysLayout : public Layout {
 public:
  int64_t KeyNumber(int64_t id) const override { return id; }
};

}  // namespace graphedit
