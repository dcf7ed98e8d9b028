"""The room for adapters that are added to a running model, and the errors for those that do not fit."""

from sagegen.errors import AdapterMemoryError
from sagegen.models.memory import format_bytes
from sagegen.settings import Settings

NO_MEMORY_FOR_ADAPTER = (
    "The memory ran out while the adapter was placed. Remove one, or serve with a higher adapter_memory."
)


def adapter_room(settings: Settings, free: int, cache: int, left: int | None = None) -> int:
    """Returns the bytes that all added adapters may take, once the KV cache has `cache` of the `free` ones.

    `left` is the memory that the largest step was measured to leave. Without it, half stays for the steps.
    """
    if left is None:
        return max(settings.adapter_memory, (free - cache) // 2)
    return max(settings.adapter_memory, left - cache)


def check_adapter_fits(needed: int, room: int) -> None:
    """Raises AdapterMemoryError if the added adapters, with a new one, need more bytes than their room."""
    if needed > room:
        raise AdapterMemoryError(
            f"The added adapters would need {format_bytes(needed)} with this one, and have room for "
            f"{format_bytes(room)}. Remove one, or serve with a higher adapter_memory."
        )
