#include "daemon/targets/nbd/nbd_catalog.h"

#include "nbd/sole_writer.h"

namespace farblk {

std::vector<std::string> NbdCatalog::list(const Peer& peer) {
  std::vector<std::string> names;
  for (const auto& offer : exports_.list(peer)) names.push_back(offer->name);
  return names;
}

void NbdCatalog::find(const std::string& name, const Peer& peer, Found found) {
  // An error is in the log already, and NBD has no way to say "try again later".
  const auto answer = [this, peer, found = std::move(found)](
                          const std::shared_ptr<const Export>& exported, const Error*) {
    found(exported ? std::optional(offer_for(exported, peer)) : std::nullopt);
  };
  const std::string wanted = name.empty() ? exports_.only_name_for(peer) : name;
  wanted.empty() ? answer(nullptr, nullptr) : exports_.find(wanted, peer, "", answer);
}

std::shared_ptr<DirectWriter> NbdCatalog::writer_for(const Export& offer, const Peer& peer) {
  std::erase_if(writers_, [](const auto& entry) { return entry.second.expired(); });
  auto& known = writers_[{offer.volume.get(), offer.shared ? "" : nbd::writer_name(peer)}];
  auto writer = known.lock();
  if (!writer) known = writer = std::make_shared<DirectWriter>(offer.volume, offer.shared);
  return writer;
}

Offer NbdCatalog::offer_for(const std::shared_ptr<const Export>& exported, const Peer& peer) {
  Offer offer{.name = exported->name,
              .geometry = exported->volume->geometry(),
              .gate = &exported->volume->gate()};
  offer.geometry.read_only = exported->read_only;
  const auto writer = exported->read_only ? nullptr : writer_for(*exported, peer);
  offer.open = [exported, writer, peer](EventLoop& loop) -> std::shared_ptr<GatedDisk> {
    if (writer) return writer->open(loop, exported, peer);
    // The deleter keeps the volume alive for as long as its view.
    return {exported->open(loop).release(), [exported](GatedDisk* disk) { delete disk; }};
  };
  offer.is_allowed = [this, exported, peer] { return exports_.allows(*exported, peer); };
  return offer;
}

}  // namespace farblk
