"""Keeping the C allocator from handing large buffers back to the kernel, only to fault them in again."""


def reuse_blocks_up_to(size_bytes: int) -> None:
    """Once glibc has freed a block this large, it takes smaller ones from its heap and keeps twice as much there."""
    bytes(size_bytes)
