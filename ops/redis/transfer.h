// Runs several exchanges at once, each on its own connection, so that they cost one round trip.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "redis/exchange.h"
#include "redis/server.h"

namespace graphedit {

struct Transfer {
  Transfer(Server* to, Exchange what) : server(to), exchange(std::move(what)) {}

  Server* server;
  Exchange exchange;
  std::unique_ptr<Connection> connection;  // Set only while it runs.
  Status status;                           // Of the transport. OK means that all was answered.
};

// Work for the time in which every command is on its way and no more can be done.
using WhileWaiting = std::function<void()>;

// Runs and clears `meanwhile`, if it gets that far.
// Only a connection that was answered in full returns to its pool: on any other, a reply may still
// be on its way, and would answer the next request.
void RunTransfers(std::vector<Transfer>& transfers, const std::string& probe_key,
                  const Deadline& deadline, WhileWaiting* meanwhile);

}  // namespace graphedit
