// Integer arithmetic, and logic on bits and predicates.
#include <algorithm>

#include "tests/simulator/decoder.h"

namespace simulator {
namespace {

template <class T>
constexpr uint32_t kBits = 8 * sizeof(T);

// Wraps, as PTX does and signed C++ need not.
template <class T>
using Wrapping = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <class T>
Action multiply(Decoder& d) {
  using U = Wrapping<T>;
  using Wide = std::conditional_t<sizeof(T) == 2, uint32_t, uint64_t>;
  const auto with_addend = [&]<class Sum>(Sum, auto product) {
    if (d.is("mul")) return d.map<T, T>([=](T a, T b) { return Sum(product(a, b)); });
    return d.map<T, T, Sum>([=](T a, T b, Sum c) { return Sum(product(a, b) + c); });
  };
  if (d.take("lo")) return with_addend(U{}, [](T a, T b) { return U(a) * U(b); });
  if (d.take("wide")) return with_addend(Wide{}, [](T a, T b) { return Wide(a) * Wide(b); });
  if (!d.take("hi")) return {};
  return with_addend(U{}, [](T a, T b) { return __uint128_t(a) * __uint128_t(b) >> kBits<T>; });
}

template <class T>
Action arithmetic(Decoder& d) {
  using U = Wrapping<T>;
  if (d.is("mul") || d.is("mad")) return multiply<T>(d);
  if (d.is("add")) return d.map<U, U>(std::plus());
  if (d.is("sub")) return d.map<U, U>(std::minus());
  if (d.is("neg")) return d.map<U>(std::negate());
  if (d.is("abs")) return d.map<T>([](T a) { return a > 0 ? U(a) : -U(a); });
  if (d.is("min")) return d.map<T, T>([](T a, T b) { return std::min(a, b); });
  if (d.is("max")) return d.map<T, T>([](T a, T b) { return std::max(a, b); });
  // Idle lanes are computed too, and may hold anything.
  const auto quotient = [](T a, T b) {
    if (std::is_signed_v<T> && b == T(-1)) return -U(a);
    return b == 0 ? ~U{0} : U(a / b);
  };
  if (d.is("div")) return d.map<T, T>(quotient);
  if (d.is("rem")) return d.map<T, T>([=](T a, T b) { return U(a) - quotient(a, b) * U(b); });
  return {};
}

template <class T>
Action bit_field(Decoder& d) {
  using U = std::make_unsigned_t<T>;
  const auto ones = [](uint32_t count) {
    return count < kBits<T> ? U((U{1} << count) - 1) : U(-1);
  };
  if (d.is("bfi")) {
    return d.map<U, U, uint32_t, uint32_t>([=](U field, U into, uint32_t first, uint32_t length) {
      first &= 255;
      if (first >= kBits<T>) return into;
      const U place = ones(length & 255) << first;
      return U((into & ~place) | (field << first & place));
    });
  }
  return d.map<T, uint32_t, uint32_t>([=](T a, uint32_t first, uint32_t length) {
    first &= 255;
    length &= 255;
    const U field = std::is_signed_v<T> || first < kBits<T>
                        ? a >> std::min(first, kBits<T> - 1) & ones(length)
                        : 0;
    const bool negative =
        std::is_signed_v<T> && length > 0 && (field >> (std::min(length, kBits<T>) - 1) & 1) != 0;
    return negative ? U(field | ~ones(length)) : field;
  });
}

template <class T>
Action bits(Decoder& d) {
  using U = std::make_unsigned_t<T>;
  if (d.is("and")) return d.map<U, U>(std::bit_and<U>());
  if (d.is("or")) return d.map<U, U>(std::bit_or<U>());
  if (d.is("xor")) return d.map<U, U>(std::bit_xor<U>());
  if (d.is("not")) return d.map<U>(std::bit_not<U>());
  if (d.is("bfi") || d.is("bfe")) return bit_field<T>(d);
  if (d.is("popc")) return d.map<U>([](U a) { return std::popcount(a); });
  if (d.is("clz")) return d.map<U>([](U a) { return std::countl_zero(a); });
  if (d.is("shl")) {
    return d.map<U, uint32_t>([](U a, uint32_t by) { return by < kBits<T> ? U(a << by) : U(0); });
  }
  if (d.is("shr")) {
    return d.map<T, uint32_t>([](T a, uint32_t by) {
      return std::is_signed_v<T> || by < kBits<T> ? T(a >> std::min(by, kBits<T> - 1)) : T(0);
    });
  }
  if (d.is("bfind") && std::is_unsigned_v<T>) {
    return d.map<U>([from_top = d.take("shiftamt")](U a) {
      return a != 0 && from_top ? std::countl_zero(a) : int(std::bit_width(a)) - 1;
    });
  }
  if (!d.is("brev")) return {};
  return d.map<U>([](U a) {
    U reversed = 0;
    for (uint32_t k = 0; k < kBits<T>; ++k) reversed = U(reversed << 1 | (a >> k & 1));
    return reversed;
  });
}

// Both take their bits from two registers, side by side.
Action from_two_words(Decoder& d) {
  const auto joined = [](uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; };
  if (d.is("prmt")) {
    return d.map<uint32_t, uint32_t, uint32_t>([=](uint32_t a, uint32_t b, uint32_t picks) {
      uint32_t result = 0;
      for (int k = 0; k < 4; ++k, picks >>= 4) {
        const auto byte = static_cast<std::int8_t>(joined(a, b) >> 8 * (picks & 7));
        result |= uint32_t{static_cast<std::uint8_t>((picks & 8) != 0 ? byte >> 7 : byte)} << 8 * k;
      }
      return result;
    });
  }
  if (!d.take("wrap")) return {};
  const bool left = d.take_any({"l", "r"}) == "l";
  return d.map<uint32_t, uint32_t, uint32_t>([=](uint32_t a, uint32_t b, uint32_t by) {
    return uint32_t(joined(a, b) >> (left ? 32 - by % 32 : by % 32));
  });
}

}  // namespace

Action decode_integer(Decoder& d) {
  const std::string type = d.take_type();
  if (d.is("prmt") || d.is("shf")) return from_two_words(d);
  if (type == "pred") {
    return d.is("not") ? d.map<uint32_t>([](uint32_t a) { return a ^ 1; }) : bits<uint32_t>(d);
  }
  return with_integer(type, [&]<class T>(T) {
    Action action = arithmetic<T>(d);
    return action ? action : bits<T>(d);
  });
}

}  // namespace simulator
