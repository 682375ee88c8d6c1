"""Vectorised, multi-threaded schedules for SSE4, AVX2, AVX-512 and NEON."""
