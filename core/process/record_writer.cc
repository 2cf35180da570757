#include "core/process/record_writer.h"

namespace farblk {

RecordWriter::RecordWriter(EventLoop& loop, std::shared_ptr<StateFiles> files, std::string name)
    : files_(std::move(files)), name_(std::move(name)), offloader_(loop, files_->helpers()) {}

bool RecordWriter::holds(const StateRecord& record) const {
  return is_idle() && record.serialize() == stored_text_;
}

void RecordWriter::request(std::optional<StateRecord> record, Done done) {
  next_ = std::move(record);
  awaiting_next_.push_back(std::move(done));
  if (is_idle()) start_next();
}

void RecordWriter::start_next() {
  stored_text_.clear();  // Even a write that fails may take effect.
  offloader_.offload(
      [files = files_, name = name_, record = next_] {
        record ? files->save(name, *record) : files->remove(name);
      },
      [this, text = next_ ? next_->serialize() : "",
       waiters = std::exchange(awaiting_next_, {})](const Error* error) {
        if (error == nullptr) stored_text_ = text;
        if (!awaiting_next_.empty()) start_next();
        for (const Done& done : waiters) done(error);
      });
}

}  // namespace farblk
