#include "vhost/peer_process.h"

#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "core/system.h"
#include "core/text.h"

namespace farblk::vhost {
namespace {}  // namespace

PeerProcess::PeerProcess(int socket) {
  ucred credentials{};
  socklen_t size = sizeof credentials;
  getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size);
  id_ = credentials.pid;
}

std::string PeerProcess::in_proc(std::string_view name) const {
  return fmt::format("/proc/{}/{}", id_, name);
}

bool PeerProcess::can_be_inspected() const { return !read_link(in_proc("exe")).empty(); }

bool PeerProcess::maps_privately(std::uint64_t address) const {
  const std::string maps = read_file(in_proc("maps")).value_or("");
  for (const std::string_view line : split(maps, '\n')) {  // Such as "7f00-7f80 rw-p ...".
    const auto words = split(line, ' ');
    const auto ends = words.size() < 2 ? words : split(words[0], '-');
    if (ends.size() == 2 && parse_number(ends[0], 16) <= address &&
        address < parse_number(ends[1], 16)) {
      return words[1].ends_with('p');
    }
  }
  return false;
}

// With the time of its birth, since the number of an inode is used again.
std::string PeerProcess::identity_of(const Fd& file) {
  struct statx status{};
  statx(file.get(), "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_INO | STATX_BTIME | STATX_UID,
        &status);
  return fmt::format("{}:{} {} {}.{} {}", status.stx_dev_major, status.stx_dev_minor,
                     status.stx_ino, status.stx_btime.tv_sec, status.stx_btime.tv_nsec,
                     status.stx_uid);
}

void PeerProcess::open_its_files(std::map<std::string, Fd>& by_identity) const {
  for (const std::string& number : names_in_folder(in_proc("fd"))) {
    // Pinned first, so that the peer cannot swap it between the check and the open.
    const Fd pinned(open(in_proc("fd/" + number).c_str(), O_PATH | O_CLOEXEC));
    const auto wanted = pinned ? by_identity.find(identity_of(pinned)) : by_identity.end();
    if (wanted != by_identity.end())
      wanted->second.reset(open(pinned.path().c_str(), O_RDWR | O_CLOEXEC));
  }
}

}  // namespace farblk::vhost
