// Moving values to and from bytes that a peer controls.
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "farblk/types.h"

namespace farblk {

// A struct of Boost.Endian fields: no padding, no alignment, a fixed byte order.
template <class T>
concept WireLayout = std::is_trivially_copyable_v<T> && alignof(T) == 1;

template <WireLayout T>
ConstBytes wire_bytes(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

// Copies the value out, so that the peer cannot change it after it was checked.
template <WireLayout T>
std::optional<T> wire_load(ConstBytes bytes) {
  if (bytes.size() < sizeof(T)) return std::nullopt;
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

// Builds a message of little-endian integers and of strings with a 16-bit length.
class Encoder {
 public:
  template <class T>
    requires std::is_unsigned_v<T> || std::is_enum_v<T>
  Encoder& operator()(T value) {
    for (std::size_t i = 0; i < sizeof value; ++i) {
      bytes_.push_back(static_cast<std::byte>(static_cast<std::uint64_t>(value) >> (8 * i)));
    }
    return *this;
  }
  Encoder& operator()(const Uuid& uuid) { return raw(uuid); }
  // Cuts `text` off at `limit` bytes.
  Encoder& operator()(std::string_view text, std::size_t limit) {
    text = text.substr(0, limit);
    return (*this)(static_cast<std::uint16_t>(text.size())).raw(bytes_of(text));
  }
  Encoder& raw(ConstBytes bytes) {
    for (const std::byte byte : bytes) bytes_.push_back(byte);
    return *this;
  }

  static bool has_more() { return true; }  // See Decoder.

  std::vector<std::byte> take() { return std::move(bytes_); }

 private:
  std::vector<std::byte> bytes_;
};

// Reads what Encoder wrote. Bytes left over are no error: later releases may add fields.
class Decoder {
 public:
  explicit Decoder(ConstBytes bytes) : rest_(bytes) {}

  template <class T>
    requires std::is_unsigned_v<T> || std::is_enum_v<T>
  Decoder& operator()(T& value) {
    std::uint64_t number = 0;
    unsigned shift = 0;
    for (const std::byte byte : take(sizeof value)) {
      number |= std::to_integer<std::uint64_t>(byte) << shift;
      shift += 8;
    }
    value = static_cast<T>(number);
    return *this;
  }
  Decoder& operator()(Uuid& uuid) {
    const ConstBytes bytes = take(uuid.size());
    if (ok_) std::memcpy(uuid.data(), bytes.data(), uuid.size());
    return *this;
  }
  Decoder& operator()(std::string& text, std::size_t limit) {
    std::uint16_t size = 0;
    (*this)(size);
    if (size > limit) ok_ = false;
    text = text_of(take(size));
    return *this;
  }

  // Whether every field so far was there and within its limit.
  bool ok() const { return ok_; }
  // For a field that an earlier release did not send.
  bool has_more() const { return !rest_.empty(); }
  ConstBytes rest() const { return rest_; }

 private:
  ConstBytes take(std::size_t count) {
    if (count > rest_.size()) ok_ = false;
    if (!ok_) return {};
    const ConstBytes bytes = rest_.first(count);
    rest_ = rest_.subspan(count);
    return bytes;
  }

  ConstBytes rest_;
  bool ok_ = true;
};

// A message lists its fields once, in `static void fields(auto& self, auto& codec)`.
template <class Message>
std::vector<std::byte> encode(const Message& message) {
  Encoder encoder;
  Message::fields(message, encoder);
  return encoder.take();
}

template <class Message>
std::optional<Message> decode(ConstBytes bytes) {
  Message message;
  Decoder decoder(bytes);
  Message::fields(message, decoder);
  return decoder.ok() ? std::optional(std::move(message)) : std::nullopt;
}

}  // namespace farblk
