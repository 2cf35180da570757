// Where the programs keep their sockets and state unless told otherwise.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace farblk {

inline constexpr const char* kSystemRuntimeFolder = "/run/farblk";

// $FARBLK_RUNTIME_DIR; else /run/farblk for root; else $XDG_RUNTIME_DIR/farblk, or /tmp/farblk-UID.
std::string runtime_folder();
// "farblkd" gives RUNTIME_FOLDER/farblkd.sock. Creates the folder; throws if it is another user's.
std::string default_control_socket(std::string_view name);
std::vector<std::string> find_control_sockets();  // In the runtime folder, sorted.
// /var/lib/farblk for root; else $XDG_STATE_HOME/farblk, or ~/.local/state/farblk.
std::string default_state_folder();

std::string folder_of(const std::string& path);
std::string file_name_of(const std::string& path);

}  // namespace farblk
