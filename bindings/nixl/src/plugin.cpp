// The CORELANE back end: NIXL's interface, its metadata and its descriptors, over a courier.

#include <endian.h>

#include <cstring>
#include <map>

#include "courier.h"
#include "interface.h"
#include "settings.h"
#include "version.h"
#include "whereabouts.h"

namespace corelane::nixl {

struct Request {
    const std::shared_ptr<Transfer> transfer;
};

namespace {

// Of one operation.
constexpr size_t MOST_PARTS = 4096, MOST_PIECES = 1 << 22;

struct LocalMemory : Metadata {
    LocalMemory(uintptr_t start, std::shared_ptr<Region> region) : start(start), region(std::move(region)) {}

    const uintptr_t start;
    const std::shared_ptr<Region> region;
};

struct RemoteMemory : Metadata {
    RemoteMemory(uintptr_t start, corelane_key key) : start(start), key(key) {}

    const uintptr_t start;
    const corelane_key key;
};

Status translate(const Transfer &transfer, std::optional<corelane_status> status) {
    if (!status) return Status::in_progress;
    switch (*status) {
    case CORELANE_OK:
        return Status::success;
    case CORELANE_PEER_LOST:
    case CORELANE_ENGINE_LOST:
    case CORELANE_UNREACHABLE:
        // Programs such as vLLM never add an agent again once NIXL has forgotten it.
        return transfer.peer->may_return ? Status::failed : Status::disconnected;
    case CORELANE_CANCELLED:
        return Status::cancelled;
    case CORELANE_BAD_KEY:
        return Status::not_found;
    case CORELANE_INVALID_INPUT:
    case CORELANE_OUT_OF_BOUNDS:
        return Status::invalid;
    default:
        return Status::failed;
    }
}

// Keeps exceptions out of NIXL.
template <typename Body>
Status guarded(Body body) try {
    if constexpr (std::is_void_v<decltype(body())>) {
        body();
        return Status::success;
    } else {
        return body();
    }
} catch (const std::exception &error) {
    report(error.what());
    return Status::failed;
}

// Sorts descriptors by their pair of regions, and joins neighbours.
std::vector<Batch> make_batches(const std::vector<Descriptor> &local, const std::vector<Descriptor> &remote) {
    std::vector<Batch> batches;
    // The last batch's parts, by their regions.
    std::map<std::pair<const void *, const void *>, size_t> parts;
    auto current = parts.end();
    size_t descriptors = 0;
    for (size_t index = 0; index < local.size(); index++, descriptors++) {
        if (batches.empty() || parts.size() == MOST_PARTS || descriptors == MOST_PIECES) {
            batches.emplace_back();
            parts.clear();
            current = parts.end();
            descriptors = 0;
        }
        Batch &batch = batches.back();
        const auto *here = static_cast<const LocalMemory *>(local[index].memory);
        const auto *there = static_cast<const RemoteMemory *>(remote[index].memory);
        std::pair<const void *, const void *> regions(here, there);
        if (current == parts.end() || current->first != regions) {
            current = parts.try_emplace(regions, batch.size()).first;
        }
        if (current->second == batch.size()) batch.push_back({here->region, there->key, {}});
        auto &pieces = batch[current->second].pieces;
        corelane_piece piece = {local[index].start - here->start, remote[index].start - there->start,
                                local[index].len};
        corelane_piece *last = pieces.empty() ? nullptr : &pieces.back();
        if (last && last->local + last->len == piece.local && last->remote + last->len == piece.remote) {
            last->len += piece.len;
        } else {
            pieces.push_back(piece);
        }
    }
    return batches;
}

std::vector<Segment> all_segments() {
    return {Segment::dram, Segment::vram};
}

class Backend : public Engine {
public:
    explicit Backend(const Creation &creation) : Engine(creation) {
        has_failed = Status::success != guarded([&] {
            Settings settings(agent, parameters);
            courier = std::make_unique<Courier>(agent, settings.options());
            here = Whereabouts::here(courier->address(), settings.uses_daemon);
            lacks_key = settings.lacks_key;
            peers[agent] = courier->peer_at(here.address, here.uses_daemon);
        });
    }

    std::vector<Segment> segments() const override { return all_segments(); }

    Status describe_agent(std::string &description) override {
        return guarded([&] { description = here.text(); });
    }

    Status learn_agent(const std::string &other, const std::string &description) override {
        return guarded([&] {
            const Whereabouts there = Whereabouts::parse(other, description);
            here.require_way_to(there, other, lacks_key);
            auto peer = courier->peer_at(there.address, here.can_lose_touch_with(there));
            std::lock_guard lock(mutex);
            peers[other] = std::move(peer);
        });
    }

    // Connections are made on first use.
    Status connect(const std::string &other) override {
        return find(other) ? Status::success : Status::not_found;
    }

    Status disconnect(const std::string &other) override {
        std::lock_guard lock(mutex);
        return peers.erase(other) ? Status::success : Status::not_found;
    }

    // The library tells a device pointer from a host pointer by itself.
    Status add_memory(const Registration &memory, const Segment &, Metadata *&out) override {
        return guarded(
            [&] { out = new LocalMemory(memory.start, courier->add_region(memory.start, memory.len)); });
    }

    Status remove_memory(Metadata *metadata) override {
        std::unique_ptr<LocalMemory> memory(static_cast<LocalMemory *>(metadata));
        return guarded([&] { courier->remove_region(*memory->region); });
    }

    // A region's description is its start in eight bytes, and its key.
    Status describe_memory(const Metadata *metadata, std::string &data) override {
        return guarded([&] {
            const auto *memory = static_cast<const LocalMemory *>(metadata);
            const corelane_key &key = memory->region->key;
            uint64_t start = htole64(memory->start);
            data.assign(reinterpret_cast<const char *>(&start), sizeof start);
            data.append(reinterpret_cast<const char *>(key.bytes), key.len);
        });
    }

    Status learn_memory(const Registration &memory, const Segment &, const std::string &other,
                        Metadata *&out) override {
        return guarded([&] {
            const std::string &data = memory.description;
            uint64_t start;
            corelane_key key = {};
            if (data.size() <= sizeof start || data.size() > sizeof start + sizeof key.bytes) {
                throw Failure("the metadata of " + other + " has a malformed key");
            }
            std::memcpy(&start, data.data(), sizeof start);
            key.len = data.copy(reinterpret_cast<char *>(key.bytes), sizeof key.bytes, sizeof start);
            out = new RemoteMemory(le64toh(start), key);
        });
    }

    Status learn_own_memory(Metadata *metadata, Metadata *&out) override {
        const auto *memory = static_cast<const LocalMemory *>(metadata);
        return guarded([&] { out = new RemoteMemory(memory->start, memory->region->key); });
    }

    Status forget_memory(Metadata *metadata) override {
        delete metadata;
        return Status::success;
    }

    Status prepare(const Direction &direction, const DescriptorList &local, const DescriptorList &remote,
                   const std::string &other, Request *&request, const PostOptions *) override {
        auto peer = find(other);
        if (!peer) return Status::not_found;
        if (local.items.size() != remote.items.size()) return Status::invalid;
        return guarded([&] {
            uint32_t kind = direction == Direction::read ? CORELANE_OP_READ : CORELANE_OP_WRITE;
            request = new Request{std::make_shared<Transfer>(peer, kind, make_batches(local.items, remote.items))};
        });
    }

    Status post(const Direction &, const DescriptorList &, const DescriptorList &, const std::string &,
                Request *&request, const PostOptions *options) override {
        const std::string *notification = options && options->notifies ? &options->notification : nullptr;
        const auto &transfer = request->transfer;
        return guarded([&] { return translate(*transfer, courier->start(transfer, notification)); });
    }

    Status check(Request *request) override {
        return guarded([&] { return translate(*request->transfer, courier->check(*request->transfer)); });
    }

    Status release(Request *request) override {
        return guarded([&] {
            courier->abort(*request->transfer);
            delete request;
        });
    }

    Status take_notifications(Notifications &list) override {
        return guarded([&] {
            for (auto &notification : courier->take_notifications()) {
                list.push_back(std::move(notification));
            }
        });
    }

    Status notify(const std::string &other, const std::string &message) override {
        auto peer = find(other);
        if (!peer) return Status::not_found;
        return guarded([&] {
            auto bare = std::make_shared<Transfer>(peer, CORELANE_OP_WRITE, std::vector<Batch>());
            return translate(*bare, courier->start(bare, &message).value_or(CORELANE_OK));
        });
    }

private:
    std::shared_ptr<Peer> find(const std::string &other) {
        std::lock_guard lock(mutex);
        auto found = peers.find(other);
        return found == peers.end() ? nullptr : found->second;
    }

    std::unique_ptr<Courier> courier;
    Whereabouts here;
    bool lacks_key = false;
    std::mutex mutex;
    std::unordered_map<std::string, std::shared_ptr<Peer>> peers;
};

Engine *create(const Creation *creation) {
    Engine *engine = nullptr;
    guarded([&] { engine = new Backend(*creation); });
    return engine;
}

const Plugin PLUGIN = {
    .create = create,
    .destroy = [](Engine *engine) { delete engine; },
    .name = [] { return "CORELANE"; },
    .version = corelane_version,
    .default_parameters = Settings::defaults,
    .segments = all_segments,
};

}  // namespace

extern "C" const Plugin *nixl_plugin_init() {
    const void *caller = __builtin_return_address(0);
    const Status status = guarded([&] {
        const std::string refusal = refusal_of(version_at(caller));
        if (!refusal.empty()) throw Failure(refusal);
    });
    return status == Status::success ? &PLUGIN : nullptr;
}

extern "C" void nixl_plugin_fini() {}

// For `python -m corelane.nixl`: why that version of NIXL would be refused, or an empty text.
extern "C" const char *nixl_plugin_refusal(const char *version) {
    thread_local std::string refusal;
    return (refusal = refusal_of(version)).c_str();
}

}  // namespace corelane::nixl
