#include "redis/exchange.h"

#include <cstring>

#include "redis/topology.h"

namespace graphedit {
namespace {

char* Put(char* out, std::string_view text) {
  std::memcpy(out, text.data(), text.size());
  return out + text.size();
}

// The hot loop of every uncached request, hence the raw pointer.
void AppendRowKey(std::string_view command, const RowRequest& row, std::string* out, size_t* used) {
  const std::string& prefix = row.source->key_prefix;
  const size_t room = *used + command.size() + prefix.size() + 2 * kMaxIdChars + 8;
  if (out->size() < room) out->resize(std::max(2 * room, size_t{1} << 12));
  char digits[kMaxIdChars];
  const size_t count = WriteId(row.id, digits);
  char* at = Put(Put(out->data() + *used, command), "$");
  at = Put(at + WriteId(static_cast<int64_t>(prefix.size() + count), at), "\r\n");
  *used = Put(Put(Put(at, prefix), {digits, count}), "\r\n") - out->data();
}

void KeepFirst(Status* kept, Status error) {
  if (kept->ok()) *kept = std::move(error);
}

std::string Describe(const RowRequest& row) {
  return "row " + std::to_string(row.id) + " of table '" + row.source->table + "' (key " +
         RowKey(row) + ")";
}

}  // namespace

Exchange::Exchange(const Request& request, Style style, std::vector<size_t> items)
    : request_(request), style_(style) {
  if (style != Style::kMget) {
    items_ = std::move(items);
    return;
  }
  items_.reserve(items.size() + (items.size() / kKeysPerCommand + 1) * request.versions.size());
  auto next = items.begin();
  do {
    const auto stop = next + std::min<size_t>(kKeysPerCommand, items.end() - next);
    items_.insert(items_.end(), next, stop);
    for (size_t item = request.rows.size(); item < request.size(); ++item) items_.push_back(item);
    next = stop;
  } while (next != items.end());
}

size_t Exchange::CommandSize() const { return kKeysPerCommand + request_.versions.size(); }

void Exchange::EncodeNext(std::string* out) {
  const size_t stop = std::min(items_.size(), encoded_ + CommandSize());
  std::string_view command = "*1\r\n$6\r\nASKING\r\n*2\r\n$3\r\nGET\r\n";
  out->clear();
  if (style_ == Style::kMget) {
    AppendArrayHeader(1 + stop - encoded_, out);
    AppendBulk("MGET", out);
    command = "";
  } else if (style_ == Style::kGet) {
    command = "*2\r\n$3\r\nGET\r\n";
  }
  size_t used = out->size();
  for (; encoded_ < stop; ++encoded_) {
    const size_t item = items_[encoded_];
    if (request_.IsRow(item)) {
      AppendRowKey(command, request_.rows[item], out, &used);
    } else {
      out->resize(used);
      AppendBulk(request_.VersionOf(item).digest_key, &out->append(command));
      used = out->size();
    }
  }
  out->resize(used);
}

std::string Exchange::Preamble() const {
  std::string text;
  if (style_ != Style::kMget)
    AppendArrayHeader(items_.size() * (style_ == Style::kGet ? 1 : 2), &text);
  return text;
}

bool Exchange::Accept(const ReplyValue& value) {
  if (answered()) return false;
  if (value.depth == 0) return style_ != Style::kMget || AcceptMgetHead(value);
  if (value.type == ReplyType::kArray || answered_ >= encoded_) return false;
  if (style_ == Style::kAskingGet && (asking_answered_ = !asking_answered_)) {
    if (value.type == ReplyType::kError) KeepFirst(&server_error, ServerError(value.text));
    return value.type == ReplyType::kStatus || value.type == ReplyType::kError;
  }
  const size_t item = items_[answered_++];
  if (value.type == ReplyType::kError) return AcceptError(item, value.text);
  if (request_.IsRow(item)) return AcceptRow(request_.rows[item], value);
  return AcceptDigest(request_.VersionOf(item), value);
}

bool Exchange::AcceptMgetHead(const ReplyValue& value) {
  const size_t expected = std::min(CommandSize(), items_.size() - answered_);
  if (value.type == ReplyType::kArray) return value.number == static_cast<int64_t>(expected);
  if (value.type != ReplyType::kError) return false;
  answered_ += expected;
  for (const char* word : {"CROSSSLOT", "MOVED ", "ASK ", "TRYAGAIN"}) {
    found_cluster |= StartsWith(value.text, word);
  }
  if (!found_cluster) KeepFirst(&server_error, ServerError(value.text));
  return true;
}

bool Exchange::AcceptRow(const RowRequest& row, const ReplyValue& value) {
  const bool present = value.type == ReplyType::kBulk;
  if (present && value.text.size() == row.source->row_bytes) {
    std::memcpy(row.destination, value.text.data(), value.text.size());
  } else if (row_error.ok()) {
    const std::string fault = !present ? " is missing"
                                       : " has " + std::to_string(value.text.size()) +
                                             " bytes, not " + std::to_string(row.source->row_bytes);
    row_error = {Code::kRow, Describe(row) + fault + ". Restore the rows with `graphedit upload`"};
  }
  return present || value.type == ReplyType::kNil;
}

bool Exchange::AcceptDigest(const Version& version, const ReplyValue& value) {
  if (value.type == ReplyType::kNil) {
    KeepFirst(
        &version_error,
        {Code::kVersion, "it does not hold this model's version (no key " + version.digest_key +
                             "). Check the address, or restore it with `graphedit upload`"});
  } else if (value.text != version.digest) {
    KeepFirst(&version_error,
              {Code::kVersion, "it holds another model's rows under this version (key " +
                                   version.digest_key + " has another digest). Check the address"});
  }
  return value.type == ReplyType::kNil || value.type == ReplyType::kBulk;
}

bool Exchange::AcceptError(size_t item, std::string_view text) {
  const bool ask = StartsWith(text, "ASK ");
  if (style_ == Style::kMget || (!ask && !StartsWith(text, "MOVED "))) {
    if (!server_error.ok()) return true;
    server_error = ServerError(text).WithContext(
        request_.IsRow(item) ? Describe(request_.rows[item]) : request_.VersionOf(item).digest_key);
    return true;
  }
  Redirect redirect{item, ask, -1, {}};
  std::from_chars(text.data() + text.find(' ') + 1, text.data() + text.size(), redirect.slot);
  if (redirect.slot < 0 || redirect.slot >= kSlotCount ||
      !ParseEndpoint(text.substr(text.rfind(' ') + 1), 0, &redirect.target).ok() ||
      redirect.target.port == 0) {
    return false;
  }
  redirects.push_back(std::move(redirect));
  return true;
}

}  // namespace graphedit
