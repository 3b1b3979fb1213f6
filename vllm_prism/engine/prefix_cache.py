"""Prompt pages shared across requests. Exact under block-causal attention, and used only there."""

import hashlib
from array import array

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import BlockHash, KVCacheBlock
from vllm.v1.request import Request

from vllm_prism.compute.pages import PAGE_SIZE
from vllm_prism.engine.waiting import Order
from vllm_prism.search.canvas import Canvas


def find_prefix(pool: BlockPool, order: Order, canvas: Canvas) -> list[KVCacheBlock]:
    """The cached pages that the request's prompt starts with. Sets its `block_hashes`."""
    order.request.block_hashes = hashes = _page_hashes(order, canvas)
    pages: list[KVCacheBlock] = []
    if not order.params.skip_reading_prefix_cache:
        for page_hash in hashes:
            if not (found := pool.get_cached_block(page_hash, [0])):
                break
            pages += found
    return pages


def publish_prefix(pool: BlockPool, request: Request, table: list[KVCacheBlock], num_found: int) -> None:
    """Offer the prompt's pages to later requests, once a forward has filled them."""
    pool.cache_full_blocks(
        request, table, num_found, len(request.block_hashes), PAGE_SIZE, 0, materialized=True
    )


def _page_hashes(order: Order, canvas: Canvas) -> list[BlockHash]:
    """A page's keys depend on the attention block's length, and on all tokens to the end of its last one."""
    prompt = array("i", order.prompt)
    digest = hashlib.sha256(repr((canvas.attention_block, order.request.cache_salt)).encode())
    hashes, num_hashed = [], 0
    for page_end in range(PAGE_SIZE, canvas.frozen + 1, PAGE_SIZE):
        block_end = canvas.attention_end(page_end)
        digest.update(prompt[num_hashed:block_end].tobytes() + page_end.to_bytes(4))
        hashes.append(BlockHash(digest.digest()))
        num_hashed = block_end
    return hashes
