#include "lookup/spec.h"

#include <sstream>

#include "lookup/buckets.h"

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
    else if (word == "vocabulary")
      kind = Kind::kVocabulary;
    else if (word == "optional")
      kind = Kind::kOptional;
    else if (word == "strings")
      strings = true;
    else if (word == "resident")
      resident = std::make_shared<Resident>();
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
  if ((weighted && !pooled()) || (positive_weights && !weighted) ||
      (kind == Kind::kVocabulary ? clip : strings || resident)) {
    return {Code::kConfig, "the lookup options '" + words + "' do not go together"};
  }
  return {};
}

size_t LookupSpec::stored_bytes() const {
  if (kind == Kind::kVocabulary) return kSlotsPerBucket * slot_bytes();
  return StoredBytes(format, width, element_bytes);
}

size_t LookupSpec::extra_count() const {
  const size_t for_kind = kind == Kind::kGather                        ? 0
                          : kind == Kind::kHash || kind == Kind::kSafe ? 2
                                                                       : 1;
  return for_kind + weighted + strings + (base != nullptr);
}

}  // namespace graphedit
