// Serves a handshake and a plain `run` without waking Python, whose code an emulator would translate in every fork.
//
// It decides nothing. At the first thing that is out of the ordinary it stops, and tells shortcut.py how far it got.
// It is built with no headers, so the few facts that it needs about Linux on x86-64 are spelled out here.

long syscall(long number, ...);
int vfork(void);

enum { READ = 0, WRITE = 1, OPEN = 2, CLOSE = 3, POLL = 7, SET_MASK = 14, IOCTL = 16, DUP2 = 33, EXECVE = 59 };
enum { EXIT = 60, WAIT4 = 61, FCNTL = 72, CHDIR = 80, SETSID = 112, SET_TIME = 227, GET_TIME = 228, WAITID = 247, PIPE2 = 293 };
enum { REALTIME = 0, MONOTONIC = 1, READABLE = 1, HUNG_UP = 16, CLOEXEC = 0x80000, REPLACE_MASK = 2 };
enum { SET_FLAGS = 4, NONBLOCK = 0x800 };
enum { ANY_CHILD = 0, PEEK_AT_ENDED = 0x1000005, ADD_ENTROPY = 0x40085203, RESEED = 0x5207 };

typedef unsigned char byte;
typedef struct { int descriptor; short events, happened; } Watch;
typedef struct { long seconds, nanoseconds; } Time;
typedef struct { int signal, error, code, padding, pid, rest[27]; } Ending;
typedef struct { long half[2]; } Token;
typedef struct { int bits, size; Token seed[2]; } Entropy;

enum { END = 0xc1, ESCAPE = 0xf5, ROOM = 16384, MOST_ARGUMENTS = 15 };

// The kernel looks at these in order. So what is said of a later one is no older than what is said of an earlier one.
enum { PYTHON, SIGNALS, OUT, ERR, LINK, WATCHES };
static Watch watches[WATCHES];

static int entropy_device;
static char **environment, *folder;

static Token epoch;
static long greeted, newest_call, answered_call;
static struct { long number, pid, limit, sizes[2]; double started, timeout; } command;

static byte *at, *limit, *to;
static byte *unread, *unread_end, *unsent, *unsent_end, *reply_end;
static byte input[ROOM], message[ROOM + 64], outputs[2][ROOM], reply[2 * ROOM + 256], framed[2 * sizeof reply + 2];

static double now(void) {
    Time time;
    syscall(GET_TIME, MONOTONIC, &time);
    return time.seconds + time.nanoseconds / 1e9;
}

// Reading msgpack from `at`. A mismatch moves `at` past `limit`, after which nothing matches.

static long mismatch(void) {
    at = limit + 1;
    return 0;
}

static int skip(const char *text) {
    byte *next = at;
    while (*text)
        if (next >= limit || *next++ != (byte)*text++) return 0;
    at = next;
    return 1;
}

static void expect(const char *text) {
    if (!skip(text)) mismatch();
}

static long take(long size) {
    long value = 0;
    if (at + size > limit) return mismatch();
    while (size--) value = value << 8 | *at++;
    return value;
}

static long take_integer(void) {
    long kind = take(1);
    return kind < 0x80 ? kind : kind >= 0xcc && kind <= 0xce ? take(1 << (kind - 0xcc)) : mismatch();
}

static double take_number(void) {
    if (!skip("\xcb")) return take_integer();
    union { long bits; double value; } number;
    number.bits = take(8);
    return number.value;
}

static long take_count(void) {
    long kind = take(1);
    return kind >> 4 == 9 ? kind & 15 : mismatch();
}

static void take_token(Token *token) {
    if (at + sizeof(Token) > limit) mismatch();
    else token->half[0] = ((long *)at)[0], token->half[1] = ((long *)at)[1], at += sizeof(Token);
}

// Moves the text back over its own heading, to make room for a terminator.
static char *take_text(void) {
    byte *text = at, *next = at;
    long kind = take(1);
    long size = kind >> 5 == 5 ? kind & 31 : kind == 0xd9 ? take(1) : kind == 0xda ? take(2) : mismatch();
    while (size--)
        if (at >= limit || !(*next++ = *at++)) return (char *)mismatch();
    *next = 0;
    return (char *)text;
}

// Writing msgpack at `to`.

static void put(const char *text) {
    while (*text) *to++ = *text++;
}

static void put_wide(int kind, long value) {
    *to++ = kind;
    for (int shift = kind == 0xc6 ? 24 : 56; shift >= 0; shift -= 8) *to++ = value >> shift;
}

#define put_integer(value) put_wide(0xd3, value)

static void put_number(double value) {
    put_wide(0xcb, *(long *)&value);
}

static void put_bytes(void *start, long size) {
    put_wide(0xc6, size);
    for (byte *next = start; size--;) *to++ = *next++;
}

static void begin_reply(long number) {
    to = reply;
    put("\x93");
    put_integer(number);
    *to++ = 0;
}

static void send_reply(void) {
    byte *end = framed;
    *end++ = END;
    for (byte *next = reply; next < to; next++)
        if (*next == END || *next == ESCAPE) *end++ = ESCAPE, *end++ = *next == END ? 1 : 2;
        else *end++ = *next;
    *end++ = END;
    long sent = syscall(WRITE, watches[LINK].descriptor, framed, end - framed);
    reply_end = to, unsent = framed + (sent > 0 ? sent : 0), unsent_end = end;
}

// Each of these serves one kind of message, or else changes nothing and returns 0.

static int set_clock(double seconds) {
    Time time;
    time.seconds = seconds, time.nanoseconds = (seconds - time.seconds) * 1e9;
    return at == limit && !syscall(SET_TIME, REALTIME, &time);
}

static int hello(void) {
    Token new_epoch, nonce;
    Entropy entropy;
    expect("\x86\xa7" "version\x01\xa5" "epoch\xc4\x10"), take_token(&new_epoch);
    expect("\xa5" "nonce\xc4\x10"), take_token(&nonce);
    expect("\xa4" "time");
    double time = take_number();
    expect("\xa4" "seed\xc4\x20"), take_token(entropy.seed), take_token(entropy.seed + 1);
    expect("\xa7" "waiting");
    int same_epoch = new_epoch.half[0] == epoch.half[0] && new_epoch.half[1] == epoch.half[1];
    for (long waiting = take_count(); waiting--;)
        if (take_integer() <= newest_call && same_epoch) return 0;
    for (long acks = take_count(); acks--;) take_integer();

    entropy.size = sizeof entropy.seed, entropy.bits = 8 * sizeof entropy.seed;
    if (!set_clock(time) || syscall(IOCTL, entropy_device, ADD_ENTROPY, &entropy)) return 0;
    if (syscall(IOCTL, entropy_device, RESEED, 0)) return 0;
    epoch.half[0] = new_epoch.half[0], epoch.half[1] = new_epoch.half[1];
    greeted = 1, newest_call = answered_call = 0;
    begin_reply(0);
    put("\x82\xa7" "version\x01\xa5" "nonce"), put_bytes(&nonce, sizeof nonce);
    send_reply();
    return 1;
}

static long spawn(char **argv, int out, int err) {
    static volatile int failed;
    static long no_signals;
    failed = 0;
    long pid = vfork();
    if (!pid) {
        syscall(SETSID), syscall(SET_MASK, REPLACE_MASK, &no_signals, 0L, sizeof no_signals);
        syscall(DUP2, syscall(OPEN, "/dev/null", CLOEXEC), 0), syscall(DUP2, out, 1), syscall(DUP2, err, 2);
        if (!syscall(CHDIR, folder)) syscall(EXECVE, argv[0], argv, environment);
        failed = 1;
        syscall(EXIT, 127);
    }
    if (failed) syscall(WAIT4, pid, 0L, 0, 0L);
    return failed || pid < 0 ? 0 : pid;
}

static int run(long number) {
    char *argv[MOST_ARGUMENTS + 1];
    expect("\x83\xa7" "timeout"), command.timeout = take_number();
    expect("\xa5" "limit"), command.limit = take_integer();
    expect("\xa4" "argv");
    long count = take_count(), kept = newest_call;
    for (long each = 0; each < count; each++) argv[each] = take_text();
    argv[count] = 0;
    for (long acks = take_count(); acks--;)
        if (take_integer() == answered_call && answered_call) kept = 0;
    if (at != limit || kept || !number || !count || *argv[0] != '/' || !(command.timeout > 0)) return 0;
    if (command.limit < ROOM || command.limit > 4 << 20) return 0;

    int out[2], err[2];
    out[0] = out[1] = err[0] = err[1] = -1;
    command.started = now();
    if (!syscall(PIPE2, out, CLOEXEC) && !syscall(PIPE2, err, CLOEXEC)) command.pid = spawn(argv, out[1], err[1]);
    syscall(CLOSE, out[1]), syscall(CLOSE, err[1]);
    if (!command.pid) return syscall(CLOSE, out[0]), syscall(CLOSE, err[0]), 0;
    // A command can open its own pipes, and empty one between a poll and a read.
    syscall(FCNTL, out[0], SET_FLAGS, NONBLOCK), syscall(FCNTL, err[0], SET_FLAGS, NONBLOCK);
    watches[OUT].descriptor = out[0], watches[ERR].descriptor = err[0];
    command.number = number, command.sizes[0] = command.sizes[1] = newest_call = answered_call = 0;
    return 1;
}

static int serve_message(void) {
    expect("\x94");
    long number = take_integer();
    if (!number && skip("\xa9" "set_clock\x81\xa4" "time")) {
        double time = take_number();
        expect("\x90");
        return set_clock(time);
    }
    if (command.pid) return 0;
    return !number && skip("\xa5" "hello") ? hello() : skip("\xa3" "run") && run(number);
}

// Each of these follows up one watch, and returns 0 if the rest is for Python.

static int read_link(void) {
    long size = syscall(READ, watches[LINK].descriptor, input, sizeof input);
    if (size <= 0) return 0;
    unread = input, unread_end = input + size, limit = message;
    for (byte *next = input; next < unread_end; next++) {
        if (*next != END) {
            if (*next == ESCAPE && (++next == unread_end || *next < 1 || *next > 2)) return 0;
            *limit++ = next > input && next[-1] == ESCAPE ? *next == 1 ? END : ESCAPE : *next;
            continue;
        }
        at = message;
        if (limit > message && (unsent < unsent_end || !serve_message())) return 0;
        unread = next + 1, limit = message;
    }
    return unread == unread_end;
}

static int read_output(int stream) {
    Watch *watch = watches + OUT + stream;
    while (watch->happened & READABLE) {
        long held = command.sizes[stream], size = syscall(READ, watch->descriptor, outputs[stream] + held, ROOM - held);
        if (size < 0 || (command.sizes[stream] += size) == ROOM) return 0;
        if (!size || !(watch->happened & HUNG_UP)) break; // A pipe in packet mode gives one write at a time.
    }
    if (watch->happened & HUNG_UP) syscall(CLOSE, watch->descriptor), watch->descriptor = -1;
    return 1;
}

static int reap(void) {
    Ending ending;
    syscall(READ, watches[SIGNALS].descriptor, &ending, sizeof ending);
    for (;;) {
        if (syscall(WAITID, ANY_CHILD, 0, &ending, PEEK_AT_ENDED, 0L) || !ending.pid) return 1;
        if (ending.pid != command.pid || watches[OUT].descriptor >= 0 || watches[ERR].descriptor >= 0) return 0;
        int status;
        syscall(WAIT4, command.pid, &status, 0, 0L);
        command.pid = 0, newest_call = answered_call = command.number;
        begin_reply(command.number);
        put("\x86\xa6" "stdout"), put_bytes(outputs[0], command.sizes[0]);
        put("\xa6" "stderr"), put_bytes(outputs[1], command.sizes[1]);
        put("\xa9" "exit_code"), put_integer(status & 127 ? 128 + (status & 127) : status >> 8 & 255);
        put("\xa9" "timed_out\xc2\xa9" "truncated\xc2\xab" "duration_ms"), put_number((now() - command.started) * 1000);
        send_reply();
    }
}

static int wait_once(double deadline) {
    if (command.pid && command.started + command.timeout < deadline) deadline = command.started + command.timeout;
    double left = deadline - now();
    if (left <= 0 || syscall(POLL, watches, WATCHES, left < 1e6 ? (long)(left * 1000) + 1 : -1L) <= 0) return 0;
    if (!read_output(0) || !read_output(1)) return 0;
    if (watches[SIGNALS].happened && !reap()) return 0;
    if (watches[LINK].happened && !read_link()) return 0;
    // Python's watches include those two.
    return unsent == unsent_end && (watches[SIGNALS].happened || watches[LINK].happened || !watches[PYTHON].happened);
}

void set_up(int python, int signals, int link, int entropy) {
    watches[PYTHON].descriptor = python, watches[SIGNALS].descriptor = signals, watches[LINK].descriptor = link;
    for (int each = 0; each < WATCHES; each++) watches[each].events = READABLE;
    entropy_device = entropy;
}

// Serves until `deadline` at most. Then it writes to `report` what `Shortcut._take_over` takes, and returns its size.
long serve(byte *report, Token *current_epoch, long newest, char **variables, char *start_in, double deadline) {
    epoch.half[0] = current_epoch->half[0], epoch.half[1] = current_epoch->half[1];
    newest_call = newest, environment = variables, folder = start_in;
    greeted = answered_call = command.pid = 0, unread = unread_end, unsent = unsent_end;
    watches[OUT].descriptor = watches[ERR].descriptor = -1;
    while (wait_once(deadline)) continue;

    to = report;
    put("\x95");
    if (greeted) put_bytes(&epoch, sizeof epoch);
    else put("\xc0");
    if (answered_call) put("\x92"), put_integer(answered_call), put_bytes(reply, reply_end - reply);
    else put("\xc0");
    if (command.pid) {
        put("\x96"), put_integer(command.number), put_integer(command.pid), put_integer(command.limit);
        put_number(command.started), put_number(command.timeout), put("\x92");
        for (int stream = 0; stream < 2; stream++) {
            put("\x92"), put_integer(watches[OUT + stream].descriptor);
            put_bytes(outputs[stream], command.sizes[stream]);
        }
    } else put("\xc0");
    put_bytes(unsent, unsent_end - unsent), put_bytes(unread, unread_end - unread);
    return to - report;
}
