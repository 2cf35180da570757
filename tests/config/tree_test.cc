// The tree gives what its listers say, keeps any text harmless, and is served to one socket's
// owner.
#include "sysfs-like-config/tree.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <future>

#include "core/net/socket.h"
#include "core/text.h"
#include "sysfs-like-config/control_client.h"
#include "sysfs-like-config/control_protocol.h"
#include "sysfs-like-config/control_server.h"

namespace farblk {
namespace {

using tree::Directory;
using tree::Kind;

int code_thrown_by(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.code();
  }
  return 0;
}

TEST(Tree, ListsEachDirectoryOnceForADumpAndOnlyTheWayForOneValue) {
  int listings = 0;
  const tree::Lister root = [&](Directory& sessions) {
    ++listings;
    for (int i = 0; i < 1000; ++i) {
      sessions.directory(std::to_string(i), [&listings, i](Directory& session) {
        ++listings;
        session.value("number", i);
      });
    }
  };
  EXPECT_EQ(tree::read(root, "", tree::kWholeTree).size(), 2001);
  EXPECT_EQ(std::exchange(listings, 0), 1001);
  EXPECT_EQ(tree::read(root, "/77//number", 0),
            (std::vector<tree::Entry>{{Kind::value, "77/number", "77"}}));
  EXPECT_EQ(listings, 2);
}

TEST(Tree, KeepsHostileNamesApartAndReachable) {
  const std::vector<std::string> names{"a/b",
                                       "a!b",
                                       "..",
                                       ".",
                                       "",
                                       "x\n\033[2J",
                                       std::string(254, '\1'),
                                       std::string(253, '\1') + "\2"};
  const tree::Lister root = [&](Directory& out) {
    for (const std::string& name : names) out.value(name, name);
  };
  const auto entries = tree::read(root, "", 1);
  ASSERT_EQ(entries.size(), names.size() + 1);
  for (const tree::Entry& entry : std::span(entries).subspan(1)) {
    EXPECT_EQ(printable(entry.path + entry.text), entry.path + entry.text);
    EXPECT_LE(entry.path.size(), 255);
    EXPECT_EQ(tree::read(root, entry.path, 0).at(0), entry);
  }
}

TEST(ControlProtocol, TakesOnlyWholeMessages) {
  const std::string request =
      encode_control_request({.is_write = true, .path = "a/b", .text = "x\ny"});
  const std::string reply =
      encode_control_reply({.entries = {{Kind::value, "end", "end"}, {Kind::action, "b", ""}}});
  for (std::size_t size = 0; size < request.size(); ++size)
    EXPECT_FALSE(parse_control_request(request.substr(0, size)));
  for (std::size_t size = 0; size < reply.size(); ++size)
    EXPECT_FALSE(parse_control_reply(reply.substr(0, size)));
  EXPECT_EQ(parse_control_request(request)->text, "x\ny");
  EXPECT_EQ(parse_control_reply(reply)->entries.size(), 2);
  EXPECT_EQ(code_thrown_by([] { parse_control_request({"eat\0a\0b\0", 8}); }), EPROTO);
  EXPECT_EQ(code_thrown_by([] { parse_control_request(std::string(kMaxControlRequest + 1, 'x')); }),
            EMSGSIZE);
}

class ControlSocket : public testing::Test {
 protected:
  ControlSocket() { server_.emplace(loop_, path_, root_).start(); }
  ~ControlSocket() override {
    server_.reset();
    EXPECT_EQ(rmdir(folder_.c_str()), 0) << "it left a file behind";
  }

  std::future<int> start(std::function<void()> call) {
    return std::async(std::launch::async, [this, call = std::move(call)] {
      const int code = code_thrown_by(call);
      loop_.post([] {});
      return code;
    });
  }
  int finish(std::future<int> call) {
    while (call.wait_for(Duration()) != std::future_status::ready) {
      loop_.run_until([] { return false; }, std::chrono::milliseconds(1));
    }
    return call.get();
  }
  int write(const std::string& path, const std::string& text) {
    return finish(start([&] { write_attribute(path_, path, text); }));
  }

  std::string folder_ = testing::TempDir() + "farblk-control-" + std::to_string(getpid());
  std::string path_ = folder_ + "/control";
  std::string setting_ = "old";
  tree::Done slow_;
  tree::Lister root_ = [this](Directory& out) {
    out.value("large", std::string(1 << 20, 'x'));
    out.setting("setting", setting_, [this](const std::string& text) { setting_ = text; });
    out.trigger("trigger", [] {});
    out.slow_action("slow", "",
                    [this](const std::string&, tree::Done done) { slow_ = std::move(done); });
  };
  SystemLoop loop_;
  std::optional<ControlServer> server_;
};

TEST_F(ControlSocket, ReadsAndWrites) {
  EXPECT_EQ(write("setting", " new\n"), 0);
  std::vector<tree::Entry> entries;
  EXPECT_EQ(finish(start([&] { entries = read_tree(path_, ""); })), 0);
  ASSERT_EQ(entries.size(), 5);
  EXPECT_EQ(entries[1].text.size(), 1 << 20);
  EXPECT_EQ(entries[2], (tree::Entry{Kind::setting, "setting", "new"}));
}

TEST_F(ControlSocket, GivesTheErrorsOfAFilesystem) {
  EXPECT_EQ(write("none", "1"), ENOENT);
  EXPECT_EQ(write("large", "1"), EACCES);
  EXPECT_EQ(write("large/x", "1"), ENOTDIR);
  EXPECT_EQ(write("", "1"), EISDIR);
  EXPECT_EQ(write("trigger", "0"), EINVAL);
}

TEST_F(ControlSocket, ServesOthersWhileAWriteIsUnfinished) {
  auto slow = start([&] { write_attribute(path_, "slow", "1"); });
  ASSERT_TRUE(loop_.run_until([&] { return slow_ != nullptr; }, std::chrono::seconds(60)));
  EXPECT_EQ(write("trigger", "1"), 0);
  const Error busy(EBUSY, "no");
  slow_(&busy);
  EXPECT_EQ(finish(std::move(slow)), EBUSY);
}

TEST_F(ControlSocket, IsPrivateAndKeepsASecondCopyOut) {
  struct stat status{};
  ASSERT_EQ(stat(path_.c_str(), &status), 0);
  EXPECT_EQ(status.st_mode & 0777, 0600);
  EXPECT_EQ(code_thrown_by([&] { const ControlServer second(loop_, path_, root_); }), EADDRINUSE);
  EXPECT_EQ(write("trigger", "1"), 0);
}

TEST_F(ControlSocket, ReplacesTheSocketOfADeadProcess) {
  server_.reset();
  listen_on({.scheme = "nbd+unix", .query = {{"socket", path_}}}, 1);
  EXPECT_EQ(write("trigger", "1"), ECONNREFUSED);
  server_.emplace(loop_, path_, root_).start();
  EXPECT_EQ(write("trigger", "1"), 0);
}

}  // namespace
}  // namespace farblk
