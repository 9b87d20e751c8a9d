// The CORELANE back end: NIXL's interface, its metadata and its descriptors, over a courier.

#include <endian.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "backend/backend_plugin.h"
#include "courier.h"
#include "settings.h"

namespace corelane::nixl {

namespace {

constexpr size_t MOST_PIECES = 1 << 22;
constexpr const char *FORMAT = "corelane-1";
constexpr const char *KEY_ADVICE =
    "Make a key with \"corelane keygen cluster.key\", copy it to every host, and give its path to "
    "every agent as CORELANE_NETWORK_KEY_FILE or the parameter network.key_file; a daemon needs "
    "network.listen too";

struct LocalMemory : nixlBackendMD {
    LocalMemory(uintptr_t start, std::shared_ptr<Region> region)
        : nixlBackendMD(true), start(start), region(std::move(region)) {}

    const uintptr_t start;
    const std::shared_ptr<Region> region;
};

struct RemoteMemory : nixlBackendMD {
    RemoteMemory(uintptr_t start, corelane_key key) : nixlBackendMD(false), start(start), key(key) {}

    const uintptr_t start;
    const corelane_key key;
};

struct Request : nixlBackendReqH {
    explicit Request(std::shared_ptr<Transfer> transfer) : transfer(std::move(transfer)) {}

    const std::shared_ptr<Transfer> transfer;
};

// Where an agent runs, so that one which does not listen can be told from one that is slow.
struct Place {
    std::string boot = "unknown", network = "unknown";

    static Place here() {
        Place place;
        std::ifstream("/proc/sys/kernel/random/boot_id") >> place.boot;
        std::error_code error;
        auto network = std::filesystem::read_symlink("/proc/self/ns/net", error);
        if (!error) place.network = network;
        return place;
    }
};

nixl_status_t translate(std::optional<corelane_status> status) {
    if (!status) return NIXL_IN_PROG;
    switch (*status) {
    case CORELANE_OK:
        return NIXL_SUCCESS;
    case CORELANE_PEER_LOST:
    case CORELANE_ENGINE_LOST:
    case CORELANE_UNREACHABLE:
        return NIXL_ERR_REMOTE_DISCONNECT;
    case CORELANE_CANCELLED:
        return NIXL_ERR_CANCELED;
    case CORELANE_BAD_KEY:
        return NIXL_ERR_NOT_FOUND;
    case CORELANE_INVALID_INPUT:
    case CORELANE_OUT_OF_BOUNDS:
        return NIXL_ERR_INVALID_PARAM;
    default:
        return NIXL_ERR_BACKEND;
    }
}

// Keeps exceptions out of NIXL.
template <typename Body>
nixl_status_t guarded(Body body) try {
    if constexpr (std::is_void_v<decltype(body())>) {
        body();
        return NIXL_SUCCESS;
    } else {
        return body();
    }
} catch (const std::exception &error) {
    report(error.what());
    return NIXL_ERR_BACKEND;
}

// Sorts descriptors by their pair of regions, and joins neighbours.
std::vector<Batch> make_batches(const nixl_meta_dlist_t &local, const nixl_meta_dlist_t &remote) {
    std::vector<Batch> batches;
    std::map<std::pair<const void *, const void *>, size_t> open;
    auto current = open.end();
    for (int index = 0; index < local.descCount(); index++) {
        const auto *here = static_cast<const LocalMemory *>(local[index].metadataP);
        const auto *there = static_cast<const RemoteMemory *>(remote[index].metadataP);
        std::pair<const void *, const void *> regions(here, there);
        if (current == open.end() || current->first != regions) {
            current = open.try_emplace(regions, batches.size()).first;
        }
        size_t &position = current->second;
        if (position == batches.size() || batches[position].pieces.size() == MOST_PIECES) {
            position = batches.size();
            batches.push_back({here->region, there->key, {}});
        }
        auto &pieces = batches[position].pieces;
        corelane_piece piece = {local[index].addr - here->start, remote[index].addr - there->start,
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

class Backend : public nixlBackendEngine {
public:
    explicit Backend(const nixlBackendInitParams *init) : nixlBackendEngine(init) {
        initErr = NIXL_SUCCESS != guarded([&] {
            const auto &given = getCustomParams();
            Settings settings(localAgent, {given.begin(), given.end()});
            courier = std::make_unique<Courier>(localAgent, settings.options());
            peers[localAgent] = courier->peer_at(courier->address());
        });
    }

    static nixl_mem_list_t memories() { return {DRAM_SEG, VRAM_SEG}; }

    bool supportsRemote() const override { return true; }
    bool supportsLocal() const override { return true; }
    bool supportsNotif() const override { return true; }
    nixl_mem_list_t getSupportedMems() const override { return memories(); }

    nixl_status_t getConnInfo(std::string &info) const override {
        return guarded([&] {
            Place here = Place::here();
            info = FORMAT + (" " + courier->address() + " " + here.boot + " " + here.network);
        });
    }

    nixl_status_t loadRemoteConnInfo(const std::string &agent, const std::string &info) override {
        return guarded([&] {
            std::string format, address;
            Place here = Place::here(), there;
            std::istringstream words(info);
            if (!(words >> format >> address >> there.boot >> there.network) || format != FORMAT) {
                throw Failure("the metadata of " + agent + " is not of the format " + FORMAT);
            }
            bool listens = address.find('@') != address.npos;
            if (!listens && there.boot != here.boot) {
                throw Failure(agent + " is on another host and does not listen. " + KEY_ADVICE);
            }
            if (!listens && there.network != here.network) {
                report(agent + " is in another container and does not listen, so it needs the " +
                       "same runtime folder as this agent, or else a key. " + KEY_ADVICE);
            }
            Peer peer = courier->peer_at(address);
            std::lock_guard lock(mutex);
            peers[agent] = std::move(peer);
        });
    }

    // Connections are made on first use.
    nixl_status_t connect(const std::string &agent) override {
        return find(agent) ? NIXL_SUCCESS : NIXL_ERR_NOT_FOUND;
    }

    nixl_status_t disconnect(const std::string &agent) override {
        std::lock_guard lock(mutex);
        return peers.erase(agent) ? NIXL_SUCCESS : NIXL_ERR_NOT_FOUND;
    }

    // The library tells a device pointer from a host pointer by itself.
    nixl_status_t registerMem(const nixlBlobDesc &memory, const nixl_mem_t &,
                              nixlBackendMD *&out) override {
        return guarded(
            [&] { out = new LocalMemory(memory.addr, courier->add_region(memory.addr, memory.len)); });
    }

    nixl_status_t deregisterMem(nixlBackendMD *metadata) override {
        std::unique_ptr<LocalMemory> memory(static_cast<LocalMemory *>(metadata));
        return guarded([&] { courier->remove_region(*memory->region); });
    }

    // A region's public data is its start in eight bytes, and its key.
    nixl_status_t getPublicData(const nixlBackendMD *metadata, std::string &data) const override {
        return guarded([&] {
            const auto *memory = static_cast<const LocalMemory *>(metadata);
            const corelane_key &key = memory->region->key;
            uint64_t start = htole64(memory->start);
            data.assign(reinterpret_cast<const char *>(&start), sizeof start);
            data.append(reinterpret_cast<const char *>(key.bytes), key.len);
        });
    }

    nixl_status_t loadRemoteMD(const nixlBlobDesc &memory, const nixl_mem_t &,
                               const std::string &agent, nixlBackendMD *&out) override {
        return guarded([&] {
            const std::string &data = memory.metaInfo;
            uint64_t start;
            corelane_key key = {};
            if (data.size() <= sizeof start || data.size() > sizeof start + sizeof key.bytes) {
                throw Failure("the metadata of " + agent + " has a malformed key");
            }
            std::memcpy(&start, data.data(), sizeof start);
            key.len = data.copy(reinterpret_cast<char *>(key.bytes), sizeof key.bytes, sizeof start);
            out = new RemoteMemory(le64toh(start), key);
        });
    }

    nixl_status_t loadLocalMD(nixlBackendMD *metadata, nixlBackendMD *&out) override {
        const auto *memory = static_cast<const LocalMemory *>(metadata);
        return guarded([&] { out = new RemoteMemory(memory->start, memory->region->key); });
    }

    nixl_status_t unloadMD(nixlBackendMD *metadata) override {
        delete metadata;
        return NIXL_SUCCESS;
    }

    nixl_status_t prepXfer(const nixl_xfer_op_t &operation, const nixl_meta_dlist_t &local,
                           const nixl_meta_dlist_t &remote, const std::string &agent,
                           nixlBackendReqH *&handle, const nixl_opt_b_args_t *) const override {
        Peer peer = find(agent);
        if (!peer) return NIXL_ERR_NOT_FOUND;
        if (local.descCount() != remote.descCount()) return NIXL_ERR_INVALID_PARAM;
        return guarded([&] {
            uint32_t kind = operation == NIXL_READ ? CORELANE_OP_READ : CORELANE_OP_WRITE;
            handle = new Request(std::make_shared<Transfer>(peer, kind, make_batches(local, remote)));
        });
    }

    nixl_status_t postXfer(const nixl_xfer_op_t &, const nixl_meta_dlist_t &,
                           const nixl_meta_dlist_t &, const std::string &, nixlBackendReqH *&handle,
                           const nixl_opt_b_args_t *options) const override {
        const std::string *notification = options && options->hasNotif ? &options->notifMsg : nullptr;
        return guarded([&] { return translate(courier->start(transfer_of(handle), notification)); });
    }

    nixl_status_t checkXfer(nixlBackendReqH *handle) const override {
        return guarded([&] { return translate(courier->check(*transfer_of(handle))); });
    }

    nixl_status_t releaseReqH(nixlBackendReqH *handle) const override {
        return guarded([&] {
            courier->abort(*transfer_of(handle));
            delete handle;
        });
    }

    nixl_status_t getNotifs(notif_list_t &list) override {
        return guarded([&] {
            for (auto &notification : courier->take_notifications()) {
                list.push_back(std::move(notification));
            }
        });
    }

    nixl_status_t genNotif(const std::string &agent, const std::string &message) const override {
        Peer peer = find(agent);
        if (!peer) return NIXL_ERR_NOT_FOUND;
        return guarded([&] {
            auto bare = std::make_shared<Transfer>(peer, CORELANE_OP_WRITE, std::vector<Batch>());
            return translate(courier->start(bare, &message).value_or(CORELANE_OK));
        });
    }

private:
    static const std::shared_ptr<Transfer> &transfer_of(nixlBackendReqH *handle) {
        return static_cast<Request *>(handle)->transfer;
    }

    Peer find(const std::string &agent) const {
        std::lock_guard lock(mutex);
        auto found = peers.find(agent);
        return found == peers.end() ? nullptr : found->second;
    }

    std::unique_ptr<Courier> courier;
    mutable std::mutex mutex;
    std::unordered_map<std::string, Peer> peers;
};

}  // namespace

}  // namespace corelane::nixl

extern "C" nixlBackendPlugin *nixl_plugin_init() {
    using namespace corelane::nixl;
    const Settings::Parameters defaults = Settings::defaults();
    return nixlBackendPluginCreator<Backend>::create(NIXL_PLUGIN_API_VERSION, "CORELANE",
                                                     corelane_version(),
                                                     {defaults.begin(), defaults.end()},
                                                     Backend::memories());
}

extern "C" void nixl_plugin_fini() {}
