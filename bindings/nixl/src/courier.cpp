// Posts transfers step by step, and keeps one receive posted for notifications. On the wire a
// notification is the length of its agent's name in four bytes, that name, and the message.

#include "courier.h"

#include <endian.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <unordered_set>
#include <utility>

namespace corelane::nixl {

namespace {

using namespace std::chrono_literals;

constexpr uint64_t NOTIFICATION = 0x4e49584c'00000001;
constexpr uint64_t RECEIVE = 0;
// How long a closing agent tries to deliver its last notifications.
constexpr auto FAREWELL = 2s;
constexpr auto RECEIVE_RETRY = 100ms;
constexpr auto NAP = 100us;

void require(corelane_status status) {
    if (status != CORELANE_OK) throw Failure(corelane_last_error());
}

bool is_loss(corelane_status status) {
    return status == CORELANE_PEER_LOST || status == CORELANE_ENGINE_LOST || status == CORELANE_UNREACHABLE;
}

corelane_client *attach(corelane_options options) {
    corelane_client *client;
    options.thread_mode = CORELANE_THREAD_SERIALIZED;
    require(corelane_attach(&options, &client));
    return client;
}

}  // namespace

void report(const std::string &text) {
    std::fprintf(stderr, "CORELANE back end: %s\n", text.c_str());
}

Courier::Courier(std::string agent, corelane_options options)
    : agent(std::move(agent)),
      inbox(CORELANE_MAX_IN_PLACE, '\0'),
      client(attach(options), corelane_detach),
      lane(corelane_first_lane(client.get())),
      stop_bell(eventfd(0, EFD_CLOEXEC)) {
    if (stop_bell < 0) throw Failure(std::string("cannot make an eventfd: ") + strerror(errno));
    server = std::thread(&Courier::serve, this);
}

Courier::~Courier() {
    for (auto end = Clock::now() + FAREWELL; Clock::now() < end; std::this_thread::sleep_for(NAP)) {
        std::lock_guard lock(mutex);
        if (active.empty()) break;
    }
    eventfd_write(stop_bell, 1);
    server.join();
    close(stop_bell);
}

std::string Courier::address() const {
    return corelane_address(lane);
}

std::shared_ptr<Peer> Courier::peer_at(const std::string &address, bool may_return) {
    std::lock_guard lock(mutex);
    return std::make_shared<Peer>(Peer{address, may_return, look_up(address)});
}

PeerHandle Courier::look_up(const std::string &address) {
    corelane_peer *peer;
    require(corelane_peer_at(lane, address.c_str(), &peer));
    return PeerHandle(peer, corelane_peer_free);
}

std::shared_ptr<Region> Courier::add_region(uintptr_t start, size_t len) {
    auto region = std::make_shared<Region>();
    corelane_region_options options = {.size = sizeof options, .denied = CORELANE_RIGHT_ATOMIC};
    std::lock_guard lock(mutex);
    auto *data = reinterpret_cast<void *>(start);
    require(corelane_register(client.get(), data, len, &options, &region->handle));
    require(corelane_region_key(region->handle, &region->key));
    return region;
}

void Courier::remove_region(Region &region) {
    std::unique_lock lock(mutex);
    corelane_region *handle = std::exchange(region.handle, nullptr);
    lock.unlock();
    // NIXL ignores a failure here, and its caller then frees the memory. So this cannot give up.
    corelane_status status;
    while ((status = corelane_region_free(handle)) == CORELANE_TIMED_OUT) {
        report(std::string("still waiting to deregister memory: ") + corelane_last_error());
    }
    require(status);
}

std::optional<corelane_status> Courier::start(const std::shared_ptr<Transfer> &transfer,
                                              const std::string *notification) {
    std::lock_guard lock(mutex);
    if (!active.emplace(transfer.get(), transfer).second) return std::nullopt;
    transfer->has_notice = notification != nullptr;
    transfer->may_retry = transfer->peer->may_return;
    if (notification) {
        uint32_t len = htole32(agent.size());
        transfer->notice.assign(reinterpret_cast<char *>(&len), sizeof len);
        transfer->notice.append(agent).append(*notification);
    }
    begin(*transfer);
    progress();
    return outcome(*transfer);
}

void Courier::begin(Transfer &transfer) {
    transfer.posted.clear();
    transfer.status = CORELANE_OK;
    transfer.owes_notice = transfer.has_notice;
    transfer.handle = transfer.peer->handle;
    // Behind the blocked ones, so that notifications keep their order.
    blocked.push_back(&transfer);
}

void Courier::end(Transfer &transfer) {
    if (is_loss(transfer.status) && std::exchange(transfer.may_retry, false)) return begin(transfer);
    if (transfer.status != CORELANE_OK && !transfer.why.empty()) {
        report("work for " + transfer.peer->address + " failed: " + transfer.why);
    }
    active.erase(&transfer);
}

std::optional<corelane_status> Courier::check(Transfer &transfer) {
    std::lock_guard lock(mutex);
    progress();
    return outcome(transfer);
}

void Courier::abort(Transfer &transfer) {
    std::unique_lock lock(mutex);
    if (outcome(transfer)) return;
    transfer.may_retry = false;
    fail(transfer, CORELANE_CANCELLED, "");
    for (progress(); !outcome(transfer); progress()) {
        lock.unlock();
        std::this_thread::sleep_for(NAP);
        lock.lock();
    }
}

Notifications Courier::take_notifications() {
    std::lock_guard lock(mutex);
    progress();
    return std::exchange(notifications, {});
}

std::optional<corelane_status> Courier::outcome(Transfer &transfer) const {
    if (active.contains(&transfer)) return std::nullopt;
    return transfer.status;
}

void Courier::serve() try {
    pthread_setname_np(pthread_self(), "corelane-nixl");
    pollfd watched[] = {{stop_bell, POLLIN, 0}, {-1, POLLIN, 0}};
    while (watched[0].revents == 0) {
        std::unique_lock lock(mutex);
        progress();
        corelane_status armed = corelane_arm(lane, &watched[1].fd);
        int timeout = receive_due || !blocked.empty() ? RECEIVE_RETRY.count() : -1;
        if (armed != CORELANE_WOULD_BLOCK) require(armed);
        lock.unlock();
        poll(watched, 2, armed == CORELANE_OK ? timeout : 0);
    }
} catch (const std::exception &error) {
    report(std::string("work now moves only during the agent's calls: ") + error.what());
}

void Courier::progress() {
    corelane_completion completions[32];
    size_t count;
    // Bounded, so that a flood of notifications cannot hold the caller.
    int rounds = 256;
    do {
        if (receive_due && *receive_due <= Clock::now()) post_receive();
        std::unordered_set<Peer *> full;
        for (size_t left = blocked.size(); left > 0; left--) {
            Transfer &transfer = *blocked.front();
            blocked.pop_front();
            bool must_wait = transfer.status == CORELANE_OK && full.contains(transfer.peer.get());
            if (must_wait || !post_steps(transfer)) {
                full.insert(transfer.peer.get());
                blocked.push_back(&transfer);
            } else if (transfer.in_flight == 0) {
                end(transfer);
            }
        }
        require(corelane_wait(lane, 0, completions, std::size(completions), &count));
        for (const corelane_completion *it = completions; it < completions + count; it++) {
            if (it->context == RECEIVE) {
                end_receive(*it);
                continue;
            }
            auto &transfer = *reinterpret_cast<Transfer *>(it->context);
            transfer.may_retry &= it->status != CORELANE_OK && !it->outcome_is_unknown;
            if (it->status != CORELANE_OK) fail(transfer, it->status, it->error);
            if (--transfer.in_flight == 0) advance(transfer);
        }
    } while (count > 0 && --rounds > 0);
}

// Goes on with a transfer that has nothing in flight.
void Courier::advance(Transfer &transfer) {
    if (std::ranges::find(blocked, &transfer) != blocked.end()) return;
    if (transfer.status == CORELANE_OK && transfer.owes_notice) {
        blocked.push_back(&transfer);
    } else {
        end(transfer);
    }
}

// Posts what is due, and says whether there was room for it all.
bool Courier::post_steps(Transfer &transfer) {
    bool carries_notice = transfer.owes_notice && transfer.batches.size() == 1 &&
                          transfer.notice.size() <= CORELANE_MAX_IN_PLACE;
    corelane_op notice = {
        .data = transfer.notice.data(), .len = transfer.notice.size(), .tag = NOTIFICATION};
    while (transfer.status == CORELANE_OK && transfer.posted.size() < transfer.batches.size()) {
        std::vector<corelane_part> parts;
        for (const Part &it : transfer.batches[transfer.posted.size()]) {
            parts.push_back({it.local->handle, &it.key, it.pieces.data(), it.pieces.size()});
        }
        corelane_op op = carries_notice ? notice : corelane_op{};
        op.kind = transfer.kind;
        op.flags = carries_notice ? CORELANE_NOTIFY : 0;
        op.parts = parts.data();
        op.part_count = parts.size();
        if (!post(transfer, op)) return false;
        transfer.owes_notice &= !carries_notice;
    }
    if (transfer.status == CORELANE_OK && transfer.owes_notice && transfer.in_flight == 0) {
        notice.kind = CORELANE_OP_SEND;
        if (!post(transfer, notice)) return false;
        transfer.owes_notice = false;
    }
    return true;
}

bool Courier::post(Transfer &transfer, corelane_op op) {
    op.size = sizeof op;
    op.peer = transfer.handle.get();
    op.context = reinterpret_cast<uintptr_t>(&transfer);
    uint64_t id;
    corelane_status status = corelane_post(lane, &op, &id);
    if (status == CORELANE_OK) {
        transfer.posted.push_back(id);
        transfer.in_flight++;
    } else if (status != CORELANE_WOULD_BLOCK) {
        fail(transfer, status, corelane_last_error());
    }
    return status != CORELANE_WOULD_BLOCK;
}

void Courier::fail(Transfer &transfer, corelane_status status, const char *why) {
    if (transfer.status != CORELANE_OK) return;
    transfer.status = status;
    transfer.why = why;
    Peer &peer = *transfer.peer;
    if (is_loss(status) && peer.may_return && peer.handle == transfer.handle) peer.handle = look_up(peer.address);
    for (uint64_t id : transfer.posted) corelane_cancel(lane, id);
}

void Courier::post_receive() {
    corelane_op op = {
        .size = sizeof op,
        .kind = CORELANE_OP_RECV,
        .data = inbox.data(),
        .len = inbox.size(),
        .tag = NOTIFICATION,
        .timeout_ns = CORELANE_FOREVER,
        .context = RECEIVE,
    };
    if (corelane_post(lane, &op, nullptr) == CORELANE_OK) receive_due.reset();
}

void Courier::end_receive(const corelane_completion &completion) {
    uint32_t len;
    receive_due = Clock::now();
    if (completion.status == CORELANE_TRUNCATED) {
        inbox.resize(completion.len);
    } else if (completion.status != CORELANE_OK) {
        *receive_due += RECEIVE_RETRY;
    } else if (completion.len >= sizeof len) {
        std::memcpy(&len, inbox.data(), sizeof len);
        std::string_view rest(inbox.data() + sizeof len, completion.len - sizeof len);
        len = le32toh(len);
        if (len <= rest.size()) notifications.emplace_back(rest.substr(0, len), rest.substr(len));
    }
}

}  // namespace corelane::nixl
