#include "core/process/state_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cctype>
#include <cstdio>

#include "core/fd.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr std::string_view kSignature = "farblk-state ";
constexpr std::uint64_t kFormatVersion = 1;
constexpr std::string_view kDraftSuffix = ".new";

std::string checksum_line(std::string_view body) {
  return fmt::format("crc32c {:08x}\n", crc32c(bytes_of(body)));
}

// Opening a named pipe would wait for ever.
bool is_special(const std::string& file) {
  struct stat status{};
  return stat(file.c_str(), &status) == 0 && !S_ISREG(status.st_mode);
}

}  // namespace

const std::string& StateRecord::text(const std::string& key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) reject(fmt::format("it lacks '{}'", key));
  return found->second;
}

std::uint64_t StateRecord::number(const std::string& key) const {
  const auto value = parse_number(text(key));
  if (!value) reject(fmt::format("'{}' is not a number", key));
  return *value;
}

Uuid StateRecord::uuid(const std::string& key) const {
  Uuid value{};
  const auto bytes = from_hex(text(key));
  if (!bytes || bytes->size() != value.size()) reject(fmt::format("'{}' is not an id", key));
  std::ranges::copy(*bytes, value.begin());
  return value;
}

void StateRecord::reject(std::string_view why) const {
  throw Error(EBADMSG, fmt::format("the state file {} is damaged", origin_), why,
              "restore it; or check that the disk is intact and has no other writer, then delete "
              "the file");
}

std::string StateRecord::serialize() const {
  std::string body = fmt::format("{}{}\n", kSignature, kFormatVersion);
  for (const auto& [key, value] : values_) {
    body += fmt::format("{} {}\n", key, percent_encode(value, " -_.:,/@+=", HexCase::lower));
  }
  return body + checksum_line(body);
}

StateRecord StateRecord::parse(std::string_view text, std::string origin) {
  StateRecord record;
  record.origin_ = std::move(origin);
  const auto lines = split(text, '\n');
  const auto format = text.starts_with(kSignature)
                          ? parse_number(lines[0].substr(kSignature.size()))
                          : std::nullopt;
  if (!format || *format == 0) record.reject("it does not start like one");
  if (*format > kFormatVersion) {
    throw Error(
        EPROTO, "cannot read the state file " + record.origin_,
        fmt::format("it has format {}, and this release reads up to {}", *format, kFormatVersion),
        "use the release of farblk that wrote it");
  }
  const std::size_t body_size = text.size() - std::min(text.size(), checksum_line("").size());
  if (text.substr(body_size) != checksum_line(text.substr(0, body_size))) {
    record.reject("its checksum does not match");
  }
  for (std::size_t i = 1; i + 2 < lines.size(); ++i) {
    const std::size_t space = lines[i].find(' ');
    auto value =
        space == std::string_view::npos ? std::nullopt : percent_decode(lines[i].substr(space + 1));
    if (!value) record.reject(fmt::format("line {} is malformed", i + 1));
    record.set(std::string(lines[i].substr(0, space)), std::move(*value));
  }
  return record;
}

std::optional<StateRecord> StateDirectory::load(const std::string& name) {
  const std::string file = place_of(name);
  if (is_special(file))
    throw Error(EBADMSG, "cannot read the state file " + file, "it is not a regular file",
                "remove it");
  if (const auto text = read_file(file)) return StateRecord::parse(*text, file);
  if (errno == ENOENT) return std::nullopt;
  throw Error(errno, "cannot read the state file " + file);
}

void StateDirectory::save(const std::string& name, const StateRecord& record) {
  const std::string file = place_of(name);
  const std::string draft = file + std::string(kDraftSuffix);
  if (is_special(draft)) unlink(draft.c_str());
  const Fd out(open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0600));
  if (out) flock(out.get(), LOCK_SH | LOCK_NB);  // See remove_drafts().
  if (!out || !write_all(out.get(), record.serialize()) || fsync(out.get()) != 0 ||
      std::rename(draft.c_str(), file.c_str()) != 0) {
    const int code = errno;
    unlink(draft.c_str());
    throw Error(code, "cannot write the state file " + file, {},
                "make sure that its folder is writable and has space");
  }
  sync_folder(path_);
}

void StateDirectory::remove(const std::string& name) {
  const std::string file = place_of(name);
  if (unlink(file.c_str()) != 0 && errno != ENOENT) {
    throw Error(errno, "cannot remove the state file " + file);
  }
  sync_folder(path_);
}

std::vector<std::string> StateDirectory::names() { return names_in_folder(path_); }

// One that is locked is being written, by another process that shares the folder.
void StateDirectory::remove_drafts(std::string_view suffix) {
  for (const std::string& name : names()) {
    if (!name.ends_with(std::string(suffix).append(kDraftSuffix))) continue;
    const std::string draft = place_of(name);
    const Fd file(open(draft.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC | O_NOFOLLOW));
    if (file && flock(file.get(), LOCK_EX | LOCK_NB) == 0) unlink(draft.c_str());
  }
}

void sync_folder(const std::string& path) {
  const Fd folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some filesystems cannot sync a folder, and say EINVAL.
  if (!folder || (fsync(folder.get()) != 0 && errno != EINVAL)) {
    throw NotDurable(errno, "cannot sync the folder " + path);
  }
}

void make_private_folder(const std::string& path) {
  for (std::size_t end = 0; end != std::string_view::npos;) {
    end = path.find('/', end + 1);
    if (mkdir(path.substr(0, end).c_str(), end == std::string_view::npos ? 0700 : 0755) != 0 &&
        errno != EEXIST) {
      throw Error(errno, "cannot create the folder " + path, {},
                  "create it by hand, or choose another");
    }
  }
}

std::string to_file_name(std::string_view text) {
  constexpr std::size_t kLongest = 160;  // Leaves room for suffixes within NAME_MAX.
  std::string name = percent_encode(text, "-_:", HexCase::lower);
  if (name.size() <= kLongest) return name;
  return fmt::format("{}~{:016x}", name.substr(0, kLongest), crc64(bytes_of(text)));
}

}  // namespace farblk
