// Reduces the rows of one segment. Float addition is not associative, so each function adds in the
// order of the TensorFlow CPU kernel that it replaces, as built for x86-64 with 8-lane vectors.
#pragma once

#include <cstddef>

namespace graphedit {

enum class Combiner { kSum, kMean, kSqrtn };

// `rows` is `count` rows of `width` floats, one after another.

// SparseSegmentSum, SparseSegmentMean and SparseSegmentSqrtN.
void Pool(Combiner combiner, const float* rows, size_t count, size_t width, float* out);
// Mul, SegmentSum, then RealDiv or DivNoNan by the weights' sum or norm. Overwrites `rows`.
void PoolWeighted(Combiner combiner, bool divide_no_nan, float* rows, const float* weights,
                  size_t count, size_t width, float* out);
// tf.clip_by_norm of one row.
void ClipByNorm(float max_norm, size_t width, float* row);

}  // namespace graphedit
