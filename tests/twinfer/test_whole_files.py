from twinfer.whole_files import written_whole


def test_a_draft_that_is_being_written_is_not_taken_for_abandoned(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (alias := tmp_path / "alias").symlink_to(folder)  # Each name of a folder is searched once.
    with written_whole(folder / "slow") as slow:
        slow.write(b"1")
        (folder / ".twinfer-abandoned.part").touch()
        with written_whole(alias / "quick") as quick:
            quick.write(b"2")
    assert {x.name: x.read_bytes() for x in folder.iterdir()} == {"slow": b"1", "quick": b"2"}
