#include "kernel/tf_api.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstring>

namespace graphedit::tf {

#define DEFINE(result, name, arguments) result(*name) arguments = nullptr;
TF_FUNCTIONS(DEFINE)
TF_OPTIONAL_FUNCTIONS(DEFINE)
#undef DEFINE

// Earlier releases hand over a callback that lies on their stack, and is gone when it is needed.
bool HasAsyncKernels() {
  int major = 0, minor = 0;
  return Version && NewAsyncKernelBuilder && RunAsyncOpKernelDoneCallback &&
         std::sscanf(Version(), "%d.%d", &major, &minor) == 2 && (major > 2 || minor >= 22);
}

// TF_TString takes 24 bytes. Its first two bits tell its form, and its size follows them.
std::string_view StringAt(const char* data, size_t index) {
  const char* string = data + 24 * index;
  uint64_t words[3];
  std::memcpy(words, string, sizeof words);
  switch (words[0] & 3) {
    case 0:  // Small.
      return {string + 1, (words[0] & 0xFF) >> 2};
    case 1:  // On the heap.
      return {reinterpret_cast<const char*>(words[2]), words[0] >> 2};
    case 2:  // At an offset from itself.
      return {string + (words[0] >> 32), (words[0] & 0xFFFFFFFF) >> 2};
    default:  // A view.
      return {reinterpret_cast<const char*>(words[1]), words[0] >> 2};
  }
}

#ifdef GRAPHEDIT_LINKED

#define CHECK_VALUE(type, name, original, value) static_assert(name == original);
TF_CONSTANTS(CHECK_VALUE)
#undef CHECK_VALUE
static_assert(sizeof(TF_Code) == sizeof(unsigned) && sizeof(TF_DataType) == sizeof(unsigned));

const char* Bind() {
#define ASSIGN(result, name, arguments) name = &::TF_##name;
  TF_FUNCTIONS(ASSIGN)
  TF_OPTIONAL_FUNCTIONS(ASSIGN)
#undef ASSIGN
  return nullptr;
}

#else

namespace {

void* Find(const char* name) {
  if (void* function = dlsym(RTLD_DEFAULT, name)) return function;
  // Python loads TensorFlow without making its symbols global.
  for (const char* file : {"libtensorflow_framework.so.2", "libtensorflow_cc.so.2"}) {
    void* library = dlopen(file, RTLD_LAZY | RTLD_NOLOAD);
    if (void* function = library ? dlsym(library, name) : nullptr) return function;
  }
  return nullptr;
}

}  // namespace

const char* Bind() {
#define RESOLVE(result, name, arguments) name = reinterpret_cast<decltype(name)>(Find("TF_" #name));
#define REQUIRE(result, name, arguments) \
  RESOLVE(result, name, arguments) if (!name) return "TF_" #name;
  TF_FUNCTIONS(REQUIRE)
  TF_OPTIONAL_FUNCTIONS(RESOLVE)
#undef REQUIRE
#undef RESOLVE
  return nullptr;
}

#endif

}  // namespace graphedit::tf
