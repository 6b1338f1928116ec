"""What a command's process asks of glibc's allocator. Other allocators are left as they are."""

from mqcluster.protocol.util.platforms import IS_LINUX

_M_ARENA_MAX = -8


def reuse_blocks_up_to(size_bytes: int) -> None:
    """Once glibc has freed a block this large, it takes smaller ones from its heap and keeps twice as much there.

    So large buffers are not handed back to the kernel, only to be faulted in again.
    """
    bytes(size_bytes)


def share_one_heap() -> None:
    """Have all threads allocate from one heap.

    Otherwise each gets its own, which keeps the most that it ever held. Any thread may be given any job, so a server's
    memory would creep up until each heap had seen the largest.
    """
    import ctypes

    if IS_LINUX and hasattr(libc := ctypes.CDLL(None), "mallopt"):  # musl lacks it
        libc.mallopt(_M_ARENA_MAX, 1)
