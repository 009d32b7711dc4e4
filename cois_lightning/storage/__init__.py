"""File system locations, atomic writes, digests, and reading and writing of tables."""
