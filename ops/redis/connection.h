// One connection to one server, used by one thread at a time and discarded after any error.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <string_view>

#include "redis/protocol.h"
#include "redis/socket.h"
#include "redis/tls.h"

namespace graphedit {

class Connection {
 public:
  explicit Connection(Socket socket);
  static Status Open(const Endpoint& endpoint, const TlsSettings& tls, const Deadline& deadline,
                     std::unique_ptr<Connection>* out);

  // Sends one encoded command and waits for its reply.
  Status Call(const std::string& command, const Deadline& deadline, Reply* reply);

  // These never wait: they do what the socket allows now.
  Status Send(std::string_view bytes);
  Status Flush();
  Status Receive(ReplySink& sink);

  bool has_unsent() const { return !unsent_.empty(); }
  int fd() const { return socket_.fd(); }
  ReplyParser& parser() { return parser_; }
  // False if the server hung up or spoke unasked, or the socket was inherited through a fork.
  bool IsReusable() const;

 private:
  Status Handshake(const Deadline& deadline);
  Status Read(std::string_view* bytes);
  Status Wait(const Deadline& deadline) const;

  Socket socket_;
  std::unique_ptr<TlsSession> tls_;
  ReplyParser parser_;
  std::string unsent_, plain_;
  const pid_t process_;
  char buffer_[1 << 16];
};

}  // namespace graphedit
