// Replays each target's corpus, whole, cut short and with seeded damage.
#include <gtest/gtest.h>

#include <random>

#include "tests/fuzz/targets.h"

namespace farblk::fuzz {
namespace {

TEST(Fuzz, TheCorpusPassesAndDamageDoesNoHarm) {
  constexpr unsigned kSeed = 7;
  std::cout << "seed " << kSeed << "\n";
  std::mt19937 random(kSeed);
  for (const Target& target : all_targets()) {
    std::size_t refusals = 0;
    for (const std::string& input : target.corpus) {
      EXPECT_TRUE(target.run(bytes_of(input)))
          << target.name << " " << testing::PrintToString(input);
      for (int round = 0; round < 100; ++round) {
        // Of exactly its size, so that a sanitizer sees any read past the end.
        const ConstBytes part =
            bytes_of(input).first(round % 2 == 0 ? input.size() : 1 + random() % input.size());
        std::vector<std::byte> damaged(part.begin(), part.end());
        damaged[random() % damaged.size()] = static_cast<std::byte>(random());
        if (!target.run(damaged)) ++refusals;
      }
    }
    EXPECT_GT(refusals, 0U) << target.name;
  }
}

}  // namespace
}  // namespace farblk::fuzz
