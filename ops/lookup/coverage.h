// Records the distinct rows that lookups reach, for verification. Off until it is started.
#pragma once

#include <string>
#include <vector>

#include "redis/keys.h"

namespace graphedit {

void StartCoverage();
void RecordCoverage(const std::vector<RowRequest>& rows);
// {"<table>": [distinct ids], ...}
std::string CoverageAsJson();

}  // namespace graphedit
