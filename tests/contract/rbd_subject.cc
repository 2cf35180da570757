// An RBD image, in the cluster that scripts/scratch-ceph has started.
#include <filesystem>
#include <future>

#include "core/check.h"
#include "daemon/exports/export.h"
#include "storage/rbd/connection.h"
#include "storage/rbd/rbd_storage.h"
#include "tests/contract/subjects.h"
#include "tests/e2e/process.h"

namespace farblk::contract {
namespace {

class RbdSubject final : public Subject, Backing {
 public:
  explicit RbdSubject(const Setting& setting)
      : loop_(setting.loop),
        folder_(setting.folder),
        name_(std::filesystem::path(folder_).filename()),
        uri_("rbd://rbd/" + name_) {
    // Only the test of a read-only disk opens one again. The suite expects holes of 1 MiB to show.
    if (!setting.read_only) {
      run_rbd({"create", "--object-size=1M",
               "--size=" + std::to_string(std::filesystem::file_size(setting.image) >> 20)});
    }
    const auto storage = find_rbd_image(uri_)->open({.read_only = setting.read_only});
    export_.volume =
        std::make_shared<Volume>(loop_, std::make_shared<StateDirectory>(folder_), storage,
                                 StoredVolume{storage->id()}, Duration(), 0, nullptr);
    std::optional<ClaimResult> claim;
    if (!setting.read_only) {
      export_.volume->acquire_claim({}, [&](const ClaimResult& result) { claim = result; });
      FARBLK_CHECK(loop_.run_until([&] { return claim.has_value(); }, kPatience));
      if (const auto& denial = claim->denial) throw std::runtime_error(denial->reason);
    }
    disk_ = export_.open(loop_, false);
  }

  Disk& disk() override { return *disk_; }
  Backing* own_backing() override { return this; }

  std::string stored(std::uint64_t offset, std::uint64_t length) override {
    struct Read : rbd::Transfer {
      std::promise<std::int64_t> result;
    };
    std::string text(length, '\0');
    Read read;
    read.range = {offset, length};
    read.data = {{text.data(), length}};
    read.ended = [](rbd::Transfer& ended, std::int64_t result) {
      static_cast<Read&>(ended).result.set_value(result);
    };
    const rbd::Connection onlooker(rbd::Address::parse(uri_), false);
    onlooker.image->submit(read);
    return read.result.get_future().get() < 0 ? "" : text;
  }

  std::uint64_t allocated_bytes() override {
    const rbd::Connection onlooker(rbd::Address::parse(uri_), false);
    std::uint64_t sum = 0;
    for (const rbd::Range& range : onlooker.image->used_ranges({0, onlooker.facts.size}))
      sum += range.length;
    return sum;
  }

  void cut_short(std::uint64_t size) override {
    run_rbd({"resize", "--allow-shrink", "--size=" + std::to_string(size >> 10) + "K"});
    FARBLK_CHECK(loop_.run_until([&] { return disk_->geometry().size == size; }, kPatience));
  }

 private:
  static constexpr std::chrono::seconds kPatience{60};

  void run_rbd(e2e::Words words) const {
    words.insert(words.begin(), "rbd");
    words.push_back(name_);
    e2e::Process process(words, folder_ + "/rbd");
    if (process.wait() != 0) throw std::runtime_error(process.transcript());
  }

  SystemLoop& loop_;
  std::string folder_, name_, uri_;
  Export export_;
  std::unique_ptr<Disk> disk_;
};

}  // namespace

std::unique_ptr<Subject> make_rbd(const Setting& setting) {
  return std::make_unique<RbdSubject>(setting);
}

}  // namespace farblk::contract
