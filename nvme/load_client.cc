#include "nvme/load_client.h"

#include "core/log.h"
#include "core/system.h"
#include "core/text.h"
#include "nvme/blocking_queue.h"
#include "nvme/load_queue.h"
#include "nvme/subsystem_name.h"

namespace farblk::nvme {
namespace {

constexpr std::uint32_t kEnabled = 0x460001, kShuttingDown = kEnabled | 0x4000;

// With an id of its own, it is never taken for the kernel's host on this machine.
nvmf_connect_data names_for(std::string_view subsystem) {
  const std::string own(trim(read_file("/etc/nvme/hostnqn").value_or("")));
  nvmf_connect_data names{.cntlid = kAnyController};
  std::memcpy(names.hostid, random_uuid().data(), sizeof names.hostid);
  subsystem.copy(names.subsysnqn, NVMF_NQN_SIZE);
  (own.empty() ? "nqn.2027-01.farblk:bench" : own).copy(names.hostnqn, NVMF_NQN_SIZE);
  return names;
}

template <class Layout>
Layout read_discovery_log(BlockingQueue& admin, std::uint32_t offset) {
  return admin.fetch<Layout>({.opcode = nvme_admin_get_log_page,
                              .dword10 = NVME_LOG_LID_DISCOVER | (sizeof(Layout) / 4 - 1) << 16,
                              .dword12 = offset});
}

std::string find_subsystem(const Uri& uri) {
  if (uri.path.starts_with("nqn.")) return uri.path;
  BlockingQueue admin(uri, names_for(kDiscoveryNqn), 0, kAdminQueueSize);
  admin.configure(kEnabled, 1);
  using Entry = nvmf_disc_log_entry;  // The log's header is as long.
  const auto count = read_discovery_log<std::array<std::uint64_t, 2>>(admin, 0)[1];
  for (std::uint16_t number = 1; number != 0 && number <= count; ++number) {
    const auto entry = read_discovery_log<Entry>(admin, number * sizeof(Entry));
    std::string nqn(entry.subnqn, strnlen(entry.subnqn, sizeof entry.subnqn));
    const auto name = SubsystemName::parse(nqn);
    if (name && SubsystemName{uri.path, name->identity, name->rollbacks}.nqn() == nqn) return nqn;
  }
  throw Error(ENOENT, "cannot open " + uri.to_string(),
              "the server lists no such export for this host",
              "name an export or an NQN after the last slash");
}

void shut_down(BlockingQueue& admin) try {
  admin.configure(kShuttingDown, NVME_CSTS_SHST_CMPLT << NVME_CSTS_SHST_SHIFT);
} catch (const Error& error) {
  log::warning("the controller was not shut down: {}", error.what());
}

}  // namespace

std::vector<std::unique_ptr<Disk>> connect_load_client(EventLoop& loop, const Uri& uri,
                                                       std::size_t queues,
                                                       std::uint32_t request_size) {
  const auto refuse = [&](std::string_view why) {
    return Error(EINVAL, "cannot put load on " + uri.to_string(), why);
  };
  if (uri.scheme != "nvme+tcp") throw refuse("only plain NVMe/TCP is supported");
  nvmf_connect_data names = names_for(find_subsystem(uri));
  const std::shared_ptr<BlockingQueue> admin(
      new BlockingQueue(uri, names, 0, kAdminQueueSize),
      [](BlockingQueue* done) { shut_down(*std::unique_ptr<BlockingQueue>(done)); });
  names.cntlid = admin->controller();
  admin->configure(kEnabled, 1);
  const auto size = static_cast<std::uint16_t>(
      std::min<std::uint64_t>((admin->property(NVME_REG_CAP) & 0xffff) + 1, kIoQueueSize));
  const auto controller = admin->fetch<nvme_id_ctrl>(
      {.opcode = nvme_admin_identify, .dword10 = NVME_IDENTIFY_CNS_CTRL});
  const auto disk =
      admin->fetch<nvme_id_ns>({.opcode = nvme_admin_identify, .namespace_id = kNamespaceId});
  const std::uint8_t block_bits = disk.lbaf[disk.flbas & 0xf].ds;
  if (size < 2 || block_bits < 9 || block_bits > 16 || controller.ioccsz < 4)
    throw refuse("its first namespace is not usable");
  const std::uint64_t longest = std::min(
      std::uint64_t{1} << (block_bits + 16),
      controller.mdts != 0 && controller.mdts < 32 ? kPageSize << controller.mdts : UINT64_MAX);
  if (request_size > longest) throw refuse("it takes requests of at most " + format_size(longest));
  const auto wanted = static_cast<std::uint32_t>(queues - 1) * 0x10001;
  const auto granted = admin->call(
      {.opcode = nvme_admin_set_features, .dword10 = NVME_FEAT_FID_NUM_QUEUES, .dword11 = wanted});
  if ((granted & 0xffff) + 1 < queues)
    throw refuse(fmt::format("it has at most {} queues", (granted & 0xffff) + 1));

  std::vector<std::unique_ptr<Disk>> disks;
  while (disks.size() < queues) {
    BlockingQueue queue(uri, names, disks.size() + 1, size);
    const LoadQueue::Terms terms{.geometry = {.size = disk.nsze << block_bits,
                                              .block_size = 1U << block_bits,
                                              .read_only = (disk.nsattr & 1) != 0},
                                 .capsule_data = (controller.ioccsz - 4) * 16,
                                 .longest_data_pdu = queue.longest_data_pdu(),
                                 .depth = static_cast<std::uint16_t>(size - 1),
                                 .controller = admin};
    disks.push_back(std::make_unique<LoadQueue>(SystemLoop::of(loop), queue.release(), terms));
  }
  return disks;
}

}  // namespace farblk::nvme
