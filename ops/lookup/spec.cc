#include "lookup/spec.h"

#include <sstream>

namespace graphedit {

Status LookupSpec::ParseOptions(const std::string& words) {
  std::istringstream stream(words);
  for (std::string word; std::getline(stream, word, ',');) {
    if (word == "hash")
      kind = Kind::kHash;
    else if (word == "segments")
      kind = Kind::kSegments;
    else if (word == "safe")
      kind = Kind::kSafe;
    else if (word == "sum")
      combiner = Combiner::kSum;
    else if (word == "mean")
      combiner = Combiner::kMean;
    else if (word == "sqrtn")
      combiner = Combiner::kSqrtn;
    else if (word == "wrap")
      wrap = true;
    else if (word == "weighted")
      weighted = true;
    else if (word == "positive_weights")
      positive_weights = true;
    else if (word == "divide_no_nan")
      divide_no_nan = true;
    else if (word == "zero_empty")
      zero_empty = true;
    else if (word == "clip")
      clip = true;
    else
      return {Code::kConfig, "unknown lookup option '" + word + "'. Upgrade the op library"};
  }
  if ((weighted && !pooled()) || (positive_weights && !weighted)) {
    return {Code::kConfig, "the lookup options '" + words + "' do not go together"};
  }
  return {};
}

size_t LookupSpec::extra_count() const {
  const size_t for_kind = kind == Kind::kGather ? 0 : kind == Kind::kSegments ? 1 : 2;
  return for_kind + weighted + (base != nullptr);
}

}  // namespace graphedit
