// The baseline's agent, as process 1: the least that can run a shell line for the host. It reads a line, and the shell
// writes straight back, followed by a NUL. No framing, clock, entropy, timeout, users or exit status.
#define _GNU_SOURCE
#include <fcntl.h>
#include <glob.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#include <linux/vm_sockets.h>

static void serve(int host) {
    static char line[4096];
    char *argv[] = {"/bin/sh", "-c", line, 0}, *env[] = {"PATH=/usr/bin", 0};
    for (ssize_t length; (length = read(host, line, sizeof line - 1)) > 0;) {
        line[length] = 0;
        pid_t child = vfork();
        if (!child) {
            dup2(host, 1);
            execve(argv[0], argv, env);
            _exit(127);
        }
        waitpid(child, 0, 0);
        send(host, "", 1, MSG_NOSIGNAL) < 0 && write(host, "", 1);
    }
}

int main(void) {
    glob_t found;
    glob("/modules/*", 0, 0, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) syscall(SYS_finit_module, open(found.gl_pathv[i], O_CLOEXEC), "", 0);
    mount("dev", "/dev", "devtmpfs", 0, 0);
    while (mount("/dev/vda", "/disk", "ext4", MS_NOATIME, "noinit_itable,no_prefetch_block_bitmaps")) usleep(10000);
    chroot("/disk");
    chdir("/");
    mount("dev", "/dev", "devtmpfs", 0, 0);
    mount("proc", "/proc", "proc", 0, 0);
    mount("sys", "/sys", "sysfs", 0, 0);

#ifdef VSOCK_PORT
    struct sockaddr_vm address = {.svm_family = AF_VSOCK, .svm_port = VSOCK_PORT, .svm_cid = VMADDR_CID_ANY};
    int listener = socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC, 0);
    bind(listener, (struct sockaddr *)&address, sizeof address);
    listen(listener, 8);
    for (;;) {
        int host = accept4(listener, 0, 0, SOCK_CLOEXEC);
        serve(host);
        close(host);
    }
#else
    while (glob("/dev/vport*", 0, 0, &found)) usleep(10000);
    for (int port = open(found.gl_pathv[0], O_RDWR | O_CLOEXEC);; usleep(10000)) serve(port);
#endif
}
