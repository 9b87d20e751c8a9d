// Where an agent runs, so that one which can never be reached is told from one that is slow.

#ifndef CORELANE_NIXL_WHEREABOUTS_H
#define CORELANE_NIXL_WHEREABOUTS_H

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "courier.h"

namespace corelane::nixl {

// It travels in NIXL's metadata, as words.
struct Whereabouts {
    std::string address, boot = "unknown";
    // The runtime folder through which an embedded engine finds others, as its device and inode.
    std::string folder = "unknown";
    bool uses_daemon = false;

    static Whereabouts here(std::string address, bool uses_daemon) {
        Whereabouts it{.address = std::move(address), .uses_daemon = uses_daemon};
        std::ifstream("/proc/sys/kernel/random/boot_id") >> it.boot;
        const char *base = std::getenv("XDG_RUNTIME_DIR");
        const std::string path =
            base && *base ? base + std::string("/corelane") : "/tmp/corelane-" + std::to_string(geteuid());
        struct stat facts;
        if (stat(path.c_str(), &facts) == 0) {
            it.folder = std::to_string(facts.st_dev) + ":" + std::to_string(facts.st_ino);
        }
        return it;
    }

    static Whereabouts parse(const std::string &agent, const std::string &text) {
        Whereabouts it;
        std::string format;
        std::istringstream words(text);
        if (!(words >> format >> it.address >> it.boot >> it.folder >> it.uses_daemon) || format != FORMAT) {
            throw Failure("the metadata of " + agent + " is not of the format " + FORMAT +
                          "; give every agent the same release of Corelane");
        }
        return it;
    }

    std::string text() const {
        return FORMAT + (" " + address + " " + boot + " " + folder + (uses_daemon ? " 1" : " 0"));
    }

    bool listens() const { return address.find('@') != address.npos; }

    // Whether a network or a daemon lies between, either of which can fail and come back.
    bool can_lose_touch_with(const Whereabouts &other) const {
        return uses_daemon || other.uses_daemon || (other.listens() && !shares_folder_with(other));
    }

    void require_way_to(const Whereabouts &other, const std::string &agent, bool lacks_key) const {
        const std::string advice =
            "Make a key with \"corelane keygen cluster.key\", copy it to every host, and give its path "
            "to every agent as CORELANE_NETWORK_KEY_FILE or the parameter network.key_file; a daemon "
            "needs network.listen too";
        if (other.boot != boot && !other.listens()) {
            throw Failure(agent + " is on another host and does not listen. " + advice);
        }
        if (other.boot != boot && lacks_key) {
            throw Failure(agent + " is on another host, and this agent has no key. " + advice);
        }
        if (!other.listens() && !uses_daemon && !other.uses_daemon && !shares_folder_with(other)) {
            throw Failure(agent + " does not listen, and is in another container or is another user's. " +
                          "Give both agents one XDG_RUNTIME_DIR, or a key. " + advice);
        }
    }

private:
    static constexpr const char *FORMAT = "corelane-2";

    bool shares_folder_with(const Whereabouts &other) const {
        return boot == other.boot && folder == other.folder;
    }
};

}  // namespace corelane::nixl

#endif
