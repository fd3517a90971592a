#include "redis/transfer.h"

#include <poll.h>

#include <cerrno>
#include <future>

namespace graphedit {
namespace {

// Commands are encoded only as the socket takes them, which bounds memory for any request size.
Status SendMore(Transfer& transfer) {
  thread_local std::string commands;
  Connection& connection = *transfer.connection;
  RETURN_IF_ERROR(connection.Flush());
  if (connection.has_unsent() || !transfer.exchange.has_commands()) return {};
  transfer.exchange.EncodeNext(&commands);
  return connection.Send(commands);
}

Status Advance(Transfer& transfer, short events) {
  if (events & POLLOUT) RETURN_IF_ERROR(SendMore(transfer));
  if (events & ~POLLOUT) RETURN_IF_ERROR(transfer.connection->Receive(transfer.exchange));
  if (!transfer.exchange.answered()) return {};
  if (!transfer.connection->parser().idle()) {
    return {Code::kProtocol, "garbled reply: bytes follow its end"};
  }
  // A server that only says "not now" may have been demoted, so the next try connects anew.
  if (transfer.exchange.server_error.ok() && !transfer.connection->has_unsent()) {
    transfer.server->Release(std::move(transfer.connection));
  }
  transfer.connection.reset();
  return {};
}

void Record(Transfer& transfer, Status status) {
  if (status.ok()) return;
  transfer.status = std::move(status);
  transfer.connection.reset();
}

// Nodes with an idle connection are asked first, and the others log in side by side.
void Start(std::vector<Transfer>& transfers, const std::string& probe_key,
           const Deadline& deadline) {
  std::vector<Transfer*> unconnected;
  for (Transfer& transfer : transfers) {
    if ((transfer.connection = transfer.server->TakeIdle())) {
      Record(transfer, SendMore(transfer));
    } else {
      unconnected.push_back(&transfer);
    }
  }
  const auto connect = [&](Transfer* transfer) {
    const Status status = transfer->server->Acquire(probe_key, deadline, &transfer->connection);
    Record(*transfer, status.ok() ? SendMore(*transfer) : status);
  };
  std::vector<std::future<void>> others;
  for (size_t i = 1; i < unconnected.size(); ++i) {
    others.push_back(std::async(std::launch::async, connect, unconnected[i]));
  }
  if (!unconnected.empty()) connect(unconnected[0]);
  for (std::future<void>& other : others) other.get();
}

}  // namespace

void RunTransfers(std::vector<Transfer>& transfers, const std::string& probe_key,
                  const Deadline& deadline, WhileWaiting* meanwhile) {
  Start(transfers, probe_key, deadline);
  std::vector<pollfd> waits(transfers.size());
  for (bool running = true; running;) {
    running = false;
    bool sending = false;
    for (size_t i = 0; i < transfers.size(); ++i) {
      const Connection* connection = transfers[i].connection.get();
      waits[i] = {connection ? connection->fd() : -1, POLLIN, 0};
      if (!connection) continue;
      running = true;
      if (!connection->has_unsent() && !transfers[i].exchange.has_commands()) continue;
      waits[i].events |= POLLOUT;
      sending = true;
    }
    if (!running) break;
    if (!sending && *meanwhile) std::exchange(*meanwhile, nullptr)();
    const int ready = poll(waits.data(), waits.size(), static_cast<int>(deadline.left().count()));
    const Status waited =
        ready < 0 && errno != EINTR ? SystemError("cannot wait", errno) : Status();
    const bool late = deadline.passed();
    for (size_t i = 0; i < transfers.size(); ++i) {
      Transfer& transfer = transfers[i];
      if (transfer.connection)
        Record(transfer, waited.ok() ? Advance(transfer, waits[i].revents) : waited);
      if (transfer.connection && late) Record(transfer, deadline.Expired());
    }
  }
}

}  // namespace graphedit
