"""`vllm-prism trace`: one search as a page."""
