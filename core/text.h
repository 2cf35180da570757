// Text for and from people.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "farblk/types.h"

namespace farblk {

// Valid UTF-8 on one line: control characters and stray bytes become \xNN.
std::string printable(std::string_view text);

std::string errno_text(int code);

std::string to_lower(std::string_view text);  // Of ASCII letters.
std::string_view trim(std::string_view text);
std::vector<std::string_view> split(std::string_view text, char separator);

// All of `text` must be the number.
std::optional<std::uint64_t> parse_number(std::string_view text, int base = 10);
// "4096", "128K", "1MiB", "10Gi", "1.5 TB". Every suffix is a power of 1024.
std::optional<std::uint64_t> parse_size(std::string_view text);
// "15", "0.25", "15s", "250ms".
std::optional<std::chrono::milliseconds> parse_seconds(std::string_view text);
std::string format_size(std::uint64_t bytes);  // "512 B", "1.5 GiB".

// All but letters, digits and `also_plain` become %XX. Stored names depend on the case of XX.
enum class HexCase : std::uint8_t { lower, upper };
std::string percent_encode(std::string_view text, std::string_view also_plain, HexCase digits);
std::optional<std::string> percent_decode(std::string_view text);

std::string to_hex(ConstBytes bytes);
std::optional<std::vector<std::byte>> from_hex(std::string_view text);

}  // namespace farblk
