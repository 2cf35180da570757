#include "daemon/exports/export_spec.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include "storage/storages.h"

namespace farblk {
namespace {

bool rule_admits(const std::string& rule, const std::string& address) {
  return AccessRule(rule).matches({.address = address});
}

TEST(AccessRule, MatchesNetworksToTheBit) {
  EXPECT_TRUE(rule_admits("192.0.2.128/25", "192.0.2.255"));
  EXPECT_FALSE(rule_admits("192.0.2.128/25", "192.0.2.127"));
  EXPECT_TRUE(rule_admits("192.0.2.7", "192.0.2.7"));
  EXPECT_FALSE(rule_admits("192.0.2.7", "192.0.2.6"));
  EXPECT_TRUE(rule_admits("2001:db8::/33", "2001:db8:7fff::1"));
  EXPECT_FALSE(rule_admits("2001:db8::/33", "2001:db8:8000::1"));
  EXPECT_TRUE(rule_admits("fe80::/64", "fe80::1%eth0"));
  EXPECT_TRUE(rule_admits("fe80::/64", "gid:fe80:0000:0000:0000:0002:c903:0000:0001"));
}

TEST(AccessRule, KeepsTheKindsOfAddressApart) {
  EXPECT_TRUE(rule_admits("192.0.2.0/24", "::ffff:192.0.2.1"));
  EXPECT_FALSE(rule_admits("0.0.0.0/0", "::1"));
  EXPECT_FALSE(rule_admits("::/0", "192.0.2.1"));
  EXPECT_FALSE(rule_admits("0.0.0.0/0", "local"));
  EXPECT_FALSE(rule_admits("::/0", "unknown"));
  EXPECT_TRUE(rule_admits("local", "local"));
  EXPECT_TRUE(rule_admits("unix", "local"));
  EXPECT_FALSE(AccessRule("unix").matches({.address = "127.0.0.1", .is_on_this_machine = true}));
}

TEST(AccessRules, AdmitOnlyThoseWhoProvedSomethingUnlessTheySayOtherwise) {
  const auto rights_of = [](const Peer& peer) {
    std::string rights;
    for (const char* options : {"", ",allow=default", ",allow=local", ",allow=anyone",
                                ",allow=none", ",allow-ro=any", ",allow=default,allow-ro=local"}) {
      const AccessRules rules = ExportSpec::parse(std::string("a=b") + options).access;
      rights += "-rw"[static_cast<int>(rules.right_of(peer))];
    }
    return rights;
  };
  const auto user = [](std::uint32_t id) {
    return Peer{.address = "127.0.0.1", .is_on_this_machine = true, .user = id};
  };
  EXPECT_EQ(rights_of(user(0)), "wwww-rw");
  EXPECT_EQ(rights_of(user(geteuid())), "wwww-rw");
  EXPECT_EQ(rights_of({.address = "local"}), "wwww-rw");
  EXPECT_EQ(rights_of(user(geteuid() + 1)), "--ww-rr");
  EXPECT_EQ(rights_of(user(Peer::kUnknownUser)), "--ww-rr");
  EXPECT_EQ(rights_of({.address = "192.0.2.2", .identity = "psk:a"}), "ww-w-rw");
  EXPECT_EQ(rights_of({.address = "192.0.2.2"}), "---w-r-");
}

TEST(AccessRule, BelievesOnlyAProvenName) {
  const AccessRule rule("psk:alice");
  EXPECT_TRUE(rule.matches({.identity = "psk:alice"}));
  EXPECT_FALSE(rule.matches({.identity = "cert:alice"}));
  EXPECT_FALSE(rule.matches({.identity = "psk:alice2"}));
  EXPECT_FALSE(rule.matches({.address = "psk:alice", .hostname = "psk:alice"}));
}

TEST(AccessRule, RefusesWhatItCannotRead) {
  for (const char* text : {"", "psk:", "host.example", "192.0.2.0/33", "192.0.2.0/", "::/129",
                           "192.0.2/24", "192.0.2.0/-1"}) {
    EXPECT_THROW(AccessRule{text}, Error) << text;
  }
}

TEST(ExportSpec, ReadsEveryOption) {
  const ExportSpec expected{"vm",
                            "/srv/a,b=c.img",
                            true,
                            true,
                            true,
                            "x=1",
                            {{AccessRule("::1"), AccessRule("psk:k")}, {}},
                            4096};
  EXPECT_EQ(ExportSpec::parse(
                "vm=/srv/a,,b=c.img,ro,shared,direct,id=x=1,allow=::1,allow=psk:k,sector-size=4K"),
            expected);
}

TEST(ExportSpec, TellsAnAddressFromAPath) {
  EXPECT_TRUE(is_address(ExportSpec::parse("vm=nbd+unix:///?socket=/run/s").target));
  EXPECT_FALSE(is_address(ExportSpec::parse("vm=./nbd://file").target));
}

TEST(ExportSpec, RefusesWhatItCannotRead) {
  for (const char* text : {"vm", "=file", "vm=", "vm=file,", "vm=file,id=", "vm=file,allow=",
                           "vm=tcp://host", "vm=nbd://host,direct", "vm=file,sector-size=256",
                           "vm=file,sector-size=8K", "vm=file,sector-size=1000"}) {
    EXPECT_THROW(ExportSpec::parse(text), Error) << text;
  }
}

}  // namespace
}  // namespace farblk
