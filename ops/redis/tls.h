// TLS over memory buffers. The caller owns the socket, so OpenSSL never blocks or raises SIGPIPE.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "redis/settings.h"

namespace graphedit {

class TlsSession {
 public:
  // Reads the certificate files anew once they have changed, so that they can be rotated.
  static Status Create(const TlsSettings& settings, const std::string& host,
                       std::unique_ptr<TlsSession>* out);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  // Each step appends what must be sent to `wire`.
  Status Handshake(std::string* wire, bool* done);
  Status Encrypt(std::string_view plain, std::string* wire);
  Status Decrypt(std::string* plain, std::string* wire);
  // Hands over bytes from the socket, for Handshake or Decrypt.
  void Receive(std::string_view wire);

 private:
  TlsSession() = default;
  Status Finish(int result, std::string* wire);
  Status CheckHost() const;

  std::vector<std::string> hosts_;  // The certificate must be valid for one, if there are any.
  void* session_ = nullptr;
  void* incoming_ = nullptr;  // Both buffers belong to `session_`.
  void* outgoing_ = nullptr;
};

}  // namespace graphedit
