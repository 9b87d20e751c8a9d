// Finds out which release of NIXL has loaded the plugin, and whether interface.h is known to fit it.

#ifndef CORELANE_NIXL_VERSION_H
#define CORELANE_NIXL_VERSION_H

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <string>

namespace corelane::nixl {

// The release of the NIXL whose code is at `address`; empty if that cannot be told. A wheel has its
// libraries in `.NAME.mesonpy.libs`, beside `NAME-VERSION.dist-info`.
inline std::string version_at(const void *address) {
    namespace fs = std::filesystem;
    Dl_info library;
    if (dladdr(address, &library)) {
        std::error_code error;
        const fs::path folder = fs::canonical(library.dli_fname, error).parent_path();
        const std::string dotted = folder.stem().stem();
        const std::string prefix = dotted.substr(!dotted.empty()) + "-";
        for (const auto &entry : fs::directory_iterator(folder.parent_path(), error)) {
            const std::string name = entry.path().stem();
            if (entry.path().extension() == ".dist-info" && name.starts_with(prefix)) {
                return name.substr(prefix.size());
            }
        }
    }
    const char *declared = std::getenv("CORELANE_NIXL_VERSION");
    return declared ? declared : "";
}

// Why the plugin will not work with that release, or nothing. The build defines TESTED_VERSIONS.
inline std::string refusal_of(const std::string &version) {
    const std::string tested = TESTED_VERSIONS;
    if (version.empty()) {
        return "this NIXL is not from a wheel, so its version is unknown; set CORELANE_NIXL_VERSION "
               "to it, which must be one of " + tested;
    }
    if ((" " + tested + " ").find(" " + version + " ") != tested.npos) return "";
    return "NIXL " + version + " has not been tested with this plugin; install a newer Corelane, or "
           "one of these versions of NIXL: " + tested;
}

}  // namespace corelane::nixl

#endif
