// Moves, selections, comparisons and conversions.
#include <algorithm>
#include <cmath>
#include <limits>

#include "tests/simulator/decoder.h"
#include "tests/simulator/halves.h"

namespace simulator {
namespace {

// {a, b} to one register, or one register to {a, b}.
template <class Whole, class Half>
Action pack_or_unpack(Decoder& d) {
  constexpr int kShift = 8 * sizeof(Half);
  const std::vector<Slot> to = d.slots(0);
  const std::vector<Slot> from = d.slots(1);
  if (to.size() + from.size() != 3) return {};
  if (from.size() == 2) {
    return Decoder::map_slots<Half, Half>(
        [](Half low, Half high) { return Whole(low | Whole{high} << kShift); }, to[0], from[0],
        from[1]);
  }
  const auto half = [&](int k) {
    return Decoder::map_slots<Whole>([k](Whole a) { return Half(a >> k * kShift); }, to[k],
                                     from[0]);
  };
  return [low = half(0), high = half(1)](Warp& warp, Mask mask) {
    low(warp, mask);
    high(warp, mask);
  };
}

Action move(Decoder& d) {
  d.instruction.cost = 0;
  const std::string type = d.take_type();
  if (d.operands().at(0).size() + d.operands().at(1).size() > 2) {
    if (type == "b32") return pack_or_unpack<uint32_t, uint16_t>(d);
    return type == "b64" ? pack_or_unpack<uint64_t, uint32_t>(d) : Action();
  }
  if (type == "pred") return d.map<uint32_t>([](uint32_t a) { return a & 1; });
  const int64_t offset = d.operands()[1][0].offset;
  if (type.ends_with("64")) return d.map<uint64_t>([=](uint64_t a) { return a + offset; });
  return d.map<uint32_t>([=](uint32_t a) { return uint32_t(a + offset); });
}

Action convert_address(Decoder& d) {
  d.instruction.cost = 0;
  const uint64_t window = window_of(d.take_space());
  const uint64_t shift = d.take("to") ? -window : window;
  if (!d.take("u64")) return {};
  return d.map<uint64_t>([shift](uint64_t address) { return address + shift; });
}

template <class T>
Action compare(Decoder& d) {
  // Each relation is the set of outcomes for which it holds.
  enum : unsigned { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };
  static const std::pair<std::string, unsigned> kRelations[] = {
      {"lt", kLess},    {"le", kLess | kEqual},    {"eq", kEqual},
      {"gt", kGreater}, {"ge", kGreater | kEqual}, {"ne", kLess | kGreater}};
  unsigned holds = d.take("nan") ? kUnordered : d.take("num") ? kLess | kEqual | kGreater : 0U;
  for (const auto& [name, outcomes] : kRelations) {
    if (d.take(name)) holds = outcomes;
    if (d.take(name + "u")) holds = outcomes | kUnordered;
  }
  return d.map<T, T>([holds](T a, T b) {
    const unsigned outcome = a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
    return uint32_t{(holds & outcome) != 0};
  });
}

std::optional<HalfFormat> half_format(std::string_view type) {
  if (type.starts_with("f16")) return HalfFormat::kFloat16;
  if (type.starts_with("bf16")) return HalfFormat::kBfloat16;
  return std::nullopt;
}

template <class To, class From>
Action convert_number(Decoder& d) {
  if constexpr (std::is_floating_point_v<From>) {
    const std::string_view whole = d.take_any({"rni", "rzi", "rmi", "rpi"});
    const auto round = [](From a) {
      const From rounded = std::nearbyint(a);
      if constexpr (std::is_floating_point_v<To>) {
        return To(rounded);
      } else {
        using Limits = std::numeric_limits<To>;
        if (rounded >= From(Limits::max())) return Limits::max();
        return std::isnan(a) ? To(0) : To(std::max(rounded, From(Limits::min())));
      }
    };
    if (!whole.empty()) return with_rounding(whole.substr(0, 2), d.map<From>(round));
    if (!std::is_floating_point_v<To>) return {};
    if (d.take("sat")) return d.map<From>([](From a) { return To(a > 0 ? std::fmin(a, 1) : 0); });
  }
  return with_rounding(d.take_any({"rn", "rz", "rm", "rp"}),
                       d.map<From>([](From a) { return static_cast<To>(a); }));
}

Action convert(Decoder& d) {
  const std::string from = d.take_type();
  const std::string to = d.take_type();
  if (const auto format = half_format(from); format && to == "f32") {
    return d.map<uint16_t>([format](uint16_t a) { return from_half(*format, a); });
  }
  if (const auto format = half_format(to); format && from == "f32" && d.take("rn")) {
    if (!to.ends_with("x2")) return d.map<float>([format](float a) { return to_half(*format, a); });
    return d.map<float, float>([format](float high, float low) {
      return uint32_t{to_half(*format, high)} << 16 | to_half(*format, low);
    });
  }
  if (to.ends_with("32") && d.operands().at(0)[0].register_bits == 64) return {};
  return with_number(to, [&]<class To>(To) {
    if (from == "s8") return convert_number<To, std::int8_t>(d);
    if (from == "u8") return convert_number<To, std::uint8_t>(d);
    return with_number(from, [&]<class From>(From) { return convert_number<To, From>(d); });
  });
}

}  // namespace

Action decode_move(Decoder& d) {
  if (d.is("mov")) return move(d);
  if (d.is("cvta")) return convert_address(d);
  if (d.is("cvt")) return convert(d);
  if (d.is("setp")) return with_number(d.take_type(), [&]<class T>(T) { return compare<T>(d); });
  if (!d.is("selp")) return {};
  const auto select = [](auto yes, auto no, uint32_t condition) { return condition ? yes : no; };
  return d.take_type().ends_with("64") ? d.map<uint64_t, uint64_t, uint32_t>(select)
                                       : d.map<uint32_t, uint32_t, uint32_t>(select);
}

}  // namespace simulator
