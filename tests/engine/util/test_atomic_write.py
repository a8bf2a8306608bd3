import pytest

from autopar.engine.util.atomic_write import write_atomically


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "folder/file"
    write_atomically(path, [b"o", memoryview(b"ld")])

    def chunks():
        yield b"new" * 10_000
        assert path.read_bytes() == b"old"
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="full"):
        write_atomically(path, chunks())
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
