#include "sysfs-like-config/control_server.h"

#include <poll.h>
#include <sys/stat.h>

#include <array>

#include "core/log_audience.h"
#include "core/loop/lifeline.h"
#include "core/net/socket.h"
#include "core/process/locations.h"
#include "core/process/state_file.h"
#include "sysfs-like-config/control_protocol.h"

namespace farblk {
namespace {

constexpr std::size_t kMaxCallers = 128;
constexpr std::chrono::seconds kCallerPatience{10};  // For the request, and to take the reply.

std::unique_ptr<LockFile> lock_socket_path(const std::string& path) {
  SocketAddress::of_unix_path(path);  // Refuses one that is too long before any file is made.
  make_private_folder(folder_of(path));
  return std::make_unique<LockFile>(path + ".lock", "the control socket " + path,
                                    "stop that process, or choose another socket with --control");
}

Fd listen_privately(const std::string& path) {
  struct stat status{};
  if (lstat(path.c_str(), &status) == 0 && !S_ISSOCK(status.st_mode)) {
    throw Error(EEXIST, "cannot make the control socket " + path, "another file has that name",
                "choose another with --control");
  }
  Fd listener = listen_on({.scheme = "nbd+unix", .query = {{"socket", path}}}, SOMAXCONN);
  // Anyone who connects before this is stopped by the check of their credentials.
  if (chmod(path.c_str(), 0600) != 0) throw Error(errno, "cannot protect the socket " + path);
  return listener;
}

bool is_owner_or_root(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         (peer.uid == 0 || peer.uid == geteuid());
}

}  // namespace

// One request. It sends with plain system calls, so that the reply to a write that ends the
// program has left before the loop stops.
class ControlServer::Caller {
 public:
  Caller(ControlServer& server, Fd socket)
      : server_(server),
        socket_(std::move(socket)),
        watcher_(server.loop_, [this](int) { on_ready(); }),
        deadline_(server.loop_, [this] { end(); }),
        next_slice_(server.loop_, [this] { guard([this] { read_slice(); }); }) {
    deadline_.start(kCallerPatience);
    watcher_.watch(socket_.get(), POLLIN);
  }

  void refuse(int code, std::string message) { reply({code, std::move(message)}); }

 private:
  void on_ready() {
    if (sent_ < output_.size()) return send_reply();
    lease_ ? end() : receive();  // After its request, a caller has only its hang-up to send.
  }

  void receive() {
    std::array<char, 4096> block{};
    const ssize_t count = recv(socket_.get(), block.data(), block.size(), 0);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) return end();
    if (count > 0) input_.append(block.data(), count);
    guard([this] {
      const auto request = parse_control_request(input_);
      request ? serve(*request) : watcher_.watch(socket_.get(), POLLIN);
    });
  }

  void guard(const std::function<void()>& step) {
    try {
      step();
    } catch (const Error& error) {
      refuse(error.code(), error.what());
    } catch (const std::exception& error) {
      refuse(EIO, error.what());
    }
  }

  void serve(const ControlRequest& request) {
    deadline_.cancel();
    if (!request.is_write) {
      reader_ = std::make_unique<tree::Reader>(server_.root_, request.path, request.depth);
      return read_slice();
    }
    const log::AudienceScope scope(transcript_.emplace().audience());
    lease_ = tree::write(
        server_.root_, request.path, request.text, lifeline_.guard([this](const Error* error) {
          error != nullptr ? refuse(error->code(), error->what()) : reply({});
        }),
        lifeline_.guard([this](std::string answer) {
          entries_ = encode_control_entries(
              {{tree::Kind::value, std::string(kControlAnswer), std::move(answer)}});
        }));
    if (lease_) watcher_.watch(socket_.get(), POLLIN);
  }

  void read_slice() {
    const std::vector<tree::Entry> slice = reader_->next(server_.entries_per_turn_);
    entries_ += encode_control_entries(slice);
    slice.size() < server_.entries_per_turn_ ? reply({}) : next_slice_.schedule_next_turn();
  }

  void add_warnings(ControlReply& answer) {
    if (!transcript_) return;
    for (std::string& line : transcript_->lines()) {
      if (answer.error != 0 && line.ends_with(answer.message)) continue;  // It is told anyway.
      answer.entries.push_back({tree::Kind::value, std::string(kControlWarning), std::move(line)});
    }
    transcript_.reset();
  }

  void reply(ControlReply answer) {
    if (!output_.empty()) return;
    add_warnings(answer);
    reader_.reset();
    output_ = encode_control_reply(answer, answer.error == 0 ? std::string_view(entries_) : "");
    entries_ = {};
    send_reply();
  }

  void send_reply() {
    const ssize_t count =
        send(socket_.get(), output_.data() + sent_, output_.size() - sent_, MSG_NOSIGNAL);
    if (count < 0 && errno != EAGAIN && errno != EINTR) return end();
    if (count > 0) sent_ += count;
    if (sent_ < output_.size()) {
      deadline_.start(kCallerPatience);
      return watcher_.watch(socket_.get(), POLLOUT);
    }
    if (!lease_) return end();
    shutdown(socket_.get(), SHUT_WR);
    deadline_.cancel();
    watcher_.watch(socket_.get(), POLLIN);
  }

  void end() {
    watcher_.cancel();
    deadline_.cancel();
    socket_.reset();
    lease_.reset();
    if (auto node = server_.callers_.extract(this)) server_.loop_.dispose(std::move(node.mapped()));
  }

  ControlServer& server_;
  Fd socket_;
  std::unique_ptr<tree::Reader> reader_;
  tree::Lease lease_;
  std::optional<log::Transcript> transcript_;  // During a write.
  std::string input_, entries_, output_;
  std::size_t sent_ = 0;
  FdWatcher watcher_;
  Timer deadline_;
  Task next_slice_;
  Lifeline lifeline_;
};

ControlServer::ControlServer(SystemLoop& loop, std::string socket_path, tree::Lister root)
    : loop_(loop),
      socket_path_(std::move(socket_path)),
      root_(std::move(root)),
      lock_(lock_socket_path(socket_path_)),
      listener_(listen_privately(socket_path_)) {}

void ControlServer::start() {
  if (acceptor_) return;
  acceptor_.emplace(loop_, std::move(listener_), [this](Fd fd) { admit(std::move(fd)); });
}

ControlServer::~ControlServer() { close(); }

void ControlServer::close() {
  acceptor_.reset();
  if (lock_) unlink(socket_path_.c_str());
  lock_.reset();
}

void ControlServer::admit(Fd socket) {
  const bool allowed = is_owner_or_root(socket.get());
  const auto caller = std::make_shared<Caller>(*this, std::move(socket));
  callers_.emplace(caller.get(), caller);
  if (!allowed) {
    caller->refuse(EACCES, "the control socket is for its owner and root alone");
  } else if (callers_.size() > kMaxCallers) {
    caller->refuse(EBUSY, "the control socket has too many open requests; try again");
  }
}

}  // namespace farblk
