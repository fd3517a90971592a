#include "lookup/cache_shard.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

namespace graphedit {
namespace {

constexpr size_t kFirstSlots = 64;
constexpr unsigned kMaxReads = 3;

uint16_t Fingerprint(uint32_t tag) { return static_cast<uint16_t>((tag * 0x9E3779B1U) >> 16) | 1; }

}  // namespace

bool CacheShard::Ring::Reserve(size_t size, size_t* offset) {
  if (count == 0) head = tail = begin, wrap = 0;
  if (wrap == 0 && head + size > end) {
    if (begin + size > tail) return false;
    wrap = head;
    head = begin;
  }
  if (wrap != 0 && head + size > tail) return false;
  *offset = head;
  head += size;
  ++count;
  return true;
}

void CacheShard::Ring::Pop(size_t size) {
  tail += size;
  --count;
  if (tail == wrap) tail = begin, wrap = 0;
}

CacheShard::CacheShard(size_t budget_bytes)
    : index_(kFirstSlots), mask_(kFirstSlots - 1), max_slots_(kFirstSlots) {
  while (2 * max_slots_ * sizeof(Slot) <= budget_bytes / 6) max_slots_ *= 2;
  small_limit_ = max_slots_ * 3 / 40;
  main_limit_ = max_slots_ * 3 / 4 - small_limit_;
  // Besides the index: the ghosts (an eighth of it), and the smaller indexes that it outgrew,
  // which the allocator may not give back.
  const size_t bookkeeping = max_slots_ * sizeof(Slot) * 17 / 8;
  memory_bytes_ = (budget_bytes - bookkeeping) / 4096 * 4096;
  void* memory = mmap(nullptr, memory_bytes_, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  // Huge pages would take megabytes a shard for the first few rows.
  madvise(memory, memory_bytes_, MADV_NOHUGEPAGE);
  memory_ = static_cast<char*>(memory);
  small_.end = main_.begin = memory_bytes_ / 80 * 8;
  main_.end = memory_bytes_;
}

CacheShard::~CacheShard() { munmap(memory_, memory_bytes_); }

void CacheShard::PrefetchRow(uint32_t tag) const {
  for (size_t i = tag & mask_; index_[i].place != 0; i = (i + 1) & mask_) {
    if (index_[i].tag != tag) continue;
    const char* record = memory_ + (index_[i].place - size_t{1}) * 8;
    __builtin_prefetch(record);
    __builtin_prefetch(record + 64);
    return;
  }
}

CacheShard::Record* CacheShard::Find(uint32_t tag, const RowRequest& row) const {
  for (size_t i = tag & mask_; index_[i].place != 0; i = (i + 1) & mask_) {
    if (index_[i].tag != tag) continue;
    Record* record = At((index_[i].place - size_t{1}) * 8);
    if (record->id == row.id && record->space == row.source->cache_space) return record;
  }
  return nullptr;
}

bool CacheShard::Read(uint32_t tag, const RowRequest& row) {
  Record* record = Find(tag, row);
  if (!record) return false;
  // Writing only on a change leaves a hot row's cache line shared between cores.
  if (record->reads < kMaxReads) ++record->reads;
  std::memcpy(row.destination, record + 1, row.source->row_bytes);
  return true;
}

void CacheShard::Write(uint32_t tag, const RowRequest& row) {
  const size_t bytes = row.source->row_bytes, size = SizeOf(bytes);
  if (size > small_.end || bytes >> 30 || Find(tag, row)) return;
  const bool returned = !ghosts_.empty() && ghosts_[tag & (ghosts_.size() - 1)] == Fingerprint(tag);
  const size_t offset = returned ? ReserveMain(size) : ReserveSmall(size);
  Record* record = new (At(offset)) Record{row.id, row.source->cache_space, 0, 0};
  record->bytes = static_cast<uint32_t>(bytes);
  std::memcpy(record + 1, row.destination, bytes);
  if (2 * (small_.count + main_.count) > index_.size() && index_.size() < max_slots_) GrowIndex();
  Link(tag, offset);
}

void CacheShard::Link(uint32_t tag, size_t offset) {
  size_t i = tag & mask_;
  while (index_[i].place != 0) i = (i + 1) & mask_;
  index_[i] = {tag, static_cast<uint32_t>(offset / 8 + 1)};
}

uint32_t CacheShard::Unlink(size_t offset) {
  const auto tag = static_cast<uint32_t>(HashRow(At(offset)->space, At(offset)->id));
  size_t hole = tag & mask_;
  while (index_[hole].place != offset / 8 + 1) hole = (hole + 1) & mask_;
  // Later slots move back, so that no search stops early at the hole.
  for (size_t i = (hole + 1) & mask_; index_[i].place != 0; i = (i + 1) & mask_) {
    if (((i - index_[i].tag) & mask_) < ((i - hole) & mask_)) continue;
    index_[hole] = index_[i];
    hole = i;
  }
  index_[hole] = {};
  return tag;
}

void CacheShard::GrowIndex() {
  std::vector<Slot> old(2 * index_.size());
  old.swap(index_);
  mask_ = index_.size() - 1;
  for (const Slot& slot : old) {
    if (slot.place != 0) Link(slot.tag, (slot.place - size_t{1}) * 8);
  }
}

size_t CacheShard::ReserveSmall(size_t size) {
  size_t offset;
  while (small_.count >= small_limit_ || !small_.Reserve(size, &offset)) RetireSmall();
  return offset;
}

size_t CacheShard::ReserveMain(size_t size) {
  size_t offset;
  while (main_.count >= main_limit_ || !main_.Reserve(size, &offset)) RetireMain();
  return offset;
}

void CacheShard::RetireSmall() {
  const Record* record = At(small_.tail);
  const size_t size = SizeOf(record->bytes);
  size_t offset = 0;
  bool promoted = record->reads > 0;
  if (promoted) {
    offset = ReserveMain(size);
  } else {
    promoted = main_.count < main_limit_ && main_.Reserve(size, &offset);
    if (!promoted && ghosts_.empty()) ghosts_.resize(max_slots_ / 2);
  }
  const uint32_t tag = Unlink(small_.tail);
  if (promoted) {
    std::memcpy(At(offset), record, size);
    Link(tag, offset);
  } else {
    ghosts_[tag & (ghosts_.size() - 1)] = Fingerprint(tag);
  }
  small_.Pop(size);
}

void CacheShard::RetireMain() {
  Record* record = At(main_.tail);
  const size_t size = SizeOf(record->bytes);
  const uint32_t tag = Unlink(main_.tail);
  main_.Pop(size);
  size_t offset;
  if (record->reads == 0 || !main_.Reserve(size, &offset)) return;
  --record->reads;
  std::memmove(At(offset), record, size);
  Link(tag, offset);
}

}  // namespace graphedit
