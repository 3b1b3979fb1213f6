"""The KV pages of one search: a page table per sequence, shared copy-on-write."""

from array import array
from collections.abc import Set

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from vllm_prism.decoding.canvas import Canvas
from vllm_prism.decoding.rows import Row
from vllm_prism.engine.attention.pages import PAGE_SIZE, pages_for


def worst_case_pages(canvas: Canvas, width: int) -> int:
    """The most pages that `width` trajectories can hold at once."""
    if not canvas.keeps_pages or not width:
        return 0
    total = pages_for(canvas.length)
    # Pages that no row rewrites stay shared: a block-causal sequence's first, a bidirectional one's last.
    if canvas.block_causal:
        private = total - canvas.num_frozen // PAGE_SIZE
    else:
        private = pages_for(canvas.length - canvas.num_frozen)
    return total + (width - 1) * private


class PageTables:
    """A sequence's pages hold its positions in order from `first_slot_position`, and then those before it.

    Attributes:
        tables: By sequence, the numbers of its pages.
    """

    def __init__(self, pool: BlockPool, first_slot_position: int) -> None:
        self._pool = pool
        self._first_slot_position = first_slot_position
        self.tables: dict[int, array] = {}

    def pages(self, sequence: int) -> list[KVCacheBlock]:
        return [self._pool.blocks[number] for number in self.tables[sequence]]

    def adopt(self, sequence: int, pages: list[KVCacheBlock]) -> None:
        self._pool.touch(pages)
        self.tables[sequence] = array("i", [page.block_id for page in pages])

    def fork(self, parent: int, child: int) -> None:
        self.adopt(child, self.pages(parent))

    def free(self, sequence: int) -> None:
        # In reverse, so that a cached prefix is evicted from its end.
        self._pool.free_blocks(reversed(self.pages(sequence)))
        del self.tables[sequence]

    def begin_round(self, rows: list[Row], live: Set[int | None]) -> None:
        """Fork each row's sequence from its parent, and free every sequence that is not `live`."""
        heirs: dict[int, int] = {}
        for row in rows:
            if row.sequence is None:
                continue
            if row.parent is None:
                self.tables[row.sequence] = array("i")
            elif row.parent in live or row.parent in heirs:
                self.fork(heirs.get(row.parent, row.parent), row.sequence)
            else:
                # The same as a fork and a free, without touching each page twice.
                self.tables[row.sequence] = self.tables.pop(row.parent)
                heirs[row.parent] = row.sequence
        for sequence in self.tables.keys() - live:
            self.free(sequence)

    def prepare_write(self, row: Row, copies: list[tuple[int, int]]) -> array:
        """Make the pages that `row` writes its own, adding to `copies`. Returns all that it reads."""
        assert row.sequence is not None
        pool, table = self._pool, self.tables[row.sequence]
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
