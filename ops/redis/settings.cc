#include "redis/settings.h"

#include <cctype>
#include <charconv>
#include <cstdlib>
#include <fstream>

namespace graphedit {
namespace {

constexpr size_t kNone = std::string_view::npos;

bool ParseNumber(std::string_view text, int64_t least, int64_t most, int64_t* out) {
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, *out);
  return error == std::errc() && stop == end && *out >= least && *out <= most;
}

// Removes and returns what comes before `separator`, or everything.
std::string_view Take(std::string_view* text, char separator) {
  const size_t at = text->find(separator);
  const std::string_view head = text->substr(0, at);
  text->remove_prefix(at == kNone ? text->size() : at + 1);
  return head;
}

std::string Unescape(std::string_view text) {
  std::string out;
  for (size_t i = 0; i < text.size(); ++i) {
    unsigned byte = 0;
    const char* digits = text.data() + i + 1;
    if (text[i] == '%' && i + 2 < text.size() &&
        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      out += static_cast<char>(byte);
      i += 2;
    } else {
      out += text[i];
    }
  }
  return out;
}

Status BadUrl(const std::string& why) {
  return {Code::kConfig, "bad Redis URL: " + why +
                             ". Use host:port, redis[s]://[user@]host:port[/db], unix:///path or "
                             "redis[s]+sentinel://host:port[,host:port]/service[/db]"};
}

constexpr std::string_view kDigits = "0123456789", kSpace = " \t\n\r\v\f";

bool Consists(std::string_view text, std::string_view others, bool letters) {
  return std::all_of(text.begin(), text.end(), [&](char c) {
    const bool letter = (c | 32) >= 'a' && (c | 32) <= 'z';
    return (letters && letter) || kDigits.find(c) != kNone || others.find(c) != kNone;
  });
}

Status ParseDatabase(std::string_view text, Settings* out) {
  if (text.size() > 9 || !Consists(text, "", false)) return BadUrl("the database is not a number");
  if (!text.empty()) ParseNumber(text, 0, INT32_MAX, &out->database);
  return {};
}

// Stricter than a redirect's address, which has no brackets.
Status ParseHost(std::string_view text, int default_port, Endpoint* out) {
  const Status bad = BadUrl("it needs a host, and a port from 1 to 65535");
  if (!ParseEndpoint(text, default_port, out).ok() || out->host.empty()) return bad;
  std::string_view host = out->host;
  const bool bracketed = text.front() == '[';
  if (text.size() > host.size() + 2 * bracketed + 6) return bad;
  if (!bracketed) return Consists(host, "_.-", true) ? Status() : bad;
  const bool zoned = host.find('%') != kNone;
  const std::string_view address = Take(&host, '%');
  const bool sound = !address.empty() && Consists(address, "abcdefABCDEF:.", false) &&
                     zoned != host.empty() && Consists(host, "_", true);
  return sound ? Status() : bad;
}

}  // namespace

std::string Endpoint::ToString() const {
  if (port == 0) return host;
  return (host.find(':') == kNone ? host : "[" + host + "]") + ":" + std::to_string(port);
}

std::string Settings::Location() const {
  std::string text;
  for (const Endpoint& endpoint : endpoints)
    text += (text.empty() ? "" : ",") + endpoint.ToString();
  if (!service.empty()) text += "/" + service;
  return database == 0 ? text : text + "/" + std::to_string(database);
}

std::string Settings::Identity() const {
  std::string text = Location() + (tls.enabled ? " tls" : " plain") + (tls.verify ? "+" : "-");
  for (const std::string* part : {&user, &password, &password_file, &sentinel_password,
                                  &tls.ca_file, &tls.cert_file, &tls.key_file}) {
    text += '\0' + *part;
  }
  return text;
}

Status Settings::CurrentPassword(std::string* out) const {
  *out = password;
  if (password_file.empty()) return {};
  std::ifstream file(password_file);
  if (!std::getline(file, *out)) {
    return {Code::kConfig, "cannot read a password from " + password_file + ". Check " + variables +
                               "_PASSWORD_FILE"};
  }
  if (!out->empty() && out->back() == '\r') out->pop_back();
  return {};
}

Status ParseEndpoint(std::string_view text, int default_port, Endpoint* out) {
  int64_t port = default_port;
  const size_t colon = text.rfind(':');
  if (colon != kNone && text.back() != ']') {
    if (!ParseNumber(text.substr(colon + 1), 1, 65535, &port)) {
      return BadUrl("the port is not a number from 1 to 65535");
    }
    text = text.substr(0, colon);
  }
  if (text.size() >= 2 && text.front() == '[' && text.back() == ']') {
    text = text.substr(1, text.size() - 2);
  }
  *out = {std::string(text), static_cast<int>(port)};
  return {};
}

Status ParseUrl(std::string_view url, Settings* out) {
  url.remove_prefix(std::min(url.find_first_not_of(kSpace), url.size()));
  url.remove_suffix(url.size() - (url.find_last_not_of(kSpace) + 1));
  std::string_view scheme = "redis";
  const size_t end = url.find_first_not_of("abcdefghijklmnopqrstuvwxyz+");
  if (end != kNone && end > 0 && url.substr(end, 3) == "://") {
    scheme = url.substr(0, end);
    url.remove_prefix(end + 3);
  }
  if (const size_t at = url.rfind('@'); at != kNone && url.front() != '/') {
    std::string_view login = url.substr(0, at);
    out->user = Unescape(Take(&login, ':'));
    out->password = Unescape(login);
    url.remove_prefix(at + 1);
  }
  if (scheme == "unix") {
    const size_t query = url.find('?');
    const std::string_view options = query == kNone ? "" : url.substr(query);
    if (url.substr(0, 1) != "/" ||
        (query != kNone && (options.substr(0, 4) != "?db=" || options.size() == 4))) {
      return BadUrl("a socket needs an absolute path, and only ?db= may follow it");
    }
    out->endpoints = {{Unescape(url.substr(0, query)), 0}};
    return ParseDatabase(query == kNone ? "" : options.substr(4), out);
  }
  const bool sentinel = scheme == "redis+sentinel" || scheme == "rediss+sentinel";
  if (!sentinel && scheme != "redis" && scheme != "rediss") return BadUrl("unknown scheme");
  out->tls.enabled = scheme.substr(0, 6) == "rediss";
  if (url.find('?') != kNone) return BadUrl("it takes no ?options");
  std::string_view hosts = Take(&url, '/');
  for (auto left = std::count(hosts.begin(), hosts.end(), ','); left >= 0; --left) {
    Endpoint& endpoint = out->endpoints.emplace_back();
    RETURN_IF_ERROR(ParseHost(Take(&hosts, ','), sentinel ? 26379 : 6379, &endpoint));
  }
  if (!sentinel) out->tls.url_host = out->endpoints[0].host;
  if (sentinel) {
    out->service = Unescape(Take(&url, '/'));
    if (out->service.empty()) return BadUrl("the Sentinel service's name is missing");
  } else if (out->endpoints.size() > 1) {
    return BadUrl("only Sentinel takes several hosts");
  }
  return ParseDatabase(url, out);
}

Status ResolveSettings(const std::string& url, const std::string& store, Settings* out) {
  out->variables = store.empty() ? "GRAPHEDIT_REDIS" : "GRAPHEDIT_STORE_";
  for (const unsigned char letter : store) {
    out->variables += letter == '-' ? '_' : static_cast<char>(std::toupper(letter));
  }
  const auto variable = [&](const char* end) { return TextFromEnvironment(out->variables + end); };
  if (const std::string chosen = variable("_URL"); !chosen.empty()) {
    RETURN_IF_ERROR(ParseUrl(chosen, out).WithContext(out->variables + "_URL"));
  } else if (store.empty()) {
    RETURN_IF_ERROR(ParseUrl(url, out));
  } else {
    return {Code::kConfig, "this model reads from the store '" + store + "'. Set " +
                               out->variables + "_URL to its address"};
  }
  if (out->password.empty()) {
    out->password = variable("_PASSWORD");
    out->password_file = variable("_PASSWORD_FILE");
  }
  out->sentinel_password = variable("_SENTINEL_PASSWORD");
  out->tls.ca_file = variable("_CA_FILE");
  out->tls.cert_file = variable("_CERT_FILE");
  out->tls.key_file = variable("_KEY_FILE");
  out->tls.verify = variable("_TLS_VERIFY") != "0";
  return {};
}

std::string TextFromEnvironment(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value ? value : "";
}

Status NumberFromEnvironment(const char* name, int64_t least, int64_t most, int64_t* value) {
  const std::string text = TextFromEnvironment(name);
  if (text.empty() || ParseNumber(text, least, most, value)) return {};
  return {Code::kConfig, std::string(name) + " is '" + text + "'. Set it to a whole number from " +
                             std::to_string(least) + " to " + std::to_string(most)};
}

}  // namespace graphedit
