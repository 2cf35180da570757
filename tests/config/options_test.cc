// A file as people really save it reads like a clean one, and a mistake is named by its place.
#include "sysfs-like-config/options.h"

#include <gtest/gtest.h>

namespace farblk {
namespace {

struct SampleSettings {
  SampleSettings() {
    options.text("path", "FILE", "", path)
        .flag("read-only", "", read_only)
        .value("slot-size", "SIZE", "",
               [this](const std::string& text) { size = to_size(text, 1, 1 << 30); })
        .list("listen", "URI", "", [this](const std::string& uri) { listen.push_back(uri); });
  }
  void read(std::string_view text) { options.read(parse_ini(text, "a.conf").front()); }

  std::string path;
  bool read_only = false;
  std::uint64_t size = 0;
  std::vector<std::string> listen;
  Options options;
};

std::string complaint_about(std::string_view text) {
  try {
    SampleSettings().read(text);
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

TEST(ConfigFile, ReadsTheSameHoweverItWasSaved) {
  for (const std::string_view text : {
           "path = /srv/dé jà\nread-only = yes\nslot-size = 131072\n",
           "\xef\xbb\xbfpath = /srv/dé jà\r\nread-only = true\r\nslot-size = 128K\r\n",
           "\tPATH\t=\t\"/srv/dé jà\"\t\nRead_Only=ON\nSlot_Size = 128 KiB",
           "# one\n  ; two\n\npath = /srv/dé jà # three\rread-only = 1 ; "
           "four\rslot-size='128k';five",
       }) {
    SCOPED_TRACE(text);
    SampleSettings settings;
    settings.read(text);
    EXPECT_EQ(settings.path, "/srv/dé jà");
    EXPECT_TRUE(settings.read_only);
    EXPECT_EQ(settings.size, 128 << 10);
  }
}

TEST(ConfigFile, KeepsCommentSignsThatBelongToAValue) {
  SampleSettings settings;
  settings.read("path = /srv/a#1;2\nlisten = \" b # c \"\nlisten = d=e");
  EXPECT_EQ(settings.path, "/srv/a#1;2");
  EXPECT_EQ(settings.listen, (std::vector<std::string>{" b # c ", "d=e"}));
}

TEST(ConfigFile, KeepsTheCaseAndDotsOfASectionsName) {
  for (const char* heading : {"[Export.VM.1]", " [ export.VM.1 ] # x", "[export \"VM.1\"]"}) {
    const auto sections = parse_ini(std::string("\n") + heading + "\na = b", "a.conf");
    ASSERT_EQ(sections.size(), 2);
    EXPECT_EQ(sections[1].kind, "export");
    EXPECT_EQ(sections[1].name, "VM.1");
    EXPECT_EQ(sections[1].entries.at(0).place, "a.conf:3");
  }
}

TEST(ConfigFile, NamesThePlaceOfEachMistake) {
  EXPECT_EQ(complaint_about("\r\n\r\nreadonly = yes"),
            "a.conf:3: unknown key 'readonly'; did you mean 'read-only'?");
  EXPECT_EQ(complaint_about("read-only = maybe"),
            "a.conf:1: read-only: bad value 'maybe': expected yes or no");
  EXPECT_EQ(complaint_about("path = a\npath = b"),
            "a.conf:2: path: it is already set at a.conf:1; remove one of them");
  for (const std::string_view line :
       {"path", "= a", "path =", "path = # none", "path = \"a", "path = 'a' b", "[export", "[]",
        "slot-size = 2G", "slot-size = -1"}) {
    EXPECT_TRUE(complaint_about(line).starts_with("a.conf:1: ")) << line;
  }
  EXPECT_NE(complaint_about({"\xff\xfep\0a\0", 6}).find("UTF-8"), std::string::npos);
}

TEST(CommandLine, OverridesTheFile) {
  SampleSettings settings;
  const auto operands = settings.options.parse_command_line(
      {"x", "--listen", "a", "--listen=b", "--path", "p", "-1"});
  settings.read("listen = c\npath = q\nread-only = yes");
  EXPECT_EQ(operands, (std::vector<std::string>{"x", "-1"}));
  EXPECT_EQ(settings.listen, (std::vector<std::string>{"a", "b"}));
  EXPECT_EQ(settings.path, "p");
  EXPECT_TRUE(settings.read_only);
}

TEST(CommandLine, MistakesAreUsageErrors) {
  using Words = std::vector<std::string>;
  for (const Words& words :
       {Words{"--pat", "a"}, Words{"--path"}, Words{"--path", ""},
        Words{"--path", "a", "--path", "b"}, Words{"--slot-size", "big"},
        Words{"--slot-size", "-1"}, Words{"--read-only=perhaps"}, Words{"-x"}}) {
    EXPECT_THROW(SampleSettings().options.parse_command_line(words), UsageError) << words[0];
  }
}

}  // namespace
}  // namespace farblk
