#include "ublk/queue.h"

#include <sys/mman.h>

#include "block/sectors.h"

namespace farblk::ublk {

namespace {

std::optional<IoKind> kind_of(const Descriptor& descriptor) {
  switch (static_cast<Verb>(descriptor.verb_and_flags & 0xff)) {
    case Verb::read:
      return IoKind::read;
    case Verb::write:
      return IoKind::write;
    case Verb::flush:
      return IoKind::flush;
    case Verb::discard:
      return IoKind::trim;
    case Verb::zero:
      return IoKind::zero;
  }
  return std::nullopt;
}

}  // namespace

Queue::Tag::Tag(Queue& owner, std::uint16_t index)
    : queue(owner),
      number(index),
      command(std::make_unique<Operation>(
          owner.loop_.ring(), [this](int result) { queue.on_command_ended(*this, result); })) {
  done = [](Io& io) { static_cast<Tag&>(io).queue.on_done(static_cast<Tag&>(io)); };
}

Queue::Queue(SystemLoop& loop, Fd channel, std::uint16_t number, std::uint16_t depth,
             std::shared_ptr<GatedDisk> view, Events events)
    : loop_(loop),
      channel_(std::move(channel)),
      number_(number),
      events_(std::move(events)),
      view_(std::move(view)),
      buffers_(loop, view_->arena(), [this](Io& io) { on_buffer(static_cast<Tag&>(io)); }),
      after_fetching_(loop, [this] { map_descriptors(); }) {
  for (std::uint16_t tag = 0; tag < depth; ++tag) tags_.emplace_back(*this, tag);
}

void Queue::fetch() {
  for (Tag& tag : tags_) send(tag, kFetch, 0);
  loop_.ring().submit_now();
  after_fetching_.schedule_next_turn();
}

Queue::~Queue() {
  close_channel();
  for (Tag& tag : tags_) loop_.ring().abandon(std::move(tag.command));
}

// Only after the fetches. If we died having mapped but not fetched, the driver would neither let a
// successor map the descriptors nor let it begin the recovery anew.
void Queue::map_descriptors() {
  if (is_lost_ || !descriptors_.empty()) return;
  void* memory =
      mmap(nullptr, tags_.size() * sizeof(Descriptor), PROT_READ, MAP_SHARED | MAP_POPULATE,
           channel_.get(), descriptor_position(number_, getpagesize()));
  if (memory == MAP_FAILED) return lose(Error(errno, "cannot map the queue of a ublk device"));
  descriptors_ = {static_cast<Descriptor*>(memory), tags_.size()};
  events_.fetching();
}

void Queue::send(Tag& tag, std::uint32_t code, std::int32_t result) {
  tag.command->start([&](io_uring_sqe* entry) {
    prepare_command(entry, channel_.get(), code,
                    IoCommand{.queue = number_, .tag = tag.number, .result = result});
  });
}

void Queue::on_command_ended(Tag& tag, int result) {
  if (is_lost_) return;
  if (result < 0) {
    return lose(Error(-result, "cannot serve the device",
                      result == -ENODEV ? "another program has removed it" : "",
                      "unmap it and map it again"));
  }
  // A newer driver sends requests as soon as it has the last fetch.
  if (descriptors_.empty()) map_descriptors();
  if (is_lost_) return;
  tag.has_request = true;
  if (mode_ == Mode::serving) serve(tag);
  if (mode_ == Mode::failing) answer(tag, EIO);
}

void Queue::serve(Tag& tag) {
  const Descriptor& descriptor = descriptors_[tag.number];
  const auto kind = kind_of(descriptor);
  if (!kind) return answer(tag, EOPNOTSUPP);
  const bool has_range = kind != IoKind::flush;
  tag.kind = *kind;
  tag.fua = modifies(*kind) && (descriptor.verb_and_flags & kFua) != 0;
  tag.no_hole = (descriptor.verb_and_flags & kKeepAllocated) != 0;
  tag.offset = has_range ? descriptor.first_sector * kSectorUnit : 0;
  tag.length = has_range ? std::uint64_t{descriptor.sectors} * kSectorUnit : 0;
  if (const int error = validate(tag, view_->geometry()); error != 0) return answer(tag, error);
  moves_data(tag.kind) ? buffers_.request(tag) : view_->submit(tag);
}

void Queue::on_buffer(Tag& tag) {
  if (tag.kind == IoKind::write &&
      pread(channel_.get(), tag.data, tag.length, data_position(number_, tag.number)) !=
          static_cast<ssize_t>(tag.length)) {
    return tag.finish(EIO);
  }
  view_->submit(tag);
}

void Queue::on_done(Tag& tag) {
  // Otherwise the request has been failed already, and the tag may have another one.
  const bool is_awaited = mode_ != Mode::failing && !is_lost_;
  if (is_awaited && tag.error == 0 && tag.kind == IoKind::read &&
      pwrite(channel_.get(), tag.data, tag.length, data_position(number_, tag.number)) !=
          static_cast<ssize_t>(tag.length)) {
    tag.error = EIO;
  }
  buffers_.release(tag);
  if (is_awaited && (tag.error == 0 || mode_ == Mode::serving)) answer(tag, tag.error);
}

void Queue::answer(Tag& tag, int error) {
  tag.has_request = false;
  if (error == 0)
    return send(tag, kAnswerAndFetch,
                moves_data(tag.kind) ? static_cast<std::int32_t>(tag.length) : 0);
  // Some of the other values would tell the block layer to try again.
  send(tag, kAnswerAndFetch, error == ENOSPC || error == EOPNOTSUPP ? -error : -EIO);
}

void Queue::hold() {
  if (mode_ == Mode::serving) mode_ = Mode::holding;
  while (buffers_.withdraw() != nullptr) {
  }
}

void Queue::fail_everything() {
  hold();
  mode_ = Mode::failing;
  for (Tag& tag : tags_) {
    if (tag.has_request && !is_lost_) answer(tag, EIO);
  }
}

void Queue::close(std::function<void()> closed) {
  hold();
  view_->close(std::move(closed));
}

void Queue::close_channel() {
  is_lost_ = true;
  hold();
  if (!descriptors_.empty()) munmap(descriptors_.data(), descriptors_.size_bytes());
  descriptors_ = {};
  loop_.ring().submit_now();  // A command that has not been submitted names the file by its number.
  channel_.reset();
}

void Queue::lose(const Error& error) {
  close_channel();
  events_.lost(error);
}

}  // namespace farblk::ublk
