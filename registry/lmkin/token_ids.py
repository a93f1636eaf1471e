"""Token ids as configs hold them."""

from typing import Any


def as_ids(value: Any) -> list[int]:
    """`eos_token_id` may be one id, several or none."""
    return [token for token in (value if isinstance(value, list | tuple) else [value]) if isinstance(token, int)]
