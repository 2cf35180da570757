#include "core/text.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <cctype>
#include <charconv>
#include <cmath>
#include <limits>
#include <locale>
#include <system_error>
#include <utility>

namespace farblk {
namespace {

// Terminals obey control characters, and the others break or reorder the line.
bool is_harmless(utf8proc_int32_t code) {
  const utf8proc_category_t category = utf8proc_category(code);
  return category != UTF8PROC_CATEGORY_CC && category != UTF8PROC_CATEGORY_ZL &&
         category != UTF8PROC_CATEGORY_ZP && (code < 0x202a || code > 0x202e) &&
         (code < 0x2066 || code > 0x2069);
}

}  // namespace

std::string printable(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const auto length = utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                         std::ssize(text), &code);
    const bool is_plain = length > 0 && is_harmless(code);
    plain += is_plain ? std::string(text.substr(0, length))
                      : fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(is_plain ? length : 1);
  }
  return plain;
}

std::string to_lower(std::string_view text) {
  return boost::algorithm::to_lower_copy(std::string(text), std::locale::classic());
}

std::string percent_encode(std::string_view text, std::string_view also_plain, HexCase digits) {
  std::string encoded;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (std::isalnum(c, std::locale::classic()) || also_plain.find(c) != std::string_view::npos) {
      encoded += c;
    } else {
      encoded +=
          digits == HexCase::upper ? fmt::format("%{:02X}", byte) : fmt::format("%{:02x}", byte);
    }
  }
  return encoded;
}

std::optional<std::string> percent_decode(std::string_view text) {
  std::string plain;
  for (std::size_t at = text.find('%'); at != std::string_view::npos; at = text.find('%')) {
    const auto byte = from_hex(text.substr(at + 1, 2));
    if (!byte || byte->size() != 1) return std::nullopt;
    plain.append(text.substr(0, at)).append(text_of(*byte));
    text.remove_prefix(at + 3);
  }
  return plain.append(text);
}

std::string errno_text(int code) { return std::generic_category().message(code); }

// Text that is copied from a web page or a document has the no-break spaces.
std::string_view trim(std::string_view text) {
  constexpr std::array<std::string_view, 6> kSpaces{" ", "\t", "\r", "\n", "\u00a0", "\u202f"};
  for (std::size_t before = 0; std::exchange(before, text.size()) != text.size();) {
    for (const std::string_view space : kSpaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (;;) {
    const std::size_t end = text.find(separator);
    parts.push_back(text.substr(0, end));
    if (end == std::string_view::npos) return parts;
    text.remove_prefix(end + 1);
  }
}

std::optional<std::uint64_t> parse_number(std::string_view text, int base) {
  std::uint64_t value = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value, base);
  if (error != std::errc() || stop != end) return std::nullopt;
  return value;
}

std::optional<std::uint64_t> parse_size(std::string_view text) {
  text = trim(text);
  const std::size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const auto parts = split(text.substr(0, digits), '.');
  const auto whole = parse_number(parts[0]);
  const std::string unit = to_lower(trim(text.substr(digits)));
  if (!whole || parts.size() > 2) return std::nullopt;
  if (unit.empty() || unit == "b") return parts.size() == 1 ? whole : std::nullopt;
  const std::size_t power = std::string_view("kmgtp").find(unit[0]);
  const std::string rest = unit.substr(1);
  if (power == std::string_view::npos ||
      !(rest.empty() || rest == "b" || rest == "i" || rest == "ib"))
    return std::nullopt;
  const int shift = 10 * (static_cast<int>(power) + 1);
  if (*whole >= std::numeric_limits<std::uint64_t>::max() >> shift) return std::nullopt;
  if (parts.size() == 1) return *whole << shift;
  const auto fraction = parse_number(parts[1]);
  if (!fraction) return std::nullopt;
  const double share = static_cast<double>(*fraction) / std::pow(10, parts[1].size());
  return (*whole << shift) + std::llround(std::ldexp(share, shift));
}

std::optional<std::chrono::milliseconds> parse_seconds(std::string_view text) {
  double value = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value, std::chars_format::fixed);
  const std::string unit = to_lower(trim({stop, end}));
  const bool known_unit = unit.empty() || unit == "s" || unit == "ms";
  if (error != std::errc() || !known_unit || std::isnan(value) || value < 0 || value > 1e9) {
    return std::nullopt;
  }
  return std::chrono::milliseconds(std::llround(unit == "ms" ? value : value * 1000));
}

std::string format_size(std::uint64_t bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return fmt::format("{:.{}f} {}", value, value == std::floor(value) ? 0 : 1, kUnits[unit]);
}

std::string to_hex(ConstBytes bytes) {
  std::string text;
  for (const std::byte byte : bytes) text += fmt::format("{:02x}", std::to_integer<int>(byte));
  return text;
}

std::optional<std::vector<std::byte>> from_hex(std::string_view text) {
  if (text.size() % 2 != 0) return std::nullopt;
  std::vector<std::byte> bytes;
  for (; !text.empty(); text.remove_prefix(2)) {
    const auto value = parse_number(text.substr(0, 2), 16);
    if (!value) return std::nullopt;
    bytes.push_back(static_cast<std::byte>(*value));
  }
  return bytes;
}

}  // namespace farblk
