#ifndef __linux__
#error "trl_shared supports only Linux: it needs futexes and open file description locks."
#endif

#define _GNU_SOURCE 1
#include "system/os.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <linux/memfd.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

static pthread_mutexattr_t robust;

#define HUGE_PAGE ((size_t)2 << 20)
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

/* A file's huge page is mapped as a huge page only at an address with the same alignment. */
static void *map_aligned(int fd, size_t offset, size_t length) {
    int access = PROT_READ | PROT_WRITE;
    if (length < HUGE_PAGE) return mmap(NULL, length ? length : 1, access, MAP_SHARED, fd, 0);

    size_t span = (length + 2 * HUGE_PAGE - 1) & ~(HUGE_PAGE - 1);
    char *area = mmap(NULL, span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (area == MAP_FAILED) return MAP_FAILED;
    char *start = area + -(uintptr_t)area % HUGE_PAGE;
    if (mmap(start, length, access, MAP_SHARED | MAP_FIXED, fd, (off_t)offset) == MAP_FAILED) {
        munmap(area, span);
        return MAP_FAILED;
    }
    char *end = start + length + -length % (size_t)sysconf(_SC_PAGESIZE);
    if (start > area) munmap(area, (size_t)(start - area));
    munmap(end, (size_t)(area + span - end));
    return start;
}

/* MADV_COLLAPSE makes a huge page even where tmpfs would never choose one. It needs one small page
 * to start from, and fills the rest with zeros. */
void os_prefer_huge_pages(int fd, size_t offset, size_t length) {
    length -= length % HUGE_PAGE;
    char *start = length ? map_aligned(fd, offset, length) : MAP_FAILED;
    if (start == MAP_FAILED) return;
    for (size_t done = 0; done < length; done += HUGE_PAGE)
        if (fallocate(fd, 0, (off_t)(offset + done + HUGE_PAGE - 1), 1) != 0 ||
            madvise(start + done, HUGE_PAGE, MADV_COLLAPSE) != 0)
            break;
    munmap(start, length);
}

int os_open(const char *path) { return open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW); }

void os_close(int fd) {
    int error = errno;
    close(fd);
    errno = error;
}

void *os_map(const char *path, size_t *needed, size_t length) {
    int fd = os_open(path);
    if (fd < 0) return NULL;

    struct stat file;
    void *address = MAP_FAILED;
    if (fstat(fd, &file) == 0) {
        if (S_ISREG(file.st_mode) && (size_t)file.st_size >= *needed)
            address = map_aligned(fd, 0, length);
        else
            errno = EBADMSG;
        *needed = (size_t)file.st_size;
    }
    os_close(fd);
    return address == MAP_FAILED ? NULL : address;
}

void os_forget_pages(void *address, size_t length) { madvise(address, length, MADV_DONTNEED); }

void *os_allocate(size_t length) {
    void *address = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) return NULL;
    madvise(address, length, MADV_HUGEPAGE);
    return address;
}

void os_expect_writes(void *address, size_t length) {
    size_t skip = -(uintptr_t)address % HUGE_PAGE;
    if (length >= skip + HUGE_PAGE)
        madvise((char *)address + skip, (length - skip) & ~(HUGE_PAGE - 1), MADV_HUGEPAGE);
}

int os_memory_file(const char *name) { return (int)syscall(SYS_memfd_create, name, MFD_CLOEXEC); }

bool os_sync_page(void *address) { return msync(address, 1, MS_SYNC) == 0; }

void os_unmap(void *address, size_t length) {
    if (address) munmap(address, length ? length : 1);
}

uint32_t os_file_system(const char *path) {
    struct statfs system;
    return statfs(path, &system) == 0 ? (uint32_t)system.f_type : 0;
}

bool os_lock_range(int fd, uint64_t start, uint64_t length) {
    struct flock range = {.l_type = F_RDLCK, .l_start = (off_t)start, .l_len = (off_t)length};
    return fcntl(fd, F_OFD_SETLK, &range) == 0;
}

int64_t os_locked_length(int fd, uint64_t byte) {
    struct flock range = {.l_type = F_WRLCK, .l_start = (off_t)byte, .l_len = 1};
    if (fcntl(fd, F_OFD_GETLK, &range) != 0) return -1;
    if (range.l_type == F_UNLCK) return 0;
    return range.l_len ? range.l_len : 1; /* a length of 0 means a lock to the end of the file */
}

bool os_mutex_reset_and_lock(pthread_mutex_t *mutex) {
    return pthread_mutex_init(mutex, &robust) == 0 && pthread_mutex_trylock(mutex) == 0;
}

void os_mutex_unlock(pthread_mutex_t *mutex) { pthread_mutex_unlock(mutex); }

/* glibc's mutex starts with its futex. musl's starts with its type, which never has this bit
 * set. */
bool os_mutex_owner_died(pthread_mutex_t *mutex) {
    return atomic_load((_Atomic uint32_t *)mutex) & FUTEX_OWNER_DIED;
}

/* Returns early on a signal, so that the caller can handle Ctrl-C (G8). */
void os_sleep_while(_Atomic uint32_t *word, uint32_t value, double seconds) {
    struct timespec timeout = {.tv_sec = (time_t)seconds};
    timeout.tv_nsec = (long)((seconds - (double)timeout.tv_sec) * 1e9);
    syscall(SYS_futex, word, FUTEX_WAIT, value, &timeout, NULL, 0);
}

void os_wake_all(_Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static struct msghdr message_of(struct iovec *runs, size_t count) {
    return (struct msghdr){.msg_iov = runs, .msg_iovlen = count < IOV_MAX ? count : IOV_MAX};
}

int64_t os_send(int fd, struct iovec *runs, size_t count) {
    struct msghdr message = message_of(runs, count);
    return sendmsg(fd, &message, MSG_NOSIGNAL);
}

int64_t os_receive(int fd, struct iovec *runs, size_t count) {
    struct msghdr message = message_of(runs, count);
    return recvmsg(fd, &message, MSG_WAITALL);
}

int64_t os_peek(int fd, struct iovec *runs, size_t count) {
    struct msghdr message = message_of(runs, count);
    return recvmsg(fd, &message, MSG_PEEK);
}

bool os_is_readable(int fd) { return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) > 0; }

double os_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

bool os_start_thread(pthread_t *thread, void *(*work)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGBUS);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    errno = pthread_create(thread, NULL, work, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return errno == 0;
}

void os_init(void) {
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
}

uint32_t os_pid(void) { return (uint32_t)getpid(); }
