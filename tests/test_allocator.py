import platform

import psutil
import pytest

from tunnelprobe.allocator import reusing_memory

BLOCK = 200_000_000


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
def test_freed_memory_is_kept_until_the_last_block_ends():
    def resident():
        return psutil.Process().memory_info().rss

    with reusing_memory():
        with reusing_memory():
            pass
        block = b"x" * BLOCK
        in_use = resident()
        del block
        assert resident() > in_use - BLOCK / 2
    assert resident() < in_use - BLOCK / 2
