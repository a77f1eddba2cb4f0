// Presents the rows that one token sees as if they were a sequence's pages, so that sparse attention runs on
// dense attention's tiles.
#pragma once

#include <type_traits>

#include "attention/row_lists.h"

namespace ISA {

// One KV head's rows for one token: first those of a window, and then those of a selection.
class ListedPages {
 public:
  ListedPages() = default;
  ListedPages(const SequenceRows& recent, const RowList& window, const SequenceRows& rows,
              const RowList& list)
      : sources_{{recent, window}, {rows, list}} {}

  int count() const { return sources_[0].list.count + sources_[1].list.count; }

  // Returns a page with `part` of the entries from `first` on. They are copied to `room`, unless the cache
  // has just that page.
  const uint8_t* page(const KvPart& part, bool by_column, int first, uint8_t* room) const {
    if (const uint8_t* whole = whole_page(part, first)) return whole;
    const int end = at_most(first + kPageTokens, count());
    for (int entry = first; entry < end;) {
      const auto [rows, row] = find(entry);
      int run = 1;
      while (entry + run < end && rows->slot(row + run) && find(entry + run) == Place{rows, row + run}) ++run;
      if (by_column) {
        copy_columns(part, rows->page(part, row), rows->slot(row), room, entry - first, run);
      } else {
        __builtin_memcpy(room + (entry - first) * part.row_bytes, rows->at(part, row), run * part.row_bytes);
      }
      entry += run;
    }
    return room;
  }

  // Returns the cache's own page if its slots are the entries from `first` on, and otherwise null.
  const uint8_t* whole_page(const KvPart& part, int first) const {
    const int last = at_most(first + kPageTokens, count()) - 1;
    const auto [rows, row] = find(first);
    const bool whole =
        rows->cache->ratio == 1 && !rows->slot(row) && find(last) == Place{rows, row + last - first};
    return whole ? rows->page(part, row) : nullptr;
  }

  // Starts to fetch what `page` would copy.
  void prefetch(const KvPart& part, bool by_column, int first) const {
    const uint8_t* fetched = nullptr;
    for (int entry = first; entry < at_most(first + kPageTokens, count()); ++entry) {
      const auto [rows, row] = find(entry);
      const uint8_t* from = by_column ? rows->page(part, row) : rows->at(part, row);
      if (from != fetched) prefetch_bytes(from, (by_column ? kPageTokens : 1) * part.row_bytes);
      fetched = from;
    }
  }

 private:
  struct Source {
    SequenceRows rows;
    RowList list;
  };

  struct Place {
    const SequenceRows* rows;
    int row;

    bool operator==(const Place&) const = default;
  };

  INLINE Place find(int entry) const {
    const int in_window = sources_[0].list.count;
    const Source& source = sources_[entry >= in_window];
    return {&source.rows, source.list[entry >= in_window ? entry - in_window : entry]};
  }

  // Copies `bytes` bytes from each of `count` fields, which are `stride` apart, in the widest pieces.
  template <class Piece = uint64_t>
  static void copy_fields(const uint8_t* from, uint8_t* to, size_t bytes, size_t stride, int count) {
    size_t done = 0;
    for (; done + sizeof(Piece) <= bytes; done += sizeof(Piece)) {
#pragma GCC unroll 4
      for (int i = 0; i < count; ++i) store(to + done + i * stride, load<Piece>(from + done + i * stride));
    }
    if constexpr (sizeof(Piece) > 1) {
      using Narrower = std::conditional_t<sizeof(Piece) == 8, uint32_t,
                                          std::conditional_t<sizeof(Piece) == 4, uint16_t, uint8_t>>;
      if (done < bytes) copy_fields<Narrower>(from + done, to + done, bytes - done, stride, count);
    }
  }

  // Copies `run` neighbouring slots between pages that are stored by column.
  static void copy_columns(const KvPart& part, const uint8_t* from, int from_slot, uint8_t* to, int to_slot,
                           int run) {
    const auto fields = [&](size_t offset, size_t width, int count) {
      copy_fields(from + offset * kPageTokens + from_slot * width,
                  to + offset * kPageTokens + to_slot * width, run * width, kPageTokens * width, count);
    };
    if (part.type != Type::Q8_0 && part.type != Type::Q4_0)
      return fields(0, part.type == Type::F32 ? 4 : 2, part.size);
    const int codes = part.type == Type::Q8_0 ? 32 : 16;
    for (size_t offset = 0; offset < part.row_bytes; offset += 2 + codes) {
      fields(offset, 2, 1);
      fields(offset + 2, 1, codes);
    }
  }

  Source sources_[2];
};

}  // namespace ISA
