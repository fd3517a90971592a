// One call of a KvLookup node: from ids to row requests, and from rows to outputs.
#pragma once

#include <vector>

#include "lookup/row_store.h"
#include "lookup/spec.h"

namespace graphedit {

// Lookup i reads input i and its extra inputs, and writes output i. All share one round trip.
Status RunLookups(const std::vector<LookupSpec>& specs, const RowStore& store, Tensors& tensors);

}  // namespace graphedit
