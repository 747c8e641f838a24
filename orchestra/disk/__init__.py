"""Internal: file operations that last, and reads of files that may be damaged."""

__all__ = ["durable", "network", "syscalls", "untrusted"]
