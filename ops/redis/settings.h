// Where a Redis is and how to log in: the URL forms and the environment variables.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "status.h"

namespace graphedit {

struct Endpoint {
  std::string host;  // A socket's path when `port` is 0.
  int port = 0;

  std::string ToString() const;
};

struct TlsSettings {
  bool enabled = false;
  bool verify = true;
  std::string ca_file, cert_file, key_file;
  std::string url_host;  // A cluster's node may show a certificate for it, as Azure's nodes do.
};

struct Settings {
  std::vector<Endpoint> endpoints;  // The server, or the Sentinels when `service` is set.
  std::string service;
  int64_t database = 0;
  std::string user, password, password_file, sentinel_password;
  TlsSettings tls;
  std::string variables;  // The start of this store's variable names, for messages.

  // Names the keyspace, without credentials.
  std::string Location() const;
  // Equal only for settings that can share connections.
  std::string Identity() const;
  // Reads the password file anew, so that rotation needs no restart.
  Status CurrentPassword(std::string* out) const;
};

// Errors never repeat the URL: it may hold a password.
Status ParseUrl(std::string_view url, Settings* out);
Status ParseEndpoint(std::string_view text, int default_port, Endpoint* out);

// Combines what a model recorded (a URL, or else a store's name) with the environment.
Status ResolveSettings(const std::string& url, const std::string& store, Settings* out);

// Leaves `value` alone when the variable is unset or empty.
Status NumberFromEnvironment(const char* name, int64_t least, int64_t most, int64_t* value);
std::string TextFromEnvironment(const std::string& name);

}  // namespace graphedit
