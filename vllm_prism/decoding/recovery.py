"""What to run for a row whose parent's pages have been dropped."""

from collections.abc import Collection
from dataclasses import replace

from vllm_prism.decoding.kv_cache import KVCache
from vllm_prism.decoding.rows import Row


def runnable(row: Row, held: Collection[KVCache]) -> Row:
    """The next row towards `row`'s prediction whose parent, if it has one, is `held`.

    If that writes `row`'s own cache, it gives the prediction. Otherwise it only restores an earlier cache.
    """
    if row.cache is None or row.parent is None or row.parent in held:
        return row
    cache = row.cache
    while (needed := _needed_by(cache, held)) is not None and needed not in held:
        cache = needed
    if cache is row.cache:
        return replace(row, tokens=cache.tokens, positions=cache.positions, parent=needed)
    return Row(cache.tokens, cache.positions, cache.length, cache.positions[-1:], cache=cache, parent=needed)


def _needed_by(cache: KVCache, held: Collection[KVCache]) -> KVCache | None:
    if cache.basis is not None or cache.origin is None:
        return cache.basis
    return next((other for other in held if other.origin is cache.origin), cache.origin)
