import pytest

from treesearch import InvalidRequest


def statuses(diff):
    return {file.path: file.status for file in diff.files}


@pytest.fixture(scope="module")
def start(client):
    setup = "mkdir /w; cd /w; seq 20 > edited; echo aaaa > disguised; echo x > gone; echo x > touched; echo > tool"
    return client.tree().root.expand([setup])[0]


def test_the_whole_disk_against_the_parent(start):
    [node] = start.expand(
        [
            r"""cd /w; sed -i s/15/x/ edited; rm gone; touch touched; chmod +x tool; ln -s edited link
            cp -p disguised /dev/shm/t; echo bbbb > disguised; touch -r /dev/shm/t disguised
            printf 'a\r\nb' > '/etc/é "x'; printf '\0' > binary; seq 200000 > large; mv /bin/sh /bin/no-sh"""
        ]
    )
    diff = node.diff()
    assert statuses(diff) == {
        **dict.fromkeys(['/etc/é "x', "/w/binary", "/w/large", "/w/link", "/usr/bin/no-sh"], "added"),
        **dict.fromkeys(["/w/disguised", "/w/edited", "/w/tool"], "changed"),
        **dict.fromkeys(["/w/gone", "/usr/bin/sh"], "removed"),
    }
    assert [file.path for file in diff.files if file.binary] == ["/w/binary"]
    assert "@@ -12,7 +12,7 @@\n 12\n 13\n 14\n-15\n+x\n" in diff.patch
    assert diff.truncated and "large" not in diff.patch
    assert node.children() == []

    [replayed] = start.expand([{"patch": diff.patch, "cwd": "/"}])
    assert statuses(replayed.diff(node, ["/w", "/etc"])) == dict.fromkeys(
        ["/w/binary", "/w/large", "/w/link"], "removed"
    )


def test_a_moved_folder_and_a_write_in_place(start):
    [made] = start.expand(["mkdir -p /m/deep; echo a > /m/deep/f"])
    [node] = made.expand(["mv /m /n; echo >> /etc/hostname"])
    assert statuses(node.diff()) == {"/m/deep/f": "removed", "/n/deep/f": "added", "/etc/hostname": "changed"}


@pytest.mark.slow
def test_changes_that_only_a_walk_finds(start):
    [linked] = start.expand(["mkdir /other; ln /w/edited /other/name"])
    [node] = linked.expand(["echo >> /w/edited"])
    assert statuses(node.diff()) == {"/w/edited": "changed", "/other/name": "changed"}


def test_siblings_that_reuse_an_inode(start):
    a, b = start.expand(["echo a > /w/new", "echo b > /w/new"])
    diff = b.diff(a, ["/w/new"])
    assert diff.patch.endswith("-a\n+b\n") and not diff.truncated


def test_a_write_through_a_mapping_that_was_already_dirty(start):
    code = "import mmap; f = open('/w/disguised', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0] = 98"
    [mapped] = start.expand([{"session": "python", "input": code}])
    [node] = mapped.expand([{"session": "python", "input": "m[1] = 98"}])
    assert node.diff().patch.endswith("-baaa\n+bbaa\n")


def test_a_write_through_a_mapping_that_has_gone(start):
    code = "import mmap; f = open('/w/disguised', 'r+b'); mmap.mmap(f.fileno(), 0)[0] = 98"
    [node] = start.expand([["python3", "-Sc", code]])
    assert node.diff().patch.endswith("-aaaa\n+baaa\n")


def test_folders_of_the_template_that_are_removed_moved_or_made_anew(start):
    [node] = start.expand(["cd /etc; rm -r skel; mv sudoers.d moved; rm -r /home/user; mkdir /home/user"])
    dotfiles = [f"{folder}/.{name}" for folder in ("/etc/skel", "/home/user") for name in ("bashrc", "profile")]
    expected = dict.fromkeys([*dotfiles, "/etc/sudoers.d/user"], "removed") | {"/etc/moved/user": "added"}
    found = statuses(node.diff(paths=["/etc", "/home"]))
    assert expected.items() <= found.items() and found == statuses(node.diff())


def test_a_root_has_no_parent_to_compare_with(tree):
    with pytest.raises(InvalidRequest, match="against"):
        tree.root.diff()
