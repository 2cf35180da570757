#pragma once

#include <functional>
#include <string>
#include <thread>

namespace farblk {

// Starts a thread with all signals blocked, so that they reach the main loop. Throws an Error.
std::thread start_thread(const std::string& name, std::function<void()> body);
void name_this_thread(const std::string& name);

}  // namespace farblk
