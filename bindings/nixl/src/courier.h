// Carries one NIXL agent's transfers and notifications over one Corelane client.

#ifndef CORELANE_NIXL_COURIER_H
#define CORELANE_NIXL_COURIER_H

#include <corelane.h>

#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

namespace corelane::nixl {

void report(const std::string &text);

// A failed call of the C library, with its message.
struct Failure : std::runtime_error {
    using std::runtime_error::runtime_error;
};

using Peer = std::shared_ptr<corelane_peer>;

// Registered memory. Its handle is null once it is deregistered.
struct Region {
    corelane_region *handle = nullptr;
    corelane_key key = {};
};

// The pieces between one local and one remote region, which move as one operation.
struct Batch {
    std::shared_ptr<Region> local;
    corelane_key key;
    std::vector<corelane_piece> pieces;
};

// Batches and then a notification, either of which may be missing. It can be started again once it
// has ended.
class Transfer {
public:
    Transfer(Peer peer, uint32_t kind, std::vector<Batch> batches)
        : peer(std::move(peer)), kind(kind), batches(std::move(batches)) {}

private:
    friend class Courier;

    const Peer peer;
    const uint32_t kind;
    const std::vector<Batch> batches;
    std::string notice;
    bool owes_notice = false;
    // The ids of the operations posted so far, batches first.
    std::vector<uint64_t> posted;
    size_t in_flight = 0;
    corelane_status status = CORELANE_OK;
};

// Any thread may call it. A thread of its own finishes what the application does not ask about.
class Courier {
public:
    using Notifications = std::vector<std::pair<std::string, std::string>>;

    Courier(std::string agent, corelane_options options);
    ~Courier();

    std::string address() const;
    Peer peer_at(const std::string &address);

    std::shared_ptr<Region> add_region(uintptr_t start, size_t len);
    // Returns once nothing can touch the memory, however long a paused process delays that.
    void remove_region(Region &region);

    // These two give the transfer's status, or nothing while it is under way.
    std::optional<corelane_status> start(const std::shared_ptr<Transfer> &transfer,
                                         const std::string *notification);
    std::optional<corelane_status> check(Transfer &transfer);

    // Stops a transfer, and returns once it no longer touches local memory.
    void abort(Transfer &transfer);

    // Each with the name of the agent that sent it.
    Notifications take_notifications();

private:
    using Clock = std::chrono::steady_clock;

    void serve();
    void progress();
    void advance(Transfer &transfer);
    bool post_steps(Transfer &transfer);
    bool post(Transfer &transfer, corelane_op op);
    void fail(Transfer &transfer, corelane_status status, const char *why);
    void post_receive();
    void end_receive(const corelane_completion &completion);
    std::optional<corelane_status> outcome(Transfer &transfer) const;

    const std::string agent;
    std::mutex mutex;
    std::unordered_map<Transfer *, std::shared_ptr<Transfer>> active;
    // Active transfers with a step that would have blocked, oldest first.
    std::deque<Transfer *> blocked;
    Notifications notifications;
    std::string inbox;
    // When to post the next receive, if none is posted.
    std::optional<Clock::time_point> receive_due = Clock::time_point();
    // After the buffers of its operations, so that it is destroyed before them.
    std::unique_ptr<corelane_client, void (*)(corelane_client *)> client;
    corelane_lane *const lane;
    const int stop_bell;
    std::thread server;
};

}  // namespace corelane::nixl

#endif
