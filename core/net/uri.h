// The addresses of paths and listeners.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <span>
#include <string>
#include <string_view>

namespace farblk {

struct Scheme {
  std::string_view name;
  std::uint16_t port = 0;  // The default.
  bool has_tls = false;
  bool is_stream = true;  // Its listener is an ordinary socket.
};
inline constexpr std::array<Scheme, 4> kSessionSchemes{
    {{"tcp", 1234}, {"rdma", 1234, false, false}, {"tls", 1235, true}, {"verbs", 1236}}};
inline constexpr std::array<Scheme, 4> kNbdSchemes{
    {{"nbd", 10809}, {"nbds", 10809, true}, {"nbd+unix"}, {"nbds+unix", 0, true}}};
inline constexpr std::array<Scheme, 2> kNvmeSchemes{{{"nvme+tcp", 4420}, {"nvme+tls", 4420, true}}};

// SCHEME://[USER@]HOST[:PORT][/PATH][?KEY[=VALUE]&...], with the parts percent-decoded.
struct Uri {
  std::string scheme;
  std::string user;
  std::string host;        // An IPv6 literal has no brackets here.
  std::uint16_t port = 0;  // The scheme's default if none was given.
  std::string path;        // Without its first slash.
  std::map<std::string, std::string> query;

  // Also takes the kernel's [ip:SRC@]ip:DST and gid: forms, as rdma:// with the query keys "src"
  // and "gid". Throws an Error that shows the right form.
  static Uri parse(std::string_view text);  // With one of the schemes above.
  static Uri parse(std::string_view text, std::span<const Scheme> schemes);
  std::string to_string() const;

  // For a scheme that has no host. `whole` is for messages.
  using Query = std::map<std::string, std::string>;
  static std::pair<std::string, Query> parse_path_and_query(std::string_view text,
                                                            std::string_view whole);
  static std::string format_path_and_query(std::string_view path, const Query& query,
                                           std::string_view plain_in_path);

  bool is_nbd() const { return scheme.starts_with("nbd"); }
  bool is_nvme() const { return scheme.starts_with("nvme"); }
  bool is_unix() const { return scheme.ends_with("+unix"); }
  std::string value(const std::string& key) const;  // Empty if the key is absent.
  // Throws if the query has any other key.
  void allow_only(std::initializer_list<std::string_view> keys) const;
};

// Whether an export's target is a URI, and not a path.
bool is_address(const std::string& target);

}  // namespace farblk
