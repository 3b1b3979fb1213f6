"""Prompt pages shared across requests. Exact under block-causal attention, and used only there."""

import hashlib
from array import array

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import BlockHash, KVCacheBlock
from vllm.v1.request import Request

from vllm_prism.decoding.canvas import Canvas
from vllm_prism.engine.attention.pages import PAGE_SIZE


def find_prefix(pool: BlockPool, request: Request, canvas: Canvas) -> list[KVCacheBlock]:
    """The cached pages that the request's prompt starts with. Sets its `block_hashes`."""
    request.block_hashes = hashes = _page_hashes(request, canvas)
    pages: list[KVCacheBlock] = []
    if not (request.sampling_params and request.sampling_params.skip_reading_prefix_cache):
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


def _page_hashes(request: Request, canvas: Canvas) -> list[BlockHash]:
    """A page's keys depend on where attention blocks lie, and on all tokens to the end of its last one."""
    prompt = array("i", request.prompt_token_ids or ())
    blocks = canvas.attention_block, canvas.attention_origin % canvas.attention_block
    digest = hashlib.sha256(repr((blocks, request.cache_salt)).encode())
    hashes, num_hashed = [], 0
    for page_end in range(PAGE_SIZE, canvas.num_frozen + 1, PAGE_SIZE):
        block_end = canvas.attention_end(page_end)
        digest.update(prompt[num_hashed:block_end].tobytes() + page_end.to_bytes(4))
        hashes.append(BlockHash(digest.digest()))
        num_hashed = block_end
    return hashes
