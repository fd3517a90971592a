// Reads a node's attributes. After the first failure, reads return empty values.
#pragma once

#include <string>
#include <vector>

#include "kernel/tf_api.h"
#include "status.h"

namespace graphedit {

class Attributes {
 public:
  explicit Attributes(TF_OpKernelConstruction* node) : node_(node) {}

  int64_t Integer(const char* name);
  std::string Text(const char* name);
  std::vector<std::string> Texts(const char* name);
  std::vector<int64_t> Integers(const char* name);
  std::vector<float> Floats(const char* name);
  std::vector<TF_DataType> Types(const char* name);

  Status status() const;

 private:
  bool Measure(const char* name, int32_t* count, int32_t* bytes);
  template <typename T, typename Get>
  std::vector<T> List(const char* name, Get get);

  TF_OpKernelConstruction* node_;
  tf::OwnedStatus status_;
};

}  // namespace graphedit
