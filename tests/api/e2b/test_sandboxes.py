from e2b import Sandbox


def test_create_connect_kill(client):
    sandbox = Sandbox.create(envs={"A": "b"})
    assert sandbox.pause()
    assert Sandbox.connect(sandbox.sandbox_id).get_info().state == "running"
    assert sandbox.kill()
    assert not sandbox.kill()
    [box] = client.tree().root.branch()
    node = box.checkpoint()
    assert box.rollback(node).run("echo a").stdout == "a\n"
