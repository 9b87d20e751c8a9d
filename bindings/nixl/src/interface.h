// NIXL's binary interface to a back end, as far as this plugin uses it.
//
// NIXL's wheels have no headers, so the layouts are declared here: the order and types of fields and
// of virtual functions are NIXL's, and the names are free. NIXL's own version check does not notice a
// change to them, so version.h admits only the releases that the tests have run on.

#ifndef CORELANE_NIXL_INTERFACE_H
#define CORELANE_NIXL_INTERFACE_H

#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

static_assert(_GLIBCXX_USE_CXX11_ABI, "NIXL's strings and containers are those of today's libstdc++");

namespace corelane::nixl {

enum class Status : int {
    in_progress = 1,
    success = 0,
    invalid = -2,
    failed = -3,
    not_found = -4,
    unsupported = -9,
    // NIXL then forgets the agent, and all that was prepared for it.
    disconnected = -10,
    cancelled = -11,
};

enum class Segment : int { dram = 0, vram = 1 };
enum class Direction : int { read = 0, write = 1 };

using Parameters = std::unordered_map<std::string, std::string>;
// Each with the name of the agent that sent it.
using Notifications = std::vector<std::pair<std::string, std::string>>;

// What a back end keeps for a registration. NIXL only holds pointers to it, as to a request.
struct Metadata {
    virtual ~Metadata() = default;
};
struct Request;

struct Registration {
    uintptr_t start;
    size_t len;
    uint64_t device;
    // For a peer's memory, what its `describe_memory` gave.
    std::string description;
};

struct Descriptor {
    uintptr_t start;
    size_t len;
    uint64_t device;
    const Metadata *memory;
};

struct DescriptorList {
    const void *virtual_table;
    Segment segment;
    std::vector<Descriptor> items;
};

// Of these two, only the first fields.
struct PostOptions {
    std::string notification;
    bool notifies;
};

struct Creation {
    std::string agent;
    std::string backend;
    const Parameters *parameters;
};

// NIXL reads the fields, and calls the functions by their place.
struct Engine {
    std::string backend;
    Parameters parameters;
    std::vector<char> unused_telemetry;
    std::mutex unused_telemetry_lock;
    bool has_failed = false;
    std::string agent;
    bool has_telemetry = false;

    explicit Engine(const Creation &creation)
        : backend(creation.backend), parameters(*creation.parameters), agent(creation.agent) {}
    virtual ~Engine() = default;

    virtual bool reaches_other_agents() const { return true; }
    virtual bool reaches_own_agent() const { return true; }
    virtual bool has_notifications() const { return true; }
    virtual std::vector<Segment> segments() const = 0;
    virtual Status add_memory(const Registration &, const Segment &, Metadata *&) = 0;
    virtual Status remove_memory(Metadata *) = 0;
    virtual Status connect(const std::string &other) = 0;
    virtual Status disconnect(const std::string &other) = 0;
    virtual Status forget_memory(Metadata *) = 0;
    virtual Status prepare(const Direction &, const DescriptorList &local, const DescriptorList &remote,
                           const std::string &other, Request *&, const PostOptions *) = 0;
    virtual Status post(const Direction &, const DescriptorList &local, const DescriptorList &remote,
                        const std::string &other, Request *&, const PostOptions *) = 0;
    virtual Status check(Request *) = 0;
    virtual Status release(Request *) = 0;
    // Where a function ignores its arguments, they are left out.
    virtual Status open_remote_view() { return Status::unsupported; }
    virtual Status open_local_view() { return Status::unsupported; }
    virtual void close_view() {}
    virtual Status describe_memory(const Metadata *, std::string &) = 0;
    virtual Status describe_agent(std::string &) = 0;
    virtual Status learn_agent(const std::string &other, const std::string &description) = 0;
    virtual Status learn_memory(const Registration &, const Segment &, const std::string &other, Metadata *&) = 0;
    virtual Status learn_own_memory(Metadata *, Metadata *&) = 0;
    virtual Status take_notifications(Notifications &) = 0;
    virtual Status notify(const std::string &other, const std::string &message) = 0;
    virtual Status query_memory() { return Status::unsupported; }
    virtual Status estimate_cost() { return Status::unsupported; }
};

// What `nixl_plugin_init` returns.
struct Plugin {
    int interface_version = 1;
    Engine *(*create)(const Creation *);
    void (*destroy)(Engine *);
    const char *(*name)();
    const char *(*version)();
    Parameters (*default_parameters)();
    std::vector<Segment> (*segments)();
};

}  // namespace corelane::nixl

#endif
