"""Simulates prompt caching by the providers' documented rules. A hit needs the same prefix and the same model.

Anthropic stores the prefix at each breakpoint, and searches the 20 blocks before each for a hit. With cache options,
OpenAI does the same but searches all earlier blocks. Without them, it stores every prefix for five minutes and reports
hits in multiples of 128 tokens. Neither caches fewer than 1,024 tokens, and a hit renews an entry.
"""

import hashlib
from collections.abc import Callable, Sequence

from kit_simulator.model.provider import Block, estimate_token_count

MIN_CACHED_TOKEN_COUNT = 1024
AUTOMATIC_HIT_TOKEN_MULTIPLE = 128
AUTOMATIC_TTL_SECONDS = 300


class PromptCache:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._expiry_times: dict[bytes, float] = {}

    def record_request(
        self, model: str, blocks: Sequence[Block], *, lookback_block_count: int | None
    ) -> tuple[int, int]:
        """Look up and store the prefixes of `blocks`. Return the token counts billed as cache reads and as writes."""
        now = self._clock()
        has_breakpoints = lookback_block_count is not None
        digest = hashlib.sha256(model.encode())
        token_count = 0
        prefixes = []  # the hash and token count of the prefix that ends with each block
        for block in blocks:
            digest.update(block.text.encode(errors="replace"))
            token_count += estimate_token_count(block.text)
            prefixes.append((digest.digest(), token_count))
        read_count = stored_count = 0
        renewed_ttls: dict[bytes, float] = {}
        for index, block in enumerate(blocks):
            ttl_seconds = block.ttl_seconds if has_breakpoints else AUTOMATIC_TTL_SECONDS
            if ttl_seconds is None or prefixes[index][1] < MIN_CACHED_TOKEN_COUNT:
                continue
            for key, token_count in reversed(prefixes[max(0, index - (lookback_block_count or 0)) : index + 1]):
                if self._expiry_times.get(key, now) > now:
                    read_count, renewed_ttls[key] = max(read_count, token_count), ttl_seconds
                    break
            key, stored_count = prefixes[index]
            renewed_ttls[key] = ttl_seconds
        self._expiry_times.update({key: now + seconds for key, seconds in renewed_ttls.items()})
        return (
            (read_count, stored_count - read_count)
            if has_breakpoints
            else (read_count // AUTOMATIC_HIT_TOKEN_MULTIPLE * AUTOMATIC_HIT_TOKEN_MULTIPLE, 0)
        )
