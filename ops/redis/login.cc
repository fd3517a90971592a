#include "redis/login.h"

namespace graphedit {
namespace {

Status Authenticate(Connection& connection, const std::string& user, const std::string& password,
                    const std::string& variable, const Deadline& deadline) {
  Reply reply;
  RETURN_IF_ERROR(connection.Call(
      user.empty() ? EncodeCommand({"AUTH", password}) : EncodeCommand({"AUTH", user, password}),
      deadline, &reply));
  if (!reply.IsError()) return {};
  if (Status status = ServerError(reply.text); status.transient()) return status;
  // The reply's text is left out: an unknown command is echoed with its arguments.
  return {Code::kAuth, "the user name or password was refused. Check " + variable};
}

Status AskSentinel(const Settings& settings, const Endpoint& sentinel, const std::string& password,
                   const Deadline& deadline, Endpoint* primary) {
  std::unique_ptr<Connection> connection;
  RETURN_IF_ERROR(Connection::Open(sentinel, settings.tls, deadline, &connection));
  const std::string ask = EncodeCommand({"SENTINEL", "get-master-addr-by-name", settings.service});
  Reply reply;
  RETURN_IF_ERROR(connection->Call(ask, deadline, &reply));
  if (reply.IsError("NOAUTH")) {
    const bool own = !settings.sentinel_password.empty();
    RETURN_IF_ERROR(Authenticate(*connection, own ? "" : settings.user,
                                 own ? settings.sentinel_password : password,
                                 settings.variables + "_SENTINEL_PASSWORD", deadline));
    RETURN_IF_ERROR(connection->Call(ask, deadline, &reply));
  }
  if (reply.IsError()) return ServerError(reply.text);
  if (reply.elements.size() != 2) return {Code::kConfig, "it knows no service of that name"};
  return ParseEndpoint("[" + reply.elements[0].text + "]:" + reply.elements[1].text, 0, primary);
}

Status FindPrimary(const Settings& settings, const std::string& password, const Deadline& deadline,
                   Endpoint* primary) {
  Status status;
  size_t left = settings.endpoints.size();
  for (const Endpoint& sentinel : settings.endpoints) {
    // One share more than there are Sentinels leaves time for the primary itself.
    status = AskSentinel(settings, sentinel, password, deadline.Share(1 + left--), primary)
                 .WithContext("Sentinel " + sentinel.ToString());
    if (status.ok()) break;
  }
  return status;
}

}  // namespace

Status LogIn(const Settings& settings, const Endpoint& endpoint, const std::string& probe_key,
             const Deadline& deadline, std::unique_ptr<Connection>* out) {
  std::string password;
  RETURN_IF_ERROR(settings.CurrentPassword(&password));
  Endpoint server = endpoint;
  if (!settings.service.empty())
    RETURN_IF_ERROR(FindPrimary(settings, password, deadline, &server));
  std::unique_ptr<Connection> connection;
  RETURN_IF_ERROR(Connection::Open(server, settings.tls, deadline, &connection));
  const std::string variable = settings.variables + "_PASSWORD";
  if (!password.empty() || !settings.user.empty()) {
    RETURN_IF_ERROR(Authenticate(*connection, settings.user, password, variable, deadline));
  }
  // A long command before AUTH would get a protocol error that hides the cause.
  Reply reply;
  RETURN_IF_ERROR(connection->Call(EncodeCommand({"GET", probe_key}), deadline, &reply));
  if (reply.IsError("NOAUTH")) return {Code::kAuth, "it needs a password. Set " + variable};
  if (reply.IsError() && ServerError(reply.text).transient()) return ServerError(reply.text);
  if (settings.database != 0) {
    const std::string number = std::to_string(settings.database);
    RETURN_IF_ERROR(connection->Call(EncodeCommand({"SELECT", number}), deadline, &reply));
    if (reply.IsError()) return ServerError(reply.text).WithContext("SELECT " + number);
  }
  *out = std::move(connection);
  return {};
}

}  // namespace graphedit
