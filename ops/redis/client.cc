#include "redis/client.h"

#include <numeric>
#include <thread>
#include <unordered_map>

namespace graphedit {
namespace {

constexpr Millis kLongestPause(50);

// One request, through as many rounds as redirects and passing faults need.
class Fetcher {
 public:
  Fetcher(Topology& topology, const Request& request, const Deadline& deadline)
      : topology_(topology),
        request_(request),
        deadline_(deadline),
        probe_key_(request.versions.front().digest_key),
        pending_(request.rows.size()) {
    std::iota(pending_.begin(), pending_.end(), 0);
  }

  Status Run(uint64_t* retries, Chore meanwhile) {
    for (int round = 0;; ++round, ++*retries) {
      std::vector<Transfer> transfers = topology_.clustered() ? PlanCluster() : PlanSingle();
      RunTransfers(transfers, probe_key_, deadline_, &meanwhile);
      RETURN_IF_ERROR(Collect(transfers));
      if (!unfinished_) {
        topology_.Recognise(probe_key_, deadline_);
        return row_error_;
      }
      const bool moved = stale_ && !deadline_.passed() && topology_.Refresh(probe_key_, deadline_);
      if (!moved && HasServerDown()) return Explain();
      // Redirects and dropped connections are retried at once; a lasting fault is not hammered.
      const Millis pause = round < 3 ? Millis(0) : std::min(kLongestPause, Millis(2 * round));
      if (deadline_.left() <= pause) return GiveUp();
      std::this_thread::sleep_for(pause);
    }
  }

 private:
  std::vector<Transfer> PlanSingle() {
    std::vector<Transfer> transfers;
    transfers.emplace_back(topology_.seed(),
                           Exchange(request_, Exchange::Style::kMget, std::move(pending_)));
    return transfers;
  }

  std::vector<Transfer> PlanCluster() {
    // The digests are read again in every round, so that they vouch for its rows too.
    for (size_t item = request_.rows.size(); item < request_.size(); ++item)
      pending_.push_back(item);
    struct Group {
      Server* server;
      bool ask;
      std::vector<size_t> items;
    };
    std::vector<Group> groups;
    for (const size_t item : pending_) {
      const auto asked = asks_.find(item);
      const bool ask = asked != asks_.end();
      Server* server = ask ? asked->second : topology_.Owner(Slot(item));
      auto group = std::find_if(groups.begin(), groups.end(),
                                [&](const Group& g) { return g.server == server && g.ask == ask; });
      if (group == groups.end()) group = groups.insert(group, {server, ask, {}});
      group->items.push_back(item);
    }
    asks_.clear();
    std::vector<Transfer> transfers;
    for (Group& group : groups) {
      const auto style = group.ask ? Exchange::Style::kAskingGet : Exchange::Style::kGet;
      transfers.emplace_back(group.server, Exchange(request_, style, std::move(group.items)));
    }
    return transfers;
  }

  int Slot(size_t item) {
    if (!request_.IsRow(item)) return SlotOf(request_.VersionOf(item).digest_key);
    const RowRequest& row = request_.rows[item];
    char digits[kMaxIdChars];
    return SlotOf(key_.assign(row.source->key_prefix).append(digits, WriteId(row.id, digits)));
  }

  // Returns an error that no retry can mend; otherwise notes what is left to do.
  Status Collect(const std::vector<Transfer>& transfers) {
    pending_.clear();
    unfinished_ = stale_ = false;
    std::vector<std::pair<Server*, Status>> faults;
    for (const Transfer& transfer : transfers) {
      const Exchange& exchange = transfer.exchange;
      const std::string& name = transfer.server->name();
      const Status& fault = exchange.server_error.ok() ? transfer.status : exchange.server_error;
      if (!fault.ok() && !fault.transient()) return fault.WithContext(name);
      if (exchange.found_cluster) topology_.SetClustered();
      if (!fault.ok() || exchange.found_cluster) {
        if (!fault.ok()) faults.emplace_back(transfer.server, fault);
        for (const size_t item : exchange.items()) Repeat(item);
        stale_ = topology_.clustered();
        continue;
      }
      RETURN_IF_ERROR(exchange.version_error.WithContext(name));
      // Held back until the digest is in: an absent version explains a missing row better.
      if (row_error_.ok()) row_error_ = exchange.row_error.WithContext(name);
      for (const Redirect& redirect : exchange.redirects) Follow(redirect, *transfer.server);
    }
    // A last try that the deadline cut short says less than the fault that led to it.
    const bool cut_short = faults.size() == 1 && faults_.size() == 1 && deadline_.passed() &&
                           faults[0].first == faults_[0].first;
    if (!cut_short) faults_ = std::move(faults);
    return {};
  }

  void Repeat(size_t item) {
    unfinished_ = true;
    if (request_.IsRow(item)) pending_.push_back(item);
  }

  void Follow(const Redirect& redirect, const Server& sender) {
    Server* target = topology_.Find(redirect.target, sender);
    if (redirect.ask) {
      asks_[redirect.item] = target;
    } else {
      topology_.SetOwner(redirect.slot, target);
      stale_ = true;
    }
    Repeat(redirect.item);
  }

  bool HasServerDown() const {
    return std::any_of(faults_.begin(), faults_.end(), [](auto& f) { return f.first->IsDown(); });
  }

  Status Explain() const {
    return faults_.front().second.WithContext(faults_.front().first->name());
  }

  Status GiveUp() const {
    if (faults_.empty()) {
      return deadline_.Expired().WithContext(topology_.seed()->name() + " keeps redirecting");
    }
    for (const auto& [server, fault] : faults_) server->MarkDown(fault, deadline_.start());
    const auto& [server, fault] = faults_.front();
    const std::string spent = std::to_string(deadline_.budget().count());
    return fault.WithContext(server->name() + ", timeout of " + spent + " ms reached");
  }

  Topology& topology_;
  const Request& request_;
  const Deadline& deadline_;
  const std::string& probe_key_;
  std::vector<size_t> pending_;  // Rows only.
  std::unordered_map<size_t, Server*> asks_;
  std::vector<std::pair<Server*, Status>> faults_;
  Status row_error_;
  bool unfinished_ = false, stale_ = false;
  std::string key_;
};

}  // namespace

std::shared_ptr<Client> Client::Shared(const Settings& settings) {
  // Never destroyed: a host may still be loading models while the process exits.
  static auto& mutex = *new std::mutex;
  static auto& clients = *new std::map<std::string, std::weak_ptr<Client>>;
  std::lock_guard lock(mutex);
  for (auto entry = clients.begin(); entry != clients.end();) {
    entry = entry->second.expired() ? clients.erase(entry) : std::next(entry);
  }
  std::weak_ptr<Client>& known = clients[settings.Identity()];
  std::shared_ptr<Client> client = known.lock();
  if (!client) known = client = std::make_shared<Client>(settings);
  return client;
}

Status Client::Fetch(const std::vector<RowRequest>& rows, const std::vector<Version>& versions,
                     const Deadline& deadline, uint64_t* retries, Chore meanwhile) {
  const Request request{rows, versions};
  return Fetcher(topology_, request, deadline).Run(retries, std::move(meanwhile));
}

}  // namespace graphedit
