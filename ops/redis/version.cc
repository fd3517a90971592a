#include "redis/version.h"

#include <vector>

#include "redis/topology.h"

namespace graphedit {
namespace {

constexpr int kFirstNumber = 100'000, kEndNumber = 300'000;  // These reach every slot.

int SlotOfNumber(const std::string& prefix, int number) {
  return SlotOf(prefix + std::to_string(number));
}

}  // namespace

Version::Version(std::string key, std::string value)
    : digest_key(std::move(key)), digest(std::move(value)) {
  copies =
      std::make_shared<std::atomic<Copies>>(CanHaveCopies() ? Copies::kUnknown : Copies::kNone);
}

bool Version::CanHaveCopies() const {
  return SlotOfNumber(digest_key, 0) != SlotOfNumber(digest_key, 1);
}

std::string Version::CopyKey(size_t copy) const {
  static const auto& first_in_slot = *new std::vector<int>([] {
    std::vector<int> numbers(kSlotCount);
    for (int number = kEndNumber; number-- > kFirstNumber;)
      numbers[SlotOfNumber("", number)] = number;
    return numbers;
  }());
  // The CRC is linear, so a prefix moves the slots of all numbers of one length alike.
  const std::string prefix = digest_key + ":";
  const int shift = SlotOfNumber(prefix, kFirstNumber) ^ SlotOfNumber("", kFirstNumber);
  return prefix + std::to_string(first_in_slot[SlotOfCopy(copy) ^ shift]);
}

}  // namespace graphedit
