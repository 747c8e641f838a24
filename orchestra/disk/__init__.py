"""Internal: file operations that last, and reads of files that may be damaged."""

__all__ = ["command_files", "durable", "network", "syscalls", "untrusted"]
