"""What real guests have in common is stored once in a tree."""

import hashlib

MIB = 1 << 20
MAKE = "seq 1 400000 > /a; cp /a /b; sync"
CONTENTS = "".join(f"{number}\n" for number in range(1, 400001)).encode()


def test_siblings_store_the_same_files_once_and_outlive_the_one_that_stored_them(client, tree):
    [first] = tree.root.expand([MAKE])
    [box] = tree.root.branch()
    with box:
        box.run(f"head -c 300000 /dev/urandom > /first; {MAKE}")
        second = box.checkpoint()
    [apart] = client.tree().root.expand([MAKE])

    for node in first, apart:  # Each has two files, both on its disk and in its page cache.
        assert len(CONTENTS) < node.size.stored < node.size.memory + node.size.disk - 0.9 * len(CONTENTS)
    assert second.size.stored < first.size.stored - 0.6 * len(CONTENTS)
    first.prune(purge=True)
    [seen] = second.expand(["md5sum < /a; echo 3 > /proc/sys/vm/drop_caches; md5sum < /b"])
    assert seen.observation.stdout == f"{hashlib.md5(CONTENTS).hexdigest()}  -\n" * 2


def test_a_page_cache_points_into_the_templates_disk(client):
    look = "cat /usr/lib/python3*/[a-m]*.py | md5sum"
    [first] = client.tree(runtime="vm").root.expand([look])
    assert first.size.memory - first.size.stored > MIB
    assert [node.observation.stdout for node in first.expand([look] * 2)] == [first.observation.stdout] * 2
