// Chooses among the SIMD levels at run time.
#include <array>

#include "kernels/api/backend.h"

namespace lf {

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a namespace.
#define LF_DECLARE_LEVEL(level)  \
  namespace level {              \
  extern const Backend kBackend; \
  }
// NOLINTEND(bugprone-macro-parentheses)

LF_DECLARE_LEVEL(baseline)
#if defined(__x86_64__)
LF_DECLARE_LEVEL(avx2)
LF_DECLARE_LEVEL(avx512)
#endif

const Backend* const* cpu_backends() {
  static const auto kLevels = [] {
    std::array<const Backend*, 4> levels{};
    auto next = levels.begin();
#if defined(__x86_64__)
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
      *next++ = &avx512::kBackend;
    }
    if (has_avx2) *next++ = &avx2::kBackend;
#endif
    *next = &baseline::kBackend;
    return levels;
  }();
  return kLevels.data();
}

}  // namespace lf
