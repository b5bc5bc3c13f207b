"""A call on arrays: where it runs, what it compiles to, and the two caches that make the next one cheap."""
