// The kernels: they read attributes, wrap tensors and report errors, and leave the work to lookup/.
#include <exception>

#include "kernel/attributes.h"
#include "kernel/ops.h"
#include "lookup/lookup.h"
#include "lookup/siphash.h"

namespace graphedit {
namespace {

constexpr int64_t kModelFormat = 2;
constexpr TF_Code kTensorFlowCodes[kCodeCount] = {
    tf::kOk,          tf::kInvalidArgument,  tf::kFailedPrecondition, tf::kUnauthenticated,
    tf::kUnavailable, tf::kDeadlineExceeded, tf::kFailedPrecondition, tf::kDataLoss,
    tf::kInternal};

Status Malformed() { return {Code::kConfig, "the node's attributes do not agree with each other"}; }

Status OpenStore(Attributes& node, RowStore* store, std::vector<Version>* versions) {
  const int64_t format = node.Integer("format_version");
  const StoreAttributes attributes{node.Text("url"), node.Text("store"), node.Text("version"),
                                   node.Integer("timeout_ms")};
  const std::vector<std::string> keys = node.Texts("digest_keys"), digests = node.Texts("digests");
  RETURN_IF_ERROR(node.status());
  if (format > kModelFormat) {
    return {Code::kConfig, "the model has format " + std::to_string(format) +
                               " and this op reads up to " + std::to_string(kModelFormat) +
                               ". Upgrade the op library"};
  }
  if (keys.empty() || keys.size() != digests.size()) return Malformed();
  for (size_t i = 0; i < keys.size(); ++i) {
    store->AddVersion(versions->emplace_back(Version{keys[i], digests[i]}));
  }
  return store->Open(attributes);
}

// `blocks` holds three numbers for each source: its rows, the most in a block, and its stripe.
Status SetLayout(const std::vector<int64_t>& blocks, size_t index, Source* source) {
  if (blocks.empty()) return {};
  if (blocks.size() < 3 * index + 3) return Malformed();
  const int64_t* shape = &blocks[3 * index];
  if (shape[0] < 0 || std::min(shape[1], shape[2]) < 1 ||
      std::max(shape[1], shape[2]) > INT32_MAX) {
    return Malformed();
  }
  source->layout = std::make_shared<PackedLayout>(shape[0], shape[1], shape[2]);
  return {};
}

class CallTensors : public Tensors {
 public:
  CallTensors(TF_OpKernelContext* call, const std::vector<TF_DataType>& output_types)
      : call_(call), output_types_(output_types) {}

  Status Input(size_t index, TensorView* out) override {
    TF_Tensor* tensor = nullptr;
    tf::GetInput(call_, static_cast<int>(index), &tensor, status_.get());
    if (!status_.ok()) return Failure();
    out->data = static_cast<const char*>(tf::TensorData(tensor));
    out->element_bytes = tf::DataTypeSize(tf::TensorType(tensor));
    out->count = 1;
    const int rank = tf::NumDims(tensor);
    out->shape.reserve(rank + 1);  // The row's width usually follows.
    for (int axis = 0; axis < rank; ++axis)
      out->count *= out->shape.emplace_back(tf::Dim(tensor, axis));
    tf::DeleteTensor(tensor);  // Only a handle: the call keeps the memory, as it does for outputs.
    return {};
  }

  Status Allocate(size_t index, const std::vector<int64_t>& shape, size_t bytes,
                  char** out) override {
    if (shape.size() > 254) return {Code::kInvalid, "the ids have too many dimensions"};
    TF_Tensor* tensor =
        tf::AllocateOutput(call_, static_cast<int>(index), output_types_[index], shape.data(),
                           static_cast<int>(shape.size()), bytes, status_.get());
    if (!status_.ok()) return Failure();
    *out = static_cast<char*>(tf::TensorData(tensor));
    tf::DeleteTensor(tensor);
    return {};
  }

 private:
  Status Failure() const { return {Code::kInvalid, tf::Message(status_.get())}; }

  TF_OpKernelContext* call_;
  const std::vector<TF_DataType>& output_types_;
  tf::OwnedStatus status_;
};

class LookupKernel {
 public:
  Status Init(Attributes& node) {
    std::vector<Version> versions;
    RETURN_IF_ERROR(OpenStore(node, &store_, &versions));
    types_ = node.Types("Trows");
    const auto tables = node.Texts("tables"), prefixes = node.Texts("key_prefixes");
    const auto base_prefixes = node.Texts("base_key_prefixes"),
               base_keys = node.Texts("base_digest_keys");
    const auto base_digests = node.Texts("base_digests"), formats = node.Texts("stored_formats");
    const auto options = node.Texts("options");
    const auto table_rows = node.Integers("table_rows"), default_ids = node.Integers("default_ids");
    const auto ranks = node.Integers("row_ranks"), dims = node.Integers("row_dims");
    const auto blocks =
        node.Integer("format_version") > 1 ? node.Integers("blocks") : std::vector<int64_t>();
    const auto max_norms = node.Floats("max_norms");
    const size_t count = node.Types("Tids").size(),
                 inputs = 2 * count + node.Types("Textras").size();
    RETURN_IF_ERROR(node.status());
    for (const size_t size :
         {versions.size(), types_.size(), tables.size(), prefixes.size(), base_prefixes.size(),
          base_keys.size(), base_digests.size(), formats.size(), options.size(), table_rows.size(),
          default_ids.size(), ranks.size(), max_norms.size()}) {
      if (size != count) return Malformed();
    }

    auto dim = dims.begin();
    size_t next_extra = 2 * count;
    for (size_t i = 0; i < count; ++i) {
      LookupSpec& spec = specs_.emplace_back();
      RETURN_IF_ERROR(spec.ParseOptions(options[i]));
      RETURN_IF_ERROR(ParseFormat(formats[i], &spec.format));
      if (ranks[i] < 0 || ranks[i] > dims.end() - dim || table_rows[i] < 0) return Malformed();
      spec.row_shape.assign(dim, dim + ranks[i]);
      dim += ranks[i];
      for (const int64_t size : spec.row_shape) {
        if (size < 1 || size > INT32_MAX || (spec.width *= size) > INT32_MAX) return Malformed();
      }
      spec.element_bytes = tf::DataTypeSize(types_[i]);
      spec.table_rows = table_rows[i];
      spec.default_id = default_ids[i];
      spec.max_norm = max_norms[i];
      const size_t stored = spec.stored_bytes();
      const bool needs_floats = spec.pooled() || spec.clip || spec.format != Format::kRaw;
      const bool fits = spec.kind == LookupSpec::Kind::kVocabulary
                            ? spec.table_rows > 0 && spec.row_shape.empty() && !needs_floats
                            : stored <= spec.output_row_bytes();
      if (spec.element_bytes == 0 || !fits || (needs_floats && types_[i] != tf::kFloat)) {
        return Malformed();
      }
      Source own{tables[i], prefixes[i], stored}, base{tables[i], base_prefixes[i], stored};
      RETURN_IF_ERROR(SetLayout(blocks, 2 * i, &own));
      spec.own = store_.AddSource(own, versions[i]);
      if (!base.key_prefix.empty()) {
        RETURN_IF_ERROR(SetLayout(blocks, 2 * i + 1, &base));
        spec.base = store_.AddSource(base, {base_keys[i], base_digests[i]});
      }
      spec.first_extra = next_extra;
      next_extra += spec.extra_count();
    }
    return next_extra == inputs ? Status() : Malformed();
  }

  Status Compute(TF_OpKernelContext* call) const {
    CallTensors tensors(call, types_);
    return RunLookups(specs_, store_, tensors);
  }

 private:
  RowStore store_;
  std::vector<TF_DataType> types_;
  std::vector<LookupSpec> specs_;
};

// Runs among a model's initialisers, so that a model whose rows are out of reach fails to load.
class CheckKernel {
 public:
  Status Init(Attributes& node) {
    enabled_ = TextFromEnvironment("GRAPHEDIT_CHECK_ON_LOAD") != "0";
    std::vector<Version> versions;
    return enabled_ ? OpenStore(node, &store_, &versions) : Status();
  }

  Status Compute(TF_OpKernelContext*) const { return enabled_ ? store_.Check() : Status(); }

 private:
  RowStore store_;
  bool enabled_ = true;
};

// Hashes the strings that a vocabulary is asked for.
class HashKernel {
 public:
  Status Init(Attributes& node) {
    const std::vector<int64_t> key = node.Integers("key");
    RETURN_IF_ERROR(node.status());
    if (key.size() != 2) return Malformed();
    std::copy(key.begin(), key.end(), key_.begin());
    return {};
  }

  Status Compute(TF_OpKernelContext* call) const {
    CallTensors tensors(call, types_);
    TensorView strings;
    RETURN_IF_ERROR(tensors.Input(0, &strings));
    char* halves[2];
    for (size_t half : {0, 1}) {
      RETURN_IF_ERROR(tensors.Allocate(half, strings.shape, 8 * strings.count, &halves[half]));
    }
    for (size_t i = 0; i < strings.count; ++i) {
      const Words hash = SipHash(key_, tf::StringAt(strings.data, i));
      for (size_t half : {0, 1}) std::memcpy(halves[half] + 8 * i, &hash[half], 8);
    }
    return {};
  }

 private:
  Words key_{};
  const std::vector<TF_DataType> types_{tf::kInt64, tf::kInt64};
};

// No exception may cross into TensorFlow.
template <typename Context, typename Work>
void Guard(Context* context, void (*fail)(Context*, TF_Status*), Work work) {
  const auto report = [&](TF_Code code, const std::string& message) {
    tf::OwnedStatus status;
    tf::SetStatus(status.get(), code, ("graphedit: " + message).c_str());
    fail(context, status.get());
  };
  try {
    const Status status = work();
    if (!status.ok()) report(kTensorFlowCodes[static_cast<int>(status.code())], status.message());
  } catch (const std::exception& error) {
    report(tf::kResourceExhausted, error.what());
  }
}

template <typename Kernel>
void Register(const char* op, TF_Status* status) {
  const auto create = [](TF_OpKernelConstruction* node) -> void* {
    Kernel* kernel = nullptr;
    Guard(node, tf::OpKernelConstruction_Failure, [&] {
      Attributes attributes(node);
      return (kernel = new Kernel)->Init(attributes);
    });
    return kernel;  // TensorFlow destroys it even if it failed.
  };
  const auto compute = [](void* kernel, TF_OpKernelContext* call) {
    Guard(call, tf::OpKernelContext_Failure,
          [&] { return static_cast<Kernel*>(kernel)->Compute(call); });
  };
  const auto destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  tf::RegisterKernelBuilder(op, tf::NewKernelBuilder(op, "CPU", create, compute, destroy), status);
}

}  // namespace

void RegisterKernels(TF_Status* status) {
  Register<LookupKernel>("KvLookup", status);
  if (tf::GetCode(status) == tf::kOk) Register<CheckKernel>("KvCheck", status);
  if (tf::GetCode(status) == tf::kOk) Register<HashKernel>("KvHash", status);
}

}  // namespace graphedit
