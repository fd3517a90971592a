// One call of a KvLookup node: from ids to row requests, and from rows to outputs.
#pragma once

#include <vector>

#include "lookup/row_store.h"
#include "lookup/spec.h"

namespace graphedit {

class Lookup;

// Lookup i reads input i and its extra inputs, and writes output i. All share one round trip.
class LookupCall {
 public:
  LookupCall(const std::vector<LookupSpec>& specs, const RowStore& store, Tensors& tensors);
  ~LookupCall();

  // Does all that needs no Redis. If that succeeds, Finish must follow.
  Status Start();
  bool waits() const { return !misses_.rows.empty(); }
  Status Finish();

 private:
  Status Prepare();
  Status Counted(Status status) const;

  const std::vector<LookupSpec>& specs_;
  const RowStore& store_;
  Tensors& tensors_;
  const Clock::time_point start_ = Clock::now();
  std::vector<RowRequest> requests_;
  std::vector<Lookup> lookups_;
  Misses misses_;
};

}  // namespace graphedit
