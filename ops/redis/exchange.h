// The keys that one request reads from one server: their commands, and the checks on each reply.
#pragma once

#include <string>
#include <vector>

#include "redis/keys.h"
#include "redis/protocol.h"
#include "redis/settings.h"

namespace graphedit {

// Items number a request's keys: first its rows, then its versions' digest keys.
struct Request {
  const std::vector<RowRequest>& rows;
  const std::vector<Version>& versions;

  size_t size() const { return rows.size() + versions.size(); }
  bool IsRow(size_t item) const { return item < rows.size(); }
  const Version& VersionOf(size_t item) const { return versions[item - rows.size()]; }
};

struct Redirect {
  size_t item;
  bool ask;
  int slot;
  Endpoint target;
};

class Exchange : public ReplySink {
 public:
  // A cluster refuses an MGET over several slots, and wants ASKING before each redirected read.
  enum class Style { kMget, kGet, kAskingGet };
  // Small commands keep Redis responsive, and let it work while the next one is encoded.
  static constexpr size_t kKeysPerCommand = 512;

  // With kMget, `items` are rows only: every command ends with all the digest keys. Otherwise
  // they list the rows first.
  Exchange(const Request& request, Style style, std::vector<size_t> items);

  bool has_commands() const { return encoded_ < items_.size(); }
  void EncodeNext(std::string* out);

  bool Accept(const ReplyValue& value) override;
  size_t AcceptForeseen(std::string_view bytes) override;
  bool answered() const { return answered_ == items_.size(); }
  const std::vector<size_t>& items() const { return items_; }

  // What the replies said. Rows count only if all three statuses are OK.
  Status version_error, row_error, server_error;
  std::vector<Redirect> redirects;
  bool found_cluster = false;

 private:
  size_t CommandSize() const;
  size_t NextReplySize() const { return std::min(CommandSize(), items_.size() - answered_); }
  bool awaits_head() const { return style_ == Style::kMget && answered_ == reply_end_; }
  bool AcceptMgetHead(const ReplyValue& value);
  bool AcceptRow(const RowRequest& row, const ReplyValue& value);
  bool AcceptDigest(const Version& version, const ReplyValue& value);
  bool AcceptError(size_t item, std::string_view text);

  const Request& request_;
  const Style style_;
  std::vector<size_t> items_;
  size_t encoded_ = 0, answered_ = 0;
  size_t reply_end_ = 0;  // The item after the MGET reply that is being read.
  bool asking_answered_ = false;
};

}  // namespace graphedit
