"""Attention over the part of a cache that is in use."""

from outjax.codegen.fusion.table import RULES
from outjax.ops.caches import cached_attention
from outjax.passes.legalise.caches import in_blocks_of

RULES.rewrites(cached_attention)(in_blocks_of(32))
