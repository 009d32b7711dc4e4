"""Device selection, out-of-memory handling, distributed ranks, threads and progress bars."""
