parallel_for: int
set_thread_count: int
