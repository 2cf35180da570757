#include "storage/local/write_lane.h"

#include "core/loop/handover.h"

namespace farblk {

struct WriteLane::Writer final : Helpers::Job, std::enable_shared_from_this<Writer> {
  // Answers go back together, which spares the loop wake-ups, but not so late that it runs dry.
  static constexpr std::uint64_t kBytesPerReturn = 64 << 10;

  Writer(EventLoop& loop, BlockingFile target)
      : file(target), returns(loop, [](FileJob& job) { job.finish(); }) {}

  // Returns whether run() has to be started.
  bool add(List<FileJob>& batch) {
    const std::lock_guard lock(mutex);
    queue.splice(batch);
    return !std::exchange(while_running, shared_from_this());
  }

  void run() override {
    for (List<FileJob> batch;;) {
      std::shared_ptr<Writer> last_reference;  // Outlives the lock.
      {
        const std::lock_guard lock(mutex);
        batch.splice(queue);
        if (batch.empty()) last_reference = std::move(while_running);
      }
      if (last_reference) return;
      write(batch);
    }
  }

  void write(List<FileJob>& batch) {
    List<FileJob> written;
    std::uint64_t bytes = 0;
    while (FileJob* job = batch.pop_front()) {
      job->error = file.advance(*job->io, job->progress);
      bytes += job->io->length;
      written.push_back(*job);
      if (bytes < kBytesPerReturn && !batch.empty()) continue;
      returns.send(written);
      bytes = 0;
    }
  }

  BlockingFile file;
  Handover<FileJob> returns;
  std::mutex mutex;
  List<FileJob> queue;
  std::shared_ptr<Writer> while_running;
};

WriteLane::WriteLane(EventLoop& loop, BlockingFile file)
    : writer_(std::make_shared<Writer>(loop, file)), send_batch_(loop, [this] {
        if (writer_->add(batch_)) helper_.submit(*writer_);
      }) {}

void WriteLane::submit(FileJob& job) {
  batch_.push_back(job);
  send_batch_.schedule();
}

}  // namespace farblk
