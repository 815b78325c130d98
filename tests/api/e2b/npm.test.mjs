// Run by test_npm.py, which installs the SDK and points it at a server.
import assert from 'node:assert/strict'
import { writeFileSync } from 'node:fs'
import { after, test } from 'node:test'
import * as e2b from 'e2b'

const { Sandbox, Template } = e2b
const HOUR = 3_600_000
assert.match(process.env.E2B_API_URL, /^http:\/\/127\.0\.0\.1:/)

const sandbox = await Sandbox.create({ timeoutMs: HOUR, envs: { A: 'é' }, metadata: { 'from npm': 'a&b' } })
const { commands, files, pty } = sandbox
after(() => sandbox.kill())

const output = async (where, line) => (await where.commands.run(line)).stdout
const bytes = (text) => new TextEncoder().encode(text)

// Collects text, and lets a test wait until some has come.
function listener() {
  let heard = ''
  let wake = () => {}
  return {
    hear(data) {
      heard += typeof data === 'string' ? data : new TextDecoder().decode(data)
      wake()
    },
    async until(text) {
      while (!heard.includes(text)) await new Promise((resolve) => (wake = resolve))
    },
  }
}

test('commands', async () => {
  assert.equal(await output(sandbox, 'echo $A; whoami'), 'é\nuser\n')
  await assert.rejects(commands.run('echo no >&2; exit 3'), { name: 'CommandExitError', exitCode: 3, stderr: 'no\n' })
  await assert.rejects(commands.run('sleep 100', { timeoutMs: 1000 }), e2b.TimeoutError)

  const first = await commands.run('cat', { background: true, stdin: true })
  assert.ok((await commands.list()).some(({ pid }) => pid === first.pid))
  await first.disconnect()
  const cat = await commands.connect(first.pid)
  await commands.sendStdin(cat.pid, 'a')
  await cat.sendStdin('b')
  await cat.closeStdin()
  assert.equal((await cat.wait()).stdout, 'ab')

  const sleeper = await commands.run('sleep 100', { background: true, stdin: true })
  await commands.closeStdin(sleeper.pid)
  assert.equal(await sleeper.kill(), true)
  await assert.rejects(sleeper.wait(), e2b.CommandExitError)
  assert.equal(await commands.kill(999999), false)
})

test('terminals', async () => {
  const screen = listener()
  const first = await pty.create({ cols: 80, rows: 24, onData() {}, timeoutMs: HOUR })
  await first.disconnect()
  const shell = await pty.connect(first.pid, { onData: screen.hear, timeoutMs: HOUR })
  await pty.resize(shell.pid, { cols: 100, rows: 30 })
  await pty.sendInput(shell.pid, bytes('stty size\n'))
  await screen.until('30 100')
  assert.equal(await pty.kill(shell.pid), true)
  await assert.rejects(shell.wait(), e2b.CommandExitError)
})

test('files', async () => {
  const events = listener()
  assert.deepEqual([await files.makeDir('d'), await files.makeDir('d')], [true, false])
  const watch = await files.watchDir('d', ({ type, name }) => events.hear(`${type} ${name};`), { timeoutMs: HOUR })
  assert.equal((await files.write('d/ü', 'text')).path, '/home/user/d/ü')
  await events.until(' ü;')
  await watch.stop()

  await files.write([{ path: 'd/blob', data: new Blob([Uint8Array.of(0, 255)]) }])
  await files.writeFiles([{ path: 'd/stream', data: new Blob(['streamed']).stream() }])
  assert.equal(await files.read('d/ü'), 'text')
  assert.deepEqual(await files.read('d/blob', { format: 'bytes' }), Uint8Array.of(0, 255))
  assert.equal((await files.read('d/blob', { format: 'blob' })).size, 2)
  assert.equal(await new Response(await files.read('d/stream', { format: 'stream' })).text(), 'streamed')

  await files.rename('d/ü', 'd/moved')
  await files.remove('d/blob')
  assert.deepEqual((await files.list('d')).map(({ name }) => name).sort(), ['moved', 'stream'])
  assert.equal((await files.getInfo('d/moved')).size, 4)
  assert.equal(await files.exists('d/blob'), false)
  await assert.rejects(files.read('d/blob'), e2b.FileNotFoundError)

  const body = new FormData()
  body.append('file', new Blob(['signed']), 'ignored')
  assert.ok((await fetch(await sandbox.uploadUrl('d/signed'), { method: 'POST', body })).ok)
  assert.equal(await (await fetch(await sandbox.downloadUrl('d/signed'))).text(), 'signed')
})

test('lifecycle', async () => {
  await sandbox.setTimeout(2 * HOUR)
  assert.ok((await sandbox.getInfo()).endAt - Date.now() > HOUR)
  assert.equal((await Sandbox.getFullInfo(sandbox.sandboxId)).templateId, 'base')
  assert.equal(sandbox.getHost(80), `80-${sandbox.sandboxId}.localhost`)
  assert.ok((await sandbox.getMetrics()).at(-1).memUsed > 0)
  await sandbox.updateNetwork({ denyOut: [e2b.ALL_TRAFFIC] })

  assert.deepEqual([await sandbox.pause(), await sandbox.betaPause(), await sandbox.isRunning()], [true, false, false])
  const paused = await Sandbox.list({ query: { metadata: { 'from npm': 'a&b' }, state: ['paused'] } }).nextItems()
  assert.deepEqual(paused.map(({ sandboxId }) => sandboxId), [sandbox.sandboxId])
  assert.ok(await (await Sandbox.connect(sandbox.sandboxId, { timeoutMs: HOUR })).isRunning())
  assert.equal(await output(await sandbox.connect(), 'echo $A'), 'é\n')
})

test('forks and snapshots', async () => {
  await files.write('state', 'one')
  const [left, right] = await sandbox.fork({ count: 2, timeoutMs: HOUR })
  await left.files.write('state', 'two')
  const snapshot = await left.createSnapshot({ name: 'from-npm' })
  assert.deepEqual(await left.listSnapshots().nextItems(), [snapshot])
  const heir = await Sandbox.create(snapshot.snapshotId)
  assert.deepEqual([await heir.files.read('state'), await right.files.read('state')], ['two', 'one'])
  for (const each of [left, right, heir]) assert.equal(await each.kill(), true)
  assert.equal(await Sandbox.deleteSnapshot(snapshot.snapshotId), true)
})

test('templates', async () => {
  writeFileSync('copied', 'copied\n')
  const template = Template({ fileContextPath: '.' }).fromTemplate('base').copy('copied', 'c').runCmd('cat c c > d')
  const built = await Template.build(template, 'npm-built')
  assert.equal((await Template.getBuildStatus(built)).status, 'ready')
  assert.deepEqual([await Template.exists('npm-built'), await Template.aliasExists('unbuilt')], [true, false])
  await Template.assignTags('npm-built', ['v1', 'v2'])
  await Template.removeTags('npm-built', 'v2')
  assert.deepEqual((await Template.getTags('npm-built')).map(({ tag }) => tag), ['default', 'v1'])
  const made = await Sandbox.create('npm-built:v1')
  assert.equal(await made.files.read('d'), 'copied\ncopied\n')
  await made.kill()
  await assert.rejects(Template.buildInBackground(Template().fromTemplate('missing'), 'unbuilt'), e2b.BuildError)
  assert.equal(await Sandbox.deleteSnapshot('npm-built'), true)
})

test('errors', async () => {
  for (const method of ['connect', 'getInfo', 'pause', 'fork', 'createSnapshot']) {
    await assert.rejects(Sandbox[method]('missing'), e2b.SandboxNotFoundError)
  }
  assert.equal(await Sandbox.kill('missing'), false)
  await assert.rejects(Sandbox.create({ apiKey: 'e2b_0123' }), e2b.AuthenticationError)
  await assert.rejects(e2b.Volume.create('data'), /does not support volumes/)
})
