"""The KV pages of one search: a page table for each KV cache that is held, shared copy-on-write."""

from array import array

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from vllm_prism.decoding.kv_cache import KVCache
from vllm_prism.decoding.rows import Row
from vllm_prism.engine.attention.pages import PAGE_SIZE, pages_for


class PageTables:
    """A cache's pages hold its positions in order from `first_slot_position`, and then those before it.

    Attributes:
        tables: By cache, the numbers of its pages; the one written longest ago first.
    """

    def __init__(self, pool: BlockPool, first_slot_position: int) -> None:
        self._pool = pool
        self._first_slot_position = first_slot_position
        self.tables: dict[KVCache, array] = {}

    def pages(self, cache: KVCache) -> list[KVCacheBlock]:
        return [self._pool.blocks[number] for number in self.tables[cache]]

    def adopt(self, cache: KVCache, pages: list[KVCacheBlock]) -> None:
        self._pool.touch(pages)
        self.tables[cache] = array("i", [page.block_id for page in pages])

    def free(self, cache: KVCache) -> None:
        # In reverse, so that a cached prefix is evicted from its end.
        self._pool.free_blocks(reversed(self.pages(cache)))
        del self.tables[cache]

    def open(self, row: Row, is_last_child: bool) -> None:
        """Start the row's cache as a fork of its parent. A last child leaves nothing of the parent."""
        assert row.cache is not None
        if row.parent is None:
            self.tables[row.cache] = array("i")
        elif is_last_child:
            # The same as a fork and a free, without touching each page twice.
            self.tables[row.cache] = self.tables.pop(row.parent)
        else:
            self.adopt(row.cache, self.pages(row.parent))

    def abandon(self, row: Row) -> None:
        """Undo `open`, for a row that has written nothing."""
        assert row.cache is not None
        if row.parent is None or row.parent in self.tables:
            self.free(row.cache)
        else:
            self.tables[row.parent] = self.tables.pop(row.cache)

    def num_new_pages(self, row: Row) -> int:
        """How many pages `prepare_write` would take from the pool."""
        assert row.cache is not None
        table = self.tables[row.cache]
        first, last = (row.positions[end] - self._first_slot_position for end in (0, -1))
        written = table[max(first, 0) // PAGE_SIZE : last // PAGE_SIZE + 1]
        num_shared = sum(self._pool.blocks[number].ref_cnt > 1 for number in written)
        return num_shared + max(0, pages_for(row.length) - len(table))

    def prepare_write(self, row: Row, copies: list[tuple[int, int]]) -> array:
        """Make the pages that an opened row writes its own, adding to `copies`. Returns all that it reads."""
        assert row.cache is not None
        pool, table = self._pool, self.tables[row.cache]
        first, last = (
            row.positions[0] - self._first_slot_position,
            row.positions[-1] - self._first_slot_position,
        )
        has_no_gaps = last - first + 1 == len(row.positions)
        for index in range(max(first, 0) // PAGE_SIZE, min(last // PAGE_SIZE + 1, len(table))):
            if (shared := pool.blocks[table[index]]).ref_cnt > 1:
                table[index] = pool.get_new_blocks(1)[0].block_id
                is_overwritten = (
                    has_no_gaps and first <= index * PAGE_SIZE and (index + 1) * PAGE_SIZE <= last + 1
                )
                if not is_overwritten:
                    copies.append((shared.block_id, table[index]))
                pool.free_blocks([shared])
        needed = pages_for(row.length)
        if needed > len(table):
            table.extend([page.block_id for page in pool.get_new_blocks(needed - len(table))])
        return table[:needed]
