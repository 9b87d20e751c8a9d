// Turns an agent's name, its back-end parameters and the environment into options for attaching.

#ifndef CORELANE_NIXL_SETTINGS_H
#define CORELANE_NIXL_SETTINGS_H

#include <cctype>
#include <cstdlib>

#include <random>

#include "courier.h"
#include "interface.h"

namespace corelane::nixl {

class Settings {
public:
    // What NIXL lists as the plugin's parameters. An empty one is not set.
    static Parameters defaults() {
        return {{"socket", ""},         {"config_file", ""},     {"gpu", ""}, {"timeout", ""},
                {"network.listen", ""}, {"network.key_file", ""}, {"select.transports", ""}};
    }

    Settings(const std::string &agent, Parameters given) : parameters(std::move(given)) {
        std::erase_if(parameters, [](const auto &it) { return it.second.empty(); });
        // Programs such as vLLM pass a back end no parameters.
        for (auto [key, variable] : {std::pair{"timeout", "CORELANE_NIXL_TIMEOUT"}, {"gpu", "CORELANE_NIXL_GPU"}}) {
            if (!find(key) && has(key, variable)) parameters[key] = std::getenv(variable);
        }
        // Agents of other jobs may have the same name, and an agent's may have any characters.
        for (unsigned char c : agent.substr(0, 64)) name += c < 128 && std::isalnum(c) ? c : '-';
        std::random_device random;
        name += "." + std::to_string(uint64_t{random()} << 16 ^ random());

        uses_daemon = has("socket", "CORELANE_SOCKET");
        const bool is_own = !uses_daemon && !find("config_file");
        lacks_key = is_own && !has("network.key_file", "CORELANE_NETWORK_KEY_FILE");
        if (is_own && !lacks_key && !has("network.listen", "CORELANE_NETWORK_LISTEN")) {
            parameters["network.listen"] = "0.0.0.0:0";
        }
        for (const auto &[key, value] : parameters) {
            bool is_setting = key.find('.') != key.npos;
            if (!is_setting && !defaults().contains(key)) {
                report("ignoring the unknown parameter " + key);
            } else if (uses_daemon && (is_setting || key == "config_file")) {
                report("ignoring " + key + ", since the daemon has its own settings");
            } else if (is_setting) {
                texts.push_back(key + "=" + value);
            }
        }
        for (const std::string &text : texts) list.push_back(text.c_str());
        list.push_back(nullptr);
    }

    Settings(const Settings &) = delete;

    // Valid while this lives.
    corelane_options options() const {
        return {
            .size = sizeof(corelane_options),
            .name = name.c_str(),
            .engine = uint32_t(uses_daemon ? CORELANE_ENGINE_DAEMON : CORELANE_ENGINE_EMBEDDED),
            .socket = find("socket"),
            .config_file = uses_daemon ? nullptr : find("config_file"),
            .settings = list.data(),
            .gpu = find("gpu"),
            .timeout_ns = timeout_ns(),
        };
    }

    bool uses_daemon;
    // Whether that is certain: a daemon or a config file may have one.
    bool lacks_key;

private:
    const char *find(const char *key) const {
        auto found = parameters.find(key);
        return found == parameters.end() ? nullptr : found->second.c_str();
    }

    bool has(const char *key, const char *variable) const {
        const char *value = std::getenv(variable);
        return find(key) || (value && *value);
    }

    uint64_t timeout_ns() const {
        const char *text = find("timeout");
        if (!text) return 0;
        char *end;
        double nanoseconds = std::strtod(text, &end) * 1e9;
        if (*end || !(nanoseconds >= 1)) {
            throw Failure(std::string("timeout must be a number of seconds above 0, not ") + text);
        }
        return nanoseconds < 1e19 ? uint64_t(nanoseconds) : CORELANE_FOREVER;
    }

    Parameters parameters;
    std::string name;
    std::vector<std::string> texts;
    std::vector<const char *> list;
};

}  // namespace corelane::nixl

#endif
