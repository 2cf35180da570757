// libFuzzer's way in. FARBLK_FUZZ_TARGET names the target; without it, the names are printed.
#include <cstdlib>
#include <fstream>
#include <iostream>

#include "tests/fuzz/targets.h"

namespace {
bool (*chosen)(farblk::ConstBytes) = nullptr;
}

// The first argument is the folder for the corpus, which starts with the target's own.
extern "C" int LLVMFuzzerInitialize(const int* argc,
                                    char*** argv) {  // NOLINT(readability-identifier-naming)
  const char* name = secure_getenv("FARBLK_FUZZ_TARGET");
  for (const auto& target : farblk::fuzz::all_targets()) {
    if (name == nullptr) std::cout << target.name << "\n";
    if (name == nullptr || target.name != name) continue;
    chosen = target.run;
    for (std::size_t i = 0; i < target.corpus.size() && *argc > 1; ++i) {
      std::ofstream(std::string((*argv)[1]) + "/seed-" + std::to_string(i)) << target.corpus[i];
    }
  }
  std::cout.flush();
  if (chosen == nullptr) std::_Exit(name == nullptr ? 0 : 2);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::byte* data,
                                      std::size_t size) {  // NOLINT(readability-identifier-naming)
  chosen({data, size});
  return 0;
}
