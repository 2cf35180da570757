#include "nvme/pages.h"

#include <algorithm>

#include "core/system.h"
#include "core/text.h"
#include "farblk/error.h"
#include "nvme/error_log.h"
#include "nvme/events.h"

namespace farblk::nvme {
namespace {

constexpr std::uint32_t kPathGroup = 1;

template <class Layout>
void append(Page& page, const Layout& layout) {
  const ConstBytes bytes = std::as_bytes(std::span(&layout, 1));
  page.insert(page.end(), bytes.begin(), bytes.end());
}

template <class Layout>
Page page_of(const Layout& layout) {
  Page page;
  append(page, layout);
  return page;
}

// Cuts it short if need be.
void put_text(std::span<char> field, std::string_view text, char padding) {
  std::ranges::fill(field, padding);
  std::ranges::copy(text.substr(0, field.size()), field.begin());
}

// Into a field of 128 bits.
void put_count(std::span<__u8, 16> field, std::uint64_t count) {
  std::memcpy(field.data(), &count, sizeof count);
}

constexpr std::uint8_t in_page_doublings(std::uint32_t bytes) {
  return std::countr_zero(bytes / kPageSize);
}

void describe_io(nvme_id_ctrl& page, const Namespace::Description& disk) {
  constexpr std::uint32_t kLongestShutdown = 60'000'000;  // It flushes. Linux waits no longer.
  constexpr std::uint8_t kFlushesAllNamespaces = 6;
  put_text(page.sn, to_hex(disk.uuid), ' ');
  put_text(page.mn, "farblk " + percent_encode(disk.export_name, "-_.@", HexCase::upper), ' ');
  page.cntrltype = NVME_CTRL_CNTRLTYPE_IO;
  page.cmic =
      NVME_CTRL_CMIC_MULTI_PORT | NVME_CTRL_CMIC_MULTI_CTRL | NVME_CTRL_CMIC_MULTI_ANA_REPORTING;
  page.rtd3e = kLongestShutdown;
  page.oaes =
      Events::bit_of(Events::Kind::namespace_changed) | Events::bit_of(Events::Kind::path_changed);
  page.frmw = 3;  // One slot, which is read-only.
  page.lpa |= NVME_CTRL_LPA_SMART_PER_NS | NVME_CTRL_LPA_CMD_EFFECTS;
  page.anatt = 10;
  page.anacap = NVME_CTRL_ANACAP_OPT | NVME_CTRL_ANACAP_NON_OPT | NVME_CTRL_ANACAP_GRPID_NO_CHG;
  page.anagrpmax = page.nanagrpid = kPathGroup;
  page.nn = page.mnan = kNamespaceId;
  page.oncs = NVME_CTRL_ONCS_DSM | NVME_CTRL_ONCS_WRITE_ZEROES;
  // Whatever its storage is now, the disk may move to one with a cache.
  page.vwc = NVME_CTRL_VWC_PRESENT | kFlushesAllNamespaces;
}

}  // namespace

Page describe_controller(std::uint16_t id, const std::string& nqn,
                         const Namespace::Description* disk) {
  constexpr std::uint32_t kCapsuleUnit = 16;
  nvme_id_ctrl page{};
  put_text(page.sn, "", ' ');
  put_text(page.mn, "farblk", ' ');
  put_text(page.fr, version(), ' ');
  put_text(page.subnqn, nqn, '\0');
  page.cntlid = id;
  page.ver = kVersion;
  page.mdts = in_page_doublings(kLongestTransfer);
  page.ctratt = NVME_CTRL_CTRATT_128_ID;
  page.cntrltype = NVME_CTRL_CNTRLTYPE_DISCOVERY;
  page.oaes = Events::bit_of(Events::Kind::subsystems_changed);
  page.lpa = NVME_CTRL_LPA_EXTENDED;
  page.elpe = ErrorLog::kEntries - 1;
  page.kas = 10;     // In tenths of a second.
  page.sqes = 0x66;  // The least and the most, as powers of two.
  page.cqes = 0x44;
  page.maxcmd = kIoQueueSize;
  page.sgls = 1 | NVME_CTRL_SGLS_OFFSET | NVME_CTRL_SGLS_TPORT;
  page.ioccsz = (sizeof(Submission) + kIoCapsuleData) / kCapsuleUnit;
  page.iorcsz = 1;
  page.msdbd = 1;
  if (disk != nullptr) describe_io(page, *disk);
  return page_of(page);
}

// It does not say that trimmed blocks read as zeroes, since a trim may do nothing.
Page describe_namespace(const Namespace::Description& disk, const Geometry& geometry) {
  nvme_id_ns page{};
  page.nsze = page.ncap = page.nuse = geometry.size / geometry.block_size;
  page.nmic = NVME_NS_NMIC_SHARED;
  page.anagrpid = kPathGroup;
  page.nsattr = disk.read_only ? NVME_NS_NSATTR_WRITE_PROTECTED : 0;
  std::memcpy(page.nguid, disk.uuid.data(), sizeof page.nguid);
  page.lbaf[0].ds = std::countr_zero(geometry.block_size);
  return page_of(page);
}

Page namespace_identifiers(const Namespace::Description& disk) {
  Page page;
  for (const std::uint8_t type : {NVME_NIDT_NGUID, NVME_NIDT_UUID}) {
    append(page, std::array<std::uint8_t, 4>{type, sizeof(Uuid)});
    append(page, disk.uuid);
  }
  return page;
}

// Small enough to end within a host's time limit, even where zeroes have to be written.
Page command_limits(const Geometry& geometry) {
  constexpr std::uint32_t kLongestZeroing = 32 << 20, kLongestTrim = 1 << 30;
  return page_of(nvme_id_ctrl_nvm{.wzsl = in_page_doublings(kLongestZeroing),
                                  .dmrl = 16,
                                  .dmrsl = kLongestTrim / geometry.block_size,
                                  .dmsl = kLongestTrim / geometry.block_size});
}

Page namespace_list(bool has_ours) { return has_ours ? page_of(kNamespaceId) : Page(); }

Page health_log(const Health& health, std::uint64_t logged_errors) {
  constexpr std::uint64_t kDataUnit = 512'000;
  const auto& reads = health.stats.of(IoKind::read);
  const auto& writes = health.stats.of(IoKind::write);
  nvme_smart_log page{};
  page.critical_warning = (health.is_short_of_room ? NVME_SMART_CRIT_SPARE : 0) |
                          (health.has_problem ? NVME_SMART_CRIT_DEGRADED : 0);
  page.avail_spare = health.is_short_of_room ? 0 : 100;
  page.spare_thresh = 10;
  put_count(page.data_units_read, round_up(reads.bytes, kDataUnit) / kDataUnit);
  put_count(page.data_units_written, round_up(writes.bytes, kDataUnit) / kDataUnit);
  put_count(page.host_reads, request_count(reads));
  put_count(page.host_writes, request_count(writes));
  std::uint64_t failures = 0;
  for (const auto& kind : health.stats.kinds) failures += kind.errors;
  put_count(page.media_errors, failures);
  put_count(page.num_err_log_entries, logged_errors);
  return page_of(page);
}

Page firmware_log() {
  nvme_firmware_slot page{.afi = 1};
  put_text(page.frs[0], version(), ' ');
  return page_of(page);
}

Page effects_log() {
  nvme_cmd_effects_log page{};
  for (const auto opcode :
       {nvme_admin_get_log_page, nvme_admin_identify, nvme_admin_abort_cmd, nvme_admin_set_features,
        nvme_admin_get_features, nvme_admin_async_event, nvme_admin_keep_alive}) {
    page.acs[opcode] = NVME_CMD_EFFECTS_CSUPP;
  }
  for (const auto opcode : {nvme_cmd_flush, nvme_cmd_read})
    page.iocs[opcode] = NVME_CMD_EFFECTS_CSUPP;
  for (const auto opcode : {nvme_cmd_write, nvme_cmd_write_zeroes, nvme_cmd_dsm})
    page.iocs[opcode] = NVME_CMD_EFFECTS_CSUPP | NVME_CMD_EFFECTS_LBCC;
  return page_of(page);
}

Page path_log(bool is_preferred, std::uint64_t changes, bool lists_namespaces) {
  const std::uint8_t state = is_preferred ? NVME_ANA_STATE_OPTIMIZED : NVME_ANA_STATE_NONOPTIMIZED;
  Page page = page_of(nvme_ana_log{.chgcnt = changes, .ngrps = 1});
  append(page, nvme_ana_group_desc{.grpid = kPathGroup,
                                   .nnsids = lists_namespaces ? 1U : 0U,
                                   .chgcnt = changes,
                                   .state = state});
  if (lists_namespaces) append(page, kNamespaceId);
  return page;
}

Page discovery_log(std::span<const std::string> nqns, const SocketAddress& listener, bool has_tls) {
  const std::string host = listener.host();
  Page entries;
  for (const std::string& nqn : nqns) {
    nvmf_disc_log_entry entry{};
    entry.trtype = NVMF_TRTYPE_TCP;
    entry.adrfam =
        host.find(':') == std::string::npos ? NVMF_ADDR_FAMILY_IP4 : NVMF_ADDR_FAMILY_IP6;
    entry.subtype = NVME_NQN_NVME;
    entry.treq =
        NVMF_TREQ_DISABLE_SQFLOW | (has_tls ? NVMF_TREQ_REQUIRED : NVMF_TREQ_NOT_SPECIFIED);
    entry.portid = listener.port();
    entry.cntlid = kAnyController;
    entry.asqsz = kAdminQueueSize;
    put_text(entry.trsvcid, std::to_string(listener.port()), ' ');
    put_text(entry.subnqn, nqn, '\0');
    // The name of our own interface means nothing to the host.
    put_text(entry.traddr, host.substr(0, host.find('%')), ' ');
    entry.tsas.tcp.sectype = has_tls ? NVMF_TCP_SECTYPE_TLS13 : NVMF_TCP_SECTYPE_NONE;
    append(entries, entry);
  }
  // A host reads the log in pieces, and only needs the generation to change when the log does.
  Page page = page_of(nvmf_discovery_log{.genctr = crc32c(entries), .numrec = nqns.size()});
  page.insert(page.end(), entries.begin(), entries.end());
  return page;
}

}  // namespace farblk::nvme
