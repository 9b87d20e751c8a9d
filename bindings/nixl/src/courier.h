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

#include "interface.h"

namespace corelane::nixl {

void report(const std::string &text);

// A failed call of the C library, with its message.
struct Failure : std::runtime_error {
    using std::runtime_error::runtime_error;
};

using PeerHandle = std::shared_ptr<corelane_peer>;

// Another agent.
struct Peer {
    const std::string address;
    // Whether it may still be running when it is lost.
    const bool may_return;
    // A lost handle stays lost, so the courier replaces it.
    PeerHandle handle;
};

// Registered memory. Its handle is null once it is deregistered.
struct Region {
    corelane_region *handle = nullptr;
    corelane_key key = {};
};

// The pieces between one local and one remote region.
struct Part {
    std::shared_ptr<Region> local;
    corelane_key key;
    std::vector<corelane_piece> pieces;
};

// The parts that move as one operation. Only a transfer beyond an operation's limits has several.
using Batch = std::vector<Part>;

// Batches and then a notification, either of which may be missing. It can be started again once it
// has ended.
class Transfer {
public:
    Transfer(std::shared_ptr<Peer> peer, uint32_t kind, std::vector<Batch> batches)
        : peer(std::move(peer)), kind(kind), batches(std::move(batches)) {}

    const std::shared_ptr<Peer> peer;

private:
    friend class Courier;

    const uint32_t kind;
    const std::vector<Batch> batches;
    std::string notice;
    bool has_notice = false, owes_notice = false;
    // The peer as it was when the transfer began.
    PeerHandle handle;
    // It begins again once, if the peer turns out to have been lost before it had any effect.
    bool may_retry = false;
    // The ids of the operations posted so far, batches first.
    std::vector<uint64_t> posted;
    size_t in_flight = 0;
    corelane_status status = CORELANE_OK;
    std::string why;
};

// Any thread may call it. A thread of its own finishes what the application does not ask about.
class Courier {
public:
    Courier(std::string agent, corelane_options options);
    ~Courier();

    std::string address() const;
    std::shared_ptr<Peer> peer_at(const std::string &address, bool may_return);

    std::shared_ptr<Region> add_region(uintptr_t start, size_t len);
    // Returns once nothing can touch the memory, however long a paused process delays that.
    void remove_region(Region &region);

    // These two give the transfer's status, or nothing while it is under way.
    std::optional<corelane_status> start(const std::shared_ptr<Transfer> &transfer,
                                         const std::string *notification);
    std::optional<corelane_status> check(Transfer &transfer);

    // Stops a transfer, and returns once it no longer touches local memory.
    void abort(Transfer &transfer);

    Notifications take_notifications();

private:
    using Clock = std::chrono::steady_clock;

    void serve();
    void progress();
    PeerHandle look_up(const std::string &address);
    void begin(Transfer &transfer);
    void advance(Transfer &transfer);
    void end(Transfer &transfer);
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
