// The hand-written elementary functions against the C library's, in long double.
#include <gtest/gtest.h>

#include "kernels/cpu/simd/vec_math.h"
#include "kernels/math/scalar/special.h"

namespace lf {
namespace {

template <class T>
class Math : public testing::Test {
 protected:
  // Over `first`·1.01^k up to `last`.
  template <class F, class G>
  static void expect_close(double first, double last, double roundoffs, const F& found,
                           const G& wanted) {
    const int count = static_cast<int>(std::log(last / first) / std::log(1.01));
    for (int k = 0; k <= count; ++k) {
      const T x = T(first * std::pow(1.01, k));
      const long double exact = wanted(static_cast<long double>(x));
      ASSERT_LE(std::abs(found(Vec<T>(x))[0] - exact), roundoffs * kRoundoff<T> * std::abs(exact))
          << "at " << x;
    }
  }
};
using RealTypes = testing::Types<float, double>;
TYPED_TEST_SUITE(Math, RealTypes, );

TYPED_TEST(Math, Exp) {
  using V = Vec<TypeParam>;
  this->expect_close(
      1e-9, 87, 4, [](V x) { return exp(x); }, expl);
  this->expect_close(
      -1e-9, -86, 4, [](V x) { return exp(x); }, expl);
  EXPECT_EQ(exp(V(-1e30))[0], 0);
  EXPECT_EQ(exp(V(-INFINITY))[0], 0);
  EXPECT_EQ(exp(V(1e4))[0], INFINITY);
  EXPECT_TRUE(std::isnan(exp(V(NAN))[0]));
}

TYPED_TEST(Math, Log1p) {
  using V = Vec<TypeParam>;
  this->expect_close(
      1e-30, 1e37, 6, [](V x) { return log1p(x); }, log1pl);
  EXPECT_EQ(log1p(V(0))[0], 0);
  EXPECT_TRUE(std::isnan(log1p(V(NAN))[0]));
  EXPECT_FALSE(std::isfinite(log1p(V(INFINITY))[0]));
}

TYPED_TEST(Math, Atan2) {
  using V = Vec<TypeParam>;
  for (const int x : {-3, 0, 3}) {
    this->expect_close(
        1e-12, 1e12, 8, [x](V y) { return atan2(y, V(x)); },
        [x](long double y) { return atan2l(y, x); });
  }
}

TYPED_TEST(Math, FunctionsOfASquare) {
  using V = Vec<TypeParam>;
  this->expect_close(1e-20, 16, 10, sinhc<V>,
                     [](long double z) { return sinhl(sqrtl(z)) / sqrtl(z); });
  this->expect_close(1e-20, 16, 10, cosh_of_root<V>, [](long double z) { return coshl(sqrtl(z)); });
  this->expect_close(1e-20, 1e36, 10, asinhc<V>,
                     [](long double z) { return asinhl(sqrtl(z)) / sqrtl(z); });
}

TYPED_TEST(Math, DualNumbersCarryDerivatives) {
  using V = Vec<TypeParam>;
  const auto slope = [](V z) {
    return cosh_of_root(Dual<V, 2>::make(z, [](int k) { return V(k); })).partial[1];
  };
  this->expect_close(1e-20, 16, 16, slope,
                     [](long double z) { return sinhl(sqrtl(z)) / sqrtl(z) / 2; });
}

}  // namespace
}  // namespace lf
