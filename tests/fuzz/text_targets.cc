// What people and files hand us.
#include "client/kernel_syntax.h"
#include "client/remote/evidence.h"
#include "core/check.h"
#include "core/loop/system_loop.h"
#include "core/net/tls_credentials.h"
#include "core/net/uri.h"
#include "core/system.h"
#include "core/text.h"
#include "daemon/exports/command_tree.h"
#include "daemon/exports/snapshot_label.h"
#include "daemon/volume/claims.h"
#include "daemon/volume/sync_queue.h"
#include "storage/contents.h"
#include "storage/rbd/address.h"
#include "sysfs-like-config/control_protocol.h"
#include "tests/fuzz/targets.h"
#include "transport/rdma/fabric_options.h"

#include <fmt/format.h>

namespace farblk::fuzz {
namespace {

// Error is the one exception that a parser may throw.
template <class Parse>
int accepts(Parse parse) {
  try {
    parse();
    return 1;
  } catch (const Error&) {
    return 0;
  }
}

void check_survives_storing(const ExportSpec& spec) {
  const std::string text = ExportStore::to_record({.spec = spec}).serialize();
  ExportSpec again;
  accepts([&] { again = ExportStore::from_record(spec.name, StateRecord::parse(text, "f")).spec; });
  FARBLK_CHECK(again == spec);
}

bool run_control_socket(ConstBytes input) {
  std::optional<ControlRequest> request;
  accepts([&] { request = parse_control_request(text_of(input)); });
  if (request) {
    const auto again = parse_control_request(encode_control_request(*request));
    FARBLK_CHECK(again && again->path == request->path && again->text == request->text);
  }
  return parse_control_reply(text_of(input)) || request;
}

bool run_config(ConstBytes input) {
  const std::string_view text = text_of(input);
  const std::string plain = printable(text);
  FARBLK_CHECK(printable(plain) == plain && plain.find('\x1b') == std::string::npos);
  int accepted = parse_size(text) || parse_seconds(text) ? 1 : 0;
  accepted += accepts([&] { check_survives_storing(ExportSpec::parse(text)); });
  accepted += accepts([&] {
    const ExportSpec spec = parse_add_request(std::string(text)).spec;
    spec.check();
    check_survives_storing(spec);
  });
  accepted += accepts([&] { FARBLK_CHECK(parse_growth(text).size.value_or(0) <= INT64_MAX); });
  accepted += accepts([&] { ExportSpec::parse_search_path(text); });
  accepted += accepts([&] { parse_map_device(text, {}); });
  accepted += accepts([&] { parse_preshared_keys(text, "file"); });
  accepted += accepts([&] {
    for (const IniSection& section : parse_ini(text, "file")) {
      if (!section.kind.empty()) ExportSpec::from_section(section);
    }
  });
  return accepted > 0;
}

bool run_uri(ConstBytes input) {
  std::string printed;
  if (accepts([&] { printed = Uri::parse(text_of(input)).to_string(); }) == 0) return false;
  FARBLK_CHECK(Uri::parse(printed).to_string() == printed);
  return true;
}

bool run_fabric_options(ConstBytes input) {
  verbs_exchange::Offer offer{.address = {.mtu = 1, .queue_pairs = {2, 3}}};
  const auto parse = [&] {
    offer.traffic = rdma::FabricOptions::of(Uri::parse(text_of(input))).applied_to({});
  };
  if (accepts(parse) == 0) return false;
  FARBLK_CHECK(verbs_exchange::parse_offer(frame_of(offer)).has_value());
  return true;
}

bool run_rbd_address(ConstBytes input) {
  rbd::Address address;
  if (accepts([&] { address = rbd::Address::parse(std::string(text_of(input))); }) == 0)
    return false;
  FARBLK_CHECK(rbd::Address::parse(address.to_string()) == address);
  return true;
}

// A guest writes these bytes.
bool run_disk_contents(ConstBytes input) {
  const Peek peek = [disk = text_of(input)](std::uint64_t offset, std::size_t length) {
    FARBLK_CHECK(offset % 4096 == 0);
    return std::string(disk.substr(std::min<std::uint64_t>(offset, disk.size()), length));
  };
  const std::uint32_t sector = std::max(sectors_of_gpt(peek), sectors_of_mbr(peek));
  FARBLK_CHECK(sector % 512 == 0 && sector <= 4096);
  return find_container(peek, input.size()) || sector != 0;
}

// The input lacks the checksum line, which would keep the fuzzer away from the fields.
bool run_state_files(ConstBytes input) {
  static SystemLoop loop;
  accepts([&] { StateRecord::parse(text_of(input), "file"); });
  const std::string text = fmt::format("{}crc32c {:08x}\n", text_of(input), crc32c(input));
  const auto record = [&] { return StateRecord::parse(text, "file"); };
  const auto unused = std::make_shared<StateDirectory>("");
  int accepted = accepts([&] { Evidence::for_new_run(record(), {}); });
  accepted += accepts([&] { ExportStore::from_record("a@b", record()); });
  accepted += SnapshotLabel::parse(text) ? 1 : 0;
  accepted += accepts([&] { SyncQueue(loop, unused, "d").load_error(record()); });
  accepted += accepts([&] {
    VolumeRecord of_volume(loop, unused, "d", true);
    const Claims claims(loop, of_volume, "boot", {}, record());
    StateRecord again;
    again.set("disk", "d");
    ClaimBook book(loop, {}, ClaimAccounts::from(record(), loop.now()));
    ClaimAccounts::lists_others_as_attached(record(), {});
    if (!book.objection({})) book.grant({}, false);
    VolumeNotes::from(record()).store_in(again);
    book.accounts().store_in(again, loop.now());
  });
  return accepted > 0;
}

}  // namespace

std::vector<Target> text_targets() {
  const std::string id(32, 'a');
  std::string mbr(512, '\0');
  mbr.replace(510, 2, "\x55\xaa").at(454) = 8;  // The first partition's start.
  const std::string stored_snapshot =
      "farblk-state 1\nexport-format 1\ninode file:1:2.3\nname a@b\noption.0 ro\noptions 1\n"
      "snapshot.export a\nsnapshot.export-target /a\nsnapshot.pause-us 9\n"
      "snapshot.taken-at 7\ntarget /a@b\n";
  return {
      {"control_socket",
       run_control_socket,
       {encode_control_request({.path = "a/b", .depth = 2}),
        encode_control_request({.is_write = true, .path = "a", .text = "1\n"}),
        encode_control_reply({.message = "m", .entries = {{.path = "a", .text = "1"}}})}},
      {"config",
       run_config,
       {"\xef\xbb\xbflisten = tcp://[::1] ; why\r\n[export.vm1]\r\npath = \"/a b\"\r\n",
        "[export.a]\npath=/a\nRead_Only = yes\nallow = 192.0.2.0/24",
        "vm=/dev/x,ro,shared,direct,id=7,sector-size=4K,allow=2001:db8::/32,allow-ro=psk:me",
        "vm\n/srv/vm.img\n--size=1G\n--from=a@b\nno-trim,iops=10\nbps=1M\nburst=2\nid=a,,b",
        "/srv/%SESSNAME%,ro", "me:00112233445566778899aabbccddeeff\n",
        "NVMe0R01 h s NVMeTLSkey-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:\n",
        "128 KiB", "0.5s", "+1.5Ti",
        "dest_port=7 sessname=s path=ip:192.0.2.1@ip:192.0.2.2 device_path=/d access_mode=ro"}},
      {"uri",
       run_uri,
       {"tls://key@[::1]:7?standby", "nbd+unix:///a%20b?socket=/s", "gid:fe80::1,gid:fe80::2",
        "verbs://h?dev=x&gid=1"}},
      {"fabric_options",
       run_fabric_options,
       {"verbs://h?tos=106&sl=3&pkey=0x8001&mtu=1024&ack-timeout=14",
        "rdma://h?ack-timeout=250ms"}},
      {"rbd_address",
       run_rbd_address,
       {"rbd://pool/vm", "rbd://p/space/a%20b@snap?conf=/etc/c.conf&user=client.me"}},
      {"disk_contents",
       run_disk_contents,
       {"QFI\xfb", std::string(512, ' ') + "EFI PART", mbr + std::string(4096, 'x')}},
      // Format 1 of each file, which every later release must still read.
      {"state_files",
       run_state_files,
       {"farblk-state 1\ndisk d\nerrno 5\n", stored_snapshot,
        "farblk-state 1\nblock-size 512\ncache-epoch " + id +
            "\nclean 0\ndisk d\ngeneration 1\nopened 1\nowner " + id +
            "\nrun 2\nsize 4096\nwritable 1\n",
        "farblk-state 1\ncache boot\ncache-epoch " + id +
            "\nclean 0\ndisk d\ngeneration 1\nwriter.0.address ::1\nwriter.0.generation "
            "1\nwriter.0.held 1\n"
            "writer.0.hostname h%0a\nwriter.0.owner " +
            id + "\nwriter.0.run 1\nwriter.0.session s\nwriters 1\n",
        "farblk-state 1\ncache boot\ncache-epoch " + id +
            "\nclean 0\ndisk d\ngeneration 1\nhost.0.address ::1\nhost.0.bar "
            "overtaken\nhost.0.name nqn.h\nhost.0.owner " +
            id + "\nhost.0.paths a\nhost.0.unflushed 0\nhost.0.written 1\nhosts 1\nwriters 0\n",
        "farblk-state 1\ncache boot\ncache-epoch " + id +
            "\nclean 1\ndisk d\ndismissed 3,5\ngeneration 1\nshared-generation ended\nwriters "
            "0\n",
        "farblk-state 1\ncache boot\ncache-epoch " + id +
            "\nclean 1\ndisk moved\ngeneration 1\nmoves 2\nrollbacks 1\nrolling-back-to s\n"
            "storage e\nstorage-former-place /a\nstorage-name.0 vm\nstorage-place /b\nvolume d\n"
            "writers 0\n"}},
  };
}

}  // namespace farblk::fuzz
