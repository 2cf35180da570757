#pragma once

#include <map>

#include "block/offer.h"
#include "daemon/exports/export_table.h"
#include "daemon/volume/direct_writer.h"

namespace farblk {

// The exports as the daemon's own NBD listeners offer them.
class NbdCatalog final : public Catalog {
 public:
  explicit NbdCatalog(ExportTable& exports) : exports_(exports) {}

  std::vector<std::string> list(const Peer& peer) override;
  // The default export is the only one that the peer may see, snapshots aside.
  void find(const std::string& name, const Peer& peer, Found found) override;

 private:
  Offer offer_for(const std::shared_ptr<const Export>& exported, const Peer& peer);
  std::shared_ptr<DirectWriter> writer_for(const Export& offer, const Peer& peer);

  ExportTable& exports_;
  // By volume and nbd::writer_name(), which is left empty for those who share the disk.
  std::map<std::pair<const Volume*, std::string>, std::weak_ptr<DirectWriter>> writers_;
};

}  // namespace farblk
