// Values that clients and servers share. See libfarblk(3).
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "farblk/error.h"

namespace farblk {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;
using Uuid = std::array<std::byte, 16>;

inline ConstBytes bytes_of(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view text_of(ConstBytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

inline constexpr std::size_t kMaxHeaderSize = 1024;      // A request's header.
inline constexpr std::size_t kMaxMessageSize = 4000;     // All parts of a message together.
inline constexpr std::size_t kMaxPrivateDataSize = 512;  // Each way, when connecting.
inline constexpr std::size_t kMaxNameSize = 254;         // Session, service and host names.
inline constexpr int kMaxStatus = 511;                   // Larger ones arrive as EIO.

// The only service that Linux's own RTRS ends offer or ask for.
inline constexpr std::string_view kBlockService = "rnbd";

// Fixed by the server for the life of a session.
struct Limits {
  std::uint32_t queue_depth = 0;
  std::uint32_t max_io_size = 0;
  bool operator==(const Limits&) const = default;
};

// A part of a file whose pages are in memory, and where it is mapped. Only the kernel reads the
// mapping, so a file that is cut short raises no signal.
struct MappedBytes {
  ConstBytes bytes;
  int file = -1;
  std::uint64_t offset = 0;
  std::shared_ptr<const void> keeper;  // Keeps the mapping and the descriptor.
};

// The other end of a path.
struct Peer {
  static constexpr std::uint32_t kUnknownUser = UINT32_MAX;

  std::string address;     // Numeric and without a port; "gid:..." on a fabric without IP.
  std::string hostname;    // As the peer states it, so no proof. Empty for a Linux kernel.
  std::string identity;    // Proven by TLS: "psk:NAME" or "cert:NAME". Otherwise empty.
  bool is_farblk = false;  // False for a Linux kernel, which has no messages and no fence.
  // Only a server learns these two.
  bool is_on_this_machine = false;
  std::uint32_t user = kUnknownUser;  // The owner of its TCP socket, if that is on this machine.
  std::string nqn;  // An NVMe host's name, as it states it. Empty for any other peer.
};

// Names registered memory to the other end. The key is 0 where no RDMA path is involved.
struct FARBLK_API BufferDescriptor {
  std::uint64_t address = 0;
  std::uint32_t length = 0;
  std::uint32_t key = 0;

  std::string token() const;  // "ADDRESS:LENGTH:KEY", in hexadecimal.
  static std::optional<BufferDescriptor> parse(std::string_view token);
  bool operator==(const BufferDescriptor&) const = default;
};

class TlsCredentials;

// Credentials for tls:// paths: pre-shared keys, certificates or both.
struct TlsOptions {
  std::string psk_file;         // Lines of NAME:HEX.
  std::string certificate_dir;  // ca-cert.pem, and server- or client-{cert,key}.pem.
  // What a helper thread has read from those files, so that the loop need not. Leave it empty.
  std::shared_ptr<const TlsCredentials> loaded;
};

struct PathStats {
  std::uint64_t reads = 0, read_bytes = 0, writes = 0, write_bytes = 0;
  std::uint64_t in_flight = 0;
  std::uint64_t failovers = 0;  // Requests that this path took over from a failed one.
  std::uint64_t reconnects = 0, failed_reconnects = 0;
  std::uint64_t checksum_errors = 0;
  std::uint64_t work_requests = 0, doorbells = 0;  // RDMA, for the current connection.
};

// A snapshot of one path.
struct PathInfo {
  std::uint32_t id = 0;  // Unique within the session.
  std::string uri;       // Client: as given. Server: the listener's.
  std::string link;      // "tcp", "tls", "rdma" or "verbs".
  std::string local_address;
  Peer peer;
  std::string device;  // The RDMA device, if any.
  std::uint32_t device_port = 0;
  bool connected = false;
  bool standby = false;
  std::chrono::nanoseconds latency{};  // The last heartbeat's round trip.
  std::string last_error;
  PathStats stats;
};

class Network;  // Where links come from. Null selects the real ones.

}  // namespace farblk
