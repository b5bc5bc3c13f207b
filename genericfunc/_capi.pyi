from types import ModuleType
from typing import Any

ABI_VERSION: int
TABLE_BYTES: int

def open_table(policy: ModuleType, functions: dict[str, Any], /) -> object: ...
