#include "daemon/nbd_catalog.h"

namespace farblk {

std::vector<std::string> NbdCatalog::list(const Peer& peer) {
  std::vector<std::string> names;
  for (const auto& offer : exports_.list(peer)) names.push_back(offer->name);
  return names;
}

std::shared_ptr<const Export> NbdCatalog::look_up(const std::string& name, const Peer& peer) {
  try {
    if (!name.empty()) return exports_.find(name, peer, "");
  } catch (const Error&) {
    return nullptr;  // It is in the log, and NBD has no way to say "later".
  }
  const auto visible = exports_.list(peer);
  return visible.size() == 1 ? visible.front() : nullptr;
}

std::shared_ptr<DirectWriter> NbdCatalog::writer_for(const Export& offer) {
  std::erase_if(writers_, [](const auto& entry) { return entry.second.expired(); });
  auto& known = writers_[{offer.volume.get(), offer.shared}];
  auto writer = known.lock();
  if (!writer) known = writer = std::make_shared<DirectWriter>(offer.volume, offer.shared);
  return writer;
}

std::optional<nbd::Offer> NbdCatalog::find(const std::string& name, const Peer& peer) {
  const auto offer = look_up(name, peer);
  if (!offer) return std::nullopt;
  Geometry geometry = offer->volume->geometry();
  geometry.read_only = offer->read_only;
  const auto writer = offer->read_only ? nullptr : writer_for(*offer);
  return nbd::Offer{.name = offer->name,
                    .geometry = geometry,
                    .storage = offer->volume.get(),
                    .open = [offer, writer, peer](EventLoop& loop) -> std::shared_ptr<Disk> {
                      if (writer) return writer->open(loop, offer, peer);
                      // The deleter keeps the volume alive for as long as its view.
                      return {offer->open(loop).release(), [offer](Disk* disk) { delete disk; }};
                    },
                    .is_allowed = [this, offer, peer] { return exports_.allows(*offer, peer); }};
}

}  // namespace farblk
